//! `rategate serve`: wires the parts together, runs them, and shuts them down.
//!
//! The main thread accepts connections and serves metrics. Decisions run on the workers, and the
//! rule sources, the admin port and the heartbeat each on a thread of lower priority.

mod admin;
mod fleet;
mod logging;
mod monitoring;
mod parts;
mod profile;
mod settings;
mod signals;
mod threads;
mod token_file;
mod worker;

use std::time::Duration;

use anyhow::Context;
use tokio::runtime::Handle;

use self::fleet::Membership;
use self::monitoring::Monitoring;
use self::parts::Server;
pub use self::settings::{
    DatabaseSettings, FormatSettings, Secret, Settings, client_endpoint, key_and_value,
    parse_duration,
};
use self::signals::{Signals, Stop};
pub use self::token_file::TokenFile;
use self::worker::{Port, Workers};
use crate::compat::{DropIn, xds};
use crate::net::Listener;
use crate::source::files::Files;
use crate::source::postgres;
use crate::stats::events::Recording;
use crate::store::redis;

const REDIS_WAIT_PAUSE: Duration = Duration::from_millis(200);

/// Serves until SIGTERM or SIGINT. With `drop_in`, it does so as envoyproxy/ratelimit would.
pub fn run(settings: Settings, drop_in: Option<DropIn>) -> anyhow::Result<()> {
    logging::init(settings.process.log_format, settings.process.log_level);
    threads::abort_on_panic();

    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let served = runtime.block_on(async { Server::new(settings, drop_in).await?.serve().await });
    runtime.shutdown_background();
    served
}

impl Server {
    async fn serve(self) -> anyhow::Result<()> {
        let mut signals = Signals::new(self.profile.stops_on_hangup)?;
        let monitoring = Monitoring::start(&self)?;
        let events = self.record_events()?;
        let sources = threads::for_slow_work("sources")?;
        let remote_rules = self.start_sources(&sources)?;
        let catalog = self.shared.catalog.clone();
        let bad_start = sources.spawn(async move { catalog.keep_current().await });

        let membership = Membership::default();
        let mut _token_file = None;
        let running = async {
            self.wait_to_open(remote_rules).await?;
            _token_file = self.open_ports(monitoring, &membership).await?;
            if self.readiness.awaits_redis() {
                self.wait_for_redis().await?;
                self.readiness.set_awaits_redis(false);
            }
            self.shared.catalog.loaded().await;
            self.readiness.become_ready().await;
            std::future::pending().await
        };
        let stop = tokio::select! {
            stop = signals.next() => stop,
            bad_start = bad_start => return Err(bad_start?.into()),
            failed = running => return failed,
        };

        let (was_ready, delay) = (self.readiness.is_ready(), self.settings.process.drain_delay);
        self.readiness.drain().await;
        if was_ready && stop == Stop::Drain {
            tracing::info!("not ready any more; stopping in {delay:?}");
            let _ = tokio::time::timeout(delay, signals.next()).await;
        }
        tokio::join!(self.connections.close(), self.probed_connections.close());
        tokio::join!(self.leases.return_all(), membership.leave());
        if let Some(events) = events {
            events.flush().await;
        }
        if let Some(traces) = self.traces {
            traces.flush().await;
        }
        tracing::info!("stopped");
        Ok(())
    }

    fn record_events(&self) -> anyhow::Result<Option<Recording>> {
        let Some(events) = self.events.clone() else {
            return Ok(None);
        };
        let sink_thread = threads::for_slow_work("events")?;
        Ok(Some(events.record(self.limiter()?, &sink_thread)))
    }

    /// Says whether any source is reached over the network.
    fn start_sources(&self, thread: &Handle) -> anyhow::Result<bool> {
        let (catalog, interval) = (&self.shared.catalog, self.settings.rules.refresh_interval);
        if let Some(path) = &self.settings.rules.files {
            let files = Files::open(path, self.profile.file_format.clone())?;
            thread.spawn(files.watch(catalog.add_source(path.display().to_string()), interval));
        }
        if let Some(database) = self.database.clone() {
            thread.spawn(postgres::watch(database, catalog, interval));
        }
        let (xds_server, options) = (
            self.settings.xds.xds_server.as_ref(),
            self.settings.format.options(),
        );
        if let Some((xds, server)) = self.settings.xds.read(options)?.zip(xds_server) {
            thread.spawn(xds::watch(
                xds,
                catalog.add_source(format!("xDS at {server}")),
                interval,
            ));
        }
        Ok(self.database.is_some() || xds_server.is_some())
    }

