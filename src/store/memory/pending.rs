//! The memory store as a copy of Redis. It holds the usage last seen there, and the *pending*
//! charges: those that were admitted here during an outage and that Redis still lacks.
//!
//! Tokens that have since refilled need not be sent, so a bucket's pending cost is capped at the
//! tokens that it has in use here. With a limit of 10 a second, an hour's outage admits 36,000
//! calls but leaves only 10 tokens to add to Redis.

use std::sync::atomic::Ordering::Relaxed;

use super::shard::{Shard, Source};
use super::store::MemoryStore;
use crate::engine::bucket::{Action, Bucket, BucketId, Charge, Micros, Role, Usage};
use crate::store::interface::Access;

impl MemoryStore {
    /// Sets the bucket to Redis's usage plus what is pending: 900 in Redis and 20 pending make 920.
    pub fn follow(&self, charge: &Charge, in_redis: Bucket) {
        self.update(charge, in_redis, |_, _| true);
    }

    /// Like [`Self::follow`], but never lowers the number of tokens in use here.
    pub fn follow_upwards(&self, charge: &Charge, in_redis: Bucket) {
        self.update(charge, in_redis, |shard, usage| {
            let now = self.clock.now();
            charge.limit.in_use(charge.limit.advance(usage, now), now) > shard.in_use(charge, now)
        });
    }

    fn update(
        &self,
        charge: &Charge,
        mut bucket: Bucket,
        replaces: impl Fn(&Shard, Usage) -> bool,
    ) {
        let (shard, now) = (&mut *self.shard(charge.bucket).lock(), self.clock.now());
        // Redis would never learn what a token bucket's grant had paid for here, so it is not copied.
        if !charge.limit.algorithm().is_window() {
            bucket.granted = 0;
        }
        if let Some(pending) = shard.take_pending(charge.bucket, now) {
            bucket.usage = charge
                .limit
                .with_grant(bucket.granted)
                .take(bucket.usage, pending.cost);
            shard.pending.insert(charge.bucket, pending);
        }
        if replaces(shard, bucket.usage) {
            shard.put(charge, &bucket, Source::Redis, now);
        }
    }

    /// Notes that Redis lacks a charge that was applied here. A refund only cancels what is pending.
    pub fn add_pending(&self, charge: &Charge) {
        let shard = &mut *self.shard(charge.bucket).lock();
        let before = shard
            .pending
            .remove(&charge.bucket)
            .map_or(0, |pending| pending.cost);
        let cost = match charge.action {
            Action::Take | Action::Overdraw | Action::Record => before + charge.cost,
            Action::Refund | Action::Reset | Action::GiveBack { .. } => {
                before.saturating_sub(charge.cost)
            }
            Action::Inherit
            | Action::Lease { .. }
            | Action::Release { .. }
            | Action::Settle { .. }
            | Action::Grant { .. }
            | Action::Cancel => before,
        };
        let cost = cost.min(shard.in_use(charge, self.clock.now()));
        let (action, role) = (Action::Record, Role::Shadow);
        if cost > 0 {
            shard.pending.insert(
                charge.bucket,
                Charge {
                    cost,
                    action,
                    role,
                    hold: None,
                    ..*charge
                },
            );
            self.has_pending.store(true, Relaxed);
        }
    }

    /// Refills the copy of a bucket that was reset in Redis, and drops what is pending for it.
    pub fn forget(&self, bucket: BucketId) {
        self.shard(bucket).lock().pending.remove(&bucket);
        self.settle(&[Charge::refill(bucket)], Access::Write);
    }

    pub fn has_pending(&self) -> bool {
        self.has_pending.load(Relaxed)
    }

    /// Removes what is pending for these charges' buckets, as charges to send to Redis.
    pub fn take_pending_of(&self, charges: &[Charge]) -> Vec<Charge> {
        if !self.has_pending() {
            return Vec::new();
        }
        let now = self.clock.now();
        let take = |charge: &Charge| {
            self.shard(charge.bucket)
                .lock()
                .take_pending(charge.bucket, now)
        };
        charges.iter().filter_map(take).collect()
    }

    /// Removes up to `most` pending charges, of any buckets. Each call resumes at the next shard,
    /// so that charges which keep coming back, because their Redis node is still away, do not
    /// starve the rest.
    pub fn take_some_pending(&self, next_shard: &mut usize, most: usize) -> Vec<Charge> {
        let (mut taken, now) = (Vec::new(), self.clock.now());
        let mut all_empty = true;
        for _ in 0..self.shards.len() {
            *next_shard = (*next_shard + 1) % self.shards.len();
            let shard = &mut *self.shards[*next_shard].lock();
            let ids: Vec<_> = shard
                .pending
                .keys()
                .copied()
                .take(most - taken.len())
                .collect();
            all_empty &= ids.is_empty();
            taken.extend(ids.into_iter().filter_map(|id| shard.take_pending(id, now)));
            if taken.len() == most {
                return taken;
            }
        }
        if all_empty {
            // With every shard locked, nothing can become pending before the flag is cleared.
            let mut shards: Vec<_> = self.shards.iter().map(|shard| shard.lock()).collect();
            shards
                .iter_mut()
                .for_each(|shard| shard.pending.shrink_to_fit());
            let any = shards.iter().any(|shard| !shard.pending.is_empty());
            self.has_pending.store(any, Relaxed);
        }
        taken
    }
}

impl Shard {
    fn take_pending(&mut self, id: BucketId, now: Micros) -> Option<Charge> {
        let pending = self.pending.remove(&id)?;
        let cost = pending.cost.min(self.in_use(&pending, now));
        (cost > 0).then_some(Charge { cost, ..pending })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::bucket::{Algorithm, Limit, Period};
    use crate::store::Clock;

    #[test]
    fn what_was_pending_before_a_reset_is_not_sent_with_later_usage() {
        let memory = MemoryStore::new(100, Clock::Manual(std::sync::Arc::new(1.into())));
        let admit = |cost| {
            let charge = Charge {
                limit: Limit::new(Algorithm::TokenBucket, 10, Period::SECOND, None).unwrap(),
                cost,
                action: Action::Take,
                ..Charge::refill(BucketId(1))
            };
            assert!(memory.settle(&[charge], Access::Write)[0].fits());
            charge
        };
        memory.add_pending(&admit(9));
        memory.forget(BucketId(1));
        assert!(memory.take_pending_of(&[admit(5)]).is_empty());
    }
}
