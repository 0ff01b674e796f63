//! The shapes of the descriptors that arrived and matched no rule.

use std::cmp::Reverse;

use foldhash::HashMap;
use jiff::Timestamp;

use super::samples::{Example, Sample, Unmatched};

/// When there are more shapes than this, the half that was seen longest ago is forgotten.
const MAX_SHAPES: usize = 256;

/// By domain and keys.
#[derive(Clone, Default)]
pub(super) struct Shapes(HashMap<String, Seen>);

/// How often a shape has come, its latest example, and when that came.
pub(super) type Seen = (u64, Sample, Timestamp);

/// Descriptors of one domain that have the same keys, in the same order.
pub struct Shape {
    /// A recent one.
    pub example: Example,
    pub count: u64,
    pub last_seen: Timestamp,
}

impl Shapes {
    pub fn add(&mut self, seen: Unmatched, now: Timestamp) {
        let shape = seen.example.shape();
        let count = self.0.get(&shape).map_or(0, |(count, ..)| *count);
        if count == 0 && self.0.len() >= MAX_SHAPES {
            let mut all: Vec<_> = self.0.drain().collect();
            all.sort_unstable_by_key(|(_, (count, _, at))| Reverse((at.as_second() / 60, *count)));
            self.0.extend(all.into_iter().take(MAX_SHAPES / 2));
        }
        self.0
            .insert(shape, (count + seen.weight, seen.example, now));
    }

    /// Adds what another replica has counted.
    pub fn add_reported(&mut self, (count, sample, at): Seen) {
        let known = self.0.entry(sample.shape());
        let known = known.or_insert((0, Sample::default(), Timestamp::MIN));
        known.0 = known.0.saturating_add(count);
        if at >= known.2 {
            (known.1, known.2) = (sample, at);
        }
    }

    /// The commonest first.
    pub fn commonest(&self) -> impl Iterator<Item = &Seen> {
        let mut shapes: Vec<_> = self.0.iter().collect();
        shapes.sort_unstable_by_key(|(shape, (count, ..))| (Reverse(*count), *shape));
        shapes.into_iter().take(MAX_SHAPES).map(|(_, seen)| seen)
    }

    pub fn list(&self) -> Vec<Shape> {
        let shape = |(count, sample, last_seen): &Seen| Shape {
            example: sample.to_example(),
            count: *count,
            last_seen: *last_seen,
        };
        self.commonest().map(shape).collect()
    }
}
