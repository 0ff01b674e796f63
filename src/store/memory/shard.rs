//! One part of the memory store: its buckets, and which to drop when there are too many.

use std::cmp::Reverse;

use foldhash::HashMap;

use crate::engine::bucket::{Bucket, BucketId, Charge, Micros, Usage};

#[repr(align(64))]
pub(super) struct Shard {
    buckets: HashMap<BucketId, Stored>,
    /// The whole of those few buckets that have more to them than `Stored` holds.
    unusual: HashMap<BucketId, Bucket>,
    /// What Redis still lacks, as one charge for each bucket.
    pub pending: HashMap<BucketId, Charge>,
    cap: usize,
    /// The number of buckets at which to sweep next: twice what the last sweep left, but no more
    /// than an eighth of `cap` further. So a sweep's cost is spread over many insertions.
    sweep_at: usize,
}

struct Stored {
    /// Its usage's `at`, `used` and `carry`.
    usage: [u64; 3],
    full_at: Micros,
    rule: u32,
    /// The share of its capacity that was in use after the latest call, out of `u16::MAX`.
    share_used: u16,
    /// It was added after the latest sweep.
    is_new: bool,
    source: Source,
}

impl Stored {
    fn new(
        usage: Usage,
        full_at: Micros,
        charge: &Charge,
        share_used: f32,
        source: Source,
    ) -> Self {
        Self {
            usage: [usage.at, usage.used, usage.carry],
            full_at,
            rule: charge.rule,
            share_used: (share_used * f32::from(u16::MAX)) as u16,
            is_new: true,
            source,
        }
    }
}

/// Who decided the latest call on a bucket.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Source {
    Memory,
    /// This is a copy, and dropping it loses nothing while Redis answers.
    Redis,
}

impl Shard {
    pub fn new(cap: usize) -> Self {
        Self {
            buckets: HashMap::default(),
            unusual: HashMap::default(),
            pending: HashMap::default(),
            cap,
            sweep_at: 0,
        }
    }

    pub fn len(&self) -> usize {
        self.buckets.len()
    }

    /// As in Redis, a bucket expires when it is full again by the limit that last charged it.
    pub fn get(&self, id: BucketId, now: Micros) -> Bucket {
        let Some(stored) = self.buckets.get(&id).filter(|stored| stored.full_at > now) else {
            return Bucket::default();
        };
        let ([at, used, carry], owes) = (stored.usage, false);
        self.unusual.get(&id).map_or_else(
            || {
                Usage {
                    at,
                    used,
                    carry,
                    owes,
                }
                .into()
            },
            Bucket::clone,
        )
    }

    /// The tokens in use now in the charge's bucket, apart from slots.
    pub fn in_use(&self, Charge { bucket, limit, .. }: &Charge, now: Micros) -> u64 {
        limit.in_use(limit.advance(self.get(*bucket, now).usage, now), now)
    }

    /// Stores the charge's bucket.
    pub fn put(&mut self, charge: &Charge, bucket: &Bucket, source: Source, now: Micros) {
        let (limit, usage) = (&charge.limit, bucket.usage);
        let share_used = match (bucket.locked_until, bucket.granted) {
            (0, 0) => limit.in_use(usage, usage.at) as f32 / limit.capacity() as f32,
            _ => 1.0,
        };
        let stored = Stored::new(usage, bucket.expires_at(limit), charge, share_used, source);
        self.store(charge.bucket, (!bucket.is_unused()).then_some(stored), now);
        if usage.owes || bucket.locked_until > 0 || bucket.granted > 0 || !bucket.leased.is_empty()
        {
            self.unusual.insert(charge.bucket, bucket.clone());
        } else if !self.unusual.is_empty() {
            self.unusual.remove(&charge.bucket);
        }
    }

    /// Stores the record of the charge's hold. It counts as unused, so a full store drops it before
    /// its rule's buckets, and its estimate then stands.
    pub fn put_record(
        &mut self,
        id: BucketId,
        record: Usage,
        until: Micros,
        charge: &Charge,
        now: Micros,
    ) {
        let stored = Stored::new(record, until, charge, 0.0, Source::Memory);
        self.store(id, (!record.is_unused()).then_some(stored), now);
    }

