//! A hold: one request's claim on a bucket, which its settlement later corrects.
//!
//! Each has a record of its own beside the bucket, so the work does not grow with their number. The
//! record is stored as a usage. `used` is the estimate. `at` and `carry` are the bucket's `at` and its
//! `used` plus 1, just after the estimate was taken. For a slot, `at` is when that ends.

use std::num::NonZeroU64;
use std::time::Duration;

use super::{Algorithm, Bucket, BucketId, Limit, Micros, Usage};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Hold {
    digest: NonZeroU64,
    /// How long its estimates can be settled, from the latest call that carried it.
    seconds: u32,
}

/// What a charge did to its hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum HoldEvent {
    /// It was to be settled, but had never been opened, had expired, or was settled already.
    Unknown,
    Opened,
    /// It was open already, so nothing more was charged.
    Renewed,
    Settled,
}

impl Hold {
    pub const LIFETIME: Duration = Duration::from_mins(15);

    pub fn new(id: &[u8]) -> Self {
        let digest = blake3::hash(id);
        let (words, _) = digest.as_bytes().as_chunks();
        Self {
            digest: NonZeroU64::MIN | u64::from_be_bytes(words[0]),
            seconds: Self::LIFETIME.as_secs() as u32,
        }
    }

    /// The same hold, lasting at least this long.
    pub fn lasting(self, span: Micros) -> Self {
        let seconds = self.seconds.max(span.div_ceil(1_000_000) as u32);
        Self { seconds, ..self }
    }

    /// The name of its record, which is in the bucket's partition.
    pub fn record_on(self, bucket: BucketId) -> BucketId {
        BucketId(bucket.0 ^ (u128::from(self.digest.get()) << 64))
    }

    /// How long the record lasts once it is written.
    pub fn lifetime(self, limit: &Limit) -> Micros {
        match limit.algorithm() {
            Algorithm::Concurrency => limit.period().micros(),
            _ => u64::from(self.seconds) * 1_000_000,
        }
    }
}

pub(super) fn is_open(record: Usage, limit: &Limit, now: Micros) -> bool {
    record.carry > 0 && (limit.algorithm() != Algorithm::Concurrency || now < record.at)
}

/// The record of an estimate that has just been taken from `bucket`.
pub(super) fn record_of(estimate: u64, bucket: &Bucket, limit: &Limit, now: Micros) -> Usage {
    Usage {
        at: match limit.algorithm() {
            Algorithm::Concurrency => now + limit.period().micros(),
            _ => bucket.usage.at,
        },
        used: estimate,
        carry: bucket.usage.used + 1,
        owes: false,
    }
}

/// When the estimate will have come back on its own, by the limit as it is now.
pub(super) fn lapses_at(record: Usage, limit: &Limit) -> Micros {
    let usage = Usage {
        at: record.at,
        used: (record.carry - 1).min(limit.most_owed()),
        ..Usage::default()
    };
    limit.arithmetic().lapses_at(limit, usage)
}

/// Frees an open hold's slot, or puts `cost` in place of its estimate.
pub(super) fn settle(bucket: &mut Bucket, limit: &Limit, record: Usage, cost: u64, now: Micros) {
    match cost.checked_sub(record.used) {
        _ if limit.algorithm() == Algorithm::Concurrency => bucket.release(record.at, 1, 0),
        Some(0) => {}
        Some(more) => bucket.usage = limit.take_on_credit(bucket.usage, more),
        None => bucket.give_back(limit, record.used - cost, lapses_at(record, limit), now),
    }
}
