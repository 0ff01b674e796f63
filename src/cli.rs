//! The command line: `rategate serve`, and the commands that operate it.

mod adds;
mod callers;
mod check;
mod client;
mod costs;
mod edit;
mod events;
mod explain;
mod fields;
mod files;
mod import;
mod output;
mod page;
mod replay;
mod rules;
mod set;
mod status;
mod users;

use std::ffi::OsString;
use std::path::Path;
use std::process::ExitCode;

use clap::parser::ValueSource;
use clap::{ArgMatches, CommandFactory, FromArgMatches, Parser, Subcommand};

use self::output::say;
use crate::compat::{self, DropIn};
use crate::server::{self, DatabaseSettings, Settings};

/// An exact, fast rate-limit decision service for Envoy, Istio and backends.
///
/// With no command it serves.
#[derive(Parser)]
#[command(name = "rategate", version)]
#[command(after_help = "\
Examples:
  rategate                                      serve, with buckets in memory
  rategate --rules rules.yaml --redis-url redis://localhost
  rategate check orders alice                   ask the running service
  rategate top                                  who is being limited?
  rategate explain orders alice                 and why?

Commands exit 0 on success, 1 for an answer of \"no\", and 2 on an error.")]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Answer rate-limit calls; `rategate serve --help` lists the settings
    #[command(after_help = "\
Examples:
  rategate serve --rules rules.yaml
  rategate serve --database-url postgres://localhost/limits --redis-url redis://localhost")]
    Serve(Box<Settings>),
    /// Serve in place of envoyproxy/ratelimit, set up by that service's variables
    #[command(after_help = "\
Example:
  RUNTIME_ROOT=/data RUNTIME_SUBDIRECTORY=ratelimit \\
  REDIS_SOCKET_TYPE=tcp REDIS_URL=localhost:6379 rategate ratelimit")]
    Ratelimit(Box<Settings>),
    Check(Box<check::Check>),
    Settle(Box<check::Settle>),
    Usage(Box<check::ShowUsage>),
    Explain(Box<explain::Explain>),
    Events(Box<events::Events>),
    Reset(Box<explain::Reset>),
    Grant(Box<explain::Grant>),
    Top(Box<status::Top>),
    Unmatched(Box<status::Unmatched>),
    Status(Box<status::ShowStatus>),
    Replay(Box<replay::Replay>),
    /// List, edit, validate and roll back rules
    #[command(subcommand)]
    Rules(Box<rules::Command>),
    /// List, edit, import and export the callers, which give a key or an address its customer and plan
    #[command(subcommand)]
    Callers(Box<callers::Command>),
    /// Add, list and remove the users of the admin port
    #[command(subcommand)]
    Users(users::Command),
    /// Create or update the schema, for a service that runs with a read-only role
    #[command(
        after_help = "Example:\n  rategate migrate --database-url postgres://owner@localhost/limits"
    )]
    Migrate(DatabaseSettings),
    /// Print a shell's completion script
    #[command(after_help = "Example:\n  source <(rategate completions bash)")]
    Completions {
        shell: clap_complete::Shell,
    },
}

pub fn run() -> ExitCode {
    try_run().unwrap_or_else(|error| {
        if output::is_closed_pipe(&error) {
            // As if by SIGPIPE. 0 could pass for an answer of "yes".
            return ExitCode::from(141);
        }
        output::note(format_args!("error: {error:#}"));
        ExitCode::from(2)
    })
}

fn try_run() -> anyhow::Result<ExitCode> {
    let mut args: Vec<_> = std::env::args_os().collect();
    let dropped_arguments = drop_foreign_arguments(&mut args);
    let args = with_command(args);
    let drop_in = args.get(1).is_some_and(|command| command == "ratelimit");
    let mut drop_in = drop_in.then(compat::translate).transpose()?;
    if let Some(drop_in) = drop_in.as_mut().filter(|_| dropped_arguments) {
        // They are not repeated, since one may be a password.
        let notice = "the arguments are ignored, as by envoyproxy/ratelimit: none is ours";
        drop_in.notices.push(notice.into());
    }
    let matches = parser(drop_in.as_ref()).get_matches_from(args);
    match Cli::from_arg_matches(&matches)?.command {
        Command::Serve(settings) | Command::Ratelimit(settings) => {
            refuse_misspelt_variables()?;
            server::run(*settings, drop_in).map(|()| ExitCode::SUCCESS)
        }
        command => {
            let runtime = tokio::runtime::Builder::new_current_thread()
                .enable_all()
                .build()?;
            let yes = runtime.block_on(operate(command, &matches))?;
            Ok(ExitCode::from(u8::from(!yes)))
        }
    }
}

/// False for an answer of "no".
async fn operate(command: Command, matches: &ArgMatches) -> anyhow::Result<bool> {
    match command {
        Command::Check(check) => return check.run().await,
        Command::Settle(settle) => return settle.run().await,
        Command::Explain(explain) => return explain.run().await,
        Command::Status(status) => return status.run().await,
        Command::Rules(rules) => return rules.run(prefers_service(matches)).await,
        Command::Callers(callers) => callers.run(prefers_service(matches)).await?,
        Command::Users(users) => return users.run(),
        Command::Reset(reset) => return reset.run().await,
        Command::Events(events) => events.run().await?,
        Command::Usage(usage) => usage.run().await?,
        Command::Grant(grant) => grant.run().await?,
        Command::Top(top) => top.run().await?,
        Command::Unmatched(unmatched) => unmatched.run().await?,
        Command::Replay(replay) => replay.run()?,
        Command::Migrate(settings) => {
            let database = settings
                .read()?
                .ok_or(anyhow::anyhow!("give --database-url"))?;
            let state = if database.migrate().await? {
                "migrated"
            } else {
                "up to date"
            };
            say(format_args!("{database}: {state}"))?;
        }
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "rategate", &mut script);
            output::raw(script)?;
        }
        Command::Serve(_) | Command::Ratelimit(_) => {
            unreachable!("serving has a runtime of its own")
        }
    }
    Ok(true)
}

