//! `envoy.service.ratelimit.v3`: Envoy asks by descriptors.

mod metadata;

use std::sync::Arc;
use std::time::Duration;

use tonic::Status;

use super::headers::{Headers, LimitStatus};
use super::service::{Api, Envelope};
use crate::engine::bucket::{Algorithm, Hold, Period, Role};
use crate::engine::rules::{Effect, Entry};
use crate::engine::{BadCall, Call, Decision, Descriptor, Verdict};
use crate::proto::envoy::rate_limit_descriptor::RateLimitOverride;
use crate::proto::envoy::rate_limit_response::{Code, DescriptorStatus, RateLimit};
use crate::proto::envoy::{
    HeaderValue, RateLimitDescriptor, RateLimitRequest, RateLimitResponse, Unit,
};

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
        self: Arc<Self>,
        request: RateLimitRequest,
        envelope: Envelope,
    ) -> Result<RateLimitResponse, Status> {
        let echo = self.envoy.metadata.then(|| metadata::echo(&request));
        let response = |call: &Call, decision: &Decision| {
            let statuses = (0..call.descriptors().len()).map(|at| status(decision.tightest_of(at)));
            let statuses: Vec<_> = statuses.collect();
            let (mut headers, mut request_headers) = (Vec::new(), Vec::new());
            if self.envoy.unit_headers {
                add_unit_headers(&mut headers, &statuses);
            }
            add_headers(&mut headers, &self.envoy.headers, decision);
            if let Some(set) = &self.envoy.request_headers {
                add_headers(&mut request_headers, set, decision);
            }
            let mut dynamic_metadata = metadata::of(decision, echo);
            if self.envoy.names_rules {
                metadata::name_rules(&mut dynamic_metadata, decision, self.envoy.shadow_mode);
            }
            RateLimitResponse {
                overall_code: code(decision.allowed || self.envoy.shadow_mode),
                statuses,
                response_headers_to_add: headers,
                request_headers_to_add: request_headers,
                dynamic_metadata,
            }
        };
        self.answer(call(request), envelope, response).await
    }
}

fn add_headers(headers: &mut Vec<HeaderValue>, set: &Headers, decision: &Decision) {
    set.write(decision, |name, value| {
        let key = name.to_owned();
        headers.push(HeaderValue { key, value });
    });
}

/// Each unit's pair describes its limit with the least remaining. A window of several units is left
/// out, since the names could not say so.
fn add_unit_headers(headers: &mut Vec<HeaderValue>, statuses: &[DescriptorStatus]) {
    for (unit, name) in [
        (Unit::Second, "Seconds"),
        (Unit::Minute, "Minutes"),
        (Unit::Hour, "Hours"),
        (Unit::Day, "Days"),
        (Unit::Week, "Weeks"),
        (Unit::Month, "Months"),
        (Unit::Year, "Years"),
    ] {
        let in_unit = statuses.iter().filter_map(|status| {
            let limit = status.current_limit.as_ref()?;
            let fits = limit.unit() == unit && limit.unit_multiplier.is_none();
            fits.then_some((limit.requests_per_unit, status.limit_remaining))
        });
        if let Some((limit, remaining)) = in_unit.min_by_key(|&(_, remaining)| remaining) {
            let header = |part: &str, number: u32| HeaderValue {
                key: format!("RateLimit-{part}-{name}"),
                value: number.to_string(),
            };
            headers.extend([header("Limit", limit), header("Remaining", remaining)]);
        }
    }
}

fn call(request: RateLimitRequest) -> Result<Call, BadCall> {
    let stated_cost = (request.hits_addend != 0).then_some(request.hits_addend.into());
    let descriptors = request
        .descriptors
        .into_iter()
        .map(|wire| descriptor(wire, stated_cost));
    Call::new(request.domain, descriptors.collect())
}

/// Envoy's message has no fields for holds and units, so entries say those, and match no rule.
fn descriptor(wire: RateLimitDescriptor, stated_cost: Option<u64>) -> Descriptor {
    let mut descriptor = Descriptor {
        entries: wire
            .entries
            .into_iter()
            .map(|e| Entry::new(e.key, e.value))
            .collect(),
        cost: wire.hits_addend.or(stated_cost),
        refund: wire.is_negative_hits,
        limit: wire.limit.and_then(callers_limit),
        ..Descriptor::default()
    };
    descriptor.entries.retain(|Entry { key, value }| {
        match &key[..] {
            b"rategate.hold" => descriptor.hold = (!value.is_empty()).then(|| Hold::new(value)),
            b"rategate.settle" => descriptor.settles = true,
            b"rategate.unit" => {
                let in_unit = |cost| (String::from_utf8_lossy(value).into_owned(), cost);
                descriptor.costs.extend(descriptor.cost.take().map(in_unit));
            }
            _ => return true,
        }
        false
    });
    descriptor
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
    let passes = |verdict: &Verdict| verdict.passes() || verdict.rule.role == Role::Shadow;
    let mut status = DescriptorStatus {
        code: code(verdict.is_none_or(passes)),
        ..DescriptorStatus::default()
    };
    let Some(verdict) = verdict else {
        return status;
    };
    if let Some(limit) = LimitStatus::of(verdict) {
        let name = verdict.rule.public_name();
        status.current_limit = Some(current_limit(name, limit.count, limit.window));
        status.limit_remaining = saturate(limit.remaining);
        let duration = |seconds| prost_types::Duration {
            seconds: seconds as i64,
            nanos: 0,
        };
        status.duration_until_reset = limit.reset.map(duration);
    } else if verdict.effect == Effect::Unlimited {
        status.limit_remaining = u32::MAX;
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

fn saturate(number: u64) -> u32 {
    number.try_into().unwrap_or(u32::MAX)
}
