//! `rategate check`: a client of the running service.

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, anyhow};
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint, Identity};

use crate::api::http::Answer;
use crate::proto::v1::rate_limiter_client::RateLimiterClient;
use crate::proto::v1::{Reason, ShouldRateLimitRequest, ShouldRateLimitResponse};
use crate::server::read_file;

const TIMEOUT: Duration = Duration::from_secs(5);

/// Ask the running service for a decision; exits 0 if allowed, 1 if denied, 2 on an error
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  rategate check orders alice
  rategate check chat alice --attr plan=pro --cost 1200 --json
  rategate check orders alice --cost 0          look without charging")]
pub struct Check {
    /// What is being called
    route: String,
    /// Who is calling
    key: String,
    /// Tokens to charge [default: each rule's own cost]
    #[arg(long, value_name = "N")]
    cost: Option<u64>,
    /// Give the cost back
    #[arg(long)]
    refund: bool,
    /// A further entry for rules to match; may be repeated
    #[arg(long, value_name = "KEY=VALUE", value_parser = key_and_value)]
    attr: Vec<(String, String)>,
    /// The rules' domain
    #[arg(long, default_value = crate::rules::DEFAULT_DOMAIN)]
    domain: String,
    /// Print the decision as JSON
    #[arg(long)]
    json: bool,
    /// The service's gRPC port: HOST:PORT, https://HOST:PORT or unix:PATH
    #[arg(long, visible_alias = "grpc-addr", env = "RATEGATE_GRPC_ADDR")]
    #[arg(default_value = "127.0.0.1:8081")]
    addr: String,
    /// Use TLS, and trust this CA
    #[arg(long, value_name = "PEM")]
    tls_ca: Option<PathBuf>,
    /// Use TLS, and present this client certificate
    #[arg(long, value_name = "PEM", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// The key of --tls-cert
    #[arg(long, value_name = "PEM", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
}

pub(super) fn key_and_value(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) = text.split_once('=').ok_or("write KEY=VALUE")?;
    Ok((key.to_owned(), value.to_owned()))
}

impl Check {
    pub async fn run(self) -> anyhow::Result<ExitCode> {
        let channel = self.connect().await;
        let channel = channel.with_context(|| format!("cannot reach rategate at {}", self.addr))?;
        let request = ShouldRateLimitRequest {
            route: self.route,
            key: self.key,
            cost: self.cost,
            domain: self.domain,
            attributes: self.attr.into_iter().collect(),
            refund: self.refund,
        };
        let response = RateLimiterClient::new(channel)
            .should_rate_limit(request)
            .await;
        let response = response.map_err(|e| anyhow!("{} ({:?})", e.message(), e.code()))?;
        let response = response.get_ref();

        let line = match self.json {
            true => serde_json::to_string(&Answer::from(response))?,
            false => in_words(response),
        };
        writeln!(std::io::stdout(), "{line}")?;
        Ok(ExitCode::from(u8::from(!response.allowed)))
    }

    async fn connect(&self) -> anyhow::Result<Channel> {
        let certificates = self.tls_ca.is_some() || self.tls_cert.is_some();
        let url = match &self.addr {
            url if url.contains("://") || url.starts_with("unix:") => url.clone(),
            address if certificates => format!("https://{address}"),
            address => format!("http://{address}"),
        };
        let secure = url.starts_with("https://");
        let mut endpoint = Endpoint::from_shared(url)?
            .connect_timeout(TIMEOUT)
            .timeout(TIMEOUT);
        if secure {
            let mut tls = match &self.tls_ca {
                Some(ca) => {
                    ClientTlsConfig::new().ca_certificate(Certificate::from_pem(read_file(ca)?))
                }
                None => ClientTlsConfig::new().with_native_roots(),
            };
            if let Some((cert, key)) = self.tls_cert.as_ref().zip(self.tls_key.as_ref()) {
                tls = tls.identity(Identity::from_pem(read_file(cert)?, read_file(key)?));
            }
            endpoint = endpoint.tls_config(tls)?;
        }
        let connected = endpoint.connect().await;
        connected.map_err(|error| anyhow!("{}", anyhow!(error).root_cause()))
    }
}

fn in_words(response: &ShouldRateLimitResponse) -> String {
    let answer = Answer::from(response);
    let Answer {
        rule,
        remaining,
        limit,
        ..
    } = answer;
    let verdict = if answer.allowed { "allowed" } else { "denied" };
    let why = match response.reason() {
        Reason::WithinLimit => format!("{remaining} of {limit} left under rule {rule}"),
        Reason::OverLimit => {
            let wait = (answer.retry_after.unwrap_or_default() * 1e3).ceil() / 1e3;
            format!("{remaining} of {limit} left under rule {rule}; retry in {wait}s")
        }
        Reason::CostAboveBurst => format!("the cost is above the {limit} that rule {rule} holds"),
        Reason::Blocked => format!("blocked by rule {rule}"),
        Reason::EmptyKey => "the key is empty".to_owned(),
        Reason::Unlimited => format!("unlimited under rule {rule}"),
        Reason::NoRule | Reason::Unspecified => "no rule matches".to_owned(),
        Reason::StoreUnavailable => format!("by the failure policy of rule {rule}"),
    };
    let degraded = if answer.degraded {
        " (degraded: decided without Redis)"
    } else {
        ""
    };
    format!("{verdict}: {why}{degraded}")
}
