//! Measures the built binary from outside, beside an empty tonic handler and any other Envoy
//! rate-limit server. Linux only. See `cargo bench -- --help`.

mod backend;
mod ceiling;
mod chart;
mod cores;
mod lab;
mod launch;
mod load;
mod options;
mod poller;
mod relay;
mod server;
mod suites;
#[path = "../../tests/support/mod.rs"]
mod support;
mod table;
mod usage;

use anyhow::{Result, ensure};
use clap::Parser;
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use crate::lab::Lab;
use crate::options::Options;

/// As in the server, so that the ceiling differs from it only by the work that it leaves out.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let options = Options::parse();
    if let Some(addr) = options.serve_ceiling {
        return ceiling::serve(addr).await;
    }
    if let Some(addr) = options.serve_http1_ceiling {
        return ceiling::serve_http1(addr).await;
    }
    if let [addr, rategate @ ..] = &options.serve_backend[..] {
        return backend::serve(*addr, rategate.first()).await;
    }
    if let [addr, redis] = options.relay[..] {
        return relay::serve(addr, redis);
    }

    // The usual limit of 1,024 files is too tight for 1,000 connections. Children inherit this.
    let (_, most_files) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most_files, most_files)?;

    let lab = Lab::new(options)?;
    println!("{}", lab.method());
    for suite in &lab.options.suites {
        suite.run(&lab).await?;
    }
    let spoiled = lab.spoiled_rounds();
    ensure!(spoiled == 0, "{spoiled} rounds did not count");
    Ok(())
}
