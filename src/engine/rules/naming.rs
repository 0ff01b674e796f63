//! Which bucket a descriptor falls in.
//!
//! Callers choose the values, so the name is a BLAKE3 digest of parts that each carry their length:
//! no two buckets meet, and no address or API key shows in the store. Changing what is hashed
//! empties every bucket, and needs a new format version in the Redis key.

use std::borrow::Cow;

use smallvec::SmallVec;

use super::PerKey;
use crate::engine::bucket::{BucketId, Limit};

/// Names the buckets of one rule and of the overrides that share them.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct BucketNamer {
    /// The same for all rules that share buckets.
    seed: [u8; 32],
}

#[derive(Default)]
struct Parts(SmallVec<u8, 128>);

impl Parts {
    /// Rate and burst play no part, so that an edit keeps what was used.
    fn of_limit(domain: &str, owner: &str, limit: &Limit) -> Self {
        let mut parts = Self::default();
        for text in [domain, owner, limit.algorithm().as_str()] {
            parts.text(text);
        }
        if limit.algorithm().is_window() {
            parts.text(limit.period().micros().to_le_bytes());
            parts.number(limit.period().months().into());
        }
        parts
    }

    fn number(&mut self, number: usize) {
        self.0
            .extend_from_slice_copy(&(number as u32).to_le_bytes());
    }

    fn text(&mut self, text: impl AsRef<[u8]>) {
        self.number(text.as_ref().len());
        self.0.extend_from_slice_copy(text.as_ref());
    }
}

impl BucketNamer {
    /// `per` is sorted.
    pub fn new(domain: &str, owner: &str, limit: &Limit, per: &[PerKey]) -> Self {
        let mut parts = Parts::of_limit(domain, owner, limit);
        per.iter().for_each(|key| parts.text(key.name()));
        let seed = blake3::hash(&parts.0).into();
        Self { seed }
    }

    /// `values_of` gives the values of one item of `per`. Descriptors that have none share one
    /// bucket, so leaving an entry out gains nothing.
    pub fn bucket<'a, V: Iterator<Item = Cow<'a, [u8]>>>(
        &self,
        per: &'a [PerKey],
        values_of: impl Fn(&'a PerKey) -> V,
    ) -> BucketId {
        let mut parts = Parts::default();
        for key in per {
            let mut values: SmallVec<_, 2> = values_of(key).collect();
            values.sort_unstable();
            values.dedup();
            parts.number(values.len());
            values.iter().for_each(|value| parts.text(value));
        }
        bucket_id(blake3::keyed_hash(&self.seed, &parts.0))
    }
}

/// The bucket of a limit that has no `per`: one for each domain and list of keys and values.
pub(super) fn bucket_by_all_entries(
    domain: &str,
    owner: &str,
    limit: &Limit,
    entries: &[(&[u8], &[u8])],
) -> BucketId {
    let mut parts = Parts::of_limit(domain, owner, limit);
    for (key, value) in entries {
        parts.text(key);
        parts.text(value);
    }
    bucket_id(blake3::hash(&parts.0))
}

/// The bucket in which a shadow override counts, in place of the one that it would inherit.
pub(super) fn shadow_bucket(rule: &str, inherited: BucketId) -> BucketId {
    let mut parts = Parts::default();
    parts.text(inherited.0.to_be_bytes());
    parts.text(rule);
    bucket_id(blake3::hash(&parts.0)).in_partition_of(inherited)
}

fn bucket_id(digest: blake3::Hash) -> BucketId {
    let (halves, _) = digest.as_bytes().as_chunks();
    BucketId(u128::from_be_bytes(halves[0]))
}
