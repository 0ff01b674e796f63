//! What a call says about a request.

use std::time::Duration;

use smallvec::SmallVec;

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
    /// After the lookup of its callers, those that were added come last.
    pub entries: Vec<Entry>,
    pub lookups: Lookups,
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

/// What the lookup of callers did to a descriptor.
#[derive(Clone, Debug, Default)]
pub struct Lookups {
    /// For each sent entry that had a row: its place, and how many entries the row added.
    found: SmallVec<(u8, u8), 4>,
    /// The entries that were sent, if any of them were replaced.
    sent: Option<Box<[Entry]>>,
}

impl Lookups {
    /// A descriptor has 64 entries at most, and a row adds 32.
    pub(in crate::engine) fn note(&mut self, source: usize, added: usize) {
        self.found.push((source as u8, added as u8));
    }
}

impl Descriptor {
    /// The entries that it came with.
    pub fn sent(&self) -> &[Entry] {
        match &self.lookups.sent {
            Some(sent) => sent,
            None => &self.entries[..self.first_added()],
        }
    }

    /// Each sent entry that had a row, with the entries that the row added.
    pub fn additions(&self) -> impl Iterator<Item = (&Entry, &[Entry])> {
        let (sent, mut added) = (self.sent(), &self.entries[self.first_added()..]);
        self.lookups
            .found
            .iter()
            .filter_map(move |&(source, count)| {
                Some((
                    sent.get(usize::from(source))?,
                    added.split_off(..count.into())?,
                ))
            })
    }

    /// Drops the sent entries whose keys were added.
    pub(in crate::engine) fn drop_replaced(&mut self) {
        let (sent, added) = self.entries.split_at(self.first_added());
        let is_kept = |entry: &&Entry| added.iter().all(|other| other.key != entry.key);
        if !sent.iter().all(|entry| is_kept(&entry)) {
            self.lookups.sent = Some(sent.into());
            self.entries = sent.iter().filter(is_kept).chain(added).cloned().collect();
        }
    }

    fn first_added(&self) -> usize {
        let counts = self
            .lookups
            .found
            .iter()
            .map(|&(_, count)| usize::from(count));
        self.entries.len() - counts.sum::<usize>()
    }
}