    async fn wait_to_open(&self, remote_rules: bool) -> anyhow::Result<()> {
        let must_decide = self.profile.opens_when_ready;
        if must_decide {
            self.wait_for_redis().await?;
        } else if !self.reaches_redis().await? && self.profile.redis_patience.is_some() {
            self.readiness.set_awaits_redis(true);
        }
        // Files load at once, so they are always waited for. A remote source may be away for long,
        // and meanwhile the ports answer UNAVAILABLE.
        if must_decide || !remote_rules {
            self.shared.catalog.loaded().await;
        }
        Ok(())
    }

    /// Fails if Redis refuses us, which waiting would not cure.
    async fn reaches_redis(&self) -> anyhow::Result<bool> {
        let Some(redis) = &self.redis else {
            return Ok(true);
        };
        let reached = redis::check_access(redis).await;
        reached.context(redis.address.to_string())
    }

    async fn wait_for_redis(&self) -> anyhow::Result<()> {
        let (Some(redis), Some(patience)) = (&self.redis, self.profile.redis_patience) else {
            return Ok(());
        };
        let reached = async {
            // Workers that are already running reconnect at their own pace.
            while !(self.reaches_redis().await? && redis.health.is_up()) {
                tokio::time::sleep(REDIS_WAIT_PAUSE).await;
            }
            Ok(())
        };
        let reached = tokio::time::timeout(patience, reached).await.ok();
        reached.with_context(|| format!("{} was not reached within {patience:?}", redis.address))?
    }

    async fn open_ports(
        &self,
        monitoring: axum::Router,
        membership: &Membership,
    ) -> anyhow::Result<Option<TokenFile>> {
        let Settings {
            ports,
            tls,
            process,
            ..
        } = &self.settings;
        let tls = tls.decision_ports()?;
        let workers = Workers::start(self)?;
        let grpc = Listener::bind("--grpc-addr", &ports.grpc_addr).await?;
        let http = ports.http_addr.bind("--http-addr").await?;
        let metrics = ports.metrics_addr.bind("--metrics-addr").await?;
        let admin = admin::open(self).await?;
        self.announce(&grpc, [("HTTP", &http), ("metrics", &metrics)]);

        workers.serve(grpc, Port::Grpc, tls.clone(), &self.connections);
        match (http, &self.profile.http_probes) {
            (Some(http), None) => workers.serve(http, Port::Http, tls, &self.connections),
            (Some(http), Some(_)) => {
                workers.serve(http, Port::Http, None, &self.probed_connections)
            }
            (None, _) => {}
        }
        // With a cap of their own, probes get through when the decision ports are full.
        if let Some(metrics) = metrics {
            process.connections().serve_here(metrics, monitoring, None);
        }
        let local = membership.join(self)?;
        admin.map_or(Ok(None), |admin| admin.serve(self, local))
    }

    fn announce(&self, grpc: &Listener, others: [(&str, &Option<Listener>); 2]) {
        let version = env!("CARGO_PKG_VERSION");
        let others = others
            .iter()
            .filter_map(|(name, port)| Some(format!(", {name} on {}", port.as_ref()?)));
        let others: String = others.collect();
        let sources: Vec<_> = self
            .shared
            .catalog
            .sources()
            .into_iter()
            .map(|s| s.name)
            .collect();
        let rules = match sources.is_empty() {
            true => {
                "no rules (see --rules and --database-url), so the default limit applies".into()
            }
            false => format!("rules from {}", sources.join(" and ")),
        };
        let buckets = match &self.redis {
            Some(redis) => redis.address.to_string(),
            None => "this process's memory (see --redis-url to share them)".into(),
        };
        tracing::info!("rategate {version}: gRPC on {grpc}{others}; {rules}; buckets in {buckets}");
        if self.profile.suggests_a_call {
            let program = std::env::args_os().next().unwrap_or_default();
            tracing::info!(
                "try: {} check orders alice --addr {grpc}",
                program.display()
            );
        }
    }
}
