//! A validated rule, with all that an override inherits filled in.

use std::hash::{BuildHasher, Hash, Hasher};
use std::sync::Arc;

use serde_json::{Map, Value};

use super::aligner::Aligner;
use super::naming::BucketNamer;
use super::{Definition, Effect, FailurePolicy, Origin, PerKey, Term};
use crate::engine::bucket::{LeaseLength, Role};

#[derive(Debug)]
pub struct Rule {
    pub id: Arc<RuleId>,
    pub effect: Effect,
    pub role: Role,
    /// Tokens a call, when the caller states none.
    pub cost: u64,
    pub on_failure: Option<FailurePolicy>,
    pub lease: Option<LeaseLength>,
    /// It is charged a call's cost in this unit, and not its plain cost.
    pub unit: Option<Box<str>>,
    /// In milliseconds, or 0.
    pub lockout: u32,
    /// For a window that each call aligns with its entries.
    pub aligner: Option<Box<Aligner>>,
    /// Descriptors of one call that reach the same bucket are each charged. Otherwise the bucket
    /// is charged once, at the largest of their costs.
    pub adds_up_costs: bool,
    /// `None` is the default. Few rules have another, and a small rule is found in the cache more often.
    reporting: Option<Box<Reporting>>,
    pub(super) kind: Kind,
}

/// How a rule appears in answers.
#[derive(Debug, Default)]
pub struct Reporting {
    /// The name in Envoy's status, in place of the rule's own. It may be empty, and need not be unique.
    pub name: Option<String>,
    /// In shadow mode it still fills its descriptor's status, where no enforcing rule does.
    pub shows_in_shadow_mode: bool,
    /// A block is shown as a window that holds nothing, so it has a time until it resets.
    pub block_resets: bool,
    /// Added to Envoy's dynamic metadata when the rule lets a call pass.
    pub metadata: Option<Map<String, Value>>,
}

/// How a rule is matched, and so how its buckets are told apart.
#[derive(Debug)]
pub(super) enum Kind {
    /// By its terms. It has a bucket for each value of its `per` keys.
    Written(Written),
    /// By a [`Matcher`](super::Matcher), which takes a descriptor's entries in order.
    Positional(Arc<Definition>, Box<[Position]>),
    /// It comes from a setting or from the call, and has a bucket for each set of entries.
    BuiltIn,
}

/// How the entry at one position of a descriptor counts, under a positional rule.
#[derive(Debug)]
pub enum Position {
    /// Each value has a bucket.
    EachValue,
    /// The rule matches only one value here.
    OneValue,
    /// All values share a bucket, as if they were this one.
    CountsAs(String),
}

/// Orders a rule among its root and the root's other overrides. It is compared field by field, and
/// the highest wins. Of two rules of equal rank, the first by name wins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Rank {
    /// How many rules lie above it in its chain of overrides.
    pub depth: u8,
    pub exact_terms: u8,
    /// The higher, the fewer values its ranges and patterns take.
    pub narrowness: u32,
    pub blocks: bool,
}

#[derive(Debug)]
pub(super) struct Written {
    pub definition: Arc<Definition>,
    pub terms: Arc<[Term]>,
    /// For an override, the rule at the root of its chain, and that rule's terms.
    pub root: Option<Arc<Definition>>,
    pub root_terms: Option<Arc<[Term]>>,
    /// A rule and the overrides that may take its place share a number. One of them applies.
    pub family: u32,
    pub rank: Rank,
    pub sets_only_cost: bool,
    /// It is a shadow override that, if enforced, would use another rule's buckets. `namer` then
    /// names those.
    pub inherits_usage: bool,
    /// Sorted.
    pub per: Arc<[PerKey]>,
    pub namer: Option<BucketNamer>,
}

impl Rule {
    /// Its name is in brackets, which no written rule's can be, and it has no domain, since a
    /// caller's text must not become a label.
    pub fn built_in(name: &str, effect: Effect) -> Self {
        let id = RuleId::new("", &format!("({name})"));
        Self::new(id, effect, Role::Enforce, Kind::BuiltIn)
    }

    /// `definition` is only shown. What the rule matches is up to its [`Matcher`](super::Matcher).
    pub fn positional(
        definition: Definition,
        positions: Vec<Position>,
        effect: Effect,
        role: Role,
    ) -> Self {
        let id = RuleId::new(definition.spec.domain(), &definition.spec.name);
        Self::new(
            id,
            effect,
            role,
            Kind::Positional(definition.into(), positions.into()),
        )
    }

