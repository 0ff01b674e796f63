//! Seeded random calls on both stores, against a plain model in exact fractions.

use std::collections::HashMap;

use fastrand::Rng;
use futures_util::future::join_all;
use rategate::engine::bucket::{MAX_TOKENS, Wait};

use super::*;

#[derive(Clone)]
struct Model {
    limit: Limit,
    /// Token bucket: tokens in use at `since`, times the period in microseconds.
    level: u128,
    since: Micros,
    /// Windows: the count of each, by its start.
    counts: HashMap<Micros, u64>,
}

impl Model {
    fn period(&self) -> u128 {
        self.limit.period().micros().into()
    }

    fn level(&self, now: Micros) -> u128 {
        let refill = u128::from(now - self.since) * u128::from(self.limit.rate());
        self.level.saturating_sub(refill)
    }

    /// The starts of the previous and the current window, and the end of the current one.
    fn windows(&self, now: Micros) -> [Micros; 3] {
        let this = self.limit.windows().at(now);
        [
            self.limit.windows().at(this.start - 1).start,
            this.start,
            this.end,
        ]
    }

    fn count(&self, start: Micros) -> u64 {
        self.counts.get(&start).copied().unwrap_or(0)
    }

    fn used(&self, now: Micros) -> u64 {
        let [previous, start, end] = self.windows(now);
        match self.limit.algorithm() {
            Algorithm::Concurrency => unreachable!("holds.rs has its model"),
            Algorithm::TokenBucket => self.level(now).div_ceil(self.period()) as u64,
            Algorithm::FixedWindow => self.count(start),
            Algorithm::SlidingWindow => {
                let previous = u128::from(self.count(previous).min(self.limit.capacity()));
                let weighed = (previous * u128::from(end - now)).div_ceil((end - start).into());
                self.count(start) + weighed as u64
            }
        }
    }

    fn remaining(&self, now: Micros) -> u64 {
        self.limit.capacity().saturating_sub(self.used(now))
    }

    fn fits(&self, cost: u64, now: Micros) -> bool {
        self.remaining(now) >= cost.max(1)
    }

    fn take(&mut self, cost: u64, now: Micros) {
        if self.limit.algorithm() == Algorithm::TokenBucket {
            let cost = cost.min(self.limit.ceiling() - self.used(now));
            (self.level, self.since) = (self.level(now) + u128::from(cost) * self.period(), now);
        } else {
            let count = self.counts.entry(self.windows(now)[1]).or_default();
            *count = (*count + cost).min(self.limit.ceiling());
        }
    }

    fn refund(&mut self, cost: u64, now: Micros) {
        let [previous, start, _] = self.windows(now);
        let rest = cost.saturating_sub(self.count(start));
        let carried = self.count(previous);
        self.counts
            .insert(start, self.count(start).saturating_sub(cost));
        self.counts.insert(previous, carried.saturating_sub(rest));
        let level = self
            .level(now)
            .saturating_sub(u128::from(cost) * self.period());
        (self.level, self.since) = (level, now);
    }
}

/// Settles a call on the models, and checks what the stores said of it.
fn check(models: &mut [Model], call: &[Charge], outcomes: &[Outcome], now: Micros) {
    let place = |charge: &Charge| charge.bucket.0 as usize % BUCKETS;
    let fits = |c: &Charge| c.action == Action::Refund || models[place(c)].fits(c.cost, now);
    let fits: Vec<bool> = call.iter().map(fits).collect();
    let of_role = |role| call.iter().zip(&fits).filter(move |(c, _)| c.role == role);
    let admitted = of_role(Role::Enforce).all(|(_, &fits)| fits)
        && (of_role(Role::Quota).count() == 0 || of_role(Role::Quota).any(|(_, &fits)| fits));

    for ((charge, outcome), &fits) in call.iter().zip(outcomes).zip(&fits) {
        let (model, cost) = (&mut models[place(charge)], charge.cost);
        match charge.action {
            Action::Refund => model.refund(cost, now),
            Action::Take if !(admitted && fits) => {}
            _ => model.take(cost, now),
        }
        let said = (outcome.fits(), outcome.remaining);
        assert_eq!(said, (fits, model.remaining(now)), "{charge:?} at {now}");
        assert_eq!(
            model.used(now + outcome.reset_after),
            0,
            "{charge:?} at {now}"
        );
        match outcome.wait {
            Wait::None => {}
            Wait::Forever => assert!(cost > model.limit.capacity()),
            Wait::For(wait) => {
                let around = [wait - 1, wait].map(|wait| model.fits(cost, now + wait));
                assert_eq!(around, [false, true], "{charge:?} at {now}");
            }
        }
    }
}

