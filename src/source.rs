//! Where rules and callers come from. Each source reports what it holds to the [`Catalog`], which builds the live snapshot.

mod background;
mod callers;
mod catalog;
mod change;
pub mod csv;
pub mod files;
mod pacing;
pub mod postgres;
mod rule_test;
pub mod yaml;

pub use background::{give_way_to_decisions, in_background};
pub use catalog::{BadStart, Catalog, LoadedRules, RuleKey, SourceHandle, SourceStatus};
pub use change::Change;
pub use rule_test::{RuleTest, TestStep};
