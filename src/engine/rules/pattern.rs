//! Wildcards and regular expressions over whole values.

mod bit_nfa;
mod literals;
mod regex;
mod set;
mod wildcard;

use std::sync::Arc;

use self::literals::AnyOf;
use self::regex::Regex;
pub use self::set::PatternSet;
use self::wildcard::Wildcard;
use super::{OverBudget, WorkBudget};

/// For starting on a pattern, which is seldom in the CPU's cache.
const STEPS_A_TEST: usize = 50;

#[derive(Clone, Debug)]
pub struct Pattern {
    /// As written, with its operator. Equal texts mean equal patterns.
    text: Arc<str>,
    kind: Kind,
}

#[derive(Clone, Debug)]
enum Kind {
    Wildcard(Wildcard),
    Regex(Arc<Regex>),
}

impl Pattern {
    /// `pieces` are the literal texts between the stars.
    pub fn wildcard(pieces: &[String]) -> Self {
        let escaped: Vec<_> = pieces.iter().map(|p| p.replace('*', "\\*")).collect();
        Self {
            text: format!("={}", escaped.join("*")).into(),
            kind: Kind::Wildcard(Wildcard::new(pieces)),
        }
    }

    pub fn regex(regex: &str) -> Result<Self, String> {
        Ok(Self {
            text: format!("~{regex}").into(),
            kind: Kind::Regex(Regex::new(regex)?.into()),
        })
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    pub fn shortest_match(&self) -> usize {
        match &self.kind {
            Kind::Wildcard(wildcard) => wildcard.pieces().map(<[u8]>::len).sum(),
            Kind::Regex(regex) => regex.hir().properties().minimum_len().unwrap_or(0),
        }
    }

    /// A short value that it matches.
    pub fn example(&self) -> Vec<u8> {
        match &self.kind {
            Kind::Wildcard(wildcard) => wildcard.pieces().flatten().copied().collect(),
            Kind::Regex(regex) => regex.example(),
        }
    }

    pub fn matches(&self, value: &[u8], budget: &mut WorkBudget) -> Result<bool, OverBudget> {
        budget.spend(STEPS_A_TEST)?;
        match &self.kind {
            Kind::Wildcard(wildcard) => wildcard.matches(value, budget),
            Kind::Regex(regex) => regex.automaton().matches(value, budget),
        }
    }

    /// The most steps that `matches` takes on a value of this length.
    pub(super) fn most_steps(&self, length: usize) -> usize {
        STEPS_A_TEST.saturating_add(match &self.kind {
            Kind::Wildcard(wildcard) => wildcard.most_steps(length),
            Kind::Regex(regex) => regex
                .automaton()
                .most_steps_a_byte()
                .saturating_mul(length + 1),
        })
    }

    /// A value that matches holds a literal from each of these.
    fn required_literals(&self) -> Vec<AnyOf> {
        match &self.kind {
            Kind::Wildcard(wildcard) => {
                let pieces = wildcard.pieces().filter(|piece| !piece.is_empty());
                pieces
                    .map(|piece| vec![piece.to_ascii_lowercase()])
                    .collect()
            }
            Kind::Regex(regex) => literals::required(regex.hir()),
        }
    }
}

impl PartialEq for Pattern {
    fn eq(&self, other: &Self) -> bool {
        self.text == other.text
    }
}

impl Eq for Pattern {}

impl std::hash::Hash for Pattern {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.text.hash(state);
    }
}

#[cfg(test)]
mod tests;
