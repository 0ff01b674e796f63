//! Runs an NFA with its set of states in a few machine words.
//!
//! A position is a place in the pattern that takes a byte, tests an assertion such as `\b`, or
//! accepts. Each has a bit. Most lead only to the next position or to themselves, so a shift and two
//! masks move them all at once, however many are active. Any other edge is a jump.

use std::ops::RangeInclusive;

use foldhash::HashMap;
use regex_automata::nfa::thompson::{NFA, State, Transition};
use regex_automata::util::alphabet::ByteClasses;
use regex_automata::util::look::{Look, LookMatcher};
use regex_automata::util::primitives::StateID;

use crate::engine::rules::{OverBudget, WorkBudget};

/// Sets of one word, and of up to this many, have code of their own that needs no loop over the words.
const FEW_WORDS: usize = 4;

type Bits = Box<[u64]>;

#[derive(Debug)]
pub(super) struct BitNfa {
    classes: ByteClasses,
    /// For each class of bytes in turn, the positions that take it.
    takes: Bits,
    start: Bits,
    accepts: Bits,
    /// The positions that lead to the next one, to themselves, and to any other.
    shifts: Bits,
    loops: Bits,
    jumpers: Bits,
    /// For each position in `jumpers`, its place in `jumps`.
    jump_of: Box<[u32]>,
    jumps: Vec<Jump>,
    /// Each kind of assertion in the pattern, with its positions.
    looks: Vec<(Look, Bits)>,
}

/// Positions that jump to the same ones share a jump, as all those of `.{0,200}` do.
#[derive(Debug)]
struct Jump {
    from: Bits,
    to: Bits,
}

enum Position {
    Takes(Vec<RangeInclusive<u8>>, StateID),
    Asserts(Look, StateID),
    Accepts,
}

impl BitNfa {
    pub fn new(nfa: &NFA) -> Self {
        let graph = Graph::new(nfa);
        let (count, empty) = (graph.positions.len(), graph.no_positions());
        let (words, classes) = (empty.len(), *nfa.byte_classes());
        let mut built = Self {
            classes,
            takes: vec![0; words * classes.alphabet_len()].into(),
            start: graph.reached_from(nfa.start_anchored()),
            accepts: empty.clone(),
            shifts: empty.clone(),
            loops: empty.clone(),
            jumpers: empty.clone(),
            jump_of: vec![0; count].into(),
            jumps: Vec::new(),
            looks: Vec::from_iter(nfa.look_set_any().iter().map(|look| (look, empty.clone()))),
        };
        let mut jump_to = HashMap::default();
        for (at, position) in graph.positions.iter().enumerate() {
            let next = match position {
                Position::Takes(ranges, next) => {
                    for byte in ranges.iter().cloned().flatten() {
                        insert(
                            &mut built.takes[words * usize::from(classes.get(byte))..],
                            at,
                        );
                    }
                    next
                }
                Position::Asserts(look, next) => {
                    let of_kind = built.looks.iter_mut().filter(|(kind, _)| kind == look);
                    of_kind.for_each(|(_, positions)| insert(positions, at));
                    next
                }
                Position::Accepts => {
                    insert(&mut built.accepts, at);
                    continue;
                }
            };
            built.add_edges(at, graph.reached_from(*next), &mut jump_to);
        }
        built
    }

    fn add_edges(&mut self, from: usize, mut to: Bits, jump_to: &mut HashMap<Bits, usize>) {
        if remove(&mut to, from + 1) {
            insert(&mut self.shifts, from);
        }
        if remove(&mut to, from) {
            insert(&mut self.loops, from);
        }
        if !is_empty(&to) {
            let jump = *jump_to.entry(to.clone()).or_insert_with(|| {
                let from = vec![0; to.len()].into();
                self.jumps.push(Jump { from, to });
                self.jumps.len() - 1
            });
            insert(&mut self.jumps[jump].from, from);
            insert(&mut self.jumpers, from);
            self.jump_of[from] = jump as u32;
        }
    }

