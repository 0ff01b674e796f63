//! Replicas with all their layers, around one simulated Redis, on paused time.

mod bound;
mod denials;
mod leases;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use fastrand::Rng;
use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::denials::DenialCache;
use super::leases::LeaseStore;
use super::{Access, Answer, Clock, FailurePolicyStore, Leases, MemoryStore, Store};
use crate::engine::bucket::{
    Action, Algorithm, Bucket, BucketId, Charge, FailurePolicy, Limit, Micros, Outcome, Role,
    settle,
};

const MILLISECOND: Duration = Duration::from_millis(1);
const ALGORITHMS: [Algorithm; 3] = [
    Algorithm::TokenBucket,
    Algorithm::FixedWindow,
    Algorithm::SlidingWindow,
];

struct Redis {
    started: Instant,
    state: Mutex<State>,
}

struct State {
    buckets: HashMap<BucketId, Bucket>,
    /// How many calls have reached it.
    calls: usize,
    /// The shares of calls that are refused, that lose their reply, and whose reply is late.
    faults: [f64; 3],
    /// The longest trip one way, in milliseconds.
    distance: u32,
    rng: Rng,
}

/// One replica's way to Redis.
struct Link {
    redis: Arc<Redis>,
    is_cut: Arc<AtomicBool>,
}

#[derive(Clone)]
struct Replica {
    store: Arc<DenialCache<LeaseStore<FailurePolicyStore<Link>>>>,
    leases: Arc<Leases>,
    is_cut: Arc<AtomicBool>,
}

impl Redis {
    fn new(seed: u64) -> Arc<Self> {
        let state = State {
            buckets: HashMap::new(),
            calls: 0,
            faults: [0.0; 3],
            distance: 1,
            rng: Rng::with_seed(seed),
        };
        let (started, state) = (Instant::now(), state.into());
        Arc::new(Self { started, state })
    }

    /// Its clock starts at the edge of a day's window.
    fn now(&self) -> Micros {
        20_000 * 86_400_000_000 + self.started.elapsed().as_micros() as Micros
    }

    fn settle(&self, charges: &[Charge]) -> Vec<Outcome> {
        let stored = &mut self.state.lock().buckets;
        let first_on_its_bucket = |charge: &Charge| {
            charges
                .iter()
                .position(|c| c.bucket == charge.bucket)
                .unwrap()
        };
        let slots: Vec<_> = charges.iter().map(first_on_its_bucket).collect();
        let mut buckets: Vec<_> = charges
            .iter()
            .map(|c| stored.entry(c.bucket).or_default().clone())
            .collect();
        let outcomes = settle(charges, &slots, &mut buckets, self.now());
        stored.extend(
            slots
                .iter()
                .map(|&slot| (charges[slot].bucket, buckets[slot].clone())),
        );
        outcomes
    }

    fn remaining(&self, charge: Charge) -> u64 {
        self.settle(&[Charge { cost: 0, ..charge }])[0].remaining
    }

    fn calls(&self) -> usize {
        self.state.lock().calls
    }

    fn replica(self: &Arc<Self>) -> Replica {
        let (leases, is_cut) = (Arc::<Leases>::default(), Arc::<AtomicBool>::default());
        let link = Link {
            redis: self.clone(),
            is_cut: is_cut.clone(),
        };
        let reliable = FailurePolicyStore::start(link, MemoryStore::new(100, Clock::Real).into());
        let store =
            DenialCache::new(LeaseStore::new(reliable, leases.clone()), &Clock::Real).into();
        Replica {
            store,
            leases,
            is_cut,
        }
    }
}

impl Store for Link {
    async fn charge(
        &self,
        charges: &[Charge],
        _: Access,
        deadline: Option<std::time::Instant>,
    ) -> Vec<Answer> {
        let ([there, back], [is_refused, is_lost, is_late]) = {
            let State {
                rng,
                distance,
                faults,
                ..
            } = &mut *self.redis.state.lock();
            (
                [(); 2].map(|()| MILLISECOND * rng.u32(1..=*distance)),
                faults.map(|share| rng.f64() < share),
            )
        };
        sleep(there).await;
        if is_refused || self.is_cut.load(Relaxed) {
            return charges.iter().map(|_| Answer::NotStored(None)).collect();
        }
        self.redis.state.lock().calls += 1;
        let outcomes = self.redis.settle(charges);
        sleep(back).await;
        let answer = |outcome| match () {
            // No trip is short enough for a caller with a deadline.
            () if is_lost || deadline.is_some() => Answer::Lost,
            // A call's own late charge is given back, which after a reset frees another's token. That
            // is no matter of leases, so only their messages come late.
            () if is_late && charges.iter().all(|c| c.role == Role::Shadow) => Answer::Late(
                sleep(300 * MILLISECOND)
                    .map(move |()| Answer::Counted(outcome))
                    .boxed(),
            ),
            () => Answer::Counted(outcome),
        };
        outcomes.into_iter().map(answer).collect()
    }
}

impl Replica {
    async fn call(&self, charges: &[Charge]) -> Vec<Answer> {
        self.store.charge(charges, Access::Write, None).await
    }

    async fn admits(&self, charges: &[Charge]) -> bool {
        self.call(charges).await.iter().all(Answer::passes)
    }

    /// Makes `each_millisecond` calls at once in every millisecond, and counts those admitted.
    async fn load(
        &self,
        charges: &[Charge],
        each_millisecond: usize,
        milliseconds: usize,
    ) -> usize {
        let mut calls = tokio::task::JoinSet::new();
        for _ in 0..milliseconds {
            for _ in 0..each_millisecond {
                let (replica, charges) = (self.clone(), charges.to_vec());
                calls.spawn(async move { replica.admits(&charges).await });
            }
            sleep(MILLISECOND).await;
        }
        calls
            .join_all()
            .await
            .into_iter()
            .filter(|&admitted| admitted)
            .count()
    }
}

/// A call of cost 1 that is denied if Redis gives no answer, so that all which is admitted is exact.
fn take(algorithm: Algorithm, rate: u64, period: &str, lease: &str) -> Charge {
    Charge {
        bucket: BucketId(1),
        limit: Limit::new(algorithm, rate, period.parse().unwrap(), None).unwrap(),
        cost: 1,
        action: Action::Take,
        role: Role::Enforce,
        on_failure: FailurePolicy::Deny,
        lease: lease.parse().unwrap(),
        ..Charge::refill(BucketId(1))
    }
}
