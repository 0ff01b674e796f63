//! The values of a descriptor that tell a rule's callers apart, and the bucket that they lead to.

use std::borrow::Cow;

use smallvec::SmallVec;

use super::naming::bucket_by_all_entries;
use super::rule::{Kind, Position, Written};
use super::{Effect, Entry, OverBudget, PerKey, Rule, Term, WorkBudget};
use crate::engine::bucket::{Algorithm, BucketId, Limit};

/// For the digest of a short value, and for making, merging and counting a verdict.
const STEPS_A_VERDICT: usize = 500;

/// An entry as it counts under one rule.
pub struct PerValue<'a> {
    /// The entry's place in its descriptor.
    pub position: usize,
    pub key: &'a [u8],
    /// What to call the value: the key, or a template's placeholder.
    pub label: &'a [u8],
    /// The part of the entry's value that counts, in the spelling in which it counts.
    pub value: Cow<'a, [u8]>,
    /// Only a written rule has a `per`.
    per: Option<&'a PerKey>,
}

impl PerValue<'_> {
    /// Whether it stands for all values that are no address, whoever sent them.
    pub fn is_catch_all(&self) -> bool {
        self.per.is_some_and(|per| per.is_catch_all(&self.value))
    }

    /// A term for the calls that have this value, under a written rule.
    pub fn term(&self, entries: &[Entry]) -> Option<Term> {
        self.per?.term_for(&entries[self.position].value)
    }
}

impl Rule {
    /// The values that pick this rule's bucket, in the descriptor's order.
    pub fn per_values<'a>(&'a self, entries: &'a [Entry]) -> impl Iterator<Item = PerValue<'a>> {
        let values_of = move |(position, entry): (usize, &'a Entry)| {
            let of_per = self
                .per()
                .unwrap_or_default()
                .iter()
                .filter_map(move |per| Some((Some(per), self.counted(per, entry, entries)?)));
            let whole = || (None::<&PerKey>, self.whole_value(position, entry).into());
            let values = of_per.chain(self.per().is_none().then(whole));
            values.map(move |(per, value)| PerValue {
                position,
                key: &entry.key,
                label: per.map_or(&entry.key, |per| per.argument().as_bytes()),
                value,
                per,
            })
        };
        entries.iter().enumerate().flat_map(values_of)
    }

    /// What an entry counts as under a rule that has no `per`.
    fn whole_value<'a>(&'a self, position: usize, entry: &'a Entry) -> &'a [u8] {
        match &self.kind {
            Kind::Positional(_, positions)
                if let Some(Position::CountsAs(value)) = positions.get(position) =>
            {
                value.as_bytes()
            }
            _ => &entry.value,
        }
    }

    /// What an entry counts as for one item of `per`, if it does.
    fn counted<'a>(
        &self,
        per: &PerKey,
        entry: &'a Entry,
        entries: &[Entry],
    ) -> Option<Cow<'a, [u8]>> {
        let counts = reads(per, entry) && self.counts(self.written()?, entry, entries);
        counts.then(|| per.value_of(&entry.value))?
    }

    /// Where a descriptor repeats a key, only the values that the rule asked for count. Under
    /// `tag=a`, adding `tag=z` to a descriptor does not lead to a fresh bucket.
    fn counts(&self, written: &Written, entry: &Entry, entries: &[Entry]) -> bool {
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
            .filter(|term| !term.negated && term.key().as_bytes() == entry.key)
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
            let (key, length) = (&entry.key, entry.value.len());
            let for_digest = (key.len() + length) / 2;
            let Some(per) = per else {
                budget.spend(for_digest)?;
                continue;
            };
            for item in per.iter().filter(|item| reads(item, entry)) {
                budget.spend(for_digest + item.most_steps(&entry.value))?;
                budget.spend(entries.len() * (4 + key.len() / 8))?;
                if is_repeated(entry, entries) {
                    let mut on_key = self.terms().filter(|term| term.key().as_bytes() == key);
                    on_key.try_for_each(|term| budget.spend(term.test.most_steps(length)))?;
                }
            }
        }
        Ok(())
    }

    /// The bucket in which `entries` count against `limit`.
    pub fn bucket(&self, domain: &str, limit: &Limit, entries: &[Entry]) -> BucketId {
        if let Some(written) = self.written()
            && let Some(namer) = &written.namer
        {
            return namer.bucket(&written.per, |per| {
                entries
                    .iter()
                    .filter_map(move |entry| self.counted(per, entry, entries))
            });
        }
        let values = entries.iter().enumerate();
        let values = values.map(|(at, entry)| (&entry.key[..], self.whole_value(at, entry)));
        let mut values: SmallVec<_, 4> = values.collect();
        match &self.kind {
            // The rule's name plays no part, so that usage outlives a change in which rule matches.
            Kind::Positional(..) => bucket_by_all_entries(domain, "(tree)", limit, &values),
            Kind::Written(_) | Kind::BuiltIn => {
                values.sort_unstable();
                bucket_by_all_entries(domain, &self.id.name, limit, &values)
            }
        }
    }
}

fn reads(per: &PerKey, entry: &Entry) -> bool {
    per.key().as_bytes() == entry.key
}

fn is_repeated(entry: &Entry, entries: &[Entry]) -> bool {
    entries
        .iter()
        .filter(|other| other.key == entry.key)
        .count()
        > 1
}
