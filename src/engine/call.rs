//! A question for the limiter, whichever API it came through.

use std::time::Duration;

use crate::engine::rules::{DEFAULT_DOMAIN, Descriptor, Entry, OverBudget, WorkBudget};

const MAX_DESCRIPTORS: usize = 1024;
const MAX_ENTRIES: usize = 64;
const LONGEST_WAIT: Duration = Duration::from_hours(1);
const MAX_DOMAIN_BYTES: usize = 1024;

#[derive(Clone, Debug)]
pub struct Call {
    pub(crate) domain: String,
    pub(crate) descriptors: Vec<Descriptor>,
    /// Its one descriptor starts with `route` and `key`, and the default limit may apply.
    pub(crate) by_route_and_key: bool,
    /// What the lookup of its callers has left for matching, if there was one.
    pub(super) budget_left: Option<WorkBudget>,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadCall {
    #[error("`{0}` must not be empty")]
    Empty(&'static str),
    #[error("`domain` may have {MAX_DOMAIN_BYTES} bytes at most")]
    LongDomain,
    #[error("`descriptors` may have {MAX_DESCRIPTORS} items at most")]
    TooManyDescriptors,
    #[error("`descriptors[{0}].entries` may have {MAX_ENTRIES} items at most")]
    TooManyEntries(usize),
    #[error("`attributes` may have {} items at most", MAX_ENTRIES - 2)]
    TooManyAttributes,
    #[error("`attributes` cannot hold `route` or `key`, which are fields of the call")]
    ReservedAttribute,
    #[error("`costs` may have {MAX_ENTRIES} items at most")]
    TooManyCosts,
    #[error("`max_wait` must be from 0 to 3600 seconds")]
    MaxWait,
    #[error("`refund` cannot go with `hold`; settle the hold at a cost of 0")]
    RefundWithHold,
}

/// An API may make these checks early too, before it decodes a large message.
impl BadCall {
    pub fn check_descriptors(count: usize) -> Result<(), Self> {
        match count {
            0 => Err(Self::Empty("descriptors")),
            1..=MAX_DESCRIPTORS => Ok(()),
            _ => Err(Self::TooManyDescriptors),
        }
    }

    /// One count for each descriptor.
    pub fn check_entries(mut counts: impl Iterator<Item = usize>) -> Result<(), Self> {
        counts
            .position(|count| count > MAX_ENTRIES)
            .map_or(Ok(()), |at| Err(Self::TooManyEntries(at)))
    }

    pub fn check_costs(count: usize) -> Result<(), Self> {
        if count > MAX_ENTRIES {
            Err(Self::TooManyCosts)
        } else {
            Ok(())
        }
    }

    pub fn check_attributes(count: usize) -> Result<(), Self> {
        if count > MAX_ENTRIES - 2 {
            Err(Self::TooManyAttributes)
        } else {
            Ok(())
        }
    }
}

impl Call {
    /// A call as Envoy makes it.
    pub fn new(domain: String, descriptors: Vec<Descriptor>) -> Result<Self, BadCall> {
        if domain.is_empty() {
            return Err(BadCall::Empty("domain"));
        }
        // It goes into the name of each descriptor's bucket.
        if domain.len() > MAX_DOMAIN_BYTES {
            return Err(BadCall::LongDomain);
        }
        BadCall::check_descriptors(descriptors.len())?;
        BadCall::check_entries(descriptors.iter().map(|d| d.entries.len()))?;
        Ok(Self {
            domain,
            descriptors,
            by_route_and_key: false,
            budget_left: None,
        })
    }

    /// A backend's call. The entries of `attributes` are those beside the route and the key.
    pub fn route_and_key(
        domain: String,
        route: String,
        key: String,
        mut attributes: Descriptor,
    ) -> Result<Self, BadCall> {
        BadCall::check_costs(attributes.costs.len())?;
        if attributes.max_wait > LONGEST_WAIT {
            return Err(BadCall::MaxWait);
        }
        match attributes.hold {
            None if attributes.settles => return Err(BadCall::Empty("hold")),
            Some(_) if attributes.refund => return Err(BadCall::RefundWithHold),
            _ => {}
        }
        let entries = &mut attributes.entries;
        if route.is_empty() {
            return Err(BadCall::Empty("route"));
        }
        BadCall::check_attributes(entries.len())?;
        if entries.iter().any(|e| e.key == b"route" || e.key == b"key") {
            return Err(BadCall::ReservedAttribute);
        }
        entries.splice(..0, [Entry::new("route", route), Entry::new("key", key)]);
        let domain = match domain.is_empty() {
            true => DEFAULT_DOMAIN.to_owned(),
            false => domain,
        };
        Ok(Self {
            by_route_and_key: true,
            ..Self::new(domain, vec![attributes])?
        })
    }

    pub fn domain(&self) -> &str {
        &self.domain
    }

    pub fn descriptors(&self) -> &[Descriptor] {
        &self.descriptors
    }

    /// Makes it a new call of one descriptor, in the same domain and the same memory. `set` is
    /// given stale entries to overwrite.
    pub fn reuse(&mut self, set: impl FnOnce(&mut Vec<Entry>)) {
        let mut entries = self
            .descriptors
            .pop()
            .map(|old| old.entries)
            .unwrap_or_default();
        set(&mut entries);
        entries.truncate(MAX_ENTRIES);
        self.descriptors.clear();
        self.descriptors.push(Descriptor {
            entries,
            ..Descriptor::default()
        });
        (self.by_route_and_key, self.budget_left) = (false, None);
    }

    /// The same call at no cost, which tells the balances.
    pub fn at_no_cost(&self) -> Self {
        let mut call = self.clone();
        for descriptor in &mut call.descriptors {
            (descriptor.cost, descriptor.costs) = (Some(0), Vec::new());
        }
        call
    }

    /// About how many bytes it takes up.
    pub fn size(&self) -> usize {
        let entries = self.descriptors.iter().flat_map(|d| &d.entries);
        let sizes = entries.map(|entry| size_of::<Entry>() + entry.key.len() + entry.value.len());
        self.domain.len() + sizes.sum::<usize>()
    }

    /// The work that matching it may take.
    pub(super) fn budget(&self) -> Result<WorkBudget, OverBudget> {
        let whole = || WorkBudget::for_call(self.size());
        let mut budget = self.budget_left.clone().unwrap_or_else(whole);
        // A spent budget denies the call even where there is no rule to match.
        budget.spend(1).map(|()| budget)
    }

    /// The `route` and `key` entries of a backend's call, as it was sent.
    pub fn route_and_key_entries(&self) -> Option<&[Entry]> {
        self.by_route_and_key
            .then(|| &self.descriptors[0].sent()[..2])
    }
}
