//! The flags of `rategate serve`, each with its variable.

use std::error::Error;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;
use clap::{Args, ValueEnum};
use redis::{ClientTlsConfig, TlsCertificates};
use tracing::level_filters::LevelFilter;

use super::admin::AdminSettings;
use super::listener::Address;
use super::logging::LogFormat;
use super::tls::TlsSettings;
use crate::api::{HeaderSet, Headers, SpringNames};
use crate::limiter::{Policy, parse_limit};
use crate::rules::{Effect, FailurePolicy};
use crate::source::postgres::Database;
use crate::store::Clock;
use crate::store::redis::{Health, RedisAddress, RedisSettings};

type ParseError = Box<dyn Error + Send + Sync>;

#[derive(Args, Clone, Debug)]
#[command(about = None, long_about = None)]
pub struct Settings {
    /// Both gRPC APIs, health and reflection; unix:PATH for a sidecar
    #[arg(
        help_heading = "Ports",
        long,
        env = "RATEGATE_GRPC_ADDR",
        value_name = "ADDR"
    )]
    #[arg(default_value = "127.0.0.1:8081")]
    pub grpc_addr: Address,

    /// Decisions over HTTP: POST /v1/check and POST /json [default: off]
    #[arg(
        help_heading = "Ports",
        long,
        env = "RATEGATE_HTTP_ADDR",
        value_name = "ADDR"
    )]
    pub http_addr: Option<Address>,

    /// /metrics, /healthz and /readyz
    #[arg(
        help_heading = "Ports",
        long,
        env = "RATEGATE_METRICS_ADDR",
        value_name = "ADDR"
    )]
    #[arg(default_value = "127.0.0.1:9464")]
    pub metrics_addr: Address,

    /// Rules from a YAML file or a folder of them, reloaded on change
    #[arg(
        help_heading = "Rules",
        long,
        env = "RATEGATE_RULES",
        value_name = "PATH"
    )]
    pub rules: Option<PathBuf>,

    /// Rules from Postgres: postgres://USER:PASSWORD@HOST/DATABASE
    #[arg(
        help_heading = "Rules",
        long,
        env = "RATEGATE_DATABASE_URL",
        value_name = "URL"
    )]
    #[arg(hide_env_values = true)]
    pub database_url: Option<Secret>,

    /// A file that holds --database-url
    #[arg(
        help_heading = "Rules",
        long,
        env = "RATEGATE_DATABASE_URL_FILE",
        value_name = "PATH"
    )]
    #[arg(conflicts_with = "database_url")]
    pub database_url_file: Option<PathBuf>,

    /// The timer on which rules are read again
    #[arg(
        help_heading = "Rules",
        long,
        env = "RATEGATE_REFRESH_INTERVAL",
        value_name = "TIME"
    )]
    #[arg(default_value = "5s", value_parser = positive_duration)]
    pub refresh_interval: Duration,

    /// For route/key calls that no rule matches; `off` allows them
    #[arg(
        help_heading = "Rules",
        long,
        env = "RATEGATE_DEFAULT_LIMIT",
        value_name = "LIMIT"
    )]
    #[arg(default_value = "100/1s,burst=1000", value_parser = default_limit)]
    pub default_limit: DefaultLimit,

    /// For a route/key call with an empty key
    #[arg(
        help_heading = "Rules",
        long,
        env = "RATEGATE_ON_EMPTY_KEY",
        value_name = "POLICY"
    )]
    #[arg(default_value = "deny", ignore_case = true)]
    pub on_empty_key: EmptyKey,

    /// Buckets in Redis: redis://, rediss://, unix://, redis+sentinel:// or redis+cluster://
    /// [default: in this process]
    #[arg(
        help_heading = "Buckets",
        long,
        env = "RATEGATE_REDIS_URL",
        value_name = "URL"
    )]
    #[arg(hide_env_values = true)]
    pub redis_url: Option<Secret>,

    /// A file that holds --redis-url
    #[arg(
        help_heading = "Buckets",
        long,
        env = "RATEGATE_REDIS_URL_FILE",
        value_name = "PATH"
    )]
    #[arg(conflicts_with = "redis_url")]
    pub redis_url_file: Option<PathBuf>,

    /// Redis's password, as it is, in place of the URL's
    #[arg(
        help_heading = "Buckets",
        long,
        env = "RATEGATE_REDIS_PASSWORD",
        value_name = "SECRET"
    )]
    #[arg(hide_env_values = true)]
    pub redis_password: Option<Secret>,

    /// A file that holds --redis-password
    #[arg(help_heading = "Buckets", long, env = "RATEGATE_REDIS_PASSWORD_FILE")]
    #[arg(value_name = "PATH", conflicts_with = "redis_password")]
    pub redis_password_file: Option<PathBuf>,

    /// Trust this CA, in place of the system's, for rediss://
    #[arg(
        help_heading = "Buckets",
        long,
        env = "RATEGATE_REDIS_TLS_CA",
        value_name = "PEM"
    )]
    pub redis_tls_ca: Option<PathBuf>,

    /// A client certificate for rediss://
    #[arg(
        help_heading = "Buckets",
        long,
        env = "RATEGATE_REDIS_TLS_CERT",
        value_name = "PEM"
    )]
    #[arg(requires = "redis_tls_key")]
    pub redis_tls_cert: Option<PathBuf>,

    /// The key of --redis-tls-cert
    #[arg(
        help_heading = "Buckets",
        long,
        env = "RATEGATE_REDIS_TLS_KEY",
        value_name = "PEM"
    )]
    #[arg(requires = "redis_tls_cert")]
    pub redis_tls_key: Option<PathBuf>,

    /// Starts every Redis key
    #[arg(
        help_heading = "Buckets",
        long,
        env = "RATEGATE_REDIS_PREFIX",
        value_name = "TEXT"
    )]
    #[arg(default_value = "rg:", value_parser = key_prefix)]
    pub redis_prefix: String,

    /// The longest wait for Redis; a caller's own deadline shortens it
    #[arg(
        help_heading = "Buckets",
        long,
        env = "RATEGATE_REDIS_TIMEOUT",
        value_name = "TIME"
    )]
    #[arg(default_value = "250ms", value_parser = positive_duration)]
    pub redis_timeout: Duration,

    /// When Redis gives no answer: local, allow, deny or error
    #[arg(help_heading = "Buckets", long, env = "RATEGATE_ON_REDIS_FAILURE")]
    #[arg(value_name = "POLICY", default_value = "local")]
    pub on_redis_failure: FailurePolicy,

    /// The most buckets kept in this process; past it the least used are dropped
    #[arg(
        help_heading = "Buckets",
        long,
        env = "RATEGATE_MAX_LOCAL_BUCKETS",
        value_name = "N"
    )]
    #[arg(default_value = "900000")]
    pub max_local_buckets: NonZeroUsize,

    #[command(flatten)]
    pub headers: HeaderSettings,

    #[command(flatten)]
    pub tls: TlsSettings,

    #[command(flatten)]
    pub admin: AdminSettings,

    /// Decision threads [default: the CPUs that the process may use]
    #[arg(
        help_heading = "Process",
        long,
        env = "RATEGATE_WORKERS",
        value_name = "N"
    )]
    #[arg(value_parser = clap::value_parser!(u16).range(1..=1024))]
    pub workers: Option<u16>,

    /// The most connections to the decision ports; further ones are closed at once
    #[arg(
        help_heading = "Process",
        long,
        env = "RATEGATE_MAX_CONNECTIONS",
        value_name = "N"
    )]
    #[arg(default_value = "10000", value_parser = clap::value_parser!(u32).range(1..))]
    pub max_connections: u32,

    /// Retire a connection gracefully at about this age, so that new replicas get traffic
    #[arg(help_heading = "Process", long, env = "RATEGATE_MAX_CONNECTION_AGE")]
    #[arg(value_name = "TIME", default_value = "10m", value_parser = positive_duration)]
    pub max_connection_age: Duration,

    /// After SIGTERM, go on serving this long while reporting not ready
    #[arg(
        help_heading = "Process",
        long,
        env = "RATEGATE_DRAIN_DELAY",
        value_name = "TIME"
    )]
    #[arg(default_value = "5s", value_parser = parse_duration)]
    pub drain_delay: Duration,

    /// off, error, warn, info, debug or trace
    #[arg(
        help_heading = "Process",
        long,
        env = "RATEGATE_LOG_LEVEL",
        value_name = "LEVEL"
    )]
    #[arg(default_value = "info")]
    pub log_level: LevelFilter,

    /// How log lines are written to standard error
    #[arg(
        help_heading = "Process",
        long,
        env = "RATEGATE_LOG_FORMAT",
        value_name = "FORMAT"
    )]
    #[arg(default_value = "text", ignore_case = true)]
    pub log_format: LogFormat,
}

