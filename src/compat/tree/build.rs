//! Validates a tree, and makes an ordinary rule of each of its limits.

use std::any::Any;
use std::sync::Arc;

use super::leaf::Step;
use super::matching::{Level, Node};
use super::{Leaf, LimitSpec, NodeSpec, Tree, TreeOptions, TreeSpec, convert};
use crate::engine::bucket::{Period, Role};
use crate::engine::rules::{
    Definition, DomainError, Effect, Matcher, MatcherSpec, Origin, Pattern, PatternSet, Reporting,
    Rule,
};

const UNITS: [&str; 7] = ["SECOND", "MINUTE", "HOUR", "DAY", "WEEK", "MONTH", "YEAR"];

#[derive(Debug, thiserror::Error)]
enum Problem {
    #[error("`domain` must not be empty")]
    NoDomain,
    #[error(
        "duplicate domain: it is also at {0}, and --merge-domains (MERGE_DOMAIN_CONFIG) is off"
    )]
    DomainTaken(Origin),
    #[error("a descriptor has an empty `key`")]
    NoKey,
    #[error("duplicate descriptor {0:?}")]
    NodeTaken(String),
    #[error("invalid `unit` {0:?}: write second, minute, hour, day, week, month or year")]
    Unit(String),
    #[error("an `unlimited` limit cannot have a `unit`")]
    UnlimitedWithUnit,
    #[error("a limit's `name` cannot hold control characters")]
    Name,
    #[error("each item of `replaces` needs a `name`")]
    EmptyReplaces,
    #[error("`replaces` cannot hold the limit's own name")]
    ReplacesItself,
    #[error("`share_threshold` needs a value with a `*`, which {0:?} lacks")]
    SharedWithoutWildcard(String),
}

impl MatcherSpec for TreeSpec {
    fn domain(&self) -> &str {
        &self.domain
    }

    fn build(&self, others: &[&dyn MatcherSpec]) -> Result<Arc<dyn Matcher>, DomainError> {
        let others = others
            .iter()
            .filter_map(|&other| (other as &dyn Any).downcast_ref());
        let specs: Vec<&Self> = [self].into_iter().chain(others).collect();
        match build(&self.domain, &specs, self.options) {
            Ok(tree) => Ok(Arc::new(tree)),
            Err((origin, problem)) => Err(DomainError {
                origin,
                domain: self.domain.clone(),
                problem: problem.to_string(),
            }),
        }
    }
}

type Built<T> = Result<T, (Origin, Problem)>;

fn build(domain: &str, specs: &[&TreeSpec], options: TreeOptions) -> Built<Tree> {
    match specs {
        [first, ..] if domain.is_empty() => return Err((first.origin.clone(), Problem::NoDomain)),
        [first, second, ..] if !options.merge_domains => {
            return Err((
                second.origin.clone(),
                Problem::DomainTaken(first.origin.clone()),
            ));
        }
        _ => {}
    }
    let mut builder = Builder {
        domain,
        options,
        steps: Vec::new(),
        rules: Vec::new(),
        leaves: Vec::new(),
    };
    let nodes = specs
        .iter()
        .flat_map(|spec| spec.descriptors.iter().map(|node| (&spec.origin, node)));
    let mut callers_limit = Rule::built_in("caller", Effect::Unlimited);
    if options.quota_mode {
        callers_limit.role = Role::Quota;
    }
    Ok(Tree {
        root: builder.level(nodes.collect())?,
        rules: builder.rules,
        leaves: builder.leaves,
        callers_limit,
        options,
    })
}

struct Builder<'a> {
    domain: &'a str,
    options: TreeOptions,
    /// The way to the node in hand.
    steps: Vec<Step>,
    rules: Vec<Rule>,
    leaves: Vec<Leaf>,
}

