//! Rules, bucket arithmetic, and the way from a call to its charges and from their outcomes to a
//! decision. Nothing here does I/O or reads a clock, so a log can be replayed through it.

mod bound;
pub mod bucket;
mod call;
pub mod callers;
mod decision;
mod plan;
mod policy;
pub mod rules;

pub use self::bound::CallBound;
pub use self::call::{BadCall, Call};
pub use self::decision::{Balance, DecidedBy, Decision, Verdict};
pub use self::plan::Plan;
pub use self::policy::{DEFAULT_LIMIT, Policy, parse_limit};
pub use self::rules::Descriptor;
