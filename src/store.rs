//! Where buckets live. A store applies a call's charges atomically, and knows nothing of rules.

mod clock;
mod memory;
pub mod redis;

pub use self::clock::Clock;
pub use self::memory::MemoryStore;
pub use self::redis::RedisStore;

/// Whether a call may change its buckets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Write,
    /// Reports what would happen, and stores nothing.
    DryRun,
}
