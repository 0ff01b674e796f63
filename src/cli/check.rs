//! `rategate check`, `settle` and `usage`: clients of the running service.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, anyhow};
use tonic::transport::Channel;

use super::costs::Costs;
use super::output::{say, table};
use crate::admin::in_utc;
use crate::api::json::{Answer, Settled, Usage};
use crate::proto::v1::rate_limiter_client::RateLimiterClient;
use crate::proto::v1::{
    GetUsageRequest, Reason, SettleRequest, ShouldRateLimitRequest, ShouldRateLimitResponse,
};
use crate::server::{client_endpoint, key_and_value, parse_duration};

const TIMEOUT: Duration = Duration::from_secs(5);

/// Ask the running service for a decision; exits 0 if allowed, 1 if denied, 2 on an error
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  rategate check orders alice
  rategate check chat alice --attr plan=pro --cost 1200 --json
  rategate check orders alice --cost 0                        look without charging
  rategate check chat ann --hold req-7 --cost tokens=8000     an estimate, to settle later
  rategate check partner all --max-wait 30s && curl …         wait for a turn")]
pub struct Check {
    #[command(flatten)]
    call: Call,
    #[command(flatten)]
    costs: Costs,
    /// Give the cost back
    #[arg(long)]
    refund: bool,
    /// An id for this request, under which its costs are estimates and a repeat is free
    #[arg(long, value_name = "ID")]
    hold: Option<String>,
    /// If there will be room within this time, book it and sleep until then
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    max_wait: Option<Duration>,
}

/// End a hold with its true costs; exits 0 if it was open, 1 if not, 2 on an error
#[derive(clap::Args)]
#[command(after_help = "Example:\n  rategate settle chat ann --hold req-7 --cost tokens=1350")]
pub struct Settle {
    #[command(flatten)]
    call: Call,
    #[command(flatten)]
    costs: Costs,
    /// The hold of the call that is settled
    #[arg(long, value_name = "ID")]
    hold: String,
}

/// Show how much of each limit a caller has used; it charges nothing
#[derive(clap::Args)]
#[command(after_help = "Example:\n  rategate usage orders alice")]
pub struct ShowUsage {
    #[command(flatten)]
    call: Call,
}

#[derive(clap::Args)]
#[command(about = None, long_about = None)]
struct Call {
    /// What is being called
    route: String,
    /// Who is calling
    key: String,
    /// A further entry for rules to match; may be repeated
    #[arg(long, value_name = "KEY=VALUE", value_parser = key_and_value)]
    attr: Vec<(String, String)>,
    /// The rules' domain
    #[arg(long, default_value = crate::engine::rules::DEFAULT_DOMAIN)]
    domain: String,
    /// Print the answer as JSON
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

impl Check {
    pub async fn run(self) -> anyhow::Result<bool> {
        let (call, (cost, costs)) = (&self.call, self.costs.split()?);
        let request = ShouldRateLimitRequest {
            route: call.route.clone(),
            key: call.key.clone(),
            cost,
            domain: call.domain.clone(),
            attributes: call.attr.iter().cloned().collect(),
            refund: self.refund,
            costs,
            hold: self.hold.unwrap_or_default(),
            max_wait: self.max_wait.map(TryInto::try_into).transpose()?,
        };
        let response = call
            .send(async |mut client| client.should_rate_limit(request).await)
            .await?;
        say(match call.json {
            true => serde_json::to_string(&Answer::from(&response))?,
            false => in_words(&response),
        })?;
        if let Some(wait) = response.wait {
            tokio::time::sleep(wait.try_into()?).await;
        }
        Ok(response.allowed)
    }
}

impl Settle {
    pub async fn run(self) -> anyhow::Result<bool> {
        let (call, (cost, costs)) = (&self.call, self.costs.split()?);
        let request = SettleRequest {
            route: call.route.clone(),
            key: call.key.clone(),
            cost,
            domain: call.domain.clone(),
            attributes: call.attr.iter().cloned().collect(),
            costs,
            hold: self.hold,
        };
        let response = call
            .send(async |mut client| client.settle(request).await)
            .await?;
        say(match (response.settled, response.degraded) {
            _ if call.json => serde_json::to_string(&Settled::from(response))?,
            (_, true) => "accepted: Redis gave no answer, and the service will go on trying".into(),
            (true, _) => "settled".into(),
            (false, _) => {
                "nothing to settle: the hold is unknown, has expired, or was settled already".into()
            }
        })?;
        Ok(response.settled || response.degraded)
    }
}

impl ShowUsage {
    pub async fn run(self) -> anyhow::Result<()> {
        let call = &self.call;
        let request = GetUsageRequest {
            route: call.route.clone(),
            key: call.key.clone(),
            domain: call.domain.clone(),
            attributes: call.attr.iter().cloned().collect(),
        };
        let response = call.send(async |mut client| client.get_usage(request).await);
        let usage = Usage::from(response.await?);
        if call.json {
            return Ok(say(serde_json::to_string(&usage)?)?);
        }
        if usage.limits.is_empty() {
            return Ok(say("No limit applies to this call.")?);
        }
        let rows = usage.limits.into_iter().map(|usage| {
            let [used, limit, left] =
                [usage.used, usage.limit, usage.remaining].map(|n| n.to_string());
            let unit = usage.unit.unwrap_or("-".into());
            [
                usage.rule,
                used,
                limit,
                left,
                unit,
                usage.resets_at.map_or("-".into(), in_utc),
            ]
        });
        Ok(table(
            ["RULE", "USED", "LIMIT", "LEFT", "UNIT", "RESETS"],
            rows,
        )?)
    }
}

impl Call {
    async fn send<T>(
        &self,
        rpc: impl AsyncFnOnce(RateLimiterClient<Channel>) -> tonic::Result<tonic::Response<T>>,
    ) -> anyhow::Result<T> {
        let as_entries = self.route.starts_with("route=") && self.key.starts_with("key=");
        anyhow::ensure!(
            !as_entries,
            "give the route and the key as they are, without `route=` and `key=`"
        );
        let channel = self.connect().await;
        let channel = channel.with_context(|| format!("cannot reach rategate at {}", self.addr))?;
        let response = rpc(RateLimiterClient::new(channel)).await;
        response
            .map(tonic::Response::into_inner)
            .map_err(|status| match status.code() {
                tonic::Code::Unimplemented => anyhow!("{} is not rategate's gRPC port", self.addr),
                code => anyhow!("{} ({code:?})", status.message()),
            })
    }

    async fn connect(&self) -> anyhow::Result<Channel> {
        let identity = self.tls_cert.as_deref().zip(self.tls_key.as_deref());
        let endpoint = client_endpoint(&self.addr, self.tls_ca.as_deref(), identity, None)?;
        let connected = endpoint
            .connect_timeout(TIMEOUT)
            .timeout(TIMEOUT)
            .connect()
            .await;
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
    let wait = answer
        .wait
        .map_or_default(|wait| format!("; waiting {}s", (wait * 1e3).ceil() / 1e3));
    let hold = match answer.hold {
        "" => String::new(),
        hold => format!("; settle with --hold {hold}"),
    };
    format!("{verdict}: {why}{wait}{hold}{degraded}")
}
