//! The variables that have no effect here, and the line that each gets at start.

use super::values::{switch, text};

/// The starts of the names of variables that change no decision, and why they do nothing here.
const IGNORED: [(&[&str], &str); 10] = [
    (
        &[
            "USE_STATSD",
            "USE_DOG_STATSD",
            "DOG_STATSD_",
            "STATSD_HOST",
            "STATSD_PORT",
            "EXTRA_TAGS",
            "STATS_FLUSH_",
            "DISABLE_STATS",
        ],
        "metrics go to Prometheus alone; set USE_PROMETHEUS=true",
    ),
    (
        &["PROMETHEUS_MAPPER_YAML", "PROMETHEUS_RESPONSE_TIME_"],
        "the series have that service's default names and units",
    ),
    (
        &[
            "MEMCACHE_HOST_",
            "MEMCACHE_SRV",
            "MEMCACHE_TLS",
            "MEMCACHE_MAX_",
        ],
        "buckets are in Redis",
    ),
    (&["REDIS_AWS_IAM_"], "no token is fetched from AWS"),
    (
        &["REDIS_PERSECOND"],
        "all buckets are in the Redis of REDIS_URL",
    ),
    (
        &[
            "REDIS_POOL_",
            "REDIS_PIPELINE_",
            "REDIS_CLUSTER_PIPELINE_",
            "REDIS_STARTUP_INITIAL_",
            "REDIS_STARTUP_MAX_INTERVAL",
            "REDIS_CLOSE_",
        ],
        "each worker keeps one connection, batches its calls and reconnects by itself",
    ),
    (&["EXPIRATION_JITTER_"], "keys expire with their window"),
    (
        &["STOP_CACHE_KEY_INCREMENT_"],
        "a denied call never consumes anything, unless it states a cost",
    ),
    (
        &["XDS_CLIENT_", "CONFIG_GRPC_XDS_SERVER_CONNECT_"],
        "xDS reconnects after 0.2 to 10 s, and takes 64 MiB a response",
    ),
    (
        &["GRPC_MAX_CONNECTION_AGE_GRACE"],
        "calls on a retired connection get 10 s",
    ),
];

/// Ignored variables for which even `0` or `false` asks for something that we do not do.
const IGNORED_WHEN_OFF: [&str; 3] = [
    "XDS_CLIENT_BACKOFF_JITTER",
    "XDS_CLIENT_BACKOFF_RANDOM_FACTOR",
    "GRPC_MAX_CONNECTION_AGE_GRACE",
];

/// Names only: some of the values are passwords.
pub(super) fn notices() -> Vec<String> {
    let names = std::env::vars_os().filter_map(|(name, _)| name.into_string().ok());
    let in_use = names.filter(|name| match IGNORED_WHEN_OFF.contains(&name.as_str()) {
        true => text(name).is_some(),
        false => switch(name).unwrap_or(true),
    });
    let notice = |name: String| {
        let covers =
            |(starts, _): &&(&[&str], _)| starts.iter().any(|start| name.starts_with(start));
        IGNORED
            .iter()
            .find(covers)
            .map(|(_, why)| format!("{name} is ignored: {why}"))
    };
    let mut notices: Vec<_> = in_use.filter_map(notice).collect();
    // That service sends to statsd unless it is told otherwise.
    let is_on = |variable| switch(variable).unwrap_or(true);
    if text("USE_STATSD").is_none() && !is_on("USE_PROMETHEUS") && !is_on("DISABLE_STATS") {
        notices.push("nothing goes to statsd; for metrics, set USE_PROMETHEUS=true".into());
    }
    notices
}
