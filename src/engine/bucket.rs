//! Bucket arithmetic: pure, in integers, with the time passed in.
//!
//! `store/redis/script/` repeats the part that changes a bucket, because that part has to run
//! inside Redis. The stores' property test holds both to one model.

mod arithmetic;
mod charge;
mod dispatch;
mod fixed_window;
mod lease_length;
mod leased;
mod limit;
mod period;
mod refill;
mod sliding_window;
mod token_bucket;
mod usage;

pub use charge::{Action, Charge, FailurePolicy, Outcome, Role, Wait, admits, settle};
pub use lease_length::LeaseLength;
pub use leased::{Bucket, Leased};
pub use limit::{Algorithm, Limit, LimitError, MAX_TOKENS};
pub use period::Period;
pub use usage::{BucketId, Micros, Usage};
