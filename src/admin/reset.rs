//! Refills one caller's buckets.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::error::{Error, Result};
use super::inspect::Question;
use super::lookups::{added_for, callers_own_entries};
use super::operations::Operations;
use crate::engine::bucket::{Algorithm, BucketId, Role};
use crate::engine::rules::Effect;
use crate::engine::{DecidedBy, Verdict};
use crate::stats::Search;

/// Give either `call` or `bucket`.
#[derive(Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Reset {
    pub call: Option<Question>,
    /// With `call`: refill this rule's bucket alone, even if other callers share it.
    pub rule: Option<String>,
    /// A bucket as the top callers name it.
    pub bucket: Option<String>,
}

#[derive(Default, Serialize, Deserialize, ToSchema)]
pub struct Refilled {
    /// The rules whose buckets had tokens in use, and are full again.
    pub refilled: Vec<String>,
    /// What each of those had in use.
    #[serde(default)]
    pub cleared: Vec<Cleared>,
    /// The rules whose buckets were full already. A `bucket` whose rule this replica cannot
    /// tell is refilled all the same, and is in no list.
    #[serde(default)]
    pub unused: Vec<String>,
    /// The rules whose buckets other callers share, and which were left alone.
    pub shared: Vec<String>,
    /// The concurrency rules. Their slots belong to running requests, and were left alone.
    #[serde(default)]
    pub slots: Vec<String>,
    /// The rules that deny the call whatever its buckets hold.
    pub blocked_by: Vec<String>,
    /// False without Redis, when each replica has buckets of its own.
    pub on_every_replica: bool,
    /// Why this is missing from the history in Postgres.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub warning: Option<String>,
    /// A warning, if some replicas may still remember the old count.
    #[serde(default)]
    pub unconfirmed: Option<String>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Cleared {
    pub rule: String,
    /// The tokens that were in use, without any debt. Null if Redis did not say.
    pub used: Option<u64>,
    /// The most that the bucket holds.
    pub limit: u64,
}

impl Refilled {
    /// `look` is a verdict on a call that costs nothing, from just before the refill.
    fn note(&mut self, look: &Verdict, degraded: bool) {
        let Effect::Limit(limit) = look.effect else {
            return;
        };
        let (rule, limit) = (look.rule.id.name.clone(), limit.capacity());
        if is_for_slots(look) {
            return self.slots.push(rule);
        }
        // A degraded balance is this replica's own, and says nothing of the one in Redis.
        let outcome = look.outcome().filter(|_| !degraded);
        match outcome.map(|outcome| limit.saturating_sub(outcome.remaining)) {
            Some(0) => self.unused.push(rule),
            used => {
                self.refilled.push(rule.clone());
                self.cleared.push(Cleared { rule, used, limit });
            }
        }
    }
}

impl Operations {
    pub(super) async fn reset(&self, reset: Reset) -> Result<Refilled> {
        let replica = self.replica()?;
        let (buckets, refilled) = match (reset.call, reset.bucket) {
            (Some(question), None) => self.buckets_of(&question, reset.rule.as_deref()).await?,
            (None, Some(bucket)) => {
                let bucket = u128::from_str_radix(&bucket, 16)
                    .map(BucketId)
                    .map_err(|_| Error::Invalid("`bucket` must be hexadecimal".into()))?;
                (
                    vec![bucket],
                    self.usage_of(bucket).await.unwrap_or_default(),
                )
            }
            _ => return Err(Error::Invalid("give either `call` or `bucket`".into())),
        };
        replica.limiter.refill(&buckets).await?;
        Ok(Refilled {
            on_every_replica: replica.redis.is_some(),
            unconfirmed: replica.fleet.forget(&buckets).await,
            ..refilled
        })
    }

    /// A stored bucket does not record its rule or its limit, so this finds a recent call that
    /// reached the bucket, and evaluates that call again at no cost.
    async fn usage_of(&self, bucket: BucketId) -> Option<Refilled> {
        let (replica, rules) = (self.replica().ok()?, self.snapshot().await.ok()?);
        let callers = replica.fleet.recent(&Search::default()).await.0.callers();
        let caller = callers
            .iter()
            .find(|caller| caller.bucket == Some(bucket))?;
        let example = caller.example.to_example();
        let mut question = Question {
            domain: Some(example.domain),
            entries: example.entries,
            ..Question::default()
        };
        if example.by_route_and_key {
            let mut entries = question.entries.into_iter();
            let mut value = || Some(entries.next()?.split_once('=')?.1.to_owned());
            (question.route, question.key) = (value(), value());
            question.entries = entries.collect();
        }
        let call = question.look(&replica.limiter).ok()?;
        let decision = replica.limiter.dry_run(&rules, &call).await.ok()?;
        // An example that was cut or escaped leads to another bucket.
        let look = decision
            .verdicts
            .iter()
            .find(|v| v.bucket == Some(bucket))?;
        let mut report = Refilled::default();
        report.note(look, decision.degraded);
        Some(report)
    }

    /// The buckets to refill for a call. Those that other callers share are left out unless `only`
    /// names their rule, since refilling one would lift the limit for everyone.
    async fn buckets_of(
        &self,
        question: &Question,
        only: Option<&str>,
    ) -> Result<(Vec<BucketId>, Refilled)> {
        let (limiter, rules) = (&self.replica()?.limiter, self.snapshot().await?);
        let (call, callers) = (question.look(limiter)?, self.live_callers()?);
        let decision = limiter.dry_run(&rules, &call).await?;

        let mut common: Vec<_> = call.descriptors()[0].sent().iter().collect();
        let (mut buckets, mut report) = (Vec::new(), Refilled::default());
        let wanted = decision
            .verdicts
            .iter()
            .filter(|v| only.is_none_or(|name| name == v.rule.id.name));
        for (verdict, bucket) in wanted.filter_map(|verdict| Some((verdict, verdict.bucket?))) {
            let own = callers_own_entries(verdict, &call, &callers);
            if is_for_slots(verdict) {
                report.note(verdict, decision.degraded);
            } else if only.is_some() || !own.is_empty() {
                // A key and its customer are one caller.
                let as_sent = |&entry| added_for(entry, &call).unwrap_or(entry);
                common.retain(|&entry| own.iter().map(as_sent).any(|own| own == entry));
                buckets.push(bucket);
                report.note(verdict, decision.degraded);
            } else {
                report.shared.push(verdict.rule.id.name.clone());
            }
        }
        let blocks = decision
            .verdicts
            .iter()
            .filter(|v| v.decided_by == DecidedBy::Block && v.role != Role::Shadow);
        report.blocked_by = blocks.map(|verdict| verdict.rule.id.name.clone()).collect();
        match (
            only,
            buckets.len() + report.shared.len() + report.slots.len(),
        ) {
            (Some(name), 0) => Err(Error::NotFound(format!(
                "no limit named {name:?} applies to this call"
            ))),
            (None, 0) => Err(Error::NotFound(
                "no limit applies to this call; `explain` says why".into(),
            )),
            // With one rule for each `user` and another for each `path`, there is no telling which
            // entry is the caller.
            (None, _) if common.is_empty() => Err(Error::Invalid(format!(
                "the rules {} count by different entries; name one with --rule, or give only the caller's entries",
                [report.refilled, report.unused].concat().join(", ")
            ))),
            _ => Ok((buckets, report)),
        }
    }
}

fn is_for_slots(verdict: &Verdict) -> bool {
    matches!(verdict.effect, Effect::Limit(limit) if limit.algorithm() == Algorithm::Concurrency)
}
