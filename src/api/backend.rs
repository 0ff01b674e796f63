//! `rategate.v1`: a backend asks by route and key.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tonic::Status;

use super::headers::remaining;
use super::service::{Api, Envelope};
use crate::engine::bucket::{Hold, HoldEvent, Micros, Role, Wait};
use crate::engine::rules::{Effect, Entry};
use crate::engine::{BadCall, Call, DecidedBy, Decision, Descriptor, Verdict};
use crate::proto::v1::{
    GetUsageRequest, GetUsageResponse, LimitUsage, Reason, SettleRequest, SettleResponse,
    ShouldRateLimitRequest, ShouldRateLimitResponse,
};

impl Api {
    pub(super) async fn answer_backend(
        self: Arc<Self>,
        request: ShouldRateLimitRequest,
        envelope: Envelope,
    ) -> Result<ShouldRateLimitResponse, Status> {
        let max_wait = request.max_wait.map(Duration::try_from).transpose();
        let call = max_wait.map_err(|_| BadCall::MaxWait).and_then(|max_wait| {
            let attributes = Descriptor {
                refund: request.refund,
                max_wait: max_wait.unwrap_or_default(),
                ..descriptor(
                    request.attributes,
                    request.cost,
                    request.costs,
                    &request.hold,
                )
            };
            Call::route_and_key(request.domain, request.route, request.key, attributes)
        });
        self.answer(call, envelope, |_, decision| {
            self.backend_response(decision)
        })
        .await
    }

    pub(super) async fn answer_settle(
        self: Arc<Self>,
        request: SettleRequest,
        envelope: Envelope,
    ) -> Result<SettleResponse, Status> {
        let attributes = Descriptor {
            settles: true,
            ..descriptor(
                request.attributes,
                request.cost,
                request.costs,
                &request.hold,
            )
        };
        let call = Call::route_and_key(request.domain, request.route, request.key, attributes);
        let response = |_: &Call, decision: &Decision| SettleResponse {
            settled: decision.hold_event() == Some(HoldEvent::Settled),
            degraded: decision.degraded,
        };
        self.answer(call, envelope, response).await
    }

    pub(super) async fn answer_usage(
        self: Arc<Self>,
        request: GetUsageRequest,
        envelope: Envelope,
    ) -> Result<GetUsageResponse, Status> {
        let look = descriptor(request.attributes, Some(0), BTreeMap::new(), "");
        let call = match request.key.is_empty() {
            true => Err(BadCall::Empty("key")),
            false => Call::route_and_key(request.domain, request.route, request.key, look),
        };
        let response = |decision: &Decision| {
            let enforced = decision
                .verdicts
                .iter()
                .filter(|verdict| verdict.role != Role::Shadow);
            GetUsageResponse {
                limits: enforced.filter_map(limit_usage).collect(),
            }
        };
        self.look(call, envelope, response).await
    }

    fn backend_response(&self, decision: &Decision) -> ShouldRateLimitResponse {
        let mut headers = BTreeMap::new();
        self.backend_headers.write(decision, |name, value| {
            headers.insert(name.to_owned(), value);
        });
        let tightest = decision.tightest();
        ShouldRateLimitResponse {
            allowed: decision.allowed,
            remaining: tightest.map_or(-1, remaining),
            retry_after: match tightest.map(Verdict::wait) {
                Some(Wait::For(wait)) => Some(duration(wait)),
                _ => None,
            },
            reset_after: tightest
                .and_then(Verdict::outcome)
                .map(|o| duration(o.reset_after)),
            rule: tightest.map(|v| v.rule.id.name.clone()).unwrap_or_default(),
            degraded: decision.degraded,
            headers,
            reason: tightest.map_or(Reason::NoRule, reason).into(),
            limit: match tightest.map(|verdict| &verdict.effect) {
                Some(Effect::Limit(limit)) => limit.capacity(),
                _ => 0,
            },
            hold: decision.new_hold.clone().unwrap_or_default(),
            wait: match decision.delay() {
                0 => None,
                delay => Some(duration(delay)),
            },
        }
    }
}

fn descriptor(
    attributes: BTreeMap<String, String>,
    cost: Option<u64>,
    costs: BTreeMap<String, u64>,
    hold: &str,
) -> Descriptor {
    let entries = attributes.into_iter();
    Descriptor {
        entries: entries.map(|(key, value)| Entry::new(key, value)).collect(),
        cost,
        costs: costs.into_iter().collect(),
        hold: (!hold.is_empty()).then(|| Hold::new(hold.as_bytes())),
        ..Descriptor::default()
    }
}

fn limit_usage(verdict: &Verdict) -> Option<LimitUsage> {
    let balance = verdict.balance()?;
    Some(LimitUsage {
        rule: verdict.rule.id.name.clone(),
        unit: verdict.rule.unit.as_deref().unwrap_or_default().to_owned(),
        limit: balance.limit,
        used: balance.used,
        remaining: balance.remaining,
        resets_at: balance.resets_at.map(|time| prost_types::Timestamp {
            seconds: time.as_second(),
            nanos: time.subsec_nanosecond(),
        }),
    })
}

fn reason(verdict: &Verdict) -> Reason {
    match verdict.decided_by {
        DecidedBy::Bucket(outcome) => match outcome.wait {
            Wait::None => Reason::WithinLimit,
            Wait::For(_) => Reason::OverLimit,
            Wait::Forever => Reason::CostAboveBurst,
        },
        DecidedBy::Exemption => Reason::Unlimited,
        DecidedBy::Block => Reason::Blocked,
        DecidedBy::EmptyKey => Reason::EmptyKey,
        DecidedBy::Nothing | DecidedBy::DenyPolicy => Reason::StoreUnavailable,
    }
}

fn duration(time: Micros) -> prost_types::Duration {
    prost_types::Duration {
        seconds: (time / 1_000_000) as i64,
        nanos: (time % 1_000_000) as i32 * 1_000,
    }
}
