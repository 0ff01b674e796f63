//! The flags of `rategate serve`, each with its variable.

mod admin;
mod answers;
mod auth;
mod buckets;
mod events;
mod rules;
mod tls;
mod values;
mod xds;

use std::time::Duration;

use clap::Args;
use tracing::level_filters::LevelFilter;

pub use self::admin::{AdminAccess, AdminSettings};
use self::answers::AnswerSettings;
use self::auth::AuthSettings;
use self::buckets::BucketSettings;
use self::events::EventSettings;
use self::rules::RuleSettings;
pub use self::rules::{DatabaseSettings, FormatSettings};
use self::tls::TlsSettings;
use self::values::positive_duration;
pub use self::values::{Secret, client_endpoint, key_and_value, parse_duration};
use self::xds::XdsSettings;
use super::logging::LogFormat;
use crate::net::{Address, Connections, OptionalAddress};

#[derive(Args, Clone, Debug)]
#[command(about = None, long_about = None)]
pub struct Settings {
    #[command(flatten)]
    pub ports: PortSettings,
    #[command(flatten)]
    pub rules: RuleSettings,
    #[command(flatten)]
    pub buckets: BucketSettings,
    #[command(flatten)]
    pub answers: AnswerSettings,
    #[command(flatten)]
    pub auth: AuthSettings,
    #[command(flatten)]
    pub events: EventSettings,
    #[command(flatten)]
    pub format: FormatSettings,
    #[command(flatten)]
    pub xds: XdsSettings,
    #[command(flatten)]
    pub tls: TlsSettings,
    #[command(flatten)]
    pub admin: AdminSettings,
    #[command(flatten)]
    pub process: ProcessSettings,
}

#[derive(Args, Clone, Debug)]
#[command(next_help_heading = "Ports", about = None, long_about = None)]
pub struct PortSettings {
    /// Both gRPC APIs, health and reflection; unix:PATH for a sidecar
    #[arg(long, env = "RATEGATE_GRPC_ADDR", value_name = "ADDR")]
    #[arg(
        default_value = "127.0.0.1:8081",
        default_value_if("listen_all", "true", "[::]:8081")
    )]
    pub grpc_addr: Address,

    /// Decisions over HTTP: /v1/check and /json, and /v1/auth for proxies
    #[arg(long, env = "RATEGATE_HTTP_ADDR", value_name = "ADDR")]
    #[arg(default_value = "off")]
    pub http_addr: OptionalAddress,

    /// /metrics, /healthz and /readyz
    #[arg(long, env = "RATEGATE_METRICS_ADDR", value_name = "ADDR")]
    #[arg(
        default_value = "127.0.0.1:9464",
        default_value_if("listen_all", "true", "[::]:9464")
    )]
    pub metrics_addr: OptionalAddress,

    /// Have the gRPC and metrics ports default to every address, as in a container
    #[arg(long, env = "RATEGATE_LISTEN_ALL")]
    listen_all: bool,
}

#[derive(Args, Clone, Debug)]
#[command(next_help_heading = "Process", about = None, long_about = None)]
pub struct ProcessSettings {
    /// Decision threads [default: the CPUs that the process may use]
    #[arg(long, env = "RATEGATE_WORKERS", value_name = "N")]
    #[arg(value_parser = clap::value_parser!(u16).range(1..=1024))]
    pub workers: Option<u16>,

    /// The most connections to the decision ports; further ones are closed at once
    #[arg(long, env = "RATEGATE_MAX_CONNECTIONS", value_name = "N")]
    #[arg(default_value = "10000", value_parser = clap::value_parser!(u32).range(1..))]
    pub max_connections: u32,

    /// Retire a connection gracefully at about this age, so that new replicas get traffic
    #[arg(long, env = "RATEGATE_MAX_CONNECTION_AGE", value_name = "TIME")]
    #[arg(default_value = "10m", value_parser = positive_duration)]
    pub max_connection_age: Duration,

    /// After SIGTERM, go on serving this long while reporting not ready
    #[arg(long, env = "RATEGATE_DRAIN_DELAY", value_name = "TIME")]
    #[arg(default_value = "5s", value_parser = parse_duration)]
    pub drain_delay: Duration,

    /// off, error, warn, info, debug or trace
    #[arg(long, env = "RATEGATE_LOG_LEVEL", value_name = "LEVEL")]
    #[arg(default_value = "info")]
    pub log_level: LevelFilter,

    /// How log lines are written to standard error
    #[arg(long, env = "RATEGATE_LOG_FORMAT", value_name = "FORMAT")]
    #[arg(default_value = "text", ignore_case = true)]
    pub log_format: LogFormat,
}

impl ProcessSettings {
    /// A new set, with a cap of its own.
    pub fn connections(&self) -> Connections {
        Connections::new(self.max_connections, self.max_connection_age)
    }
}