impl Builder<'_> {
    fn level(&mut self, specs: Vec<(&Origin, &NodeSpec)>) -> Built<Level> {
        let mut level = Level::default();
        let (mut patterns, mut places) = (Vec::new(), Vec::new());
        for (place, (source, spec)) in specs.into_iter().enumerate() {
            let origin = source.at_line(spec.line);
            let located = |problem| (origin.clone(), problem);
            let step = step(spec).map_err(located)?;
            let name = step.name();
            self.steps.push(step.clone());
            if level
                .by_name
                .insert(name.as_bytes().into(), place)
                .is_some()
            {
                return Err(located(Problem::NodeTaken(self.path())));
            }
            if name.contains('*') {
                let pieces: Vec<_> = name.split('*').map(str::to_owned).collect();
                patterns.push(Pattern::wildcard(&pieces));
                places.push(place);
            }

            let limit = spec
                .rate_limit
                .as_ref()
                .map(|limit| self.add_rule(spec, limit, &origin));
            let limit = limit.transpose().map_err(located)?;
            let below = self.level(spec.descriptors.iter().map(|node| (source, node)).collect())?;
            level.nodes.push(Node { step, limit, below });
            self.steps.pop();
        }
        level.wildcards =
            (!patterns.is_empty()).then(|| (PatternSet::new(patterns), places).into());
        Ok(level)
    }

    fn path(&self) -> String {
        let names: Vec<_> = self.steps.iter().map(Step::name).collect();
        names.join(".")
    }

    /// Gives the new rule's place.
    fn add_rule(
        &mut self,
        node: &NodeSpec,
        limit: &LimitSpec,
        origin: &Origin,
    ) -> Result<usize, Problem> {
        let written = limit.unit.as_deref().unwrap_or_default();
        let unit = UNITS
            .into_iter()
            .find(|unit| unit.eq_ignore_ascii_case(written.trim()));
        let period = unit.and_then(|unit| format!("1 {unit}").parse::<Period>().ok());
        let effect = match (limit.unlimited == Some(true), period) {
            (true, None) => Effect::Unlimited,
            (true, Some(_)) => return Err(Problem::UnlimitedWithUnit),
            (false, None) => return Err(Problem::Unit(written.to_owned())),
            (false, Some(period)) => self
                .options
                .window(limit.requests_per_unit.unwrap_or(0).into(), period),
        };

        let name = limit.name.clone().unwrap_or_default();
        let replaces = limit.replaces.iter().flatten();
        let replaces: Vec<_> = replaces
            .map(|r| r.name.clone().unwrap_or_default())
            .collect();
        // Envoy puts the name in a header.
        if name.contains(char::is_control) {
            return Err(Problem::Name);
        }
        if replaces.iter().any(String::is_empty) {
            return Err(Problem::EmptyReplaces);
        }
        if replaces.contains(&name) {
            return Err(Problem::ReplacesItself);
        }

        let quota = node.quota_mode == Some(true);
        let role = match effect {
            _ if node.shadow_mode == Some(true) => Role::Shadow,
            Effect::Limit(_) | Effect::Block(_) if quota || self.options.quota_mode => Role::Quota,
            _ => Role::Enforce,
        };
        let mut spec = convert::spec(&self.path(), None, &self.steps, effect, role);
        spec.domain = Some(self.domain.to_owned());
        let origin = origin.clone();
        let positions = self.steps.iter().map(Step::position).collect();
        let mut rule = Rule::positional(Definition { spec, origin }, positions, effect, role);
        rule.adds_up_costs = true;
        self.rules.push(rule.with_reporting(Reporting {
            name: Some(name),
            shows_in_shadow_mode: true,
            block_resets: true,
            metadata: node.metadata.clone(),
        }));
        self.leaves.push(Leaf {
            replaces,
            quota,
            detailed_metric: node.detailed_metric == Some(true),
            steps: self.steps.clone(),
            unit: unit.unwrap_or("UNKNOWN"),
        });
        Ok(self.rules.len() - 1)
    }
}

fn step(spec: &NodeSpec) -> Result<Step, Problem> {
    let step = Step {
        key: spec.key.clone().unwrap_or_default(),
        value: spec.value.clone().unwrap_or_default(),
        shared: spec.share_threshold == Some(true),
        value_to_metric: spec.value_to_metric == Some(true),
    };
    if step.key.is_empty() {
        return Err(Problem::NoKey);
    }
    if step.shared && !step.name().contains('*') {
        return Err(Problem::SharedWithoutWildcard(step.name()));
    }
    Ok(step)
}
