//! The Prometheus series of each rule.

use std::sync::Arc;

use foldhash::HashMap;
use metrics::{Counter, counter};

use crate::limiter::RuleCounts;
use crate::rules::RuleId;

/// The first this many rules to see traffic get series of their own. The rest share `(other)`.
pub(super) const MAX_LABELLED: usize = 1000;

#[derive(Default)]
pub(super) struct RuleSeries {
    labelled: HashMap<Arc<RuleId>, Counters>,
    other: Option<Counters>,
}

struct Counters {
    allowed: Counter,
    denied: Counter,
    shadow_denied: Counter,
    near_limit: Counter,
}

impl RuleSeries {
    pub fn add(&mut self, id: Arc<RuleId>, counts: RuleCounts) {
        let counters = if self.labelled.len() < MAX_LABELLED || self.labelled.contains_key(&id) {
            let entry = self.labelled.entry(id);
            entry.or_insert_with_key(|id| Counters::new(&id.domain, &id.name))
        } else {
            self.other
                .get_or_insert_with(|| Counters::new("", "(other)"))
        };
        counters.allowed.increment(counts.allowed);
        counters.denied.increment(counts.denied);
        counters.shadow_denied.increment(counts.shadow_denied);
        counters.near_limit.increment(counts.near_limit);
    }
}

impl Counters {
    fn new(domain: &str, rule: &str) -> Self {
        let (domain, rule) = (("domain", domain.to_owned()), ("rule", rule.to_owned()));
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
}