#[derive(Args, Clone, Debug)]
#[command(next_help_heading = "Headers", about = None, long_about = None)]
pub struct HeaderSettings {
    /// The headers in route/key answers
    #[arg(long = "headers", env = "RATEGATE_HEADERS", value_name = "SET")]
    #[arg(default_value = "spring", ignore_case = true)]
    pub for_backends: HeaderSet,

    /// The headers in answers to Envoy, which can write its own
    #[arg(
        long = "envoy-headers",
        env = "RATEGATE_ENVOY_HEADERS",
        value_name = "SET"
    )]
    #[arg(default_value = "none", ignore_case = true)]
    pub for_envoy: HeaderSet,

    /// The name of the header for the tokens left
    #[arg(long, env = "RATEGATE_REMAINING_HEADER", value_name = "NAME")]
    #[arg(default_value = "X-RateLimit-Remaining", value_parser = header_name)]
    pub remaining_header: String,

    /// The name of the header for the tokens added a second
    #[arg(long, env = "RATEGATE_REPLENISH_RATE_HEADER", value_name = "NAME")]
    #[arg(default_value = "X-RateLimit-Replenish-Rate", value_parser = header_name)]
    pub replenish_rate_header: String,

    /// The name of the header for the burst
    #[arg(long, env = "RATEGATE_BURST_CAPACITY_HEADER", value_name = "NAME")]
    #[arg(default_value = "X-RateLimit-Burst-Capacity", value_parser = header_name)]
    pub burst_capacity_header: String,

    /// The name of the header for the call's cost
    #[arg(long, env = "RATEGATE_REQUESTED_TOKENS_HEADER", value_name = "NAME")]
    #[arg(default_value = "X-RateLimit-Requested-Tokens", value_parser = header_name)]
    pub requested_tokens_header: String,
}

