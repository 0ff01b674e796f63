//! The command line.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, Error, Result, bail, ensure};
use clap::{Parser, ValueEnum};

#[derive(Parser)]
#[command(bin_name = "cargo bench --", about = "Measures rategate, on loopback")]
pub struct Options {
    /// What to measure
    #[arg(default_value = "production")]
    pub suites: Vec<Suite>,

    /// How many times each case is measured. `production` and `overload` take fewer and longer rounds
    #[arg(long, default_value_t = 15, value_parser = clap::value_parser!(u32).range(1..))]
    pub rounds: u32,

    /// The length of a round, in seconds
    #[arg(long, default_value = "0.5", value_parser = seconds)]
    pub seconds: Duration,

    /// Caps the numbers of keys and rules, for a quick trial whose figures mean little
    #[arg(long, default_value_t = u32::MAX, hide_default_value = true)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    pub at_most: u32,

    /// The binary to measure. Any after the first appear beside it in `production` and `core`
    #[arg(long, value_name = "PATH", default_value = env!("CARGO_BIN_EXE_rategate"))]
    pub binary: Vec<PathBuf>,

    /// Another rate-limit server: name=NAME,addr=IP:PORT[,pid=PID][,redis=IP:PORT][,replica=IP:PORT][,api=gubernator]
    ///
    /// Pin it to the last CPU and its Redis to the first. `replica` is a second one that shares
    /// its limits. Gubernator is called through its own API, and only in `production`.
    ///
    /// For `production` it reaches Redis through `--relay`. In the domain `production` it must
    /// allow 2,000,000 calls a minute for each value of the first descriptor's entry `user`, and
    /// 60,000,000 for the second's entry `all`. In the domain `thousand` it must allow 1,000
    /// calls a day for each `user`.
    ///
    /// For the other suites it must allow 100,000 calls a day for each `user` in the domain
    /// `bench`; and as many in the domain `four`, whose four descriptors have the entries `user`,
    /// `device`, `tenant` and `session`.
    #[arg(long = "peer", value_name = "PEER")]
    pub peers: Vec<Peer>,

    /// Writes a bar chart of `production` to this SVG file
    #[arg(long, value_name = "PATH")]
    pub chart: Option<PathBuf>,

    /// Measures nothing, but relays connections to a peer's Redis and delays its replies by 1 ms
    #[arg(long, num_args = 2, value_names = ["LISTEN", "REDIS"], value_parser = loopback)]
    pub relay: Vec<SocketAddr>,

    /// How the benchmark runs itself as an empty handler.
    #[arg(long, hide = true)]
    pub serve_ceiling: Option<SocketAddr>,

    #[arg(long, hide = true)]
    pub serve_http1_ceiling: Option<SocketAddr>,

    /// How it runs itself as an axum server: its address, and rategate's if it is to have the layer.
    #[arg(long, hide = true, num_args = 1..=2)]
    pub serve_backend: Vec<SocketAddr>,

    /// Cargo passes this.
    #[arg(long = "bench", hide = true)]
    _bench: bool,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Suite {
    /// 64 connections, a 20 ms deadline, skewed keys, two limits, Redis 1 ms away
    Production,
    /// More than the top rate, and a pause
    Overload,
    /// One connection and a local Redis
    Core,
    /// One hot key, and a flood on a spent one
    Hot,
    /// A check with its settlement, on buckets with few holds and with many
    Holds,
    /// Windows on customers' calendars, and reading usage
    Windows,
    /// Four descriptors a call, with mixed algorithms
    Four,
    /// The route/key RPC and HTTP JSON
    Apis,
    /// Forward auth and JSON over HTTP/1.1, beside an empty hyper handler
    Http1,
    /// One call at a time
    Lone,
    /// 100,000 rules, 10,000 CIDRs, 1,000 patterns
    Rules,
    /// Reloading those rules under load
    Reload,
    /// A million callers from Postgres, and 100,000 address ranges
    Callers,
    /// 1, 16 and 1,000 connections, and mutual TLS
    Connections,
    /// A Redis Cluster of three, and a limit for all callers on it
    Cluster,
    /// Through real Envoy (`tests/run --install` fetches it)
    Envoy,
    /// An axum server with and without the Rust layer
    Layer,
    /// Through nginx, Caddy and Traefik (`tests/run --all --install` fetches them)
    Proxies,
    /// Through Spring Cloud Gateway, beside its own Redis limiter (needs Java, Maven and Envoy)
    Spring,
    /// Memory, idle CPU, time to ready, Redis bytes a bucket
    Footprint,
    /// What it costs Redis that 100 replicas see each other, watched and not
    Fleet,
    /// 10 and 5 million keys, 1 KB values, 32 descriptors
    Sizes,
    /// What top callers and unmatched shapes cost
    Bookkeeping,
    /// What `--events postgres` costs, with all calls allowed and in floods of denials
    Events,
    /// `apply`, and the console's requests, with 100,000 rules in Postgres; import and export of as many callers
    Admin,
    /// `rategate replay` of two million lines in each format
    Replay,
    /// All of the above
    All,
}

fn seconds(text: &str) -> Result<Duration> {
    let length = Duration::try_from_secs_f64(text.parse()?)?;
    ensure!(!length.is_zero(), "a round must take some time");
    Ok(length)
}

#[derive(Clone)]
pub struct Peer {
    pub name: String,
    pub addr: SocketAddr,
    pub pid: Option<u32>,
    pub redis: Option<SocketAddr>,
    pub replica: Option<SocketAddr>,
    pub is_gubernator: bool,
}

impl FromStr for Peer {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (mut name, mut addr, mut pid, mut redis) = ("peer", None, None, None);
        let (mut replica, mut is_gubernator) = (None, false);
        for field in text.split(',') {
            match field.split_once('=') {
                Some(("name", value)) => name = value,
                Some(("addr", value)) => addr = Some(loopback(value)?),
                Some(("pid", value)) => pid = Some(value.parse()?),
                Some(("redis", value)) => redis = Some(loopback(value)?),
                Some(("replica", value)) => replica = Some(loopback(value)?),
                Some(("api", "gubernator")) => is_gubernator = true,
                _ => {
                    bail!("{field:?} is not name=, addr=, pid=, redis=, replica= or api=gubernator")
                }
            }
        }
        Ok(Self {
            name: name.into(),
            addr: addr.context("addr= is missing")?,
            pid,
            redis,
            replica,
            is_gubernator,
        })
    }
}

/// Figures taken across a network could not be set beside ours.
fn loopback(text: &str) -> Result<SocketAddr> {
    let addr: SocketAddr = text.parse()?;
    ensure!(addr.ip().is_loopback(), "{addr} is not a loopback address");
    Ok(addr)
}
