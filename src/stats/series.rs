//! The Prometheus series of each rule.
//!
//! They are kept and written here because the recorder can forget a series only for being idle,
//! which would reset a quiet rule's counts.

use std::fmt::Write;
use std::sync::Arc;

use foldhash::HashMap;

use crate::engine::rules::RuleId;
use crate::stats::RuleCounts;

/// This many rules at a time get series of their own. The rest share `(other)`.
pub const MAX_LABELLED: usize = 1000;

#[derive(Default)]
pub(super) struct RuleSeries {
    labelled: HashMap<Arc<RuleId>, RuleCounts>,
    other: Option<RuleCounts>,
}

impl RuleSeries {
    /// Returns whether this made a new series.
    pub fn add(&mut self, id: Arc<RuleId>, counts: RuleCounts) -> bool {
        let before = self.labelled.len();
        *match before < MAX_LABELLED || self.labelled.contains_key(&id) {
            true => self.labelled.entry(id).or_default(),
            false => self.other.get_or_insert_default(),
        } += counts;
        self.labelled.len() > before
    }

    pub fn retain(&mut self, is_live: impl Fn(&RuleId) -> bool) {
        self.labelled.retain(|id, _| is_live(id));
    }

    pub fn write(&self, page: &mut String) {
        let labelled = self
            .labelled
            .iter()
            .map(|(id, counts)| (&*id.domain, &*id.name, counts));
        let rules = labelled.chain(self.other.iter().map(|counts| ("", "(other)", counts)));
        let decisions = rules.clone().flat_map(|(domain, rule, counts)| {
            let results = [
                ("allowed", counts.allowed),
                ("denied", counts.denied),
                ("shadow_denied", counts.shadow_denied),
            ];
            results.map(|(result, count)| {
                (
                    [("domain", domain), ("rule", rule), ("result", result)],
                    count,
                )
            })
        });
        write_counter(
            page,
            "rategate_decisions_total",
            "Decisions, by rule and result",
            decisions,
        );
        let unaligned = rules.clone().filter(|(.., counts)| counts.unaligned > 0);
        write_counter(
            page,
            "rategate_unaligned_total",
            "Calls that lacked a readable entry for the rule's time_zone or starts_at",
            unaligned.map(|(domain, rule, counts)| {
                ([("domain", domain), ("rule", rule)], counts.unaligned)
            }),
        );
        write_counter(
            page,
            "rategate_near_limit_total",
            "Allowed calls that left the bucket nearly empty",
            rules.map(|(domain, rule, counts)| {
                ([("domain", domain), ("rule", rule)], counts.near_limit)
            }),
        );
    }
}

/// One counter in Prometheus's text format, or nothing if it has no series.
pub fn write_counter<'a>(
    page: &mut String,
    name: &str,
    help: &str,
    series: impl Iterator<Item = (impl IntoIterator<Item = (&'a str, &'a str)>, u64)>,
) {
    for (place, (labels, count)) in series.enumerate() {
        if place == 0 {
            let _ = writeln!(page, "# HELP {name} {help}\n# TYPE {name} counter");
        }
        page.push_str(name);
        page.push('{');
        for (place, (label, value)) in labels.into_iter().enumerate() {
            page.extend([if place == 0 { "" } else { "," }, label, "=\""]);
            for character in value.chars() {
                match character {
                    '\n' => page.push_str("\\n"),
                    '\\' | '"' => page.extend(['\\', character]),
                    _ => page.push(character),
                }
            }
            page.push('"');
        }
        let _ = writeln!(page, "}} {count}");
    }
}
