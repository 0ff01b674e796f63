//! The ends of the index's paths, where lists and negations are tested.
//!
//! Both ask whether any of some plain terms holds, so a fork is filed under each of those terms, and
//! the terms that hold are looked up. A list leads on if it is found, and a negation if it is not.
//! The work so grows with the forks that are taken, and not with the length of a list.

use std::cmp::Reverse;

use foldhash::HashMap;
use smallvec::SmallVec;

use super::node::{Node, Numbers, STEPS_A_LOOKUP, TermNumber};
use crate::engine::rules::{OverBudget, WorkBudget};

/// Holds if any of the terms does or, if it is negated, if none does.
#[derive(PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Condition {
    negated: bool,
    any_of: Vec<TermNumber>,
}

impl Condition {
    pub fn new(negated: bool, any_of: impl Iterator<Item = TermNumber>) -> Self {
        let mut any_of: Vec<_> = any_of.collect();
        any_of.sort_unstable();
        any_of.dedup();
        Self { negated, any_of }
    }
}

/// The numbers in the tables are places in `all`, in ascending order.
#[derive(Default)]
pub(super) struct Forks {
    all: Vec<Fork>,
    /// By the `id` of the node that they leave, and each term of their condition.
    by_term: HashMap<(u32, TermNumber), SmallVec<u32, 2>>,
    /// By the `id` of the node that they leave.
    negations: HashMap<u32, Vec<u32>>,
}

struct Fork {
    negated: bool,
    to: Node,
}

impl Forks {
    /// Each item is a rule's number, the `id` of the node that its plain terms lead to, and its other
    /// terms. No node has `first_id` or a higher one yet.
    pub fn new(rules: Vec<(u32, u32, Vec<Condition>)>, first_id: u32) -> Self {
        let mut uses = HashMap::<&Condition, usize>::default();
        for condition in rules.iter().flat_map(|(_, _, conditions)| conditions) {
            *uses.entry(condition).or_default() += 1;
        }
        let (mut forks, mut known) = (Self::default(), HashMap::default());
        for (rule, start, conditions) in &rules {
            // Lists come first, as they rule out the most. Then what many rules have in common, so
            // that one test of `path != /health` rules out all of them.
            let mut path: Vec<_> = conditions.iter().collect();
            path.sort_by_cached_key(|&it| (it.negated, Reverse(uses[it]), it));
            path.dedup();
            let mut from = *start;
            for (step, &condition) in (1..).zip(&path) {
                let new = || forks.add(from, condition, first_id);
                let place = *known.entry((from, condition)).or_insert_with(new);
                let node = &mut forks.all[place as usize].to;
                match step == path.len() {
                    true => node.rules.push(*rule),
                    false => node.has_forks = true,
                }
                from = node.id;
            }
        }
        forks
    }

    fn add(&mut self, from: u32, condition: &Condition, first_id: u32) -> u32 {
        let (place, negated) = (self.all.len() as u32, condition.negated);
        let to = Node {
            id: first_id + place,
            ..Node::default()
        };
        self.all.push(Fork { negated, to });
        for &term in &condition.any_of {
            self.by_term.entry((from, term)).or_default().push(place);
        }
        if negated {
            self.negations.entry(from).or_default().push(place);
        }
        place
    }

    pub fn nodes(&self) -> impl Iterator<Item = &Node> {
        self.all.iter().map(|fork| &fork.to)
    }

    /// Calls `reach` with each node that a fork leads to from `node`, where the terms `held` hold.
    pub fn follow<'a>(
        &'a self,
        node: &Node,
        held: &[TermNumber],
        budget: &mut WorkBudget,
        reach: impl FnMut(&'a Node),
    ) -> Result<(), OverBudget> {
        let negations = self.negations.get(&node.id).map_or(&[][..], Vec::as_slice);
        budget.spend(STEPS_A_LOOKUP * (1 + held.len() + negations.len()))?;
        let mut found = Numbers::new();
        for places in held
            .iter()
            .filter_map(|&term| self.by_term.get(&(node.id, term)))
        {
            budget.spend(STEPS_A_LOOKUP * places.len())?;
            found.extend_from_slice_copy(places);
        }
        found.sort_unstable();
        found.dedup();
        let fork = |&place: &u32| &self.all[place as usize];
        let lists = found.iter().map(fork).filter(|fork| !fork.negated);
        let negations = negations
            .iter()
            .filter(|place| found.binary_search(place).is_err());
        lists
            .chain(negations.map(fork))
            .map(|fork| &fork.to)
            .for_each(reach);
        Ok(())
    }
}
