//! A tree as rules of our own, with a note wherever the meaning differs.

use foldhash::{HashMap, HashSet};

use super::leaf::Step;
use super::matching::Level;
use super::{Leaf, Tree};
use crate::engine::bucket::{Algorithm, Role};
use crate::engine::rules::{Effect, Mode, Origin, Rule, RuleSpec};

pub struct Converted {
    pub spec: RuleSpec,
    pub origin: Option<Origin>,
    /// How this rule differs from the limit that it stands for.
    pub notes: Vec<&'static str>,
}

/// A node, with the nodes that lead to it.
struct Place<'a> {
    steps: Vec<Step>,
    rule: Option<&'a Rule>,
    leaf: Option<&'a Leaf>,
    has_children: bool,
}

impl Tree {
    /// What holds for every converted rule.
    pub const GENERAL_DIFFERENCES: [&str; 3] = [
        "These rules match whatever the order of the entries, and whatever other entries there are.",
        "A descriptor that is sent twice in a call is charged once.",
        "Counts start afresh, and the ratelimit_service_* metrics do not cover these rules.",
    ];

    pub fn convert(&self) -> Vec<Converted> {
        let mut places = Vec::new();
        self.visit(&self.root, &mut Vec::new(), &mut places);
        let mut taken = HashSet::default();
        let names: Vec<_> = places
            .iter()
            .map(|place| place.unique_name(&mut taken))
            .collect();

        // A node can hide only one that is reached by the same keys, and by the same values as far
        // as that one's are exact.
        let mut rivals = HashMap::<_, Vec<usize>>::default();
        for (at, place) in places.iter().enumerate() {
            if let (Some(_), Some(depth)) = (place.rule, place.steps.iter().position(Step::is_open))
            {
                rivals
                    .entry((place.keys(), place.values_above(depth)))
                    .or_default()
                    .push(at);
            }
        }
        let convert = |(at, place): (usize, &Place)| {
            let at_depth = |depth| rivals.get(&(place.keys(), place.values_above(depth)));
            let wider = (0..place.steps.len()).filter_map(at_depth).flatten();
            let wider = wider.filter(|&&other| places[other].is_wider_than(place));
            let wider: Vec<_> = wider
                .map(|&other| (&names[other], &places[other]))
                .collect();
            place.convert(&names[at], &wider)
        };
        places.iter().enumerate().filter_map(convert).collect()
    }

    fn visit<'a>(&'a self, level: &'a Level, steps: &mut Vec<Step>, places: &mut Vec<Place<'a>>) {
        for node in &level.nodes {
            steps.push(node.step.clone());
            places.push(Place {
                steps: steps.clone(),
                rule: node.limit.map(|at| &self.rules[at]),
                leaf: node.limit.map(|at| &self.leaves[at]),
                has_children: !node.below.nodes.is_empty(),
            });
            self.visit(&node.below, steps, places);
            steps.pop();
        }
    }
}

impl Step {
    fn takes(&self, other: &Self) -> bool {
        let holds = |term: crate::engine::rules::Term| term.accepts(other.value.as_bytes());
        let by_wildcard =
            || self.is_open() && !other.value.is_empty() && self.term().parse().is_ok_and(holds);
        self.value.is_empty() || self.value == other.value || by_wildcard()
    }
}

