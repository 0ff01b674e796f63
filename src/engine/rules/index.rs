//! Finds the rules whose terms all hold, in time that does not grow with the number of rules.
//!
//! Each distinct term has a number. A descriptor's entries are looked up to get the numbers of
//! the terms that hold; those then lead through a trie in which each rule's sorted numbers are a path.
//! A list or a negation has no number of its own. It comes after those, as a fork in the path.

mod forks;
mod node;

use foldhash::HashMap;
use ipnet::{IpNet, Ipv4Net, Ipv6Net};
use prefix_trie::PrefixMap;
use smallvec::SmallVec;

use self::forks::{Condition, Forks};
use self::node::{Node, Numbers, STEPS_A_LOOKUP, TermNumber};
use super::address::addresses;
use super::pattern::{Pattern, PatternSet};
use super::template::TemplateSet;
use super::term::{Term, Test};
use super::{Entry, OverBudget, WorkBudget};

/// Each holds the numbers of rules that have the same terms, in ascending order, and is not empty.
pub(super) type Groups<'a> = SmallVec<&'a [u32], 8>;

#[derive(Default)]
pub(super) struct Index {
    keys: HashMap<Box<[u8]>, TermsOfKey>,
    root: Node,
    /// By the parent's `id` and the term that leads on from it.
    nodes: HashMap<(u32, TermNumber), Node>,
    forks: Forks,
}

#[derive(Default)]
struct TermsOfKey {
    present: Option<TermNumber>,
    /// Short values lie in the table itself, which saves a cache miss.
    exact: HashMap<SmallVec<u8, 16>, TermNumber>,
    v4: PrefixMap<Ipv4Net, TermNumber>,
    v6: PrefixMap<Ipv6Net, TermNumber>,
    patterns: Option<(PatternSet, Vec<TermNumber>)>,
    templates: Option<TemplateSet>,
}

impl Index {
    /// Each item is a rule's number and all the terms that it needs.
    pub fn new<'a, T: IntoIterator<Item = &'a Term>>(
        rules: impl IntoIterator<Item = (u32, T)>,
    ) -> Self {
        let mut builder = Builder::default();
        let mut forking = Vec::new();
        for (rule, terms) in rules {
            let (path, conditions) = builder.path(terms);
            let node = builder.index.node_at(&path);
            if conditions.is_empty() {
                node.rules.push(rule);
            } else {
                node.has_forks = true;
                forking.push((rule, node.id, conditions));
            }
        }
        builder.index.forks = Forks::new(forking, builder.index.nodes.len() as u32 + 1);
        builder.finish()
    }

    /// Makes the nodes that are missing.
    fn node_at(&mut self, path: &[TermNumber]) -> &mut Node {
        let Some((&last, before)) = path.split_last() else {
            return &mut self.root;
        };
        let parent = self.node_at(before);
        parent.has_children = true;
        let (edge, id) = ((parent.id, last), self.nodes.len() as u32 + 1);
        let new = || Node {
            id,
            ..Node::default()
        };
        self.nodes.entry(edge).or_insert_with(new)
    }

    /// All the groups of rules that have the same terms.
    pub fn groups(&self) -> impl Iterator<Item = &[u32]> {
        let nodes = self.nodes.values().chain([&self.root]);
        nodes
            .chain(self.forks.nodes())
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
            if node.has_forks {
                self.forks
                    .follow(node, &held, budget, |next| pending.push((next, held.len())))?;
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
            if let Some(templates) = &terms.templates {
                held.extend(templates.matches(value, budget)?);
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
    /// The sorted numbers of a rule's plain terms, and its lists and negations.
    fn path(&mut self, terms: impl IntoIterator<Item = &'a Term>) -> (Numbers, Vec<Condition>) {
        let (mut path, mut conditions) = (Numbers::new(), Vec::new());
        for term in terms {
            let choices = term.test.choices();
            let numbers = choices
                .iter()
                .filter_map(|test| self.number(term.key(), test));
            match term.negated || choices.len() > 1 {
                true => conditions.push(Condition::new(term.negated, numbers)),
                false => path.extend(numbers),
            }
        }
        path.sort_unstable();
        path.dedup();
        (path, conditions)
    }

    /// A list has none.
    fn number(&mut self, key: &'a str, test: &'a Test) -> Option<TermNumber> {
        self.terms_seen += 1;
        let new = self.terms_seen;
        let terms = self.index.keys.entry(key.as_bytes().into());
        let terms = terms.or_default();
        Some(match test {
            Test::Present => *terms.present.get_or_insert(new),
            Test::Exact(value) => *terms.exact.entry(value.as_bytes().into()).or_insert(new),
            Test::Within(IpNet::V4(net)) => *terms.v4.entry(*net).or_insert(new),
            Test::Within(IpNet::V6(net)) => *terms.v6.entry(*net).or_insert(new),
            Test::Pattern(pattern) => {
                let of_key = self.patterns.entry(key).or_default();
                of_key.entry(pattern.text()).or_insert((pattern, new)).1
            }
            Test::Template(template) => terms
                .templates
                .get_or_insert_default()
                .number(template, new),
            Test::OneOf(_) => return None,
        })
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
