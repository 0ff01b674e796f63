//! A rule as it applies to one descriptor.

use super::naming::shadow_bucket;
use super::{Descriptor, Effect, Entry, Rule};
use crate::engine::bucket::{BucketId, Limit, Role};

#[derive(Clone, Copy, Debug)]
pub struct Applying<'a> {
    pub rule: &'a Rule,
    /// The override that sets the cost in place of `rule`.
    pub cost_rule: Option<&'a Rule>,
    /// The rule's, unless the caller brought a limit.
    pub effect: Effect,
    /// The rule's, unless its cost is only being tried or its quota is waived.
    pub role: Role,
}

impl<'a> Applying<'a> {
    pub fn alone(rule: &'a Rule) -> Self {
        Self {
            rule,
            cost_rule: None,
            effect: rule.effect,
            role: rule.role,
        }
    }

    pub(super) fn at_cost_of(mut self, cost_rule: &'a Rule) -> Self {
        self.cost_rule = Some(cost_rule);
        self.role = self.reported_as().role;
        self
    }

    /// Tokens a call, when the caller states none.
    pub fn cost(&self) -> u64 {
        self.cost_rule.unwrap_or(self.rule).cost
    }

    /// The rule under whose name and role the result is reported.
    pub fn reported_as(&self) -> &'a Rule {
        match self.cost_rule {
            Some(cost_rule) if cost_rule.is_shadow() && !self.rule.is_shadow() => cost_rule,
            _ => self.rule,
        }
    }

    /// The bucket to charge and, for a shadow override, the one whose usage it inherits.
    pub fn buckets(
        &self,
        domain: &str,
        limit: &Limit,
        entries: &[Entry],
    ) -> (BucketId, Option<BucketId>) {
        let (bucket, reported) = (self.rule.bucket(domain, limit, entries), self.reported_as());
        let inherits = reported
            .written()
            .is_some_and(|written| written.inherits_usage);
        match inherits {
            true => (shadow_bucket(&reported.id.name, bucket), Some(bucket)),
            false => (bucket, None),
        }
    }
}

impl Rule {
    /// The entries from which its bucket is named. A rule with no `per` counts by all of them, so
    /// an added one would give the caller a fresh bucket at each change of their row.
    pub fn entries_of<'a>(&self, descriptor: &'a Descriptor) -> &'a [Entry] {
        match self.written() {
            Some(_) => &descriptor.entries,
            None => descriptor.sent(),
        }
    }
}
