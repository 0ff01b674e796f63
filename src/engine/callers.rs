//! Callers: rows that add entries, such as a customer and a plan, to the descriptors that have an
//! API key or an address.

mod error;
mod lookup;
mod shards;
mod spec;
mod table;
mod value;

pub use error::CallerError;
pub use lookup::Callers;
pub use spec::{Caller, CallerSpec};
pub use table::{CallerTable, RowName, TableEdit};
pub use value::CallerValue;

#[cfg(test)]
mod tests;