    pub(super) fn new(id: Arc<RuleId>, effect: Effect, role: Role, kind: Kind) -> Self {
        Self {
            id,
            effect,
            role,
            cost: 1,
            on_failure: None,
            lease: None,
            unit: None,
            lockout: 0,
            aligner: None,
            adds_up_costs: false,
            reporting: None,
            kind,
        }
    }

    pub fn with_reporting(self, reporting: Reporting) -> Self {
        let reporting = Some(reporting.into());
        Self { reporting, ..self }
    }

    pub fn reporting(&self) -> &Reporting {
        static DEFAULT: Reporting = Reporting {
            name: None,
            shows_in_shadow_mode: false,
            block_resets: false,
            metadata: None,
        };
        self.reporting.as_deref().unwrap_or(&DEFAULT)
    }

    pub(super) fn written(&self) -> Option<&Written> {
        match &self.kind {
            Kind::Written(written) => Some(written),
            Kind::Positional(..) | Kind::BuiltIn => None,
        }
    }

    /// A root and its overrides have the same number. Other rules cannot be overridden, and have none.
    pub fn family(&self) -> Option<u32> {
        self.written().map(|written| written.family)
    }

    /// The rule as it was written, and where, unless it is built in.
    pub fn definition(&self) -> Option<&Arc<Definition>> {
        match &self.kind {
            Kind::Written(Written { definition, .. }) | Kind::Positional(definition, _) => {
                Some(definition)
            }
            Kind::BuiltIn => None,
        }
    }

    /// For an override, the rule at the root of its chain.
    pub fn root(&self) -> Option<&Definition> {
        self.written()?.root.as_deref()
    }

    pub fn is_shadow(&self) -> bool {
        self.role == Role::Shadow
    }

    pub fn is_default_limit(&self) -> bool {
        matches!(self.kind, Kind::BuiltIn) && self.id.name == "(default)"
    }

    /// The name that Envoy is told.
    pub fn public_name(&self) -> &str {
        self.reporting().name.as_ref().unwrap_or(&self.id.name)
    }

    /// All that must hold for a written rule to match: its own terms, then those of its root.
    pub fn terms(&self) -> impl Iterator<Item = &Term> {
        let lists = self.written().into_iter().flat_map(|written| {
            let root = written.root_terms.as_deref().unwrap_or_default();
            [&written.terms[..], root]
        });
        lists.flatten()
    }

    /// What gets a bucket for each of its values. `None`: all the entries.
    pub fn per(&self) -> Option<&[PerKey]> {
        self.written().map(|written| &*written.per)
    }

    /// The keys of the entries that a written rule reads, some of them more than once.
    pub fn keys(&self) -> impl Iterator<Item = &str> {
        let per = self.per().unwrap_or_default().iter().map(PerKey::key);
        let aligning = self.aligner.iter().flat_map(|aligner| aligner.keys());
        self.terms().map(Term::key).chain(per).chain(aligning)
    }

    /// Where it was written, unless it is built in.
    pub fn origin(&self) -> Option<&Origin> {
        self.definition().map(|definition| &definition.origin)
    }

    /// Whether it is an override with a `cost` and no limit. It decides no call itself, so its
    /// `effect` is never applied.
    pub fn sets_only_cost(&self) -> bool {
        self.written().is_some_and(|written| written.sets_only_cost)
    }

    /// Whether the rule exempts a descriptor from all other rules but blocks.
    pub fn exempts(&self) -> bool {
        let is_root = self.written().is_some_and(|w| w.root_terms.is_none());
        self.effect == Effect::Unlimited && self.role == Role::Enforce && is_root
    }
}

/// What identifies a rule across reloads. Every decision hashes it, so the hash is kept.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct RuleId {
    pub domain: String,
    pub name: String,
    hash: u64,
}

impl RuleId {
    pub fn new(domain: &str, name: &str) -> Arc<Self> {
        Arc::new(Self {
            domain: domain.to_owned(),
            name: name.to_owned(),
            hash: foldhash::fast::FixedState::default().hash_one((domain, name)),
        })
    }

    /// Quicker to sort by than the names, where only grouping matters.
    pub fn digest(&self) -> u64 {
        self.hash
    }
}

impl Hash for RuleId {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.hash);
    }
}
