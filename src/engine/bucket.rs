//! Bucket arithmetic: pure, in integers, with the time passed in.
//!
//! `store/redis/script/` repeats the part that changes a bucket, because that part has to run
//! inside Redis. The stores' property test holds both to one model.

mod alignment;
mod arithmetic;
mod charge;
mod concurrency;
mod dispatch;
mod fixed_window;
mod hold;
mod lease_length;
mod limit;
mod period;
mod refill;
mod settle;
mod sliding_window;
mod state;
mod token_bucket;
mod usage;
mod windows;
mod zone;

pub use alignment::{Alignment, Anchor};
pub use charge::{Action, Charge, FailurePolicy, Outcome, Role, Wait, admits};
pub use hold::{Hold, HoldEvent};
pub use lease_length::LeaseLength;
pub use limit::{Algorithm, Limit, LimitError, MAX_TOKENS};
pub use period::Period;
pub use settle::settle;
pub use state::{Bucket, Leased};
pub use usage::{BucketId, Micros, Usage};
pub use windows::{Layout, Windows};
pub use zone::Zone;
