//! Overrides that get in each other's way: one that can never win, and two that only their names
//! put in order.

use super::ties::{TieIndex, are_rivals, ties};
use super::{Rule, RuleSet};

const MAX_LISTED: usize = 20;

impl RuleSet {
    /// An override that wins every call that `rule` matches.
    pub fn displaced_by(&self, rule: &Rule) -> Option<&Rule> {
        rule.root()?;
        let mut matching = self.highest_overlapping(rule).into_iter();
        matching.find(|other| always_displaces(other, rule))
    }

    /// Why `rule` is an override that can never take effect, with the remedy.
    pub fn never_wins(&self, rule: &Rule) -> Option<String> {
        let winner = &self.displaced_by(rule)?.id.name;
        Some(format!(
            "it can never take effect, since {winner:?} wins every call that it matches; \
             edit that rule, or give this one `overrides: {winner}`"
        ))
    }

    /// Names an override that ties with `rule` on some call, with the remedy.
    pub fn tie(&self, rule: &Rule) -> Option<String> {
        let index = self
            .conflict_cache()
            .ties
            .get_or_init(|| TieIndex::new(self.active()));
        let mut candidates = index.candidates(rule).map(|place| &self.active()[place]);
        let other = candidates.find(|other| ties(rule, other))?;
        let (winner, loser) = match rule.id.name < other.id.name {
            true => (&rule.id.name, &other.id.name),
            false => (&other.id.name, &rule.id.name),
        };
        Some(format!(
            "on a call that {:?} matches too, {winner:?} wins only because its name sorts first; \
             have the one that should win override the other, as with `overrides: {winner}` on {loser:?}",
            other.id.name
        ))
    }

    /// The first few rules that have either kind of conflict.
    pub fn conflicts(&self) -> &[String] {
        let describe = |rule: &Rule| {
            let conflict = self.never_wins(rule).or_else(|| self.tie(rule))?;
            Some(format!(
                "{}: rule {:?}: {conflict}",
                rule.origin()?,
                rule.id.name
            ))
        };
        let first = || {
            self.active()
                .iter()
                .filter_map(describe)
                .take(MAX_LISTED)
                .collect()
        };
        self.conflict_cache().listed.get_or_init(first)
    }
}

fn always_displaces(winner: &Rule, rule: &Rule) -> bool {
    let (Some(its), Some(own)) = (winner.written(), rule.written()) else {
        return false;
    };
    let outlasts = match (
        its.definition.spec.expires_at,
        own.definition.spec.expires_at,
    ) {
        (None, _) => true,
        (Some(its_end), own_end) => own_end.is_some_and(|own_end| own_end <= its_end),
    };
    are_rivals(winner, rule)
        && (its.rank, &rule.id.name) > (own.rank, &winner.id.name)
        && (!winner.is_shadow() || rule.is_shadow())
        && outlasts
        && its
            .terms
            .iter()
            .all(|needed| rule.terms().any(|term| term.implies(needed)))
}
