//! The one decision path: plan a call's charges, have the store settle them, and report the
//! decision to the observers. Every API comes through [`Limiter::decide`].

mod snapshot;

use std::sync::Arc;
use std::time::{Duration, Instant};

use arc_swap::ArcSwapOption;
use jiff::Timestamp;

pub use self::snapshot::Snapshot;
use crate::engine::bucket::{Action, BucketId, Charge, Outcome, Role};
use crate::engine::rules::{FailurePolicy, RuleSet};
use crate::engine::{Call, DecidedBy, Decision, Plan, Policy};
use crate::source::Catalog;
use crate::stats::events::MarkStore;
use crate::stats::{Collector, Observer};
use crate::store::{Access, Answer, AnyStore, MemoryStore, Store};

/// A quarter of a caller's timeout, but no more than this, is kept for the answer to reach it.
const MAX_MARGIN: Duration = Duration::from_millis(100);

/// What all workers have in common.
pub struct Shared {
    pub policy: Policy,
    pub catalog: Arc<Catalog>,
    pub memory: Arc<MemoryStore>,
    /// Each is told of every decision.
    pub collectors: Vec<Arc<dyn Collector>>,
}

/// One per worker.
pub struct Limiter {
    shared: Arc<Shared>,
    store: AnyStore,
    snapshot: ArcSwapOption<Snapshot>,
    observers: Vec<Arc<dyn Observer>>,
}

/// How long a caller will wait in all, and how much of that has passed.
#[derive(Clone, Copy)]
pub struct Timeout {
    pub total: Duration,
    pub waited: Duration,
}

/// Why a call gets no decision.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unavailable {
    #[error("the rules have not been loaded yet")]
    NoRules,
    #[error("Redis gave no answer")]
    Redis,
}

impl Limiter {
    pub fn new(shared: Arc<Shared>, store: AnyStore) -> Self {
        Self {
            observers: shared
                .collectors
                .iter()
                .map(|collector| collector.add_worker())
                .collect(),
            store,
            shared,
            snapshot: ArcSwapOption::empty(),
        }
    }

    /// The rules for one call to be decided by.
    pub fn rules(&self) -> Result<Arc<Snapshot>, Unavailable> {
        let live = self.shared.catalog.live();
        let live = live.as_ref().ok_or(Unavailable::NoRules)?;
        let held = self.snapshot.load_full();
        let current = held.filter(|held| std::ptr::eq::<RuleSet>(&***held, &**live));
        Ok(current.unwrap_or_else(|| {
            let snapshot = Arc::new(Snapshot::new(live.clone()));
            self.snapshot.store(Some(snapshot.clone()));
            snapshot
        }))
    }

    /// Adds the entries of the call's callers. Do this once, after [`Self::rules`] has shown that
    /// the sources have loaded.
    pub fn look_up(&self, call: &mut Call) {
        let callers = self.shared.catalog.callers.load();
        callers.look_up(call, Timestamp::now);
    }

    /// Decides a call and counts it.
    pub async fn decide<'a>(
        &'a self,
        rules: &'a RuleSet,
        call: &Call,
        timeout: Option<Timeout>,
    ) -> Result<Decision<'a>, Unavailable> {
        let started = Instant::now();
        let wait = timeout.map(|Timeout { total, waited }| {
            (total - (total / 4).min(MAX_MARGIN)).saturating_sub(waited)
        });
        let deadline = wait.and_then(|wait| started.checked_add(wait));
        let decision = self.run(rules, call, Access::Write, deadline).await;
        let took = started.elapsed();
        for observer in &self.observers {
            observer.decided(rules, call, decision.as_ref().ok(), took);
        }
        decision
    }

    /// Counts a call that was refused before it was planned: it was malformed, too slow or over the
    /// memory budget, or the rules had not loaded.
    pub fn count_refusal(&self) {
        self.observers
            .iter()
            .for_each(|observer| observer.refused());
    }

    /// Fills these buckets again, in Redis and in this replica's memory.
    pub async fn refill(&self, buckets: &[BucketId]) -> Result<(), Unavailable> {
        let charges: Vec<_> = buckets.iter().copied().map(Charge::refill).collect();
        let answers = self.store.charge(&charges, Access::Write, None).await;
        match answers.iter().all(|answer| answer.counted().is_some()) {
            true => Ok(()),
            false => Err(Unavailable::Redis),
        }
    }

    /// Adds `amount` to the grant of one of the call's buckets. `None` if Redis gave no answer,
    /// when it may yet be added.
    pub async fn grant(
        &self,
        rules: &RuleSet,
        call: &Call,
        bucket: BucketId,
        amount: i64,
    ) -> Option<Outcome> {
        let charges = Plan::new(rules, &self.shared.policy, call).charges;
        let is_wanted =
            |charge: &Charge| charge.bucket == bucket && charge.action != Action::Inherit;
        let grant = Charge {
            action: Action::Grant {
                revokes: amount < 0,
            },
            cost: amount.unsigned_abs().min(Charge::MAX_COST),
            role: Role::Shadow,
            ..charges.into_iter().find(is_wanted)?
        };
        self.charge_alone(grant).await
    }

    /// What a call would get now. Nothing is charged or counted.
    pub async fn dry_run<'a>(
        &'a self,
        rules: &'a RuleSet,
        call: &Call,
    ) -> Result<Decision<'a>, Unavailable> {
        self.run(rules, call, Access::DryRun, None).await
    }

    async fn run<'a>(
        &'a self,
        rules: &'a RuleSet,
        call: &Call,
        access: Access,
        deadline: Option<Instant>,
    ) -> Result<Decision<'a>, Unavailable> {
        let mut plan = Plan::new(rules, &self.shared.policy, call);
        if access == Access::Write {
            plan.drop_needless_charges();
            plan.prepare_holds(|| format!("{:032x}", fastrand::u128(..)));
            if let Some(bound) = plan.exceeded {
                metrics::counter!("rategate_overload_total", "bound" => bound.label()).increment(1);
            }
        }
        let answers = self.store.charge(&plan.charges, access, deadline).await;
        plan.set_results(|charge| match answers[charge] {
            Answer::Counted(outcome)
            | Answer::Local(Some(outcome))
            | Answer::Degraded(_, Some(outcome)) => DecidedBy::Bucket(outcome),
            Answer::Degraded(FailurePolicy::Deny, None) => DecidedBy::DenyPolicy,
            _ => DecidedBy::Nothing,
        });
        let policy = answers.iter().find_map(|answer| match answer {
            Answer::Degraded(policy, _) => Some(*policy),
            _ => None,
        });
        // A call that is denied for certain gets its denial, since Envoy might let an error pass.
        if policy == Some(FailurePolicy::Error) && plan.admitted() {
            return Err(Unavailable::Redis);
        }
        let local = !answers.is_empty() && answers.iter().all(|a| matches!(a, Answer::Local(_)));
        // A settlement falls under no failure policy. It waits for Redis in the background.
        let is_deferred = |(charge, answer): (&Charge, &Answer)| {
            matches!(charge.action, Action::Settle { .. }) && answer.counted().is_none()
        };
        let degraded = policy.is_some() || plan.charges.iter().zip(&answers).any(is_deferred);
        Ok(plan.into_decision(degraded, local))
    }
}

impl MarkStore for Limiter {
    async fn charge_alone(&self, charge: Charge) -> Option<Outcome> {
        let mut answers = self.store.charge(&[charge], Access::Write, None).await;
        answers.pop()?.counted()
    }
}

#[cfg(test)]
mod tests;