    pub fn is_wide(&self) -> bool {
        self.start.len() > FEW_WORDS
    }

    /// The most positions that one leads to, such as the first letters of a list of words.
    pub fn fan_out(&self) -> usize {
        let targets = self.jumps.iter().map(|jump| &jump.to);
        targets.fold(count(&self.start), |most, to| most.max(count(to)))
    }

    pub fn most_steps_a_byte(&self) -> usize {
        let asserting = self.looks.iter().map(|(_, positions)| count(positions));
        let rounds = 1 + asserting.sum::<usize>();
        rounds * (1 + self.looks.len() + self.jumps.len()) * steps_a_pass(self.start.len())
    }

    pub fn matches(&self, value: &[u8], budget: &mut WorkBudget) -> Result<bool, OverBudget> {
        match self.start.len() {
            1 => self.run([0; 1], value, budget),
            FEW_WORDS => self.run([0; FEW_WORDS], value, budget),
            words => self.run(vec![0; words], value, budget),
        }
    }

    fn run<S>(&self, empty: S, value: &[u8], budget: &mut WorkBudget) -> Result<bool, OverBudget>
    where
        S: AsMut<[u64]> + Clone,
    {
        let (mut enabled, mut passed, mut tried) = (empty.clone(), empty.clone(), empty);
        let (enabled, passed, tried) = (enabled.as_mut(), passed.as_mut(), tried.as_mut());
        let words = enabled.len();
        enabled.copy_from_slice(&self.start);
        for at in 0..=value.len() {
            if !self.looks.is_empty() {
                tried.fill(0);
                // One assertion may lead to another.
                while self.pass_assertions(value, at, enabled, tried, passed) {
                    budget.spend(self.looks.len() * steps_a_pass(words))?;
                    self.follow(passed, enabled, budget)?;
                }
                budget.spend(self.looks.len() * steps_a_pass(words))?;
            }
            let Some(&byte) = value.get(at) else { break };
            let takes = &self.takes[words * usize::from(self.classes.get(byte))..][..words];
            for word in 0..words {
                passed[word] = std::mem::take(&mut enabled[word]) & takes[word];
            }
            if is_empty(passed) {
                return Ok(false);
            }
            self.follow(passed, enabled, budget)?;
        }
        Ok(enabled.iter().zip(&self.accepts).any(|(a, b)| a & b != 0))
    }

    /// Sets `passed` to the enabled assertions that hold at `at` and are not yet in `tried`.
    /// Returns whether there are any.
    #[inline(always)]
    fn pass_assertions(
        &self,
        value: &[u8],
        at: usize,
        enabled: &[u64],
        tried: &mut [u64],
        passed: &mut [u64],
    ) -> bool {
        passed.fill(0);
        for (look, positions) in &self.looks {
            for word in 0..enabled.len() {
                let new = enabled[word] & positions[word] & !tried[word];
                if new != 0 && LookMatcher::new().matches(*look, value, at) {
                    passed[word] |= new;
                    tried[word] |= new;
                }
            }
        }
        !is_empty(passed)
    }

    /// Adds to `enabled` all that the positions in `passed` lead to, and leaves `passed` undefined.
    #[inline(always)]
    fn follow(
        &self,
        passed: &mut [u64],
        enabled: &mut [u64],
        budget: &mut WorkBudget,
    ) -> Result<(), OverBudget> {
        let words = enabled.len();
        let (shifts, loops) = (&self.shifts[..words], &self.loops[..words]);
        let (passed, jumpers) = (&mut passed[..words], &self.jumpers[..words]);
        let (mut carry, mut passes) = (0, 1);
        for word in 0..words {
            let shifted = passed[word] & shifts[word];
            enabled[word] |= shifted << 1 | carry | passed[word] & loops[word];
            carry = shifted >> 63;
            passed[word] &= jumpers[word];
        }
        for first in 0..words {
            while passed[first] != 0 {
                let position = first * 64 + passed[first].trailing_zeros() as usize;
                let Jump { from, to } = &self.jumps[self.jump_of[position] as usize];
                let (from, to) = (&from[..words], &to[..words]);
                for word in 0..words {
                    enabled[word] |= to[word];
                    passed[word] &= !from[word];
                }
                passes += 1;
            }
        }
        budget.spend(passes * steps_a_pass(words))
    }
}

