//! One behaviour suite for both stores, on a clock that the tests set.

mod behaviour;
mod calendars;
mod grants;
mod holds;
mod leases;
mod lua54;
mod model;
mod redis_only;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use rategate::engine::bucket::{
    Action, Algorithm, Alignment, BucketId, Charge, Limit, Micros, Outcome, Role,
};
use rategate::store::{Access, Answer, Clock, MemoryStore, RedisStore, Store};

use crate::in_process::connect;
use crate::support::Redis;

const SECOND: Micros = 1_000_000;
/// 2060-01-01. Redis expires keys by its real clock, so the tests' time must lie ahead of it,
/// and the tests expire the keys themselves.
const START: Micros = 2_840_140_800 * SECOND;

/// Runs every call on both stores, and insists that they agree.
struct Stores {
    now: Arc<AtomicU64>,
    memory: MemoryStore,
    redis: RedisStore,
    server: Redis,
}

impl Stores {
    async fn start() -> Self {
        let now = Arc::new(AtomicU64::new(START));
        let server = Redis::start().await;
        Self {
            memory: MemoryStore::new(1_000_000, Clock::Manual(now.clone())),
            redis: connect(&server.url(), Clock::Manual(now.clone())),
            now,
            server,
        }
    }

    fn set_time(&self, since_start: Micros) {
        self.now.store(START + since_start, Ordering::Relaxed);
        self.server.expire_as_of(START + since_start);
    }

    async fn call(&self, charges: &[Charge]) -> Vec<Outcome> {
        self.access(charges, Access::Write).await
    }

    async fn access(&self, charges: &[Charge], access: Access) -> Vec<Outcome> {
        let in_memory = self.memory.settle(charges, access);
        let in_redis = self.redis.charge(charges, access, None).await;
        let in_redis: Option<Vec<_>> = in_redis.iter().map(Answer::counted).collect();
        assert_eq!(in_redis.as_ref(), Some(&in_memory), "{charges:?}");
        in_memory
    }

    async fn apply(&self, charge: Charge) -> Outcome {
        self.call(&[charge]).await[0]
    }

    async fn take(&self, limit: Limit, cost: u64) -> Outcome {
        self.apply(charge(limit, cost, Action::Take)).await
    }
}

fn limit(algorithm: Algorithm, rate: u64, period: &str) -> Limit {
    Limit::new(algorithm, rate, period.parse().unwrap(), None).unwrap()
}

fn bucket(rate: u64, period: &str, burst: u64) -> Limit {
    Limit::new(
        Algorithm::TokenBucket,
        rate,
        period.parse().unwrap(),
        Some(burst),
    )
    .unwrap()
}

/// Half are the default.
fn any_alignment(rng: &mut fastrand::Rng) -> Alignment {
    let zones = [
        "UTC",
        "Europe/Berlin",
        "Asia/Kathmandu",
        "Australia/Lord_Howe",
        "Atlantic/Azores",
    ];
    let anchors = ["", "2024-02-29", "2027-01-31T02:30", "2090-06-15T09:30:07Z"];
    match rng.bool() {
        true => alignment(
            zones[rng.usize(..zones.len())],
            anchors[rng.usize(..anchors.len())],
        ),
        false => Alignment::default(),
    }
}

fn alignment(zone: &str, anchor: &str) -> Alignment {
    Alignment::new(zone.parse().unwrap(), anchor.parse().ok())
}

/// On the one bucket of the limit's algorithm.
fn charge(limit: Limit, cost: u64, action: Action) -> Charge {
    Charge {
        bucket: BucketId(limit.algorithm() as u128),
        limit,
        cost,
        action,
        role: Role::Enforce,
        ..Charge::refill(BucketId(0))
    }
}
