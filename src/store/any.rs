//! The stores that a server can be set up with, as one type.

use std::sync::Arc;
use std::time::Instant;

use super::denials::DenialCache;
use super::failure_policy::FailurePolicyStore;
use super::interface::{Access, Answer, Store};
use super::leases::{LeaseStore, Leases};
use super::memory::MemoryStore;
use super::redis::RedisStore;
use crate::engine::bucket::Charge;

/// This is an enum because a `dyn Store` would allocate a future for every call, and a type
/// parameter would spread to everything that holds a limiter.
pub enum AnyStore {
    Memory(Arc<MemoryStore>),
    Redis(DenialCache<LeaseStore<FailurePolicyStore<RedisStore>>>),
}

impl AnyStore {
    /// Redis behind its layers. The failure policy counts in `memory` during an outage. Starts a
    /// task on the current runtime.
    pub fn redis(redis: RedisStore, memory: Arc<MemoryStore>, leases: Arc<Leases>) -> Self {
        let clock = memory.clock.clone();
        let reliable = FailurePolicyStore::start(redis, memory);
        Self::Redis(DenialCache::new(LeaseStore::new(reliable, leases), &clock))
    }
}

impl Store for AnyStore {
    async fn charge(
        &self,
        charges: &[Charge],
        access: Access,
        deadline: Option<Instant>,
    ) -> Vec<Answer> {
        match self {
            Self::Memory(store) => store.charge(charges, access, deadline).await,
            Self::Redis(store) => store.charge(charges, access, deadline).await,
        }
    }
}
