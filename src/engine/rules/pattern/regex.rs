//! One regular expression, and the automaton that suits its size.
//!
//! A lazy DFA would be quick on most values. But a caller can choose one that makes it build a state
//! for each byte, and its cost depends on what earlier calls left in its cache.

use std::sync::OnceLock;

use regex_automata::dfa::{Automaton as _, StartKind, dense};
use regex_automata::nfa::thompson::{self, NFA, WhichCaptures};
use regex_automata::util::primitives::StateID;
use regex_automata::util::start;
use regex_automata::{Anchored, MatchKind};
use regex_syntax::ParserBuilder;
use regex_syntax::hir::{Class, Hir, HirKind};

use super::bit_nfa::BitNfa;
use crate::engine::rules::{OverBudget, WorkBudget};

/// Room for `[a-z]{1000}` and the like, but not for a repetition of such.
const MAX_NFA_BYTES: usize = 256 * 1024;
/// Room for a list of words that fills a term.
const MAX_DFA_BYTES: usize = 2 * 1024 * 1024;
/// Each transition of a DFA is built from all the positions that are active. With hundreds of them,
/// finding that it is too large would add seconds to each reload.
const MAX_DFA_FAN_OUT: usize = 64;
const DFA_STEPS_A_BYTE: usize = 3;

#[derive(Debug)]
pub(super) struct Regex {
    hir: Hir,
    /// Many rules may have one pattern, and the index builds only the first's.
    automaton: OnceLock<Automaton>,
}

#[derive(Debug)]
pub(super) enum Automaton {
    BitNfa(Box<BitNfa>),
    /// With its start. It is slow to build, so it is only for patterns that are wide as an NFA.
    Dfa(Box<dense::DFA<Vec<u32>>>, StateID),
}

impl Regex {
    pub fn new(regex: &str) -> Result<Self, String> {
        let mut parser = ParserBuilder::new();
        parser.utf8(false).unicode(false).dot_matches_new_line(true);
        let hir = parser.build().parse(regex).map_err(|error| match error {
            regex_syntax::Error::Parse(error) => error.kind().to_string(),
            regex_syntax::Error::Translate(error) => error.kind().to_string(),
            error => error.to_string(),
        })?;
        if hir.properties().look_set().contains_word_unicode() {
            return Err("patterns match bytes, so a word boundary cannot be Unicode".into());
        }
        compile(&hir).ok_or("the pattern repeats too much")?;
        let automaton = OnceLock::new();
        Ok(Self { hir, automaton })
    }

    pub fn hir(&self) -> &Hir {
        &self.hir
    }

    pub fn example(&self) -> Vec<u8> {
        example(&self.hir)
    }

    pub fn automaton(&self) -> &Automaton {
        self.automaton.get_or_init(|| {
            let nfa = compile(&self.hir).expect("it compiled in `new`");
            let bits = BitNfa::new(&nfa);
            let suits_a_dfa = bits.is_wide() && bits.fan_out() <= MAX_DFA_FAN_OUT;
            let dfa = suits_a_dfa.then(|| determinize(&nfa)).flatten();
            dfa.unwrap_or_else(|| Automaton::BitNfa(bits.into()))
        })
    }
}

impl Automaton {
    pub fn matches(&self, value: &[u8], budget: &mut WorkBudget) -> Result<bool, OverBudget> {
        let (dfa, mut state) = match self {
            Self::BitNfa(nfa) => return nfa.matches(value, budget),
            Self::Dfa(dfa, start) => (dfa, *start),
        };
        for &byte in value {
            budget.spend(DFA_STEPS_A_BYTE)?;
            state = dfa.next_state(state, byte);
            if dfa.is_dead_state(state) {
                return Ok(false);
            }
        }
        // A DFA reports a match one transition late, so this is one that ends with the value.
        Ok(dfa.is_match_state(dfa.next_eoi_state(state)))
    }

    pub fn most_steps_a_byte(&self) -> usize {
        match self {
            Self::BitNfa(nfa) => nfa.most_steps_a_byte(),
            Self::Dfa(..) => DFA_STEPS_A_BYTE,
        }
    }
}

pub(super) fn compile(hir: &Hir) -> Option<NFA> {
    let config = thompson::Config::new()
        .utf8(false)
        .which_captures(WhichCaptures::None)
        .nfa_size_limit(Some(MAX_NFA_BYTES));
    NFA::compiler().configure(config).build_from_hir(hir).ok()
}

/// `None` if the DFA would be too large.
pub(super) fn determinize(nfa: &NFA) -> Option<Automaton> {
    let config = dense::Config::new()
        .match_kind(MatchKind::All)
        .start_kind(StartKind::Anchored)
        .accelerate(false)
        .dfa_size_limit(Some(MAX_DFA_BYTES))
        .determinize_size_limit(Some(MAX_DFA_BYTES));
    let dfa = dense::Builder::new()
        .configure(config)
        .build_from_nfa(nfa)
        .ok()?;
    let start = dfa.start_state(&start::Config::new().anchored(Anchored::Yes));
    Some(Automaton::Dfa(dfa.into(), start.ok()?))
}

fn example(hir: &Hir) -> Vec<u8> {
    match hir.kind() {
        HirKind::Empty | HirKind::Look(_) => Vec::new(),
        HirKind::Literal(literal) => literal.0.to_vec(),
        HirKind::Class(Class::Bytes(class)) => {
            Vec::from_iter(class.iter().next().map(|range| range.start()))
        }
        HirKind::Class(Class::Unicode(class)) => {
            String::from_iter(class.iter().next().map(|range| range.start())).into()
        }
        HirKind::Repetition(repeated) => example(&repeated.sub).repeat(repeated.min as usize),
        HirKind::Capture(group) => example(&group.sub),
        HirKind::Concat(parts) => parts.iter().flat_map(example).collect(),
        HirKind::Alternation(choices) => choices.first().map(example).unwrap_or_default(),
    }
}