    fn store(&mut self, id: BucketId, stored: Option<Stored>, now: Micros) {
        let Some(stored) = stored else {
            self.buckets.remove(&id);
            return;
        };
        match self.buckets.get_mut(&id) {
            Some(place) => {
                *place = Stored {
                    is_new: place.is_new,
                    ..stored
                }
            }
            None => {
                if self.buckets.len() >= self.sweep_at {
                    self.sweep(now);
                }
                self.buckets.insert(id, stored);
            }
        }
    }

    fn sweep(&mut self, now: Micros) {
        self.buckets.retain(|_, stored| stored.full_at > now);
        let room = self.cap.div_ceil(8);
        let excess = self.buckets.len().saturating_sub(self.cap - room);
        if excess > 0 {
            self.evict(excess, room);
        }
        self.buckets
            .values_mut()
            .for_each(|stored| stored.is_new = false);
        self.unusual.retain(|id, _| self.buckets.contains_key(id));
        self.pending.retain(|id, _| self.buckets.contains_key(id));
        // Sweeping at least this often shows which rule is adding buckets now.
        let len = self.buckets.len();
        self.sweep_at = (len + len.max(64).min(room)).min(self.cap);
        // Removed entries leave markers that count as occupied, and would make a nearly full table
        // double. Emptying it and filling it again clears them.
        let kept: Vec<_> = self.buckets.drain().collect();
        self.buckets.shrink_to(self.sweep_at);
        self.buckets.extend(kept);
    }

    /// Drops `count` buckets. They come first from the rule that has added the most since the last
    /// sweep, so that a flood of callers on one rule does not evict other rules' buckets. That rule
    /// keeps `reserve` buckets, so that it still limits its heaviest callers, and any further
    /// evictions come from the rules that hold the most. Within a rule, the least used buckets go
    /// first.
    fn evict(&mut self, count: usize, reserve: usize) {
        let mut all: Vec<_> = self.buckets.iter().collect();
        all.sort_unstable_by_key(|(_, stored)| (stored.rule, Reverse(stored.share_used)));
        let by_rule = || all.chunk_by(|(_, a), (_, b)| a.rule == b.rule);
        let added = |buckets: &&[(_, &Stored)]| buckets.iter().filter(|(_, s)| s.is_new).count();
        let flooding = by_rule().max_by_key(added).map(|buckets| buckets[0].1.rule);

        let ranked = by_rule().flat_map(|buckets| buckets.iter().enumerate());
        let candidates = ranked.map(|(rank, &(&id, stored))| {
            let pays = Some(stored.rule) == flooding && rank >= reserve;
            (Reverse((pays, rank)), stored.share_used, id)
        });
        let mut candidates: Vec<_> = candidates.collect();
        candidates.select_nth_unstable(count - 1);
        let evicted = candidates[..count]
            .iter()
            .filter_map(|(.., id)| self.buckets.remove(id));
        let lost = evicted
            .filter(|stored| stored.source == Source::Memory)
            .count();
        metrics::counter!("rategate_local_evictions_total").increment(lost as u64);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::bucket::{Algorithm, Limit, Period};

    #[test]
    fn a_flood_does_not_grow_the_table_past_what_the_cap_needs() {
        // One shard of the default `--max-local-buckets`, which nearly fills its table.
        let cap = 900_000 / 256;
        let needed = HashMap::<BucketId, Stored>::with_capacity_and_hasher(cap, <_>::default());
        let limit = Limit::new(Algorithm::TokenBucket, 10, Period::SECOND, None).unwrap();
        let usage = Usage {
            at: 1,
            used: 1,
            ..Usage::default()
        };
        let mut shard = Shard::new(cap);
        for caller in 0..20_000 {
            let charge = Charge {
                limit,
                ..Charge::refill(BucketId(caller))
            };
            shard.put(&charge, &usage.into(), Source::Redis, 1);
            assert!(shard.buckets.capacity() <= needed.capacity(), "{caller}");
        }
    }
}
