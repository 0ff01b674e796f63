//! The bounds on what one call may cost. A call past one is denied, since Envoy lets a request
//! through on an error, and deciding by some of its rules would let a caller choose which.

use std::sync::LazyLock;

use crate::engine::bucket::Period;
use crate::engine::rules::{Effect, OverBudget, Rule};

/// Four buckets for each descriptor of the largest call. Redis serves nobody else while it settles them.
pub(super) const MAX_CHARGES: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CallBound {
    Matching,
    Charges,
}

impl CallBound {
    pub fn label(self) -> &'static str {
        match self {
            Self::Matching => "matching",
            Self::Charges => "charges",
        }
    }

    /// The block that a call past this bound meets.
    pub(super) fn rule(self) -> &'static Rule {
        fn block(name: &str) -> Rule {
            Rule::built_in(name, Effect::Block(Period::SECOND))
        }
        static MATCHING: LazyLock<Rule> = LazyLock::new(|| block("too-much-matching"));
        static CHARGES: LazyLock<Rule> = LazyLock::new(|| block("too-many-charges"));
        match self {
            Self::Matching => &MATCHING,
            Self::Charges => &CHARGES,
        }
    }
}

impl From<OverBudget> for CallBound {
    fn from(_: OverBudget) -> Self {
        Self::Matching
    }
}
