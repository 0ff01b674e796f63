//! The values of a descriptor that tell a rule's callers apart, and the bucket that they lead to.

use smallvec::SmallVec;

use super::naming::bucket_by_all_entries;
use super::rule::{Kind, Position, Written};
use super::{Effect, Entry, OverBudget, Rule, Term, WorkBudget};
use crate::engine::bucket::{Algorithm, BucketId, Limit};

/// For the digest of a short value, and for making, merging and counting a verdict.
const STEPS_A_VERDICT: usize = 500;

/// An entry as it counts under one rule.
#[derive(Clone, Copy)]
pub struct PerValue<'a> {
    /// The entry's place in its descriptor.
    pub position: usize,
    pub key: &'a [u8],
    pub value: &'a [u8],
}

impl Rule {
    /// The entries that pick this rule's bucket, in the descriptor's order.
    pub fn per_values<'a>(&'a self, entries: &'a [Entry]) -> impl Iterator<Item = PerValue<'a>> {
        entries
            .iter()
            .enumerate()
            .filter_map(move |(position, entry)| {
                let value = match &self.kind {
                    Kind::Written(written) if !self.counts(written, entry, entries) => return None,
                    Kind::Positional(_, positions) => match positions.get(position) {
                        Some(Position::CountsAs(value)) => value.as_bytes(),
                        _ => &entry.value,
                    },
                    Kind::Written(_) | Kind::BuiltIn => &entry.value,
                };
                let key = &entry.key;
                Some(PerValue {
                    position,
                    key,
                    value,
                })
            })
    }

    /// Where a descriptor repeats a key, only the values that the rule asked for count. Under
    /// `tag=a`, adding `tag=z` to a descriptor does not lead to a fresh bucket.
    fn counts(&self, written: &Written, entry: &Entry, entries: &[Entry]) -> bool {
        if !is_among(entry, &written.per) {
            return false;
        }
        if !is_repeated(entry, entries) {
            return true;
        }
        let terms: [&[Term]; 2] = match (&written.root_terms, &self.effect) {
            (None, _) => [&written.terms, &[]],
            // A window's overrides must find the root's count.
            (Some(root), Effect::Limit(limit)) if limit.algorithm() != Algorithm::TokenBucket => {
                [root, &[]]
            }
            // An override with its own token bucket also counts the values that its own terms
            // accept. With the root's terms alone, a second value could match the override and yet
            // lead to a bucket that the root decides too.
            (Some(root), _) => [root, &written.terms],
        };
        let terms = terms.into_iter().flatten();
        let mut on_key = terms
            .filter(|term| term.key().as_bytes() == entry.key)
            .peekable();
        on_key.peek().is_none() || on_key.any(|term| term.accepts(&entry.value))
    }

    /// Whether callers can differ in this value. Under `route=orders`, all have the same route.
    pub fn tells_callers_apart(&self, value: &PerValue) -> bool {
        match &self.kind {
            Kind::Written(written) => {
                let mut terms = written.root_terms.as_ref().unwrap_or(&written.terms).iter();
                !terms.any(|term| term.is_exact() && term.key().as_bytes() == value.key)
            }
            Kind::Positional(_, positions) => {
                matches!(positions.get(value.position), Some(Position::EachValue))
            }
            Kind::BuiltIn => true,
        }
    }

    /// Pays beforehand for a verdict of this rule, and for the most that `bucket` can take.
    pub fn pay_for_verdict(
        &self,
        entries: &[Entry],
        budget: &mut WorkBudget,
    ) -> Result<(), OverBudget> {
        let per = self.per();
        budget.spend(STEPS_A_VERDICT + 4 * entries.len() * per.map_or(1, <[_]>::len))?;
        for entry in entries {
            if per.is_some_and(|per| !is_among(entry, per)) {
                continue;
            }
            let (key, length) = (&entry.key, entry.value.len());
            budget.spend((key.len() + length) / 2)?;
            if per.is_some() {
                budget.spend(entries.len() * (4 + key.len() / 8))?;
                if is_repeated(entry, entries) {
                    let mut on_key = self.terms().filter(|term| term.key().as_bytes() == key);
                    on_key.try_for_each(|term| budget.spend(term.most_steps(length)))?;
                }
            }
        }
        Ok(())
    }

    /// The bucket in which `entries` count against `limit`.
    pub fn bucket(&self, domain: &str, limit: &Limit, entries: &[Entry]) -> BucketId {
        let values = self.per_values(entries).map(|per| (per.key, per.value));
        let mut values: SmallVec<_, 4> = values.collect();
        match &self.kind {
            Kind::Written(Written {
                namer: Some(namer),
                per,
                ..
            }) => {
                values.sort_unstable();
                values.dedup();
                namer.bucket(per, &values)
            }
            // The rule's name plays no part, so that usage outlives a change in which rule matches.
            Kind::Positional(..) => bucket_by_all_entries(domain, "(tree)", limit, &values),
            Kind::Written(_) | Kind::BuiltIn => {
                values.sort_unstable();
                bucket_by_all_entries(domain, &self.id.name, limit, &values)
            }
        }
    }
}

fn is_among(entry: &Entry, keys: &[String]) -> bool {
    keys.iter().any(|key| key.as_bytes() == entry.key)
}

fn is_repeated(entry: &Entry, entries: &[Entry]) -> bool {
    entries
        .iter()
        .filter(|other| other.key == entry.key)
        .count()
        > 1
}
