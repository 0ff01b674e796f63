//! Where buckets live.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;
use clap::Args;
use rustls::pki_types::ServerName;

use super::values::{ParseError, Secret, positive_duration};
use crate::engine::bucket::LeaseLength;
use crate::engine::rules::FailurePolicy;
use crate::net::read_file;
use crate::store::Clock;
use crate::store::redis::{
    AddressError, Health, RedisAddress, RedisSettings, Sharding, TlsSettings,
};

#[derive(Args, Clone, Debug)]
#[command(next_help_heading = "Buckets", about = None, long_about = None)]
pub struct BucketSettings {
    /// Buckets in Redis: redis://, rediss://, unix://, redis+sentinel:// or redis+cluster://
    /// [default: in this process]
    #[arg(long, env = "RATEGATE_REDIS_URL", value_name = "URL")]
    #[arg(hide_env_values = true)]
    pub redis_url: Option<Secret>,

    /// A file that holds --redis-url
    #[arg(long, env = "RATEGATE_REDIS_URL_FILE", value_name = "PATH")]
    #[arg(conflicts_with = "redis_url")]
    pub redis_url_file: Option<PathBuf>,

    /// Redis's password, as it is, in place of the URL's
    #[arg(long, env = "RATEGATE_REDIS_PASSWORD", value_name = "SECRET")]
    #[arg(hide_env_values = true)]
    pub redis_password: Option<Secret>,

    /// A file that holds --redis-password
    #[arg(long, env = "RATEGATE_REDIS_PASSWORD_FILE")]
    #[arg(value_name = "PATH", conflicts_with = "redis_password")]
    pub redis_password_file: Option<PathBuf>,

    /// Trust this CA, in place of the system's, for rediss://
    #[arg(long, env = "RATEGATE_REDIS_TLS_CA", value_name = "PEM")]
    pub redis_tls_ca: Option<PathBuf>,

    /// Trust the system's CAs as well as --redis-tls-ca
    #[arg(long, env = "RATEGATE_REDIS_TLS_SYSTEM_CA")]
    pub redis_tls_system_ca: bool,

    /// The name that Redis's certificates must have [default: the URL's host]
    #[arg(long, env = "RATEGATE_REDIS_TLS_NAME", value_name = "NAME")]
    #[arg(value_parser = server_name)]
    pub redis_tls_name: Option<ServerName<'static>>,

    /// Accept any name in Redis's certificate, so that all whom the CA has signed can pose as Redis
    #[arg(long, env = "RATEGATE_REDIS_TLS_ANY_NAME")]
    pub redis_tls_any_name: bool,

    /// A client certificate for rediss://
    #[arg(long, env = "RATEGATE_REDIS_TLS_CERT", value_name = "PEM")]
    #[arg(requires = "redis_tls_key")]
    pub redis_tls_cert: Option<PathBuf>,

    /// The key of --redis-tls-cert
    #[arg(long, env = "RATEGATE_REDIS_TLS_KEY", value_name = "PEM")]
    #[arg(requires = "redis_tls_cert")]
    pub redis_tls_key: Option<PathBuf>,

    /// Starts every Redis key
    #[arg(long, env = "RATEGATE_REDIS_PREFIX", value_name = "TEXT")]
    #[arg(default_value = "rg:", value_parser = key_prefix)]
    pub redis_prefix: String,

    /// The longest wait for Redis; a caller's own deadline shortens it
    #[arg(long, env = "RATEGATE_REDIS_TIMEOUT", value_name = "TIME")]
    #[arg(default_value = "250ms", value_parser = positive_duration)]
    pub redis_timeout: Duration,

    /// When Redis gives no answer: local, allow, deny or error
    #[arg(long, env = "RATEGATE_ON_REDIS_FAILURE")]
    #[arg(value_name = "POLICY", default_value = "local")]
    pub on_redis_failure: FailurePolicy,

    /// Take a busy bucket's tokens from Redis up to this long ahead, for rules with no `lease` of their own
    #[arg(
        long,
        env = "RATEGATE_LEASE",
        value_name = "TIME",
        default_value = "off"
    )]
    pub lease: LeaseLength,

    /// The most buckets kept in this process; past it the rule that adds the most loses its least used
    #[arg(long, env = "RATEGATE_MAX_LOCAL_BUCKETS", value_name = "N")]
    #[arg(default_value = "900000")]
    pub max_local_buckets: NonZeroUsize,
}

impl BucketSettings {
    pub fn redis(&self) -> anyhow::Result<Option<RedisSettings>> {
        Ok(self.redis_address()?.map(|address| RedisSettings {
            address: self.following_files(address),
            prefix: self.redis_prefix.clone(),
            timeout: self.redis_timeout,
            clock: Clock::Real,
            health: Health::default(),
            sharding: Sharding::default(),
        }))
    }

    fn following_files(&self, address: RedisAddress) -> RedisAddress {
        let files = [
            &self.redis_url_file,
            &self.redis_password_file,
            &self.redis_tls_ca,
            &self.redis_tls_cert,
            &self.redis_tls_key,
        ];
        let files: Vec<_> = files.into_iter().flatten().collect();
        // A pipe, such as the shell's `<(command)`, can be read only once.
        if files.is_empty() || !files.iter().all(|path| path.is_file()) {
            return address;
        }
        let settings = self.clone();
        address.reread_with(move || settings.redis_address()?.context("no --redis-url"))
    }

    fn redis_address(&self) -> anyhow::Result<Option<RedisAddress>> {
        let url = Secret::read(self.redis_url.as_ref(), self.redis_url_file.as_deref())?;
        let password = Secret::read(
            self.redis_password.as_ref(),
            self.redis_password_file.as_deref(),
        )?;
        let read = |path: &Option<PathBuf>| path.as_deref().map(read_file).transpose();
        let tls = TlsSettings {
            ca: read(&self.redis_tls_ca)?,
            system_ca: self.redis_tls_system_ca,
            cert_and_key: read(&self.redis_tls_cert)?.zip(read(&self.redis_tls_key)?),
            name: self.redis_tls_name.clone(),
            any_name: self.redis_tls_any_name,
        };
        let any = tls != TlsSettings::default();
        let Some(url) = url else {
            anyhow::ensure!(
                password.is_none() && !any,
                "Redis settings are given, but no --redis-url"
            );
            return Ok(None);
        };
        match RedisAddress::parse(&url, password.as_deref(), any.then_some(tls)) {
            Ok(address) => Ok(Some(address)),
            Err(AddressError::Tls(error)) => Err(error),
            Err(error) => anyhow::bail!("bad --redis-url: {error}"),
        }
    }
}

fn server_name(text: &str) -> Result<ServerName<'static>, ParseError> {
    Ok(text.to_owned().try_into()?)
}

fn key_prefix(text: &str) -> Result<String, ParseError> {
    match text.contains(['{', '}']) {
        true => Err("it cannot hold braces, which Redis Cluster reads as a hash tag".into()),
        false => Ok(text.to_owned()),
    }
}
