//! Collects the workers' tallies into the process's metrics.

use std::sync::Arc;

use foldhash::HashMap;
use metrics::{Counter, counter, histogram};
use parking_lot::Mutex;

use super::tally::{RuleCounts, Tally};
use crate::rules::RuleId;

/// The first this many rules to see traffic get series of their own. The rest share `(other)`.
const MAX_LABELLED_RULES: usize = 1000;

#[derive(Default)]
pub struct Ledger {
    tallies: Mutex<Vec<Arc<Mutex<Tally>>>>,
    series: Mutex<HashMap<Arc<RuleId>, RuleSeries>>,
}

struct RuleSeries {
    allowed: Counter,
    denied: Counter,
    shadow_denied: Counter,
    near_limit: Counter,
}

impl Ledger {
    pub(super) fn open_tally(&self) -> Arc<Mutex<Tally>> {
        let tally = Arc::default();
        self.tallies.lock().push(Arc::clone(&tally));
        tally
    }

    /// Call this before each scrape, and often enough in between that tallies stay small.
    pub fn collect(&self) {
        let mut series = self.series.lock();
        let other = RuleId::new("", "(other)");
        for tally in self.tallies.lock().iter() {
            let Tally {
                calls,
                rules,
                durations,
            } = std::mem::take(&mut *tally.lock());

            counter!("rategate_calls_total", "result" => "allowed").increment(calls.allowed);
            counter!("rategate_calls_total", "result" => "denied").increment(calls.denied);
            counter!("rategate_calls_total", "result" => "error").increment(calls.failed);
            counter!("rategate_degraded_total").increment(calls.degraded);
            counter!("rategate_unmatched_total").increment(calls.unmatched_descriptors);
            let seconds = histogram!("rategate_decision_duration_seconds");
            durations.into_iter().for_each(|took| seconds.record(took));

            for (id, counts) in rules {
                let labelled = series.len() < MAX_LABELLED_RULES || series.contains_key(&id);
                let id = if labelled { id } else { other.clone() };
                let series = series
                    .entry(id)
                    .or_insert_with_key(|id| RuleSeries::new(id));
                series.add(counts);
            }
        }
    }
}

impl RuleSeries {
    fn new(id: &RuleId) -> Self {
        let (domain, rule) = (("domain", id.domain.clone()), ("rule", id.name.clone()));
        let decisions = |result: &str| {
            let labels = [domain.clone(), rule.clone(), ("result", result.to_owned())];
            counter!("rategate_decisions_total", &labels)
        };
        Self {
            allowed: decisions("allowed"),
            denied: decisions("denied"),
            shadow_denied: decisions("shadow_denied"),
            near_limit: counter!("rategate_near_limit_total", &[domain, rule]),
        }
    }

    fn add(&self, counts: RuleCounts) {
        self.allowed.increment(counts.allowed);
        self.denied.increment(counts.denied);
        self.shadow_denied.increment(counts.shadow_denied);
        self.near_limit.increment(counts.near_limit);
    }
}
