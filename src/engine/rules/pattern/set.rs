//! Tests a value against many patterns.
//!
//! Each pattern is filed under a literal that it needs. One search for all those literals then
//! leaves the few patterns that are worth testing.

use aho_corasick::{AhoCorasick, AhoCorasickKind};
use foldhash::{HashMap, HashSet};
use smallvec::SmallVec;

use super::literals::{AnyOf, commonness};
use super::{Kind, Pattern};
use crate::engine::rules::{OverBudget, WorkBudget};

/// This many patterns are tested sooner than their literals are searched for.
const MAX_UNFILTERED: usize = 4;
const STEPS_A_BYTE: usize = 6;
/// For each occurrence of a literal, and each pattern that is filed under one that occurs.
const STEPS_A_HIT: usize = 25;

/// Places in `PatternSet::patterns`.
type Places = SmallVec<u32, 4>;

pub struct PatternSet {
    patterns: Vec<Pattern>,
    /// The patterns that are filed under no literal.
    unfiltered: Places,
    /// The literals, and the patterns under each.
    prefilter: Option<(AhoCorasick, Vec<Places>)>,
}

impl PatternSet {
    pub fn new(patterns: Vec<Pattern>) -> Self {
        for pattern in &patterns {
            if let Kind::Regex(regex) = &pattern.kind {
                // Built now, so that no call waits for it.
                regex.automaton();
            }
        }
        let mut set = Self {
            unfiltered: (0..patterns.len() as u32).collect(),
            patterns,
            prefilter: None,
        };
        if set.patterns.len() > MAX_UNFILTERED {
            set.add_prefilter();
        }
        set
    }

    fn add_prefilter(&mut self) {
        let required: Vec<_> = self
            .patterns
            .iter()
            .map(Pattern::required_literals)
            .collect();
        let mut uses = HashMap::<&[u8], usize>::default();
        for literal in required.iter().flatten().flatten() {
            *uses.entry(literal).or_default() += 1;
        }
        // Of `/api/*/orders` and `/api/*/users`, it is the ends that tell them apart.
        let sharing = |literals: &&AnyOf| {
            let most_uses = literals.iter().map(|literal| uses[&literal[..]]).max();
            (most_uses, commonness(literals))
        };
        let (mut filed, mut unfiltered) = (HashMap::<&[u8], Places>::default(), Places::new());
        for (place, choices) in (0..).zip(&required) {
            match choices.iter().min_by_key(sharing) {
                Some(literals) => {
                    for literal in literals {
                        filed.entry(literal).or_default().push(place);
                    }
                }
                None => unfiltered.push(place),
            }
        }
        let (literals, places): (Vec<_>, Vec<_>) = filed.into_iter().unzip();
        let searcher = AhoCorasick::builder()
            .kind(Some(AhoCorasickKind::ContiguousNFA))
            .ascii_case_insensitive(true)
            .build(&literals);
        // It fails only on gigabytes of literals, and then every pattern is tested.
        if let Ok(searcher) = searcher
            && !literals.is_empty()
        {
            (self.prefilter, self.unfiltered) = (Some((searcher, places)), unfiltered);
        }
    }

    /// Calls `found` with the place of each pattern that matches all of `value`.
    pub fn for_each_match(
        &self,
        value: &[u8],
        budget: &mut WorkBudget,
        mut found: impl FnMut(usize),
    ) -> Result<(), OverBudget> {
        for place in self.candidates(value, budget)? {
            if self.patterns[place as usize].matches(value, budget)? {
                found(place as usize);
            }
        }
        Ok(())
    }

    /// The place of the first pattern that matches all of `value`.
    pub fn first_match(
        &self,
        value: &[u8],
        budget: &mut WorkBudget,
    ) -> Result<Option<usize>, OverBudget> {
        for place in self.candidates(value, budget)? {
            if self.patterns[place as usize].matches(value, budget)? {
                return Ok(Some(place as usize));
            }
        }
        Ok(None)
    }

    /// In ascending order.
    fn candidates(&self, value: &[u8], budget: &mut WorkBudget) -> Result<Places, OverBudget> {
        budget.spend(self.unfiltered.len())?;
        let mut candidates = self.unfiltered.clone();
        let Some((searcher, places)) = &self.prefilter else {
            return Ok(candidates);
        };
        budget.spend(STEPS_A_BYTE * value.len())?;
        let mut seen = HashSet::default();
        for hit in searcher.find_overlapping_iter(value) {
            budget.spend(STEPS_A_HIT)?;
            if seen.insert(hit.pattern()) {
                let places = &places[hit.pattern().as_usize()];
                budget.spend(STEPS_A_HIT * places.len())?;
                candidates.extend_from_slice_copy(places);
            }
        }
        // A stable sort merges the runs that are in order already.
        candidates.sort();
        candidates.dedup();
        Ok(candidates)
    }
}
