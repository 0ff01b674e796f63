//! Settles a call on buckets that are spread over shards, each with its own lock.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;

use parking_lot::Mutex;
use smallvec::SmallVec;

use super::shard::{Shard, Source};
use crate::engine::bucket::{Action, BucketId, Charge, HoldEvent, Outcome, settle};
use crate::store::clock::Clock;
use crate::store::interface::{Access, Answer, Store};

/// With this many shards, workers seldom want the same lock, and sweeping one shard takes well
/// under a millisecond.
const MAX_SHARDS: usize = 256;
/// Each shard evicts on its own, so it must be large enough to hold a fair sample of every rule.
const MIN_SHARD_CAP: usize = 1024;

type Few<T> = SmallVec<T, 4>;

/// One per process, shared by the workers.
pub struct MemoryStore {
    pub(super) shards: Box<[Mutex<Shard>]>,
    pub(in crate::store) clock: Clock,
    /// Whether any shard may have a pending charge. While it is false, as it is outside outages, a
    /// call need not lock its buckets' shards to look for one.
    pub(super) has_pending: AtomicBool,
    has_held: AtomicBool,
}

impl MemoryStore {
    pub fn new(max_buckets: usize, clock: Clock) -> Self {
        let count = (max_buckets / MIN_SHARD_CAP).clamp(1, MAX_SHARDS);
        let shard = |_| Shard::new(max_buckets / count).into();
        Self {
            shards: (0..count).map(shard).collect(),
            clock,
            has_pending: AtomicBool::new(false),
            has_held: AtomicBool::new(false),
        }
    }

    /// Settles one call. The outcomes are in the order of the charges.
    pub fn settle(&self, charges: &[Charge], access: Access) -> Vec<Outcome> {
        // Every call locks its shards in ascending order, so that two calls cannot deadlock.
        let mut ids: Few<BucketId> = charges.iter().flat_map(Charge::ids).collect();
        ids.sort_unstable();
        ids.dedup();
        let mut locked: Few<usize> = ids.iter().map(|&id| self.shard_of(id)).collect();
        locked.dedup();
        let mut shards: Few<_> = locked.iter().map(|&at| self.shards[at].lock()).collect();
        let lock_of = |id| locked.partition_point(|&shard| shard < self.shard_of(id));

        let now = self.clock.now();
        let mut buckets: Few<_> = ids
            .iter()
            .map(|&id| shards[lock_of(id)].get(id, now))
            .collect();
        let slot_of = |id: BucketId| ids.partition_point(|&other| other < id);
        let slots: Few<usize> = charges.iter().flat_map(Charge::ids).map(slot_of).collect();
        let outcomes = settle(charges, &slots, &mut buckets, now);

        for (charge, outcome) in charges.iter().zip(&outcomes) {
            if access == Access::DryRun || charge.action == Action::Inherit {
                continue;
            }
            let id = charge.bucket;
            shards[lock_of(id)].put(charge, &buckets[slot_of(id)], Source::Memory, now);
            if let Some(hold) = charge
                .hold
                .filter(|_| outcome.hold > Some(HoldEvent::Unknown))
            {
                let (id, until) = (hold.record_on(id), now + hold.lifetime(&charge.limit));
                shards[lock_of(id)].put_record(id, buckets[slot_of(id)].usage, until, charge, now);
                self.has_held.store(true, Relaxed);
            }
        }
        outcomes
    }

    /// Whether a hold has ever been opened here.
    pub fn has_held(&self) -> bool {
        self.has_held.load(Relaxed)
    }

    /// How many buckets are held. This includes those that have refilled but have not been swept
    /// yet.
    pub fn held(&self) -> usize {
        self.shards.iter().map(|shard| shard.lock().len()).sum()
    }

    pub(super) fn shard(&self, id: BucketId) -> &Mutex<Shard> {
        &self.shards[self.shard_of(id)]
    }

    /// Scales the id's top 16 bits to the number of shards: with 256 shards, 0x8000… is in shard
    /// 128. Sorted ids therefore have sorted shards, which `settle` relies on for its lock order.
    fn shard_of(&self, id: BucketId) -> usize {
        ((id.0 >> 112) as usize * self.shards.len()) >> 16
    }
}

impl Store for MemoryStore {
    async fn charge(&self, charges: &[Charge], access: Access, _: Option<Instant>) -> Vec<Answer> {
        let outcomes = self.settle(charges, access);
        outcomes.into_iter().map(Answer::Counted).collect()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::sync::atomic::{AtomicU64, Ordering};

    use super::*;
    use crate::engine::bucket::{Algorithm, Limit, Period, Role};

    fn take_under(store: &MemoryStore, rule: u32, caller: u128, cost: u64) -> bool {
        let bucket = caller << 32 | u128::from(rule);
        let charge = Charge {
            bucket: BucketId(bucket.wrapping_mul(0x9E37_79B9_7F4A_7C15_F39C_C060_5CED_C835)),
            limit: Limit::new(Algorithm::TokenBucket, 10, Period::SECOND, None).unwrap(),
            cost,
            action: Action::Take,
            role: Role::Enforce,
            rule,
            ..Charge::refill(BucketId(0))
        };
        store.settle(&[charge], Access::Write)[0].fits()
    }

    fn take(store: &MemoryStore, caller: u128, cost: u64) -> bool {
        take_under(store, 0, caller, cost)
    }

    #[test]
    fn a_flood_on_one_rule_costs_no_other_rule_its_buckets() {
        for (cap, callers) in [(256, 50), (1000, 740), (20_000, 14_000)] {
            let store = MemoryStore::new(cap, Clock::Manual(Arc::new(AtomicU64::new(1))));
            assert!((0..callers).all(|caller| take(&store, caller, 9)));
            assert!((0..50_000).all(|caller| take_under(&store, 1, caller, 10)));
            assert!(store.held() <= cap);
            assert!((0..callers).all(|caller| !take(&store, caller, 2)), "{cap}");
        }
    }

    #[test]
    fn a_rule_finds_room_in_a_store_that_a_flood_has_filled() {
        let store = MemoryStore::new(1000, Clock::Manual(Arc::new(AtomicU64::new(1))));
        assert!((0..5000).all(|caller| take_under(&store, 1, caller, 10)));
        assert!((0..125).all(|caller| take(&store, caller, 9)));
        assert!((0..125).all(|caller| !take(&store, caller, 2)));
    }

    #[test]
    fn a_flood_of_callers_stays_under_the_cap_and_frees_no_spent_bucket() {
        let store = MemoryStore::new(4096, Clock::Manual(Arc::new(AtomicU64::new(1))));
        assert!(take(&store, 0, 10));
        assert!((1..50_000).all(|caller| take(&store, caller, 1)));
        assert!(store.held() <= 4096);
        assert!(!take(&store, 0, 1));
    }

    #[test]
    fn refilled_buckets_are_forgotten_long_before_the_cap() {
        let now = Arc::new(AtomicU64::new(1));
        let store = MemoryStore::new(1_000_000, Clock::Manual(now.clone()));
        for caller in 0..100_000 {
            now.fetch_add(1_000, Ordering::Relaxed);
            take(&store, caller, 1);
        }
        assert!(store.held() <= MAX_SHARDS * 64);
    }
}
