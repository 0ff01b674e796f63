//! `rategate serve`: wires the parts together, runs them, and shuts them down.
//!
//! The main thread accepts connections, follows the rule sources and serves metrics. Decisions run
//! on the workers, which that slower work therefore never holds up.

mod admin;
mod connection;
mod listener;
mod logging;
mod monitoring;
mod settings;
mod tls;
mod worker;

use std::sync::Arc;

use anyhow::Context;
use tokio::signal::unix::{Signal, SignalKind, signal};

use self::connection::Connections;
use self::listener::Listener;
use self::monitoring::{Monitoring, Readiness};
pub use self::settings::{Secret, Settings, parse_duration, read_file};
use self::worker::{Port, Workers};
use crate::limiter::{Ledger, Shared};
use crate::source::files::Files;
use crate::source::{Catalog, postgres};
use crate::store::{Clock, MemoryStore, redis};

/// Serves until SIGTERM or SIGINT.
pub fn run(settings: &Settings) -> anyhow::Result<()> {
    logging::init(settings.log_format, settings.log_level);
    // A thread that died would leave its connections unanswered while the probes pass.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::abort();
    }));

    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let served = runtime.block_on(serve(settings));
    runtime.shutdown_background();
    served
}

async fn serve(settings: &Settings) -> anyhow::Result<()> {
    let mut signals = Signals::new()?;
    let shared = Arc::new(Shared {
        policy: settings.policy(),
        catalog: Arc::default(),
        memory: MemoryStore::new(settings.max_local_buckets.get(), Clock::Real),
        ledger: Ledger::default(),
    });
    let redis = settings.redis()?.map(Arc::new);
    let readiness = Readiness::new().await;
    let connections = Connections::new(settings);
    let monitoring = Monitoring::start(shared.clone(), connections.clone(), readiness.clone())?;
    let tls = settings.tls.decision_ports()?;

    let grpc = Listener::bind("--grpc-addr", &settings.grpc_addr).await?;
    let metrics = Listener::bind("--metrics-addr", &settings.metrics_addr).await?;
    let http = match &settings.http_addr {
        Some(address) => Some(Listener::bind("--http-addr", address).await?),
        None => None,
    };
    let admin = settings.admin.open().await?;

    let remote_rules = start_sources(settings, &shared.catalog)?;
    if let Some(redis) = &redis {
        redis::check_access(redis)
            .await
            .context(redis.address.to_string())?;
    }
    let catalog = shared.catalog.clone();
    let mut bad_start = tokio::spawn(async move { catalog.keep_current().await });
    // Files load at once. Only a source that may be away is worth serving UNAVAILABLE for.
    if !remote_rules {
        tokio::select! {
            () = shared.catalog.loaded() => {}
            bad_start = &mut bad_start => return Err(bad_start?.into()),
        }
    }
    announce(
        &grpc,
        http.as_ref(),
        &metrics,
        &shared.catalog,
        redis.as_deref(),
    );

    let workers = Workers::start(settings, &shared, redis.as_ref(), &readiness, &connections)?;
    workers.serve(grpc, Port::Grpc, tls.clone());
    if let Some(http) = http {
        workers.serve(http, Port::Http, tls);
    }
    // With a cap of their own, probes get through when the decision ports are full.
    Connections::new(settings).serve_here(metrics, monitoring.router(), None);
    if let Some(admin) = admin {
        admin.serve(&Connections::new(settings));
    }

    let become_ready = async {
        shared.catalog.loaded().await;
        readiness.set(true).await;
        std::future::pending().await
    };
    let stop = tokio::select! {
        stop = signals.next() => stop,
        bad_start = bad_start => return Err(bad_start?.into()),
        never = become_ready => never,
    };

    readiness.set(false).await;
    if stop == Stop::Drain {
        tracing::info!("not ready any more; stopping in {:?}", settings.drain_delay);
        let _ = tokio::time::timeout(settings.drain_delay, signals.next()).await;
    }
    connections.close().await;
    tracing::info!("stopped");
    Ok(())
}

/// Says whether any source is reached over the network.
fn start_sources(settings: &Settings, catalog: &Arc<Catalog>) -> anyhow::Result<bool> {
    let interval = settings.refresh_interval;
    if let Some(path) = &settings.rules {
        let files = Files::open(path)?;
        tokio::spawn(files.watch(catalog.add_source(path.display().to_string()), interval));
    }
    let Some(database) = settings.database()? else {
        return Ok(false);
    };
    let feed = catalog.add_source(database.to_string());
    tokio::spawn(postgres::watch(database, feed, interval));
    Ok(true)
}

fn announce(
    grpc: &Listener,
    http: Option<&Listener>,
    metrics: &Listener,
    catalog: &Catalog,
    redis: Option<&redis::RedisSettings>,
) {
    let version = env!("CARGO_PKG_VERSION");
    let http = http
        .map(|http| format!(", HTTP on {http}"))
        .unwrap_or_default();
    let sources: Vec<_> = catalog.sources().into_iter().map(|s| s.name).collect();
    let rules = match sources.is_empty() {
        true => "no rules (see --rules and --database-url), so the default limit applies".into(),
        false => format!("rules from {}", sources.join(" and ")),
    };
    let buckets = match redis {
        Some(redis) => redis.address.to_string(),
        None => "this process's memory (see --redis-url to share them)".into(),
    };
    tracing::info!(
        "rategate {version}: gRPC on {grpc}{http}, metrics on {metrics}; {rules}; buckets in {buckets}"
    );
    let program = std::env::args_os().next().unwrap_or_default();
    tracing::info!(
        "try: {} check orders alice --addr {grpc}",
        program.display()
    );
}

struct Signals {
    terminate: Signal,
    interrupt: Signal,
}

#[derive(PartialEq)]
enum Stop {
    /// Load balancers need time to learn that this replica is going.
    Drain,
    /// Someone at a terminal does not want to wait.
    Now,
}

impl Signals {
    fn new() -> std::io::Result<Self> {
        Ok(Self {
            terminate: signal(SignalKind::terminate())?,
            interrupt: signal(SignalKind::interrupt())?,
        })
    }

    async fn next(&mut self) -> Stop {
        tokio::select! {
            _ = self.terminate.recv() => Stop::Drain,
            _ = self.interrupt.recv() => Stop::Now,
        }
    }
}
