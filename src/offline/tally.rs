//! Counts denials by caller, in bounded memory.

use std::sync::Arc;

use foldhash::HashMap;

use crate::engine::rules::RuleId;
use crate::engine::{Call, Verdict};
use crate::stats::printable;

/// At this many callers, the half with the lowest counts is dropped.
pub const MAX_CALLERS: usize = 200_000;
const MAX_VALUE_BYTES: usize = 256;

#[derive(Default)]
pub struct Tally {
    /// By the caller's values, after the rule's name if rules are told apart.
    counts: HashMap<Box<[u8]>, Count>,
    key: Vec<u8>,
    pub has_dropped: bool,
}

pub struct Count {
    /// The rule that last moved the count away from 0.
    pub rule: Arc<RuleId>,
    pub count: i64,
}

impl Tally {
    /// Counts a denial for its rule and caller.
    pub fn add_by_rule(&mut self, call: &Call, verdict: &Verdict) {
        self.add(&verdict.rule.id.name, call, verdict, 1);
    }

    /// Changes the count of a denial's caller, whatever the rule.
    pub fn add_by_caller(&mut self, call: &Call, verdict: &Verdict, change: i64) {
        self.add("", call, verdict, change);
    }

    fn add(&mut self, group: &str, call: &Call, verdict: &Verdict, change: i64) {
        let (rule, key) = (verdict.rule, &mut self.key);
        key.clear();
        key.extend_from_slice(group.as_bytes());
        let values = rule.per_values(rule.entries_of(&call.descriptors()[verdict.descriptor]));
        for per in values.filter(|per| rule.tells_callers_apart(per)) {
            for part in [
                b" ",
                per.label,
                b"=",
                &per.value[..per.value.len().min(MAX_VALUE_BYTES)],
            ] {
                key.extend_from_slice(part);
            }
        }
        if let Some(known) = self.counts.get_mut(key.as_slice()) {
            if known.count == 0 {
                known.rule = rule.id.clone();
            }
            known.count += change;
            return;
        }
        if self.counts.len() >= MAX_CALLERS {
            let mut all = Vec::from_iter(self.counts.drain());
            all.select_nth_unstable_by_key(MAX_CALLERS / 2, |(_, known)| -known.count.abs());
            self.counts.extend(all.into_iter().take(MAX_CALLERS / 2));
            self.has_dropped = true;
        }
        let first = Count {
            rule: rule.id.clone(),
            count: change,
        };
        self.counts.insert(key.as_slice().into(), first);
    }

    /// Each caller, fit to show. One that is empty stands for all who share the rule's one bucket.
    pub fn into_counts(self) -> impl Iterator<Item = (String, Count)> {
        self.counts.into_iter().map(|(key, count)| {
            // A rule's name has no space.
            let caller = key
                .splitn(2, |&byte| byte == b' ')
                .nth(1)
                .unwrap_or_default();
            (printable(caller, usize::MAX), count)
        })
    }
}
