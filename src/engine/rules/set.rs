//! A snapshot of all rules, and which of them apply to a descriptor.

use std::sync::Arc;

use foldhash::HashMap;
use jiff::Timestamp;
use smallvec::SmallVec;

use super::compile::{Compiled, compile};
use super::index::{Groups, Index};
use super::ties::ConflictCache;
use super::{
    Definition, Entry, MatcherSpec, Matchers, Origin, OverBudget, Rejection, Rule, WorkBudget,
};

/// For putting a rule that matches in order, and comparing it with the others of its family.
const STEPS_A_MATCH: usize = 40;

/// Never changes once built. A reload builds another and swaps it in whole.
pub struct RuleSet {
    compiled: Compiled,
    domains: HashMap<String, Index>,
    next_expiry: Option<Timestamp>,
    matchers: Matchers,
    conflicts: ConflictCache,
}

pub type Rules<'a> = SmallVec<&'a Rule, 4>;

impl RuleSet {
    /// Where a rule is invalid, its last good version from `previous` serves.
    pub fn new(definitions: &[Arc<Definition>], previous: Option<&Self>, now: Timestamp) -> Self {
        Self::with_last_good(definitions, previous.map_or(&[], Self::accepted), now)
    }

    /// Where a rule is invalid, its version in `last_good` serves. Of two versions there, the
    /// later one counts.
    pub fn with_last_good(
        definitions: &[Arc<Definition>],
        last_good: &[Arc<Definition>],
        now: Timestamp,
    ) -> Self {
        let compiled = compile(definitions, last_good, now);
        let mut by_domain = HashMap::<&str, Vec<_>>::default();
        for (number, rule) in (0..).zip(&compiled.rules) {
            let rules = by_domain.entry(&rule.id.domain).or_default();
            rules.push((number, rule));
        }
        let index = |(domain, rules): (&str, Vec<(u32, &Rule)>)| {
            let terms = rules.iter().map(|(number, rule)| (*number, rule.terms()));
            (domain.to_owned(), Index::new(terms))
        };
        let expiries = compiled.accepted.iter().filter_map(|d| d.spec.expires_at);
        Self {
            domains: by_domain.into_iter().map(index).collect(),
            next_expiry: expiries.filter(|&end| end > now).min(),
            compiled,
            matchers: Matchers::default(),
            conflicts: ConflictCache::default(),
        }
    }

    /// Where a domain's specs are invalid, its matcher in `previous` serves.
    pub fn with_matchers(self, specs: &[Arc<dyn MatcherSpec>], previous: Option<&Self>) -> Self {
        let matchers = Matchers::build(specs, previous.map(Self::matchers));
        Self { matchers, ..self }
    }

    pub fn matchers(&self) -> &Matchers {
        &self.matchers
    }

    pub(super) fn conflict_cache(&self) -> &ConflictCache {
        &self.conflicts
    }

    /// Those of the active rules.
    pub fn domains(&self) -> impl Iterator<Item = &str> {
        self.domains.keys().map(String::as_str)
    }

    pub fn has_domain(&self, domain: &str) -> bool {
        self.domains.contains_key(domain) || self.matchers.get(domain).is_some()
    }

    /// The active rules, and those of the matchers.
    pub fn all(&self) -> impl Iterator<Item = &Rule> {
        self.active().iter().chain(self.matchers.rules())
    }

    pub fn count(&self) -> usize {
        self.all().count()
    }

    /// Whether an earlier version of an invalid rule serves in its place.
    pub fn has_last_good(&self, rejection: &Rejection) -> bool {
        let key = rejection.definition.spec.key();
        self.accepted().iter().any(|rule| rule.spec.key() == key)
    }

    /// Each invalid rule and domain: where it is, and a message that says so too.
    pub fn problems(&self) -> impl Iterator<Item = (&Origin, &dyn std::error::Error)> {
        let rules = self
            .rejected()
            .iter()
            .map(|r| (&r.definition.origin, r as _));
        rules.chain(self.matchers.errors.iter().map(|e| (&e.origin, e as _)))
    }

    /// The rules that are neither off nor expired.
    pub fn active(&self) -> &[Rule] {
        &self.compiled.rules
    }

    /// Every valid rule, active or not. An invalid one appears as its last good version, if any.
    pub fn accepted(&self) -> &[Arc<Definition>] {
        &self.compiled.accepted
    }

    pub fn rejected(&self) -> &[Rejection] {
        &self.compiled.rejected
    }

    /// When this snapshot must be built again, because a rule ends.
    pub fn next_expiry(&self) -> Option<Timestamp> {
        self.next_expiry
    }

    /// The rules whose terms all hold, before overrides and exemptions displace any.
    pub fn matching(&self, domain: &str, entries: &[Entry]) -> Rules<'_> {
        WorkBudget::unbounded(|budget| self.matching_within(domain, entries, budget))
    }

    pub(super) fn matching_within(
        &self,
        domain: &str,
        entries: &[Entry],
        budget: &mut WorkBudget,
    ) -> Result<Rules<'_>, OverBudget> {
        let groups = self.matching_groups(domain, entries, budget)?;
        budget.spend(STEPS_A_MATCH * groups.iter().map(|group| group.len()).sum::<usize>())?;
        Ok(self.in_order(groups))
    }

    /// The places in `active` of the rules that match, grouped by their terms.
    pub(super) fn matching_groups(
        &self,
        domain: &str,
        entries: &[Entry],
        budget: &mut WorkBudget,
    ) -> Result<Groups<'_>, OverBudget> {
        match self.domains.get(domain) {
            Some(index) => index.matches(entries, budget),
            None => Ok(Groups::new()),
        }
    }

    pub(super) fn groups(&self) -> impl Iterator<Item = &[u32]> {
        self.domains.values().flat_map(Index::groups)
    }

    pub(super) fn in_order<'a>(&self, groups: impl IntoIterator<Item = &'a [u32]>) -> Rules<'_> {
        let mut places: SmallVec<u32, 8> = groups.into_iter().flatten().copied().collect();
        places.sort_unstable();
        places
            .iter()
            .map(|&place| &self.active()[place as usize])
            .collect()
    }
}