/// envoyproxy/ratelimit never looks at its arguments, so a deployment may pass it any. Where we stand
/// in for it they are dropped, unless one of them is ours. Says whether any were dropped.
fn drop_foreign_arguments(args: &mut Vec<OsString>) -> bool {
    let kept = match args.get(1) {
        None => return false,
        Some(first) if first != "ratelimit" && names_ratelimit(Some(first)) => 2,
        Some(_) if names_ratelimit(args.first()) => 1,
        Some(first) if first.as_encoded_bytes().starts_with(b"-") && compat::is_asked_for() => 1,
        Some(_) => return false,
    };
    let cli = Cli::command();
    let settings = cli.find_subcommand("ratelimit").into_iter();
    let flags: Vec<_> = settings.flat_map(clap::Command::get_arguments).collect();
    let is_ours = |arg: &OsString| {
        let arg = arg.to_string_lossy();
        let name = arg.split('=').next().unwrap_or_default();
        let is_flag = |long| flags.iter().any(|flag| flag.get_long() == Some(long));
        matches!(name, "help" | "-h" | "--help" | "-V" | "--version")
            || cli.find_subcommand(name).is_some()
            || name.strip_prefix("--").is_some_and(is_flag)
    };
    let foreign = args.len() > kept && !args.iter().skip(kept).any(is_ours);
    if foreign {
        args.truncate(kept);
    }
    foreign
}

fn names_ratelimit(arg: Option<&OsString>) -> bool {
    arg.is_some_and(|arg| Path::new(arg).ends_with("ratelimit"))
}

/// Names the command where the user need not. Wherever envoyproxy/ratelimit's image is simply
/// swapped for ours, that must be `ratelimit`: `serve` would find no rules and allow everything.
fn with_command(mut args: Vec<OsString>) -> Vec<OsString> {
    let is_setting = |arg: &str| arg.starts_with("--") && !matches!(arg, "--help" | "--version");
    if names_ratelimit(args.get(1)) {
        args[1] = "ratelimit".into();
    } else if args
        .get(1)
        .is_none_or(|arg| arg.to_str().is_some_and(is_setting))
    {
        let stands_in = names_ratelimit(args.first()) || compat::is_asked_for();
        args.insert(
            args.len().min(1),
            if stands_in { "ratelimit" } else { "serve" }.into(),
        );
    }
    args
}

fn parser(drop_in: Option<&DropIn>) -> clap::Command {
    let with_default = |command: clap::Command, (flag, value): &(&str, String)| {
        command.mut_arg(flag, |arg| {
            let is_secret = arg.is_hide_env_values_set();
            arg.default_value(value).hide_default_value(is_secret)
        })
    };
    let defaults = drop_in.iter().flat_map(|drop_in| &drop_in.defaults);
    Cli::command().mut_subcommand("ratelimit", |command| {
        // The image sets this variable, which must not displace that service's ports.
        let command = command.mut_arg("listen_all", |arg| arg.env(None).hide(true));
        defaults.fold(command, with_default)
    })
}

/// A slip in RATEGATE_REDIS_URL would have each replica count on its own. Names that are far from
/// ours pass, since Kubernetes sets some for a Service called `rategate`.
fn refuse_misspelt_variables() -> anyhow::Result<()> {
    let (cli, mut known) = (Cli::command(), Vec::new());
    let mut commands = vec![&cli];
    while let Some(command) = commands.pop() {
        known.extend(
            command
                .get_arguments()
                .filter_map(|arg| arg.get_env()?.to_str()),
        );
        commands.extend(command.get_subcommands());
    }
    let names = std::env::vars_os().filter_map(|(name, _)| name.into_string().ok());
    for name in names.filter(|name| !known.contains(&name.as_str())) {
        if let Some(meant) = known
            .iter()
            .find(|known| strsim::osa_distance(known, &name) == 1)
        {
            anyhow::bail!("there is no setting {name}; did you mean {meant}?");
        }
    }
    Ok(())
}

/// A token means that there is a service, which knows more than its database does. Only a flag
/// that someone has typed outranks that.
fn prefers_service(mut matches: &ArgMatches) -> bool {
    while let Some((_, inner)) = matches.subcommand() {
        matches = inner;
    }
    let ids = || matches.ids().map(clap::Id::as_str);
    let typed = |start| {
        ids().any(|id| {
            id.starts_with(start) && matches.value_source(id) == Some(ValueSource::CommandLine)
        })
    };
    !typed("database_") && (typed("admin_") || ids().any(|id| id.starts_with("admin_token")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_command_is_well_formed() {
        parser(None).debug_assert();
    }

    #[test]
    fn listen_all_opens_every_default_address_but_the_admin_port() {
        let args = [
            "rategate",
            "serve",
            "--listen-all",
            "--metrics-addr=127.0.0.1:1",
        ];
        let Command::Serve(settings) = Cli::parse_from(args).command else {
            panic!()
        };
        assert_eq!(settings.ports.grpc_addr.to_string(), "[::]:8081");
        assert!(format!("{:?}", settings.ports.metrics_addr).contains("127.0.0.1:1"));
        assert_eq!(settings.admin.admin_addr.to_string(), "127.0.0.1:6070");
    }
}
