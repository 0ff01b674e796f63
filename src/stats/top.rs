//! The busiest and the most denied callers of each rule, in a fixed amount of memory.

use std::cmp::Reverse;
use std::sync::Arc;

use foldhash::HashMap;

use super::samples::{CallerSample, Sample};
use crate::engine::bucket::BucketId;
use crate::engine::rules::RuleId;

/// When there are more callers than this, half are forgotten. Each is ranked within its own rule,
/// so that a busy rule cannot crowd out the callers of a quiet one.
const MAX_CALLERS: usize = 4096;

#[derive(Clone, Default)]
pub(super) struct Top(HashMap<Who, Counts>);

type Who = (Arc<RuleId>, Option<BucketId>, String);

#[derive(Clone, Default)]
struct Counts {
    example: Sample,
    calls: u64,
    denied: u64,
}

impl Counts {
    fn add(&mut self, more: &Self) {
        self.example.clone_from(&more.example);
        self.calls = self.calls.saturating_add(more.calls);
        self.denied = self.denied.saturating_add(more.denied);
    }
}

pub struct Caller {
    pub rule: Arc<RuleId>,
    /// Blocks and exemptions have none.
    pub bucket: Option<BucketId>,
    /// Its entries, as printable text.
    pub caller: String,
    pub example: Sample,
    pub calls: u64,
    /// With those that a shadow rule would have denied.
    pub denied: u64,
}

impl Top {
    pub fn add(&mut self, seen: CallerSample) {
        if self.0.len() >= MAX_CALLERS {
            self.drop_the_lower_half();
        }
        let counts = self
            .0
            .entry((seen.rule, seen.bucket, seen.caller))
            .or_default();
        counts.example = seen.example;
        counts.calls += seen.weight;
        counts.denied += seen.weight * u64::from(seen.denied);
    }

    /// Adds what another replica has counted. The size of its report is the bound on this.
    pub fn add_reported(&mut self, caller: Caller) {
        let who = (caller.rule, caller.bucket, caller.caller);
        self.0.entry(who).or_default().add(&Counts {
            example: caller.example,
            calls: caller.calls,
            denied: caller.denied,
        });
    }

    fn drop_the_lower_half(&mut self) {
        let mut all = ranked(self.0.drain(), |(who, counts)| {
            (who.0.digest(), [counts.calls, counts.denied])
        });
        all.select_nth_unstable_by_key(MAX_CALLERS / 2, |(rank, (_, counts))| {
            (*rank, Reverse(counts.calls))
        });
        let kept = all.into_iter().take(MAX_CALLERS / 2);
        self.0.extend(kept.map(|(_, caller)| caller));
    }

    pub fn sum<'a>(tops: impl Iterator<Item = &'a Self>) -> Vec<Caller> {
        let mut sum = HashMap::<&Who, Counts>::default();
        for (who, counts) in tops.flat_map(|top| &top.0) {
            sum.entry(who).or_default().add(counts);
        }
        let caller = |(
            who,
            Counts {
                example,
                calls,
                denied,
            },
        ): (&Who, _)| {
            let (rule, bucket, caller) = who.clone();
            Caller {
                rule,
                bucket,
                caller,
                example,
                calls,
                denied,
            }
        };
        sum.into_iter().map(caller).collect()
    }
}

/// Gives each caller its best place within its own rule, by calls or by denials. `counts_of` gives
/// the rule's digest and those two counts.
pub(super) fn ranked<T>(
    callers: impl IntoIterator<Item = T>,
    counts_of: impl Fn(&T) -> (u64, [u64; 2]),
) -> Vec<(usize, T)> {
    let mut all = Vec::from_iter(callers.into_iter().map(|caller| (usize::MAX, caller)));
    for measure in 0..2 {
        let rule = |caller: &T| counts_of(caller).0;
        let count = |caller: &T| counts_of(caller).1[measure];
        all.sort_unstable_by_key(|(_, caller)| (rule(caller), Reverse(count(caller))));
        for of_rule in all.chunk_by_mut(|a, b| rule(&a.1) == rule(&b.1)) {
            let counted = of_rule.iter_mut().take_while(|(_, c)| count(c) > 0);
            for (rank, (best, _)) in counted.enumerate() {
                *best = rank.min(*best);
            }
        }
    }
    all
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_under_one_rule_hides_neither_its_heavy_callers_nor_a_quiet_rule() {
        let mut top = Top::default();
        let (busy, quiet) = (RuleId::new("d", "busy"), RuleId::new("d", "quiet"));
        let mut see = |rule: &Arc<RuleId>, caller: String, denied, weight| {
            top.add(CallerSample {
                rule: rule.clone(),
                bucket: None,
                caller,
                example: Sample::default(),
                denied,
                weight,
            });
        };
        see(&quiet, "rare".into(), false, 1);
        see(&busy, "denied".into(), true, 1);
        for n in 0..50_000 {
            see(&busy, n.to_string(), false, 64);
            if n % 100 == 0 {
                see(&busy, "heavy".into(), false, 64);
            }
        }
        let callers = Top::sum([&top].into_iter());
        let calls = |name| callers.iter().find(|c| c.caller == name).map(|c| c.calls);
        assert!(callers.len() <= MAX_CALLERS);
        assert_eq!(
            ["rare", "denied", "heavy"].map(calls),
            [Some(1), Some(1), Some(500 * 64)]
        );
    }
}
