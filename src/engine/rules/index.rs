//! Finds the rules whose terms all hold, in time that does not grow with the number of rules.
//!
//! Each distinct term has a number. A descriptor's entries are looked up to get the numbers of
//! the terms that hold; those then lead through a trie in which each rule's sorted numbers are a path.

use foldhash::HashMap;
use ipnet::{IpNet, Ipv4Net, Ipv6Net};
use prefix_trie::PrefixMap;
use smallvec::SmallVec;

use super::pattern::{Pattern, PatternSet};
use super::term::{Term, Test, addresses};
use super::{Entry, OverBudget, WorkBudget};

/// For one look-up in a large table, or for putting one term in order.
const STEPS_A_LOOKUP: usize = 20;

type TermNumber = u32;
type Numbers = SmallVec<u32, 8>;
/// Each holds the numbers of rules that have the same terms, in ascending order, and is not empty.
pub(super) type Groups<'a> = SmallVec<&'a [u32], 8>;

#[derive(Default)]
pub(super) struct Index {
    keys: HashMap<Box<[u8]>, TermsOfKey>,
    root: Node,
    /// By the parent's `id` and the term that leads on from it.
    nodes: HashMap<(u32, TermNumber), Node>,
}

#[derive(Default)]
struct TermsOfKey {
    present: Option<TermNumber>,
    /// Short values lie in the table itself, which saves a cache miss.
    exact: HashMap<SmallVec<u8, 16>, TermNumber>,
    v4: PrefixMap<Ipv4Net, TermNumber>,
    v6: PrefixMap<Ipv6Net, TermNumber>,
    patterns: Option<(PatternSet, Vec<TermNumber>)>,
}

#[derive(Default)]
struct Node {
    id: u32,
    has_children: bool,
    /// The rules whose terms are exactly the path to here.
    rules: SmallVec<u32, 2>,
}

impl Index {
    /// Each item is a rule's number and all the terms that it needs.
    pub fn new<'a, T: IntoIterator<Item = &'a Term>>(
        rules: impl IntoIterator<Item = (u32, T)>,
    ) -> Self {
        let mut builder = Builder::default();
        for (rule, terms) in rules {
            let mut path: Numbers = terms.into_iter().map(|term| builder.number(term)).collect();
            path.sort_unstable();
            path.dedup();
            builder.index.add(rule, &path);
        }
        builder.finish()
    }

    fn add(&mut self, rule: u32, path: &[TermNumber]) {
        let mut node = &mut self.root;
        for &term in path {
            node.has_children = true;
            let edge = (node.id, term);
            let id = self.nodes.len() as u32 + 1;
            let new = || Node {
                id,
                ..Node::default()
            };
            node = self.nodes.entry(edge).or_insert_with(new);
        }
        node.rules.push(rule);
    }

    /// All the groups of rules that have the same terms.
    pub fn groups(&self) -> impl Iterator<Item = &[u32]> {
        let nodes = self.nodes.values().chain([&self.root]);
        nodes
            .map(|node| &node.rules[..])
            .filter(|rules| !rules.is_empty())
    }

    /// The rules that match.
    pub fn matches(
        &self,
        entries: &[Entry],
        budget: &mut WorkBudget,
    ) -> Result<Groups<'_>, OverBudget> {
        let held = self.terms_that_hold(entries, budget)?;
        let mut groups = Groups::new();
        let mut pending: SmallVec<_, 8> = SmallVec::from([(&self.root, 0)]);
        while let Some((node, from)) = pending.pop() {
            if !node.rules.is_empty() {
                groups.push(&node.rules);
            }
            if node.has_children {
                budget.spend(STEPS_A_LOOKUP * (held.len() - from))?;
                for (at, &term) in held.iter().enumerate().skip(from) {
                    pending.extend(self.nodes.get(&(node.id, term)).map(|next| (next, at + 1)));
                }
            }
        }
        Ok(groups)
    }

    fn terms_that_hold(
        &self,
        entries: &[Entry],
        budget: &mut WorkBudget,
    ) -> Result<Numbers, OverBudget> {
        let mut held = Numbers::new();
        for Entry { key, value } in entries {
            let Some(terms) = self.keys.get(key.as_slice()) else {
                continue;
            };
            held.extend(terms.present);
            held.extend(terms.exact.get(value.as_slice()).copied());
            if !(terms.v4.is_empty() && terms.v6.is_empty()) {
                match addresses(value) {
                    Some(IpNet::V4(net)) => held.extend(terms.v4.cover_values(&net).copied()),
                    Some(IpNet::V6(net)) => held.extend(terms.v6.cover_values(&net).copied()),
                    None => {}
                }
            }
            if let Some((patterns, numbers)) = &terms.patterns {
                patterns.for_each_match(value, budget, |pattern| held.push(numbers[pattern]))?;
            }
        }
        budget.spend(STEPS_A_LOOKUP * held.len())?;
        held.sort_unstable();
        held.dedup();
        Ok(held)
    }
}

#[derive(Default)]
struct Builder<'a> {
    index: Index,
    terms_seen: u32,
    /// By key, then by the pattern's text.
    patterns: HashMap<&'a str, HashMap<&'a str, (&'a Pattern, TermNumber)>>,
}

impl<'a> Builder<'a> {
    fn number(&mut self, term: &'a Term) -> TermNumber {
        self.terms_seen += 1;
        let new = self.terms_seen;
        let terms = self.index.keys.entry(term.key().as_bytes().into());
        let terms = terms.or_default();
        match &term.test {
            Test::Present => *terms.present.get_or_insert(new),
            Test::Exact(value) => *terms.exact.entry(value.as_bytes().into()).or_insert(new),
            Test::Within(IpNet::V4(net)) => *terms.v4.entry(*net).or_insert(new),
            Test::Within(IpNet::V6(net)) => *terms.v6.entry(*net).or_insert(new),
            Test::Like(pattern) => {
                let of_key = self.patterns.entry(term.key()).or_default();
                of_key.entry(pattern.text()).or_insert((pattern, new)).1
            }
        }
    }

    fn finish(mut self) -> Index {
        for (key, patterns) in self.patterns {
            let patterns = patterns.into_values();
            let (patterns, numbers) = patterns.map(|(pattern, n)| (pattern.clone(), n)).unzip();
            let terms = self.index.keys.entry(key.as_bytes().into()).or_default();
            terms.patterns = Some((PatternSet::new(patterns), numbers));
        }
        self.index
    }
}