const BUCKETS: usize = 3;

/// From 1 to `most`, with every order of magnitude as likely.
fn spread(rng: &mut Rng, most: u64) -> u64 {
    let scale = (most >> rng.u32(0..=most.ilog2())).max(1);
    rng.u64(1..=scale)
}

fn any_limit(rng: &mut Rng) -> Limit {
    use Algorithm::{FixedWindow, SlidingWindow, TokenBucket};
    loop {
        let algorithm = [TokenBucket, TokenBucket, FixedWindow, SlidingWindow][rng.usize(..4)];
        let period = match rng.u8(..5) {
            4 => format!("{}h", spread(rng, 48)),
            0 => format!("{} months", rng.u8(1..=12)),
            1 => format!("{}s", spread(rng, 86_400)),
            _ => format!("{}us", 999 + spread(rng, 365 * 86_400 * SECOND)),
        };
        let burst = (algorithm == TokenBucket).then(|| spread(rng, MAX_TOKENS));
        let limit = Limit::new(
            algorithm,
            spread(rng, MAX_TOKENS),
            period.parse().unwrap(),
            burst,
        );
        if let Ok(limit) = limit {
            return limit.with_overdraft(rng.bool()).aligned(any_alignment(rng));
        }
    }
}

fn any_call(rng: &mut Rng, round: usize, models: &[Model]) -> Vec<Charge> {
    let buckets = rng.usize(1..1 << BUCKETS);
    let reached = models
        .iter()
        .enumerate()
        .filter(|(at, _)| buckets >> at & 1 == 1);
    let charges = reached.map(|(at, &Model { limit, .. })| Charge {
        bucket: BucketId((round * BUCKETS + at) as u128),
        limit,
        cost: match rng.u8(..8) {
            0 => 0,
            1 => Charge::MAX_COST,
            2 | 3 => spread(rng, limit.capacity()),
            _ => rng.u64(1..=limit.capacity()),
        },
        action: match rng.u8(..8) {
            0 => Action::Refund,
            1 | 2 if limit.overdraft() => Action::Overdraw,
            _ => Action::Take,
        },
        role: [Role::Enforce, Role::Enforce, Role::Quota, Role::Shadow][rng.usize(..4)],
        ..Charge::refill(BucketId(0))
    });
    charges.collect()
}

#[tokio::test]
async fn both_stores_follow_the_exact_model() {
    let stores = Stores::start().await;
    for round in 0..300 {
        let rng = &mut Rng::with_seed(round as u64);
        stores.server.query::<()>(&["FLUSHALL"]);
        let model = |_| Model {
            limit: any_limit(rng),
            level: 0,
            since: START,
            counts: HashMap::new(),
        };
        let mut models: Vec<Model> = (0..BUCKETS).map(model).collect();
        let mut elapsed = 0;
        for _ in 0..20 {
            let period = models[rng.usize(..BUCKETS)].limit.period().micros();
            elapsed += [0, spread(rng, period), rng.u64(..period)][rng.usize(..3)];
            stores.set_time(elapsed);
            // Sent together, so that they share a script.
            let calls: Vec<_> = (0..rng.u8(1..5))
                .map(|_| any_call(rng, round, &models))
                .collect();
            let outcomes = join_all(calls.iter().map(|call| stores.call(call))).await;
            for (call, outcomes) in calls.iter().zip(outcomes) {
                check(&mut models, call, &outcomes, START + elapsed);
            }
        }
    }
}
