//! A validated rule, with all that an override inherits filled in.

use std::hash::{BuildHasher, Hash, Hasher};
use std::sync::Arc;

use super::naming::{BucketNamer, bucket_of_all};
use super::{Definition, Entry, FailurePolicy, Term};
use crate::bucket::{Algorithm, BucketId, Limit, LimitError, Period, Role};

#[derive(Debug)]
pub struct Rule {
    pub id: Arc<RuleId>,
    pub effect: Effect,
    pub role: Role,
    /// Tokens a call, when the caller states none.
    pub cost: u64,
    pub on_failure: Option<FailurePolicy>,
    /// Absent from a built-in rule.
    pub(super) written: Option<Written>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    Limit(Limit),
    /// Denies without a bucket. The period is only for showing.
    Block(Period),
    Unlimited,
}

impl Effect {
    /// A rate or a burst of 0 is a block.
    pub fn new(
        algorithm: Algorithm,
        rate: u64,
        period: Period,
        burst: Option<u64>,
    ) -> Result<Self, LimitError> {
        if rate == 0 || burst == Some(0) {
            return Ok(Self::Block(period));
        }
        Limit::new(algorithm, rate, period, burst).map(Self::Limit)
    }
}

#[derive(Debug)]
pub(super) struct Written {
    pub definition: Arc<Definition>,
    pub terms: Arc<[Term]>,
    /// For an override, the terms of the rule at the root of its chain.
    pub root_terms: Option<Arc<[Term]>>,
    /// A rule and the overrides that may take its place share a number. One of them applies.
    pub family: u32,
    pub namer: Option<BucketNamer>,
}

impl Rule {
    /// A rule that comes from a setting or from the call. Its name is in brackets, which no
    /// written rule's can be, and it has no domain, since a caller's text must not become a label.
    pub fn built_in(name: &str, effect: Effect) -> Self {
        Self {
            id: RuleId::new("", &format!("({name})")),
            effect,
            role: Role::Enforce,
            cost: 1,
            on_failure: None,
            written: None,
        }
    }

    pub fn definition(&self) -> Option<&Arc<Definition>> {
        self.written.as_ref().map(|written| &written.definition)
    }

    /// All that must hold for the rule to match: its own terms, then those of its root.
    pub fn terms(&self) -> impl Iterator<Item = &Term> {
        let lists = self.written.iter().flat_map(|written| {
            let root = written.root_terms.as_deref().unwrap_or_default();
            [&written.terms[..], root]
        });
        lists.flatten()
    }

    /// The entry keys whose values get a bucket each. `None`: all of them, or there are no buckets.
    pub fn per(&self) -> Option<&[String]> {
        self.namer().map(BucketNamer::per)
    }

    /// The bucket in which `entries` count against `limit`.
    pub fn bucket(&self, domain: &str, limit: &Limit, entries: &[Entry]) -> BucketId {
        match self.namer() {
            Some(namer) => namer.bucket(entries),
            None => bucket_of_all(domain, &self.id.name, limit, entries),
        }
    }

    /// Whether the rule exempts a descriptor from all other rules but blocks.
    pub(super) fn exempts(&self) -> bool {
        let overrides = self
            .written
            .as_ref()
            .is_some_and(|w| w.root_terms.is_some());
        self.effect == Effect::Unlimited && self.role == Role::Enforce && !overrides
    }

    fn namer(&self) -> Option<&BucketNamer> {
        self.written.as_ref()?.namer.as_ref()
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
}

impl Hash for RuleId {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.hash);
    }
}
