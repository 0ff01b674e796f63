//! The metrics port: `/metrics`, `/healthz` and `/readyz`.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::State;
use axum::http::{StatusCode, Uri, header};
use axum::response::IntoResponse;
use axum::routing::get;
use metrics::{counter, describe_counter, describe_gauge, describe_histogram, gauge};
use metrics_exporter_prometheus::{Matcher, PrometheusBuilder, PrometheusHandle};

use super::parts::Server;
use crate::api::Readiness;
use crate::engine::CallBound;
use crate::limiter::Shared;
use crate::net::Connections;
use crate::store::redis::{RedisSettings, watch_evictions};

/// 0.02 is Envoy's default timeout.
const SECONDS: [f64; 13] = [
    0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.015, 0.02, 0.05, 0.1, 0.25, 1.0,
];
const BATCH_SIZES: [f64; 8] = [1.0, 2.0, 4.0, 8.0, 16.0, 32.0, 128.0, 512.0];
const COLLECT_INTERVAL: Duration = Duration::from_millis(250);

pub(super) struct Monitoring {
    prometheus: PrometheusHandle,
    process: metrics_process::Collector,
    shared: Arc<Shared>,
    redis: Option<Arc<RedisSettings>>,
    connections: Connections,
    readiness: Readiness,
}

impl Monitoring {
    /// Installs the process's metrics recorder, and gives the port's routes.
    pub fn start(server: &Server) -> anyhow::Result<Router> {
        let prometheus = PrometheusBuilder::new()
            .set_buckets(&SECONDS)?
            .set_buckets_for_metric(Matcher::Suffix("batch_size".into()), &BATCH_SIZES)?
            .install_recorder()?;
        let process = metrics_process::Collector::default();
        process.describe();
        describe();
        let monitoring = Arc::new(Self {
            prometheus,
            process,
            shared: server.shared.clone(),
            redis: server.redis.clone(),
            connections: server.connections.clone(),
            readiness: server.readiness.clone(),
        });
        tokio::spawn(monitoring.clone().keep_collecting());
        if let Some(redis) = &server.redis {
            tokio::spawn(watch_evictions(redis.clone()));
        }

        let path = server.profile.metrics_path.clone();
        // Compared, not routed: the router would read the setting as a pattern.
        let elsewhere = async move |uri: Uri, monitoring| match path.as_deref() == Some(uri.path())
        {
            true => Ok(scrape(monitoring).await),
            false => Err(StatusCode::NOT_FOUND),
        };
        let router = Router::new()
            .route("/metrics", get(scrape))
            .route("/healthz", get("ok\n"))
            .route("/readyz", get(readyz))
            .fallback(elsewhere);
        Ok(router.with_state(monitoring))
    }

    /// Without this, samples would pile up between scrapes.
    async fn keep_collecting(self: Arc<Self>) {
        loop {
            tokio::time::sleep(COLLECT_INTERVAL).await;
            self.collect();
            self.prometheus.run_upkeep();
        }
    }

    fn collect(&self) {
        self.shared
            .collectors
            .iter()
            .for_each(|collector| collector.collect());
    }
}

async fn scrape(State(monitoring): State<Arc<Monitoring>>) -> impl IntoResponse {
    let shared = &monitoring.shared;
    monitoring.collect();
    shared.catalog.update_metrics();
    monitoring.process.collect();
    if let Some(redis) = &monitoring.redis {
        gauge!("rategate_redis_up").set(u8::from(redis.health.is_well()));
    }
    gauge!("rategate_local_buckets").set(shared.memory.held() as f64);
    gauge!("rategate_connections").set(monitoring.connections.open() as f64);
    let content_type = [(
        header::CONTENT_TYPE,
        "text/plain; version=0.0.4; charset=utf-8",
    )];
    let mut page = monitoring.prometheus.render();
    for collector in &shared.collectors {
        collector.write_series(&mut page);
    }
    (content_type, page)
}

async fn readyz(State(monitoring): State<Arc<Monitoring>>) -> (StatusCode, &'static str) {
    match monitoring.readiness.is_ready() {
        true => (StatusCode::OK, "ok\n"),
        false => (
            StatusCode::SERVICE_UNAVAILABLE,
            "loading rules or callers, or shutting down\n",
        ),
    }
}

fn describe() {
    let counters = [
        ("rategate_calls_total", "Calls, by result"),
        ("rategate_degraded_total", "Calls decided without Redis"),
        (
            "rategate_events_total",
            "Events that were written or dropped, repeats included",
        ),
        (
            "rategate_event_sink_errors_total",
            "Failed attempts to write or prune events",
        ),
        ("rategate_holds_total", "Holds, by what happened to them"),
        (
            "rategate_local_decisions_total",
            "Calls that a lease or a remembered denial decided, with no round trip",
        ),
        (
            "rategate_unmatched_total",
            "Descriptors that no limit applied to",
        ),
        (
            "rategate_overload_total",
            "Calls or connections turned away, by the bound that was hit",
        ),
        (
            "rategate_redis_errors_total",
            "Failed batches and connection attempts",
        ),
        (
            "rategate_redis_evicted_keys_total",
            "Keys that Redis dropped to make room",
        ),
        (
            "rategate_local_evictions_total",
            "Buckets in use that were dropped from memory",
        ),
        (
            "rategate_rules_refresh_errors_total",
            "Failed attempts to read a rule source",
        ),
    ];
    let gauges = [
        (
            "rategate_build_info",
            "Always 1, with the version as a label",
        ),
        (
            "rategate_connections",
            "Open connections to the decision ports",
        ),
        (
            "rategate_redis_up",
            "0 while Redis cannot be reached, or has failed a call in the last 5 s",
        ),
        ("rategate_local_buckets", "Buckets in this process's memory"),
        ("rategate_callers_loaded", "Valid callers, expired or not"),
        (
            "rategate_callers_rejected",
            "Callers in Postgres that are invalid now",
        ),
        ("rategate_rules_loaded", "Active rules"),
        (
            "rategate_rules_rejected",
            "Rules and files that are invalid now",
        ),
        (
            "rategate_rules_refreshed_timestamp_seconds",
            "When the stalest source was last read",
        ),
    ];
    let histograms = [
        (
            "rategate_decision_duration_seconds",
            "From a decoded call to its decision",
        ),
        (
            "rategate_redis_duration_seconds",
            "The round trip of one batch",
        ),
        ("rategate_redis_batch_size", "Calls in one batch"),
    ];
    for (name, help) in counters {
        describe_counter!(name, help);
    }
    for (name, help) in gauges {
        describe_gauge!(name, help);
    }
    for (name, help) in histograms {
        describe_histogram!(name, help);
    }

    gauge!("rategate_build_info", "version" => env!("CARGO_PKG_VERSION")).set(1);
    // A series that starts at 0 lets `rate()` see its first event.
    for bound in [CallBound::Matching, CallBound::Charges] {
        counter!("rategate_overload_total", "bound" => bound.label()).absolute(0);
    }
    counter!("rategate_overload_total", "bound" => "connections").absolute(0);
    counter!("rategate_overload_total", "bound" => "deadline").absolute(0);
    counter!("rategate_overload_total", "bound" => "settlements").absolute(0);
    counter!("rategate_overload_total", "bound" => "write_timeout").absolute(0);
    counter!("rategate_overload_total", "bound" => "redis_queue").absolute(0);
    counter!("rategate_overload_total", "bound" => "memory").absolute(0);
    counter!("rategate_redis_errors_total").absolute(0);
    counter!("rategate_local_evictions_total").absolute(0);
    counter!("rategate_rules_refresh_errors_total").absolute(0);
}
