//! Callers: rows that add entries, such as a customer and a plan, to the descriptors that have an
//! API key or an address.

mod spec;
mod value;

pub use spec::{Caller, CallerError, CallerSpec};
pub use value::CallerValue;
