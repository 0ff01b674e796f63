//! Where buckets live. A [`Store`] applies a call's charges, and knows nothing of rules. Memory and
//! Redis are stores. The failure policy, leases and remembered denials are stores that wrap another.

mod any;
mod clock;
mod denials;
mod failure_policy;
mod interface;
mod leases;
mod memory;
pub mod redis;

pub use self::any::AnyStore;
pub use self::clock::Clock;
pub use self::failure_policy::FailurePolicyStore;
pub use self::interface::{Access, Answer, Store};
pub use self::leases::Leases;
pub use self::memory::MemoryStore;
pub use self::redis::RedisStore;

#[cfg(test)]
mod simulation;
