//! What names a bucket, and what it stores.

/// A time since the Unix epoch, or a span of time, in microseconds: the unit of Redis's clock.
pub type Micros = u64;

/// A digest that tells one bucket from all others.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct BucketId(pub u128);

impl BucketId {
    /// A store that is sharded keeps the buckets of one partition together.
    pub const PARTITIONS: usize = 64;

    pub fn partition(self) -> usize {
        (self.0 % Self::PARTITIONS as u128) as usize
    }

    /// Another bucket that belongs to this one. Each `purpose` and `number` names its own.
    pub fn derived(self, purpose: &str, number: u64) -> Self {
        let parts = [&self.0.to_be_bytes()[..], &number.to_be_bytes()].concat();
        let digest = blake3::derive_key(purpose, &parts);
        let (halves, _) = digest.as_chunks();
        Self(u128::from_be_bytes(halves[0]))
    }

    pub fn in_partition_of(self, other: Self) -> Self {
        Self(self.0 - self.partition() as u128 + other.partition() as u128)
    }
}

/// What a bucket stores. It records what was used, not what is left, so that it keeps its meaning
/// when the limit is edited. The default is a bucket that nobody has used.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    /// Token bucket: when the latest token came back. Windows: when the window began.
    pub at: Micros,
    /// Whole tokens in use.
    pub used: u64,
    /// Token bucket: refill too small to be a microsecond. Sliding window: the last window's count.
    pub carry: u64,
    /// What is in use above the capacity is debt from a settlement or a booking. It is owed in full,
    /// where any other excess is forgotten.
    pub owes: bool,
}

impl Usage {
    /// With `cost` more in use, up to `ceiling`. A window keeps a count that is already above a
    /// lowered limit: 80 used stay 80 when the limit becomes 50.
    pub(super) fn with_more(self, cost: u64, ceiling: u64) -> Self {
        let used = (self.used + cost).min(ceiling).max(self.used);
        Self { used, ..self }
    }

    /// Applies `change` to all but `kept` of the tokens in use.
    pub(super) fn apart_from(mut self, kept: u64, change: impl FnOnce(Self) -> Self) -> Self {
        self.used = self.used.saturating_sub(kept);
        self = change(self);
        self.used += kept;
        self
    }

    /// Whether forgetting this bucket would change nothing.
    pub fn is_unused(&self) -> bool {
        self.used == 0 && self.carry == 0
    }
}
