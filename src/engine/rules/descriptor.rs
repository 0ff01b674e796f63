//! What a call says about a request.

use std::time::Duration;

use super::effect::Effect;
use crate::engine::bucket::Hold;

/// One fact about a request. Callers choose both parts, and neither need be UTF-8.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Entry {
    pub key: Vec<u8>,
    pub value: Vec<u8>,
}

impl Entry {
    pub fn new(key: impl Into<Vec<u8>>, value: impl Into<Vec<u8>>) -> Self {
        let (key, value) = (key.into(), value.into());
        Self { key, value }
    }
}

/// The entries that rules match, and what to charge to those that do.
#[derive(Clone, Debug, Default)]
pub struct Descriptor {
    pub entries: Vec<Entry>,
    /// `None` leaves the cost to each rule.
    pub cost: Option<u64>,
    /// For the rules that have a `unit`, by unit.
    pub costs: Vec<(String, u64)>,
    pub refund: bool,
    pub hold: Option<Hold>,
    /// The costs are the true ones, and end the hold.
    pub settles: bool,
    /// How long the caller will wait for its token buckets to have room.
    pub max_wait: Duration,
    /// The caller's own limit, in place of the rules.
    pub limit: Option<Effect>,
}
