//! Rules that are not matched by terms. Another format can bring a domain of its own this way.

use std::any::Any;
use std::collections::BTreeMap;
use std::fmt::Debug;
use std::sync::Arc;

use foldhash::HashMap;
use smallvec::SmallVec;

use super::{Applying, Descriptor, Entry, Origin, OverBudget, Rule, WorkBudget};

/// Picks at most one rule for each descriptor of a domain. The domain's written rules apply too.
pub trait Matcher: Any + Send + Sync {
    fn rules(&self) -> &[Rule];

    /// It sees the whole call, since one descriptor may bear on another. For a descriptor that
    /// brings its own limit, it says how that limit counts.
    fn find(
        &self,
        descriptors: &[Descriptor],
        budget: &mut WorkBudget,
    ) -> Result<SmallVec<Option<Applying<'_>>, 4>, OverBudget>;

    /// For `explain`. `None` if a rule does match.
    fn why_no_match(&self, entries: &[Entry]) -> Option<String>;
}

/// A matcher, or a part of one, as a file or a server gave it.
pub trait MatcherSpec: Any + Debug + Send + Sync {
    fn domain(&self) -> &str;

    /// `others` are the further specs of the same domain, from any source.
    fn build(&self, others: &[&dyn MatcherSpec]) -> Result<Arc<dyn Matcher>, DomainError>;
}

#[derive(Debug, thiserror::Error)]
#[error("{origin}: domain {domain:?}: {problem}")]
pub struct DomainError {
    pub origin: Origin,
    pub domain: String,
    pub problem: String,
}

#[derive(Default)]
pub struct Matchers {
    pub by_domain: HashMap<String, Arc<dyn Matcher>>,
    pub errors: Vec<DomainError>,
}

impl Matchers {
    /// An invalid domain keeps its matcher from `last_good`, and holds up no other domain.
    pub fn build(specs: &[Arc<dyn MatcherSpec>], last_good: Option<&Self>) -> Self {
        let mut by_domain = BTreeMap::<&str, Vec<&dyn MatcherSpec>>::new();
        for spec in specs {
            by_domain.entry(spec.domain()).or_default().push(&**spec);
        }
        let mut matchers = Self::default();
        for (domain, specs) in by_domain {
            let built = specs[0]
                .build(&specs[1..])
                .map_err(|error| matchers.errors.push(error));
            let last_good = || last_good?.by_domain.get(domain).cloned();
            if let Some(matcher) = built.ok().or_else(last_good) {
                matchers.by_domain.insert(domain.to_owned(), matcher);
            }
        }
        matchers
    }

    pub fn get(&self, domain: &str) -> Option<&dyn Matcher> {
        self.by_domain.get(domain).map(Arc::as_ref)
    }

    pub fn rules(&self) -> impl Iterator<Item = &Rule> {
        self.by_domain.values().flat_map(|matcher| matcher.rules())
    }
}
