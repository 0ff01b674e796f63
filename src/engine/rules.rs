//! Rules: as written ([`RuleSpec`]), validated ([`Rule`]), and indexed for matching ([`RuleSet`]).
//! Nothing here does I/O or reads a clock.

mod address;
mod aligner;
mod applying;
mod chains;
mod compile;
mod conflicts;
mod descriptor;
mod effect;
mod field;
mod index;
mod keyword;
mod last_good;
mod matcher;
mod naming;
mod overlap;
mod pattern;
mod per;
mod per_key;
mod precedence;
mod rule;
mod set;
mod spec;
mod template;
mod term;
mod ties;
mod validate;
mod work;

pub(super) use address::range;
pub use address::{addresses, looks_like_address};
pub use applying::Applying;
pub use descriptor::{Descriptor, Entry, Lookups};
pub use effect::Effect;
pub use field::{Field, FieldKind, Presence};
pub use keyword::find_keyword;
pub use matcher::{DomainError, Matcher, MatcherSpec, Matchers};
pub use pattern::{Pattern, PatternSet};
pub use per::PerValue;
pub use per_key::{Function, PerKey};
pub use rule::{Position, Reporting, Rule, RuleId};
pub use set::RuleSet;
pub use spec::{
    DEFAULT_DOMAIN, Definition, FIELDS, Inherited, Mode, Origin, QUOTE_A_NEGATION, RuleSpec,
};
pub use term::{Term, TermError, Test};
pub use validate::{MAX_CHAIN, Rejection, RuleError, per_items};
pub use work::{OverBudget, WorkBudget};

pub use crate::engine::bucket::FailurePolicy;

#[cfg(test)]
mod tests;
