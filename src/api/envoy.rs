//! `envoy.service.ratelimit.v3`: Envoy asks by descriptors.

use std::time::Duration;

use prost_types::{Struct, Value};
use tonic::Status;

use super::Api;
use super::headers::{in_whole_seconds, reset_seconds};
use crate::bucket::{Algorithm, Period};
use crate::limiter::{BadCall, Call, Decision, Descriptor, Ruling, Verdict};
use crate::proto::envoy::rate_limit_descriptor::RateLimitOverride;
use crate::proto::envoy::rate_limit_response::{Code, DescriptorStatus, RateLimit};
use crate::proto::envoy::{
    HeaderValue, RateLimitDescriptor, RateLimitRequest, RateLimitResponse, Unit,
};
use crate::rules::{Effect, Entry};

/// Seconds, as Envoy's headers count them. Longest first.
const UNITS: [(Unit, u64); 7] = [
    (Unit::Year, 365 * 86_400),
    (Unit::Month, 30 * 86_400),
    (Unit::Week, 7 * 86_400),
    (Unit::Day, 86_400),
    (Unit::Hour, 3_600),
    (Unit::Minute, 60),
    (Unit::Second, 1),
];

impl Api {
    pub(super) async fn answer_envoy(
        &self,
        request: RateLimitRequest,
        timeout: Option<Duration>,
    ) -> Result<RateLimitResponse, Status> {
        let (call, rules) = (call(request)?.with_timeout(timeout), self.limiter.rules()?);
        let decision = self.limiter.decide(&rules, &call).await?;

        let statuses = (0..call.descriptors().len()).map(|at| status(decision.tightest_of(at)));
        let mut headers = Vec::new();
        self.envoy_headers.write(&decision, |name, value| {
            let key = name.to_owned();
            headers.push(HeaderValue { key, value });
        });
        Ok(RateLimitResponse {
            overall_code: code(decision.allowed),
            statuses: statuses.collect(),
            response_headers_to_add: headers,
            dynamic_metadata: metadata(&decision),
        })
    }
}

fn call(request: RateLimitRequest) -> Result<Call, BadCall> {
    let stated_cost = (request.hits_addend != 0).then_some(request.hits_addend.into());
    let descriptor = |wire: RateLimitDescriptor| Descriptor {
        entries: wire
            .entries
            .into_iter()
            .map(|e| Entry::new(e.key, e.value))
            .collect(),
        cost: wire.hits_addend.or(stated_cost),
        refund: wire.is_negative_hits,
        limit: wire.limit.and_then(callers_limit),
    };
    let descriptors = request.descriptors.into_iter().map(descriptor);
    Call::new(request.domain, descriptors.collect())
}

/// A limit that makes no sense is left out, so that the rules apply. An error would be worse:
/// by default Envoy then lets the request through.
fn callers_limit(wire: RateLimitOverride) -> Option<Effect> {
    let times = wire.unit_multiplier.unwrap_or(1).max(1);
    let period = match UNITS.iter().find(|(unit, _)| *unit == wire.unit())? {
        (Unit::Year, _) => Period::from_parts(12 * i64::from(times), 0),
        (Unit::Month, _) => Period::from_parts(times.into(), 0),
        (_, seconds) => Period::exact(Duration::from_secs(seconds * u64::from(times))),
    };
    let rate = wire.requests_per_unit.into();
    Effect::new(Algorithm::FixedWindow, rate, period.ok()?, None).ok()
}

fn code(allowed: bool) -> i32 {
    if allowed { Code::Ok } else { Code::OverLimit }.into()
}

fn status(verdict: Option<&Verdict>) -> DescriptorStatus {
    let mut status = DescriptorStatus {
        code: code(verdict.is_none_or(Verdict::passes)),
        ..DescriptorStatus::default()
    };
    let Some(verdict) = verdict else {
        return status;
    };
    let name = &verdict.rule.id.name;
    match (&verdict.effect, verdict.ruling) {
        (Effect::Limit(limit), Ruling::Counted(outcome)) => {
            let (count, seconds) = in_whole_seconds(limit);
            status.current_limit = Some(current_limit(name, count, seconds));
            // Envoy's headers show the status with the least remaining, so a denial must have 0.
            if outcome.fits() {
                status.limit_remaining = saturate(outcome.remaining);
            }
            let seconds = reset_seconds(&outcome) as i64;
            status.duration_until_reset = Some(prost_types::Duration { seconds, nanos: 0 });
        }
        (Effect::Block(period), _) => {
            let seconds = period.micros().div_ceil(1_000_000);
            status.current_limit = Some(current_limit(name, 0, seconds));
        }
        (Effect::Unlimited, _) => status.limit_remaining = u32::MAX,
        (Effect::Limit(_), _) => {}
    }
    status
}

fn current_limit(name: &str, count: u64, seconds: u64) -> RateLimit {
    let whole = UNITS.iter().find(|(_, unit)| seconds.is_multiple_of(*unit));
    let (unit, unit_seconds) = whole.copied().unwrap_or((Unit::Second, 1));
    RateLimit {
        requests_per_unit: saturate(count),
        unit: unit.into(),
        name: name.to_owned(),
        unit_multiplier: (seconds != unit_seconds).then(|| saturate(seconds / unit_seconds)),
    }
}

/// Envoy's access log can show this.
fn metadata(decision: &Decision) -> Option<Struct> {
    decision.degraded.then(|| Struct {
        fields: [("degraded".to_owned(), Value::from(true))].into(),
    })
}

fn saturate(number: u64) -> u32 {
    number.try_into().unwrap_or(u32::MAX)
}
