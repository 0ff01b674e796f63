//! Makes `near_limit` come once for each bucket and window, over all replicas.
//!
//! The charge that crosses the line is not enough to go by. A lease, or usage that Redis learns of
//! after an outage, can cross it with no call, and a refund or a refill lets a bucket cross it again.
//! So any charge that leaves a bucket past the line makes a candidate, and the replica that takes
//! that window's *mark* from the store reports it. A mark is an ordinary token bucket, which is
//! emptied at once and refills only after the window has ended.

use std::time::{Duration, Instant};

use super::event::Event;
use crate::engine::bucket::{
    Action, Algorithm, BucketId, Charge, FailurePolicy, Limit, Micros, Outcome, Period, Role,
};

const SECOND: Micros = 1_000_000;
/// A window's mark can still be claimed this long after the window has ended.
const GRACE: Micros = 10 * SECOND;
/// No bucket may take longer to refill.
const LONGEST_MARK: Micros = 3_650 * 86_400 * SECOND;

/// Where the marks are kept, which is where the buckets are.
pub trait MarkStore: Send + Sync + 'static {
    /// Settles a charge that belongs to no call. `None` if Redis gave no answer.
    fn charge_alone(&self, charge: Charge) -> impl Future<Output = Option<Outcome>> + Send;
}

pub(super) struct Candidate {
    pub event: Event,
    pub mark: Mark,
}

pub(super) struct Mark {
    pub bucket: BucketId,
    pub id: BucketId,
    /// On the store's clock. The bucket makes no further candidate before this.
    pub quiet_until: Micros,
    /// From now on the store may have forgotten that another replica took it.
    pub expires: Instant,
    lifetime: Micros,
}

impl Mark {
    pub fn new(bucket: BucketId, limit: &Limit, outcome: &Outcome) -> Self {
        let (start, quiet_until, lifetime) = if limit.algorithm().is_window() {
            let window = limit.windows().begun_at(outcome.usage.at);
            (window.start, window.end, window.end - window.start + GRACE)
        } else {
            // With no windows to go by, it is the period, or the time to refill if that is longer.
            let burst = limit.capacity().saturating_sub(outcome.granted);
            let tokens = u128::from(burst.max(limit.rate()));
            let span = tokens * u128::from(limit.period().micros()) / u128::from(limit.rate());
            (0, outcome.now + span as Micros, span as Micros)
        };
        let left = Duration::from_micros(quiet_until.saturating_sub(outcome.now) + GRACE);
        Self {
            bucket,
            id: bucket.derived("near_limit", start),
            quiet_until,
            expires: Instant::now() + left,
            lifetime: lifetime.min(LONGEST_MARK),
        }
    }

    /// Whether this replica is the first to take it. `None` if Redis gave no answer.
    pub async fn claim(&self, store: &impl MarkStore) -> Option<bool> {
        let seconds = self.lifetime.div_ceil(SECOND);
        let charge = Charge {
            limit: Limit::new(Algorithm::TokenBucket, 1, Period::SECOND, Some(seconds)).ok()?,
            cost: seconds,
            action: Action::Take,
            role: Role::Enforce,
            // A charge that lands late is then given back, and the next try can succeed.
            on_failure: FailurePolicy::Deny,
            ..Charge::refill(self.id)
        };
        Some(store.charge_alone(charge).await?.fits())
    }
}
