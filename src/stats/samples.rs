//! Samples of who called, and of what matched nothing, for the admin API.
//!
//! The first events of each kind are all kept. After that only a random share is, and each sample
//! has a weight: if one in eight is kept, it counts as eight. So a quiet rule is counted exactly,
//! and a busy one costs little.

use std::sync::Arc;

use super::RuleCounts;
use super::text::push_printable;
use crate::engine::bucket::BucketId;
use crate::engine::rules::RuleId;
use crate::engine::{Call, Verdict};

/// Between two collections, this many events of one kind are kept before sampling begins.
const ALL_KEPT: u64 = 256;
/// Bounds the samples when many rules are busy. Once this many are held, the share that is kept
/// halves with every 64 more.
const MANY_SAMPLES: usize = 768;
const MAX_TEXT_BYTES: usize = 120;
const MAX_LIST_BYTES: usize = 400;

#[derive(Default)]
pub(super) struct Samples {
    pub callers: Vec<CallerSample>,
    pub unmatched: Vec<Unmatched>,
    unmatched_seen: u64,
    random: fastrand::Rng,
}

pub(super) struct CallerSample {
    pub rule: Arc<RuleId>,
    pub bucket: Option<BucketId>,
    pub caller: String,
    pub example: Sample,
    pub denied: bool,
    pub weight: u64,
}

pub(super) struct Unmatched {
    pub example: Sample,
    pub weight: u64,
}

/// A descriptor as printable text in one allocation: the domain and each entry on a line.
#[derive(Clone, Default, serde::Serialize, serde::Deserialize)]
pub struct Sample {
    lines: String,
    by_route_and_key: bool,
    exact: bool,
}

/// One call's descriptor, cut short if it was long.
pub struct Example {
    pub domain: String,
    /// As `KEY=VALUE`.
    pub entries: Vec<String>,
    /// It was a backend's call, so the entries start with its route and its key.
    pub by_route_and_key: bool,
    /// Nothing was cut or escaped, so it can be passed to `explain`.
    pub exact: bool,
}

impl Sample {
    fn new(call: &Call, descriptor: usize) -> Self {
        let mut lines = String::with_capacity(64);
        push_printable(&mut lines, call.domain.as_bytes(), MAX_TEXT_BYTES);
        let entries = call.descriptors[descriptor].sent().iter();
        push_entries(
            &mut lines,
            '\n',
            entries.clone().map(|entry| (&*entry.key, &*entry.value)),
        );
        let length: usize = entries
            .map(|entry| entry.key.len() + entry.value.len() + 2)
            .sum();
        Self {
            exact: lines.len() == call.domain.len() + length && !lines.contains('…'),
            lines,
            by_route_and_key: call.by_route_and_key,
        }
    }

    /// The domain and the keys, without the values.
    pub fn shape(&self) -> String {
        let mut lines = self.lines.split('\n');
        let domain = lines.next();
        let keys = lines.map(|entry| entry.split('=').next().unwrap_or_default());
        domain
            .into_iter()
            .chain(keys)
            .collect::<Vec<_>>()
            .join("\n")
    }

    pub fn to_example(&self) -> Example {
        let mut lines = self.lines.split('\n').map(str::to_owned);
        Example {
            domain: lines.next().unwrap_or_default(),
            entries: lines.collect(),
            by_route_and_key: self.by_route_and_key,
            exact: self.exact,
        }
    }
}

impl Samples {
    /// `counts` are the rule's counts, including this verdict.
    pub fn caller(&mut self, call: &Call, verdict: &Verdict, counts: &RuleCounts) {
        let denied = !verdict.passes();
        let seen = if denied {
            counts.denied + counts.shadow_denied
        } else {
            counts.allowed
        };
        let Some(weight) = self.sample(seen, self.callers.len()) else {
            return;
        };
        let entries = verdict.counted_entries(call);
        let mut caller = String::with_capacity(32);
        let values = verdict.rule.per_values(entries);
        push_entries(&mut caller, ' ', values.map(|per| (per.label, per.value)));
        self.callers.push(CallerSample {
            rule: verdict.rule.id.clone(),
            bucket: verdict.bucket,
            caller,
            example: Sample::new(call, verdict.descriptor),
            denied,
            weight,
        });
    }

    pub fn unmatched(&mut self, call: &Call, descriptor: usize) {
        self.unmatched_seen += 1;
        let Some(weight) = self.sample(self.unmatched_seen, 0) else {
            return;
        };
        let example = Sample::new(call, descriptor);
        self.unmatched.push(Unmatched { example, weight });
    }

    /// Starts the next period, once the collector has taken the samples.
    pub fn restart(&mut self) {
        self.unmatched_seen = 0;
    }

    /// Decides whether to keep the `seen`th event of its kind while `held` samples are held, and
    /// gives its weight if so.
    fn sample(&mut self, seen: u64, held: usize) -> Option<u64> {
        let for_this_kind = (8 * (seen / ALL_KEPT)).next_power_of_two();
        let weight = for_this_kind.max(1 << (held.saturating_sub(MANY_SAMPLES) / 64).min(32));
        (self.random.u64(..) & (weight - 1) == 0).then_some(weight)
    }
}

fn push_entries<'a>(
    text: &mut String,
    separator: char,
    entries: impl Iterator<Item = (&'a [u8], impl AsRef<[u8]>)>,
) {
    for (key, value) in entries {
        if text.len() > MAX_LIST_BYTES {
            return text.push('…');
        }
        text.extend((!text.is_empty()).then_some(separator));
        push_printable(text, key, MAX_TEXT_BYTES);
        text.push('=');
        push_printable(text, value.as_ref(), MAX_TEXT_BYTES);
    }
}
