//! How a proxy's forward-auth request becomes a call.

use clap::Args;
use hyper::header::HeaderName;

use super::values::ParseError;
use crate::api::AuthOptions;
use crate::engine::rules::DEFAULT_DOMAIN;

#[derive(Args, Clone, Debug)]
#[command(next_help_heading = "Forward auth, for nginx, Caddy and Traefik", about = None, long_about = None)]
pub struct AuthSettings {
    /// The domain of the rules that /v1/auth applies
    #[arg(long, env = "RATEGATE_AUTH_DOMAIN", value_name = "DOMAIN")]
    #[arg(default_value = DEFAULT_DOMAIN, value_parser = clap::builder::NonEmptyStringValueParser::new())]
    auth_domain: String,

    /// Add an entry from a header, such as key=X-Api-Key; may be repeated
    #[arg(long, env = "RATEGATE_AUTH_ENTRY", value_name = "KEY=HEADER")]
    #[arg(value_delimiter = ',', value_parser = entry)]
    auth_entry: Vec<(String, HeaderName)>,

    /// How many load balancers of yours are in front of the proxy, each adding to X-Forwarded-For
    #[arg(
        long,
        env = "RATEGATE_AUTH_TRUSTED_HOPS",
        value_name = "N",
        default_value = "0"
    )]
    auth_trusted_hops: u8,
}

impl AuthSettings {
    pub fn options(&self) -> AuthOptions {
        AuthOptions {
            domain: self.auth_domain.clone(),
            entries: self.auth_entry.clone(),
            trusted_hops: self.auth_trusted_hops.into(),
        }
    }
}

fn entry(text: &str) -> Result<(String, HeaderName), ParseError> {
    let parts = text
        .split_once('=')
        .filter(|(key, _)| !key.trim().is_empty());
    let (key, header) = parts.ok_or("write KEY=HEADER, such as key=X-Api-Key")?;
    if AuthOptions::KEYS.contains(&key.trim()) {
        return Err(format!(
            "`{key}` comes from the proxy's X-Forwarded headers; choose another key"
        )
        .into());
    }
    Ok((key.trim().to_owned(), header.trim().parse()?))
}
