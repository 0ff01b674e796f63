//! Gives one caller more than their limit, once.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::error::{Error, Result};
use super::inspect::Question;
use super::lookups::callers_own_entries;
use super::operations::Operations;
use crate::engine::Verdict;
use crate::engine::bucket::{Algorithm, MAX_TOKENS, Role};
use crate::engine::rules::{Effect, Entry, RuleSet};

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Grant {
    pub call: Question,
    /// The rule that limits the call, or one whose place that rule has taken.
    pub rule: String,
    /// It adds to any earlier grant. A negative amount takes that much of one back.
    pub amount: i64,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Granted {
    /// The rule that limits the call.
    pub rule: String,
    /// All that the caller now has beyond that rule's limit.
    pub granted: u64,
    pub remaining: u64,
    /// The end of the window. Null for a token bucket, whose grant lasts until it is used.
    #[schema(value_type = Option<String>, format = DateTime)]
    pub ends_at: Option<Timestamp>,
    /// False without Redis, when each replica has buckets of its own.
    pub on_every_replica: bool,
    /// Why this is missing from the history in Postgres.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub warning: Option<String>,
}

impl Operations {
    pub(super) async fn grant(
        &self,
        Grant {
            call,
            rule: name,
            amount,
        }: Grant,
    ) -> Result<Granted> {
        if !(1..=MAX_TOKENS).contains(&amount.unsigned_abs()) {
            return Err(Error::Invalid(
                "the amount must be from 1 to 10^12, or negative to take a grant back".into(),
            ));
        }
        let (replica, rules) = (self.replica()?, self.snapshot().await?);
        let (call, callers) = (call.look(&replica.limiter)?, self.live_callers()?);
        let decision = replica.limiter.dry_run(&rules, &call).await?;
        if decision.degraded {
            return Err(Error::Unavailable(
                "Redis gave no answer, so nothing was granted".into(),
            ));
        }
        let enforced = || {
            decision
                .verdicts
                .iter()
                .filter(|verdict| verdict.role != Role::Shadow)
        };
        let Some(verdict) = enforced()
            .find(|verdict| is_named(verdict, &name, &call.descriptors()[0].entries, &rules))
        else {
            let names: Vec<_> = enforced().map(|verdict| &*verdict.rule.id.name).collect();
            return Err(Error::NotFound(match names.is_empty() {
                true => "no limit applies to this call; `explain` says why".into(),
                false => format!(
                    "no limit named {name:?} applies to this call, only {}",
                    names.join(", ")
                ),
            }));
        };

        let rule = verdict.rule.id.name.clone();
        let refuse = |why: &str| Err(Error::Invalid(format!("rule {rule:?} {why}")));
        let (limit, bucket) = match (verdict.effect, verdict.bucket) {
            (Effect::Limit(limit), _) if limit.algorithm() == Algorithm::Concurrency => {
                return refuse("counts calls at a time, which are never used up; add an override");
            }
            (Effect::Limit(_), _) if callers_own_entries(verdict, &call, &callers).is_empty() => {
                return refuse(
                    "has one bucket for this caller and others, so a grant would go to all of them",
                );
            }
            // The grant could land in another window than the one that the caller's calls count in.
            _ if verdict.is_unaligned => {
                return refuse(
                    "takes its time_zone or starts_at from an entry that is missing or unreadable; add or correct that entry",
                );
            }
            (Effect::Limit(limit), Some(bucket)) => (limit, bucket),
            (Effect::Unlimited, _) => return refuse("sets this call no limit"),
            _ => return refuse("blocks this call, and a grant lifts no block"),
        };
        let unsure = "Redis gave no answer, and may or may not have made the grant; look at the usage before you try again";
        let done = replica.limiter.grant(&rules, &call, bucket, amount).await;
        let outcome = done.ok_or_else(|| Error::Unavailable(unsure.into()))?;
        let window = limit
            .algorithm()
            .is_window()
            .then(|| limit.windows().begun_at(outcome.usage.at));
        Ok(Granted {
            rule,
            granted: outcome.granted,
            remaining: outcome.remaining,
            ends_at: window.and_then(|window| Timestamp::from_microsecond(window.end as i64).ok()),
            on_every_replica: replica.redis.is_some(),
            warning: None,
        })
    }
}

/// Support can then say `monthly`, whichever plan's override of it decides.
fn is_named(verdict: &Verdict, name: &str, entries: &[Entry], rules: &RuleSet) -> bool {
    let (id, family) = (&verdict.rule.id, verdict.rule.family());
    let mut matching = rules.matching(&id.domain, entries).into_iter();
    id.name == name || matching.any(|rule| rule.id.name == name && rule.family() == family)
}
