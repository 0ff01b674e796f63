//! The few rules that are worth comparing with a given one. Comparing it with all that match the
//! same calls would be quadratic where thousands of rules have the same terms.

use foldhash::HashMap;

use super::index::Groups;
use super::set::Rules;
use super::{Effect, Entry, Rule, RuleSet, Term, WorkBudget};
use crate::engine::bucket::Role;

/// Of rules that have the same terms, only this many are compared with another.
const MAX_COMPARED: usize = 32;

impl RuleSet {
    /// The highest rules of `rule`'s family that match a typical call of its own.
    pub(super) fn highest_overlapping(&self, rule: &Rule) -> Rules<'_> {
        let family_at = |place: &u32| self.active()[*place as usize].family();
        self.in_order(self.overlapping(rule).into_iter().map(|group| {
            let rest = &group[group.partition_point(|place| family_at(place) < rule.family())..];
            let family = rest.partition_point(|place| family_at(place) == rule.family());
            &rest[..family.min(MAX_COMPARED)]
        }))
    }

    /// The rules that match a typical call of `rule`'s. Of many with the same terms, it gives the
    /// lowest limits that always apply.
    pub fn tightest_overlapping(&self, rule: &Rule) -> Rules<'_> {
        let tightest = self
            .conflict_cache()
            .tightest
            .get_or_init(|| self.tightest_of_large_groups());
        let groups = self.overlapping(rule).into_iter();
        self.in_order(groups.map(|group| tightest.get(&group[0]).map_or(group, Vec::as_slice)))
    }

    fn overlapping(&self, rule: &Rule) -> Groups<'_> {
        let typical: Vec<Entry> = rule.terms().filter_map(Term::example).collect();
        WorkBudget::unbounded(|budget| self.matching_groups(&rule.id.domain, &typical, budget))
    }

    fn tightest_of_large_groups(&self) -> HashMap<u32, Vec<u32>> {
        let calls_a_microsecond = |&place: &u32| {
            let rule = &self.active()[place as usize];
            let Effect::Limit(limit) = rule.effect else {
                return None;
            };
            let lasts = rule.definition()?.spec.expires_at.is_none();
            let calls = limit.rate() as f64 / rule.cost as f64;
            (lasts && rule.role == Role::Enforce && rule.root().is_none())
                .then(|| (calls / limit.period().micros() as f64, place))
        };
        let tightest = |group: &[u32]| {
            let mut limits: Vec<_> = group.iter().filter_map(calls_a_microsecond).collect();
            limits.sort_by(|a, b| a.0.total_cmp(&b.0));
            limits.truncate(MAX_COMPARED);
            (
                group[0],
                limits.into_iter().map(|(_, place)| place).collect(),
            )
        };
        self.groups()
            .filter(|group| group.len() > MAX_COMPARED)
            .map(tightest)
            .collect()
    }
}