#[derive(Clone, Copy, Debug)]
pub struct DefaultLimit(Option<Effect>);

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum EmptyKey {
    Deny,
    Allow,
}

/// Text that must not be shown. Any text parses, because clap repeats a value that does not.
#[derive(Clone)]
pub struct Secret(String);

impl Secret {
    /// The secret given directly, or else the file's content without its last line break.
    pub fn read(direct: Option<&Self>, file: Option<&Path>) -> anyhow::Result<Option<String>> {
        let Some(file) = file else {
            return Ok(direct.map(|secret| secret.0.clone()));
        };
        let text = std::fs::read_to_string(file).with_context(|| cannot_read(file))?;
        Ok(Some(text.trim_end_matches(['\r', '\n']).to_owned()))
    }
}

impl From<String> for Secret {
    fn from(text: String) -> Self {
        Self(text)
    }
}

impl std::fmt::Debug for Secret {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("(secret)")
    }
}

impl Settings {
    pub(super) fn policy(&self) -> Policy {
        let allow_empty_key = self.on_empty_key == EmptyKey::Allow;
        Policy::new(self.on_redis_failure, self.default_limit.0, allow_empty_key)
    }

    pub(super) fn database(&self) -> anyhow::Result<Option<Database>> {
        let url = Secret::read(
            self.database_url.as_ref(),
            self.database_url_file.as_deref(),
        )?;
        url.map(|url| url.parse())
            .transpose()
            .context("bad --database-url")
    }

