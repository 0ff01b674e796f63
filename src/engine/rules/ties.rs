//! Finds overrides that tie: both match some call, and only their names put them in order.

use std::hash::{BuildHasher, Hash};
use std::sync::OnceLock;

use foldhash::HashMap;
use foldhash::fast::FixedState;
use smallvec::SmallVec;

use super::{Rule, Term};

/// Overrides of one rank seldom test more than a few sets of keys. Past this many, a rule is
/// compared only with those that test the first ones.
const MAX_KEY_SETS: usize = 16;

/// Worked out on first use. No decision needs it, so it must not hold up a reload.
#[derive(Default)]
pub(super) struct ConflictCache {
    pub ties: OnceLock<TieIndex>,
    /// For each large group of rules with the same terms, by its first: its tightest limits.
    pub tightest: OnceLock<HashMap<u32, Vec<u32>>>,
    pub listed: OnceLock<Vec<String>>,
}

/// Finds a few rules that may tie with a given one, where comparing all pairs would take minutes
/// with an override for each of 40,000 customers. The keys are hashes, and the values are rules'
/// places in the set.
#[derive(Default)]
pub(super) struct TieIndex {
    /// By family and rank: each set of keys that is tested, and the first rule that tests it.
    key_sets: HashMap<u64, Vec<(u64, usize)>>,
    /// By set of keys and term: the first two rules, since one may be the rule in question.
    by_term: HashMap<u64, SmallVec<usize, 2>>,
}

impl TieIndex {
    pub fn new(rules: &[Rule]) -> Self {
        let mut index = Self::default();
        for (place, rule) in rules.iter().enumerate() {
            let Some(rank) = family_and_rank(rule) else {
                continue;
            };
            let keys = value_tests(rule).fold(rank, |sum, term| sum.wrapping_add(hash(term.key())));
            let known = index.key_sets.entry(rank).or_default();
            if known.len() < MAX_KEY_SETS && known.iter().all(|(other, _)| *other != keys) {
                known.push((keys, place));
            }
            for choice in choices(rule) {
                let places = index.by_term.entry(hash((keys, choice))).or_default();
                places.extend((places.len() < 2).then_some(place));
            }
        }
        index
    }

    pub fn candidates(&self, rule: &Rule) -> impl Iterator<Item = usize> {
        let key_sets = family_and_rank(rule).and_then(|rank| self.key_sets.get(&rank));
        key_sets
            .into_iter()
            .flatten()
            .flat_map(move |&(keys, first)| {
                let alike =
                    choices(rule).filter_map(move |choice| self.by_term.get(&hash((keys, choice))));
                alike.flatten().copied().chain([first])
            })
    }
}

fn hash(value: impl Hash) -> u64 {
    FixedState::default().hash_one(value)
}

/// `None` for a rule that overrides nothing.
fn family_and_rank(rule: &Rule) -> Option<u64> {
    Some(hash((
        rule.root()?.spec.key(),
        rule.written()?.rank,
        rule.sets_only_cost(),
    )))
}

/// The rule's own terms that take some values and not others.
fn value_tests(rule: &Rule) -> impl Iterator<Item = &Term> {
    let terms = rule
        .written()
        .into_iter()
        .flat_map(|written| &*written.terms);
    terms.filter(|term| !term.takes_any_value())
}

/// What those terms ask for, with a list's items one by one. Any two negations can hold together,
/// so those of one key are all alike.
fn choices(rule: &Rule) -> impl Iterator<Item = impl Hash> {
    value_tests(rule).flat_map(|term| {
        let choices = term.test.choices().iter();
        choices.map(move |choice| (term.key(), (!term.negated).then_some(choice)))
    })
}

/// Whether they are different overrides of one root, of which a call gets only one.
pub(super) fn are_rivals(a: &Rule, b: &Rule) -> bool {
    let roots = a.root().zip(b.root());
    a.id != b.id
        && a.sets_only_cost() == b.sets_only_cost()
        && roots.is_some_and(|(a, b)| a.spec.key() == b.spec.key())
}

pub(super) fn ties(a: &Rule, b: &Rule) -> bool {
    let agree = |term: &Term| value_tests(b).all(|other| term.agrees_with(other));
    are_rivals(a, b)
        && (a.effect, a.cost, a.role) != (b.effect, b.cost, b.role)
        && value_tests(a).all(agree)
}
