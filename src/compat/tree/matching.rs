//! A validated tree, and the way through it that a descriptor takes.

use std::any::Any;

use foldhash::{HashMap, HashSet};
use smallvec::SmallVec;

use super::leaf::Step;
use super::{Leaf, TreeOptions};
use crate::admin::may_show;
use crate::engine::bucket::Role;
use crate::engine::rules::{
    Applying, Descriptor, Effect, Entry, Matcher, OverBudget, PatternSet, Rule, RuleSet, WorkBudget,
};
use crate::stats::printable;

const MAX_OFFERED: usize = 5;

/// One domain.
pub struct Tree {
    pub(super) root: Level,
    /// In file order.
    pub(super) rules: Vec<Rule>,
    /// One for each rule.
    pub(super) leaves: Vec<Leaf>,
    pub(super) callers_limit: Rule,
    pub(super) options: TreeOptions,
}

#[derive(Default)]
pub(super) struct Level {
    pub nodes: Vec<Node>,
    /// By `key`, or by `key_value`.
    pub by_name: HashMap<Box<[u8]>, usize>,
    /// The names that hold a star, and the place of each one's node.
    pub wildcards: Option<Box<(PatternSet, Vec<usize>)>>,
}

pub(super) struct Node {
    pub step: Step,
    /// The place of its rule and its leaf.
    pub limit: Option<usize>,
    pub below: Level,
}

impl Tree {
    /// The tree of a domain, if it has one.
    pub fn of<'a>(rules: &'a RuleSet, domain: &str) -> Option<&'a Self> {
        let matcher: &dyn Any = rules.matchers().get(domain)?;
        matcher.downcast_ref()
    }

    /// Each tree of these rules, with its domain.
    pub fn all(rules: &RuleSet) -> impl Iterator<Item = (&str, &Self)> {
        let domains = rules.matchers().by_domain.keys();
        domains.filter_map(|domain| Some((domain.as_str(), Self::of(rules, domain)?)))
    }

    pub fn limits(&self) -> impl Iterator<Item = (&Rule, &Leaf)> {
        self.rules.iter().zip(&self.leaves)
    }

    /// `None` for a rule that is not this tree's.
    pub fn leaf_of(&self, rule: &Rule) -> Option<&Leaf> {
        self.leaves.get(self.rules.element_offset(rule)?)
    }

    /// The limit of the node that the last entry leads to.
    fn limit_of(
        &self,
        entries: &[Entry],
        budget: &mut WorkBudget,
    ) -> Result<Option<(&Rule, &Leaf)>, OverBudget> {
        let (mut level, mut limit) = (&self.root, None);
        for entry in entries {
            let Some(node) = level.child(entry, budget)? else {
                return Ok(None);
            };
            (level, limit) = (&node.below, node.limit);
        }
        Ok(limit.map(|place| (&self.rules[place], &self.leaves[place])))
    }

    /// A limit that a descriptor brings, counted as this domain's own are.
    fn callers_limit(&self, effect: Effect) -> Applying<'_> {
        let effect = match effect {
            Effect::Limit(limit) => self.options.window(limit.rate(), limit.period()),
            other => other,
        };
        Applying {
            effect,
            ..Applying::alone(&self.callers_limit)
        }
    }
}

impl Matcher for Tree {
    fn rules(&self) -> &[Rule] {
        &self.rules
    }

    fn find(
        &self,
        descriptors: &[Descriptor],
        budget: &mut WorkBudget,
    ) -> Result<SmallVec<Option<Applying<'_>>, 4>, OverBudget> {
        let limit_of = |descriptor: &Descriptor| match descriptor.limit {
            Some(_) => Ok(None),
            None => self.limit_of(descriptor.sent(), budget),
        };
        let mut limits: SmallVec<_, 4> =
            descriptors.iter().map(limit_of).collect::<Result<_, _>>()?;

        let leaves = limits.iter().flatten().map(|(_, leaf)| leaf);
        let replaced: HashSet<&str> = leaves.flat_map(|leaf| leaf.replaces()).collect();
        for limit in &mut limits {
            limit.take_if(|(rule, _)| {
                rule.effect != Effect::Unlimited && replaced.contains(rule.public_name())
            });
        }

        // A call is denied only when all its quotas are spent. So if one of them cannot run out,
        // the others are only counted.
        let quota_mode = self.options.quota_mode;
        let is_free_quota =
            |(limit, descriptor): (&Option<(&Rule, &Leaf)>, &Descriptor)| match limit {
                Some((rule, leaf)) => {
                    (quota_mode || leaf.is_quota())
                        && rule.is_shadow()
                        && rule.effect != Effect::Unlimited
                }
                None => quota_mode && descriptor.limit.is_none(),
            };
        let quotas_waived = limits.iter().zip(descriptors).any(is_free_quota);

        let found = limits.iter().zip(descriptors).map(|(limit, descriptor)| {
            let mut found = match descriptor.limit {
                Some(effect) => self.callers_limit(effect),
                None => Applying::alone(limit.as_ref()?.0),
            };
            if quotas_waived && found.role == Role::Quota {
                found.role = Role::Shadow;
            }
            Some(found)
        });
        Ok(found.collect())
    }

    /// Where the way through the tree ends, if it reaches no limit. It names no other caller.
    fn why_no_match(&self, entries: &[Entry]) -> Option<String> {
        let offered = |level: &Level| {
            let mut names = Vec::new();
            for Node { step, .. } in &level.nodes {
                let name = match step.value.is_empty() || may_show(&step.key, &step.value, entries)
                {
                    true => step.term(),
                    false => format!("{}=…", step.key),
                };
                if names.contains(&name) {
                    continue;
                }
                if names.len() == MAX_OFFERED {
                    names.push("…".to_owned());
                    break;
                }
                names.push(name);
            }
            names.join(", ")
        };
        let (mut level, mut limit) = (&self.root, None);
        for (number, entry) in (1..).zip(entries) {
            let shown = || {
                format!(
                    "entry {number}, {}={},",
                    printable(&entry.key, 80),
                    printable(&entry.value, 80)
                )
            };
            match WorkBudget::unbounded(|budget| level.child(entry, budget)) {
                Some(node) => (level, limit) = (&node.below, node.limit),
                None if level.nodes.is_empty() => {
                    return Some(format!("{} is deeper than the descriptors go", shown()));
                }
                None => return Some(format!("{} is none of: {}", shown(), offered(level))),
            }
        }
        limit.is_none().then(|| match level.nodes.is_empty() {
            true => "the descriptor that the entries lead to has no `rate_limit`".to_owned(),
            false => format!("a further entry is needed, one of: {}", offered(level)),
        })
    }
}

impl Level {
    fn child(
        &self,
        Entry { key, value }: &Entry,
        budget: &mut WorkBudget,
    ) -> Result<Option<&Node>, OverBudget> {
        let mut name = SmallVec::<u8, 256>::from(key.as_slice());
        name.push(b'_');
        name.extend_from_slice_copy(value);
        let mut place = self.by_name.get(name.as_slice()).copied();
        if let (None, Some((patterns, places))) = (place, self.wildcards.as_deref()) {
            place = patterns
                .first_match(&name, budget)?
                .map(|first| places[first]);
        }
        let place = place.or_else(|| self.by_name.get(key.as_slice()).copied());
        Ok(place.map(|place| &self.nodes[place]))
    }
}