    pub(super) fn redis(&self) -> anyhow::Result<Option<RedisSettings>> {
        let url = Secret::read(self.redis_url.as_ref(), self.redis_url_file.as_deref())?;
        let password = Secret::read(
            self.redis_password.as_ref(),
            self.redis_password_file.as_deref(),
        )?;
        let read = |path: &Option<PathBuf>| path.as_deref().map(read_file).transpose();
        let client = read(&self.redis_tls_cert)?.zip(read(&self.redis_tls_key)?);
        let certificates = TlsCertificates {
            client_tls: client.map(|(client_cert, client_key)| ClientTlsConfig {
                client_cert,
                client_key,
            }),
            root_cert: read(&self.redis_tls_ca)?,
        };
        let any = certificates.client_tls.is_some() || certificates.root_cert.is_some();
        let Some(url) = url else {
            anyhow::ensure!(
                password.is_none() && !any,
                "Redis settings are given, but no --redis-url"
            );
            return Ok(None);
        };
        let address = RedisAddress::parse(&url, password.as_deref(), any.then_some(certificates));
        Ok(Some(RedisSettings {
            address: address.map_err(|error| anyhow::anyhow!("bad --redis-url: {error}"))?,
            prefix: self.redis_prefix.clone(),
            timeout: self.redis_timeout,
            clock: Clock::Real,
            health: Health::default(),
        }))
    }
}

impl HeaderSettings {
    pub(super) fn headers(&self, set: HeaderSet) -> Headers {
        let spring_names = SpringNames {
            remaining: self.remaining_header.clone(),
            replenish_rate: self.replenish_rate_header.clone(),
            burst_capacity: self.burst_capacity_header.clone(),
            requested_tokens: self.requested_tokens_header.clone(),
        };
        Headers { set, spring_names }
    }
}

pub fn read_file(path: &Path) -> anyhow::Result<Vec<u8>> {
    std::fs::read(path).with_context(|| cannot_read(path))
}

fn cannot_read(path: &Path) -> String {
    format!("cannot read {}", path.display())
}

/// Reads a time such as `250ms`, `5 seconds` or `1d`, up to ten years.
pub fn parse_duration(text: &str) -> Result<Duration, ParseError> {
    let span = match text.trim() {
        "0" => jiff::Span::new(),
        text => text
            .parse()
            .map_err(|_| "write a number and a unit, such as 250ms or 5s")?,
    };
    let duration = span.to_duration(jiff::SpanRelativeTo::days_are_24_hours());
    let duration = duration.ok().and_then(|d| Duration::try_from(d).ok());
    let duration = duration.filter(|d| d.as_secs() <= 3_653 * 86_400);
    Ok(duration.ok_or("it must be from 0 to ten years, in days or shorter units")?)
}

fn positive_duration(text: &str) -> Result<Duration, ParseError> {
    match parse_duration(text)? {
        duration if duration.as_millis() == 0 => Err("it must be 1ms or more".into()),
        duration => Ok(duration),
    }
}

fn default_limit(text: &str) -> Result<DefaultLimit, ParseError> {
    let on = !text.trim().eq_ignore_ascii_case("off");
    Ok(DefaultLimit(on.then(|| parse_limit(text)).transpose()?))
}

fn key_prefix(text: &str) -> Result<String, ParseError> {
    match text.contains(['{', '}']) {
        true => Err("it cannot hold braces, which Redis Cluster reads as a hash tag".into()),
        false => Ok(text.to_owned()),
    }
}

fn header_name(text: &str) -> Result<String, ParseError> {
    hyper::header::HeaderName::try_from(text)?;
    Ok(text.to_owned())
}
