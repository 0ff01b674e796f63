//! Which of the rules that match a descriptor decide it.
//!
//! A rule and its overrides are a family. Of those that match, the one of the highest rank
//! sets the limit, and the highest of those that state only a cost sets the cost.
//! The same choice is made a second time with the shadow overrides taking part. If one of them wins
//! then, it reports what enforcing it would do.

use smallvec::SmallVec;

use super::{Applying, Effect, Entry, OverBudget, Rule, RuleSet, WorkBudget};

impl RuleSet {
    /// The rules that decide a descriptor.
    pub fn applying(&self, domain: &str, entries: &[Entry]) -> SmallVec<Applying<'_>, 4> {
        WorkBudget::unbounded(|budget| self.applying_within(domain, entries, budget))
    }

    /// The same for a call, whose work is bounded.
    pub fn applying_within(
        &self,
        domain: &str,
        entries: &[Entry],
        budget: &mut WorkBudget,
    ) -> Result<SmallVec<Applying<'_>, 4>, OverBudget> {
        let matching = self.matching_within(domain, entries, budget)?;
        let mut applying = SmallVec::<Applying, 4>::new();
        for family in matching.chunk_by(|a, b| a.family() == b.family()) {
            if let [only] = family {
                applying.push(Applying::alone(only));
                continue;
            }
            // The shadow comes first, so that it reads a bucket before this call changes it.
            let with_shadows = best(family.iter().copied());
            applying.extend(with_shadows.filter(|best| best.reported_as().is_shadow()));
            applying.extend(best(
                family.iter().copied().filter(|rule| !rule.is_shadow()),
            ));
        }
        if applying.len() > 1 && applying.iter().any(|found| found.rule.exempts()) {
            applying.retain(|found| !matches!(found.rule.effect, Effect::Limit(_)));
        }
        Ok(applying)
    }
}

/// The highest of a family's rules that set a limit, with the highest that sets only a cost.
fn best<'a>(mut family: impl Iterator<Item = &'a Rule> + Clone) -> Option<Applying<'a>> {
    let found = Applying::alone(family.clone().find(|rule| !rule.sets_only_cost())?);
    let cost_rule = family.find(|rule| rule.sets_only_cost());
    Some(match (found.effect, cost_rule) {
        (Effect::Limit(_), Some(cost_rule)) => found.at_cost_of(cost_rule),
        _ => found,
    })
}