/// For going over a set of positions once.
fn steps_a_pass(words: usize) -> usize {
    3 + 3 * words / 2
}

/// An NFA's positions, in the order of its states, which is that of the pattern's text.
struct Graph<'a> {
    nfa: &'a NFA,
    positions: Vec<Position>,
    /// For each state, and for one past the last, the number of positions before its own.
    firsts: Vec<usize>,
}

impl<'a> Graph<'a> {
    fn new(nfa: &'a NFA) -> Self {
        let (mut positions, mut firsts) = (Vec::new(), vec![0]);
        for state in nfa.states() {
            match state {
                State::ByteRange { trans } => positions.extend(by_target(vec![*trans])),
                State::Sparse(sparse) => positions.extend(by_target(sparse.transitions.to_vec())),
                State::Dense(dense) => {
                    let transition = |byte| {
                        let (start, end, next) = (byte, byte, dense.matches_byte(byte)?);
                        Some(Transition { start, end, next })
                    };
                    positions.extend(by_target((0..=u8::MAX).filter_map(transition).collect()));
                }
                State::Look { look, next } => positions.push(Position::Asserts(*look, *next)),
                State::Match { .. } => positions.push(Position::Accepts),
                State::Union { .. } | State::BinaryUnion { .. } => {}
                State::Capture { .. } | State::Fail => {}
            }
            firsts.push(positions.len());
        }
        Self {
            nfa,
            positions,
            firsts,
        }
    }

    fn no_positions(&self) -> Bits {
        let words = match self.positions.len().div_ceil(64) {
            0 | 1 => 1,
            words => words.max(FEW_WORDS),
        };
        vec![0; words].into()
    }

    /// The positions that `state` leads to without passing any other.
    fn reached_from(&self, state: StateID) -> Bits {
        let (mut reached, mut pending) = (self.no_positions(), vec![state]);
        let mut unseen = vec![u64::MAX; self.firsts.len().div_ceil(64)];
        while let Some(state) = pending.pop() {
            let at = state.as_usize();
            if !remove(&mut unseen, at) {
                continue;
            }
            match self.nfa.state(state) {
                State::Union { alternates } => pending.extend(alternates),
                State::BinaryUnion { alt1, alt2 } => pending.extend([alt1, alt2]),
                State::Capture { next, .. } => pending.push(*next),
                _ => (self.firsts[at]..self.firsts[at + 1]).for_each(|at| insert(&mut reached, at)),
            }
        }
        reached
    }
}

/// One position for each state that these transitions lead to.
fn by_target(mut transitions: Vec<Transition>) -> Vec<Position> {
    transitions.sort_unstable_by_key(|transition| transition.next);
    let position = |same: &[Transition]| {
        Position::Takes(same.iter().map(|t| t.start..=t.end).collect(), same[0].next)
    };
    transitions
        .chunk_by(|a, b| a.next == b.next)
        .map(position)
        .collect()
}

fn count(bits: &[u64]) -> usize {
    bits.iter().map(|word| word.count_ones() as usize).sum()
}

fn insert(bits: &mut [u64], at: usize) {
    bits[at / 64] |= 1 << (at % 64);
}

/// Returns whether it was there.
fn remove(bits: &mut [u64], at: usize) -> bool {
    let bit = 1 << (at % 64);
    let word = bits.get_mut(at / 64);
    word.is_some_and(|word| std::mem::replace(word, *word & !bit) & bit != 0)
}

#[inline]
fn is_empty(bits: &[u64]) -> bool {
    bits.iter().fold(0, |any, word| any | word) == 0
}
