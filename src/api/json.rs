//! The messages of `rategate.v1` as JSON, for HTTP and for the CLI's `--json`. Times are in seconds.

use std::collections::BTreeMap;
use std::marker::PhantomData;
use std::time::Duration;

use jiff::Timestamp;
use serde::de::{Error, MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};
use tonic::Status;

use crate::engine::BadCall;
use crate::proto::v1::{
    GetUsageRequest, GetUsageResponse, SettleRequest, SettleResponse, ShouldRateLimitRequest,
    ShouldRateLimitResponse,
};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Question {
    route: String,
    #[serde(default)]
    key: String,
    cost: Option<u64>,
    #[serde(default)]
    domain: String,
    #[serde(default, deserialize_with = "few_attributes")]
    attributes: BTreeMap<String, String>,
    #[serde(default)]
    refund: bool,
    #[serde(default, deserialize_with = "few_costs")]
    costs: BTreeMap<String, u64>,
    hold: Option<String>,
    max_wait: Option<f64>,
}

impl Question {
    pub fn read(body: &[u8]) -> Result<Self, Status> {
        serde_json::from_slice(body).map_err(malformed)
    }

    pub fn into_check(self) -> Result<ShouldRateLimitRequest, Status> {
        let duration = |seconds| Duration::try_from_secs_f64(seconds).ok()?.try_into().ok();
        let max_wait = self
            .max_wait
            .map(|seconds| duration(seconds).ok_or(BadCall::MaxWait));
        Ok(ShouldRateLimitRequest {
            route: self.route,
            key: self.key,
            cost: self.cost,
            domain: self.domain,
            attributes: self.attributes,
            refund: self.refund,
            costs: self.costs,
            hold: self.hold.unwrap_or_default(),
            max_wait: max_wait.transpose()?,
        })
    }

    /// It takes the body of any call, and passes over what that would be charged.
    pub fn into_usage(self) -> GetUsageRequest {
        GetUsageRequest {
            route: self.route,
            key: self.key,
            domain: self.domain,
            attributes: self.attributes,
        }
    }

    /// It takes the body of the call that it settles, so a `max_wait` is passed over.
    pub fn into_settlement(self) -> Result<SettleRequest, Status> {
        if self.refund {
            return Err(BadCall::RefundWithHold.into());
        }
        Ok(SettleRequest {
            route: self.route,
            key: self.key,
            cost: self.cost,
            domain: self.domain,
            attributes: self.attributes,
            costs: self.costs,
            hold: self.hold.unwrap_or_default(),
        })
    }
}

pub(super) fn malformed(error: impl std::fmt::Display) -> Status {
    Status::invalid_argument(format!("malformed body: {error}"))
}

fn few_attributes<'de, D: Deserializer<'de>>(
    json: D,
) -> Result<BTreeMap<String, String>, D::Error> {
    json.deserialize_map(Few(BadCall::check_attributes, PhantomData))
}

fn few_costs<'de, D: Deserializer<'de>>(json: D) -> Result<BTreeMap<String, u64>, D::Error> {
    json.deserialize_map(Few(BadCall::check_costs, PhantomData))
}

/// Reads a map, and stops at the first item too many rather than store half a million.
struct Few<T>(fn(usize) -> Result<(), BadCall>, PhantomData<T>);

impl<'de, T: Deserialize<'de>> Visitor<'de> for Few<T> {
    type Value = BTreeMap<String, T>;

    fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("a map")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let mut items = BTreeMap::new();
        while let Some((key, value)) = map.next_entry()? {
            items.insert(key, value);
            self.0(items.len()).map_err(A::Error::custom)?;
        }
        Ok(items)
    }
}

#[derive(Serialize)]
pub struct Answer<'a> {
    pub allowed: bool,
    pub reason: String,
    pub rule: &'a str,
    pub limit: u64,
    pub remaining: i64,
    pub retry_after: Option<f64>,
    pub reset_after: Option<f64>,
    pub degraded: bool,
    pub headers: &'a BTreeMap<String, String>,
    #[serde(skip_serializing_if = "str::is_empty")]
    pub hold: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub wait: Option<f64>,
}

impl<'a> From<&'a ShouldRateLimitResponse> for Answer<'a> {
    fn from(response: &'a ShouldRateLimitResponse) -> Self {
        let seconds =
            |d: prost_types::Duration| (d.seconds as f64 * 1e9 + f64::from(d.nanos)) / 1e9;
        let reason = response.reason().as_str_name();
        Self {
            allowed: response.allowed,
            reason: reason.trim_start_matches("REASON_").to_ascii_lowercase(),
            rule: &response.rule,
            limit: response.limit,
            remaining: response.remaining,
            retry_after: response.retry_after.map(seconds),
            reset_after: response.reset_after.map(seconds),
            degraded: response.degraded,
            headers: &response.headers,
            hold: &response.hold,
            wait: response.wait.map(seconds),
        }
    }
}

#[derive(Serialize)]
pub struct Settled {
    settled: bool,
    degraded: bool,
}

impl From<SettleResponse> for Settled {
    fn from(SettleResponse { settled, degraded }: SettleResponse) -> Self {
        Self { settled, degraded }
    }
}

#[derive(Serialize)]
pub struct Usage {
    pub limits: Vec<LimitUsage>,
}

#[derive(Serialize)]
pub struct LimitUsage {
    pub rule: String,
    pub unit: Option<String>,
    pub limit: u64,
    pub used: u64,
    pub remaining: u64,
    pub resets_at: Option<Timestamp>,
}

impl From<GetUsageResponse> for Usage {
    fn from(response: GetUsageResponse) -> Self {
        let time = |time: prost_types::Timestamp| Timestamp::new(time.seconds, time.nanos).ok();
        let limits = response.limits.into_iter().map(|usage| LimitUsage {
            rule: usage.rule,
            unit: Some(usage.unit).filter(|unit| !unit.is_empty()),
            limit: usage.limit,
            used: usage.used,
            remaining: usage.remaining,
            resets_at: usage.resets_at.and_then(time),
        });
        Self {
            limits: limits.collect(),
        }
    }
}
