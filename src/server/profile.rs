//! All that differs between `rategate serve` and `rategate ratelimit`, besides the flags' defaults.
//! The rest of the wiring reads these as ordinary settings.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;

use super::settings::Settings;
use crate::api::Readiness;
use crate::compat::{self, DropIn, EitherFormat};
use crate::source::Catalog;
use crate::source::yaml::FileFormat;
use crate::stats::{Collector, TraceSettings};
use crate::store::redis::RedisSettings;

pub(super) struct Profile {
    pub file_format: Arc<dyn FileFormat>,
    /// A further collector, beside the service's own stats.
    pub collector: Arc<dyn Collector>,
    pub traces: Option<TraceSettings>,
    /// Whether a limit that a caller brings counts in a domain that has no rules.
    pub limits_unknown_domains: bool,
    /// Whether Envoy's dynamic metadata names the rules that deny.
    pub names_rules_to_envoy: bool,
    /// The ports open only once the rules have loaded and Redis has been reached. That is for
    /// platforms without probes, where an open port has to mean that calls can be decided.
    pub opens_when_ready: bool,
    /// How long to wait for Redis at start, before exiting. With this, the replica is not healthy
    /// until it has reached Redis, so that a rollout does not put it in the place of one that works.
    pub redis_patience: Option<Duration>,
    /// Listening for SIGHUP undoes `nohup`.
    pub stops_on_hangup: bool,
    /// Whether the log suggests a first command to try.
    pub suggests_a_call: bool,
    /// A second path for `/metrics`.
    pub metrics_path: Option<String>,
    /// Probes on the HTTP port. With them that port is plain text and has a connection cap of its
    /// own, so that they get through.
    pub http_probes: Option<Router>,
    /// Routes on the admin port that need no token. With them that port is always open.
    pub open_admin_routes: Option<Router>,
}

impl Profile {
    pub fn new(
        drop_in: Option<DropIn>,
        settings: &Settings,
        catalog: &Arc<Catalog>,
        redis: Option<Arc<RedisSettings>>,
        readiness: &Readiness,
    ) -> anyhow::Result<Self> {
        let (options, as_ratelimit) = (settings.format.options(), drop_in.is_some());
        let near_limit_ratio = settings.answers.near_limit_ratio;
        let format = EitherFormat {
            options,
            as_ratelimit,
        };
        // That service's search does not hold for a folder that `--rules` puts in its place.
        let search = drop_in.as_ref().and_then(|drop_in| drop_in.search.clone());
        let search = search.filter(|search| Some(&search.folder) == settings.rules.files.as_ref());
        let file_format: Arc<dyn FileFormat> = match search {
            Some(search) => Arc::new(search.with_format(format)),
            None => Arc::new(format),
        };
        let collector = Arc::new(compat::Metrics::new(
            catalog.clone(),
            near_limit_ratio,
            drop_in.as_ref(),
        ));
        Ok(match drop_in {
            None => Self {
                file_format,
                collector,
                traces: TraceSettings::from_env()?,
                limits_unknown_domains: true,
                names_rules_to_envoy: true,
                opens_when_ready: false,
                redis_patience: None,
                stops_on_hangup: false,
                suggests_a_call: true,
                metrics_path: None,
                http_probes: None,
                open_admin_routes: None,
            },
            Some(drop_in) => {
                drop_in.log_notices();
                Self {
                    file_format,
                    collector,
                    http_probes: Some(drop_in.healthcheck(
                        readiness.clone(),
                        catalog.clone(),
                        redis,
                    )),
                    open_admin_routes: Some(compat::debug_routes(catalog.clone())),
                    traces: drop_in.traces,
                    limits_unknown_domains: false,
                    names_rules_to_envoy: false,
                    opens_when_ready: !drop_in.start_at_once,
                    redis_patience: Some(drop_in.redis_patience.unwrap_or(Duration::MAX)),
                    stops_on_hangup: true,
                    suggests_a_call: false,
                    metrics_path: drop_in.metrics_path,
                }
            }
        })
    }
}
