//! The command line: `rategate serve`, and the commands that operate it.

mod check;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

use crate::server::{self, Settings};

/// An exact, fast rate-limit decision service for Envoy, Istio and backends.
///
/// With no command it serves.
#[derive(Parser)]
#[command(name = "rategate", version)]
#[command(after_help = "\
Examples:
  rategate                                      serve, with buckets in memory
  rategate --rules rules.yaml --redis-url redis://localhost
  rategate check orders alice                   ask the running service")]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Answer rate-limit calls; `rategate serve --help` lists the settings
    Serve(Box<Settings>),
    Check(Box<check::Check>),
}

/// Exits 0 on success, 1 for an answer of "no", and 2 on an error.
pub fn run() -> ExitCode {
    let mut args: Vec<_> = std::env::args_os().collect();
    let is_setting = |arg: &str| arg.starts_with("--") && !matches!(arg, "--help" | "--version");
    if args
        .get(1)
        .is_none_or(|arg| arg.to_str().is_some_and(is_setting))
    {
        args.insert(args.len().min(1), "serve".into());
    }
    let done = match Cli::parse_from(args).command {
        Command::Serve(settings) => server::run(&settings).map(|()| ExitCode::SUCCESS),
        Command::Check(check) => block_on(check.run()),
    };
    done.unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::from(2)
    })
}

fn block_on<T>(command: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    runtime.block_on(command)
}