impl Place<'_> {
    fn keys(&self) -> Vec<&str> {
        self.steps.iter().map(|step| step.key.as_str()).collect()
    }

    fn values_above(&self, depth: usize) -> Vec<&str> {
        self.steps[..depth]
            .iter()
            .map(|step| step.value.as_str())
            .collect()
    }

    fn is_wider_than(&self, other: &Self) -> bool {
        let takes = |a: &Self, b: &Self| a.steps.iter().zip(&b.steps).all(|(a, b)| a.takes(b));
        takes(self, other) && !takes(other, self)
    }

    fn unique_name(&self, taken: &mut HashSet<String>) -> String {
        let stated = self
            .rule
            .map(Rule::public_name)
            .filter(|name| !name.is_empty());
        let path = || {
            self.steps
                .iter()
                .map(Step::name)
                .collect::<Vec<_>>()
                .join(".")
        };
        let name = RuleSpec::name_from(&stated.map_or_else(path, str::to_owned));
        let numbered = (taken.len()..).map(|number| format!("{name}-{number}"));
        let mut candidates = [name.clone()].into_iter().chain(numbered);
        candidates
            .find(|name| taken.insert(name.clone()))
            .unwrap_or_default()
    }

    /// `wider` are the limits that this node hides from the descriptors that reach it.
    fn convert(&self, name: &str, wider: &[(&String, &Place)]) -> Option<Converted> {
        let narrowest = wider
            .iter()
            .find(|(_, a)| !wider.iter().any(|(_, b)| a.is_wider_than(b)));
        let effect = match self.rule {
            Some(rule) => rule.effect,
            // A node without a limit matters only where it hides one.
            None => narrowest.map(|_| Effect::Unlimited)?,
        };
        let role = self.rule.map_or(Role::Enforce, |rule| rule.role);
        let spec = spec(
            name,
            narrowest.map(|(name, _)| (*name).clone()),
            &self.steps,
            effect,
            role,
        );
        Some(Converted {
            notes: self.notes(&spec, wider),
            origin: self.rule.and_then(Rule::origin).cloned(),
            spec,
        })
    }

    fn notes(&self, spec: &RuleSpec, wider: &[(&String, &Place)]) -> Vec<&'static str> {
        let has = |test: fn(&Leaf) -> bool| self.leaf.is_some_and(test);
        let any_step = |test: fn(&Step) -> bool| self.steps.iter().any(test);
        let (overrides, above) = (
            spec.overrides.is_some(),
            &self.steps[..self.steps.len() - 1],
        );
        let repeats_key = HashSet::from_iter(self.keys()).len() < self.steps.len();
        let differences = [
            (
                self.has_children,
                "It also applies to longer descriptors, beside the rules nested below it.",
            ),
            (
                above.iter().any(Step::is_open),
                "It also applies where a sibling of a node above it was chosen and led to no limit.",
            ),
            (
                any_step(|s| s.value.contains('*')),
                "Where wildcards overlap, the first in the file no longer wins: the narrower overrides the wider, and others all apply.",
            ),
            (
                wider.len() > 1,
                "It hid several limits, and can override only one chain of them.",
            ),
            (
                overrides && any_step(|s| s.shared),
                "It shares one counter with other overrides of that rule that have the same `per` and `period`.",
            ),
            (
                overrides && spec.mode == Mode::Shadow,
                "A shadow override leaves the rule that it overrides in force.",
            ),
            (
                spec.unlimited && !overrides,
                "It exempts the descriptor from every other rule but blocks.",
            ),
            (
                any_step(|s| s.key.contains(['*', '=', '~', ' ', ',', '!', '('])),
                "A key holds one of * = ~ , ! ( or a space, which a term cannot say. Rewrite it.",
            ),
            (
                repeats_key,
                "A key repeats, and a term holds for any entry of that key.",
            ),
            (
                has(|l| !l.replaces.is_empty()),
                "`replaces` is dropped: `overrides` acts within one descriptor, not across a call.",
            ),
            (
                has(|l| l.quota) || self.rule.is_some_and(|rule| rule.role == Role::Quota),
                "`quota_mode` is dropped: this limit denies on its own.",
            ),
            (
                self.rule
                    .is_some_and(|rule| rule.reporting().metadata.is_some()),
                "`metadata` is dropped.",
            ),
            (
                has(|l| l.detailed_metric) || any_step(|s| s.value_to_metric),
                "Values do not go into metrics; `rategate top` shows them.",
            ),
        ];
        let that_hold = differences.into_iter().filter(|(holds, _)| *holds);
        that_hold.map(|(_, note)| note).collect()
    }
}

/// A limit of a tree in our own fields.
pub(super) fn spec(
    name: &str,
    overrides: Option<String>,
    steps: &[Step],
    effect: Effect,
    role: Role,
) -> RuleSpec {
    let mut spec = RuleSpec {
        name: name.to_owned(),
        overrides,
        terms: steps.iter().map(Step::term).collect(),
        mode: if role == Role::Shadow {
            Mode::Shadow
        } else {
            Mode::Enforce
        },
        ..RuleSpec::default()
    };
    match effect {
        Effect::Unlimited => spec.unlimited = true,
        Effect::Block(period) => (spec.rate, spec.period) = (Some(0), Some(period)),
        Effect::Limit(limit) => {
            (spec.rate, spec.period) = (Some(limit.rate()), Some(limit.period()));
            (spec.algorithm, spec.overdraft) = (Some(Algorithm::FixedWindow), Some(true));
            let counted = steps.iter().filter(|step| !step.shared);
            let stated = spec.overrides.is_some() || steps.iter().any(|step| step.shared);
            spec.per = stated.then(|| counted.map(|step| step.key.clone()).collect());
        }
    }
    spec
}
