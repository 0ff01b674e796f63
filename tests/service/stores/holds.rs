//! Seeded random calls with holds, waits and lockouts on both stores, against a plain model that
//! keeps every hold, and steps through every window.

use std::collections::HashMap;

use fastrand::Rng;
use rategate::engine::bucket::{Hold, Wait};

use super::*;

#[derive(Clone)]
struct Model {
    /// The charge of cost 1 on its bucket.
    rule: Charge,
    /// The time up to which `level` and `previous` have been brought.
    now: Micros,
    /// What is in use: a window's count, or a token bucket's tokens times its period.
    level: u64,
    previous: u64,
    locked_until: Micros,
    holds: HashMap<u8, Open>,
}

#[derive(Clone, Copy)]
struct Open {
    estimate: u64,
    /// When the estimate has come back on its own.
    lapses_at: Micros,
    expires_at: Micros,
}

impl Model {
    fn limit(&self) -> (Algorithm, u64, Micros) {
        let limit = &self.rule.limit;
        (limit.algorithm(), limit.rate(), limit.period().micros())
    }

    fn window(&self) -> std::ops::Range<Micros> {
        self.rule.limit.windows().at(self.now)
    }

    fn at(&self, now: Micros) -> Self {
        let (mut model, (algorithm, rate, _)) = (self.clone(), self.limit());
        while algorithm.is_window() && model.window().end <= now {
            (model.previous, model.now) = (model.level.min(rate), model.window().end);
            model.level = model.level.saturating_sub(rate);
        }
        if algorithm == Algorithm::TokenBucket {
            model.level = model.level.saturating_sub((now - model.now) * rate);
        }
        model.holds.retain(|_, hold| now < hold.expires_at);
        Self { now, ..model }
    }

    fn room(&self) -> u64 {
        let ((algorithm, rate, period), window) = (self.limit(), self.window());
        rate.saturating_sub(match algorithm {
            Algorithm::TokenBucket => self.level.div_ceil(period),
            Algorithm::FixedWindow => self.level,
            Algorithm::SlidingWindow => {
                self.level
                    + (self.previous * (window.end - self.now)).div_ceil(window.end - window.start)
            }
            Algorithm::Concurrency => self.holds.len() as u64,
        })
    }

    fn is_locked(&self) -> bool {
        self.now < self.locked_until
    }

    fn fits(&self, charge: &Charge) -> bool {
        !self.is_locked()
            && self.at(self.now + u64::from(charge.max_wait)).room() >= charge.cost.max(1)
    }

    fn add(&mut self, tokens: u64) {
        let (algorithm, _, period) = self.limit();
        self.level += tokens
            * if algorithm == Algorithm::TokenBucket {
                period
            } else {
                1
            };
    }

    fn take(&mut self, cost: u64, id: Option<u8>) {
        let (algorithm, rate, period) = self.limit();
        let lifetime = match algorithm {
            Algorithm::Concurrency => period,
            _ => Hold::LIFETIME.as_micros() as Micros,
        };
        let expires_at = self.now + lifetime;
        if let Some(open) = id.and_then(|id| self.holds.get_mut(&id)) {
            open.expires_at = expires_at;
            return;
        }
        self.add(cost);
        let lapses_at = match algorithm {
            Algorithm::TokenBucket => self.now + self.level.div_ceil(rate) - 1,
            _ => self.window().end,
        };
        self.holds.extend(id.map(|id| {
            (
                id,
                Open {
                    estimate: cost,
                    lapses_at,
                    expires_at,
                },
            )
        }));
    }

    fn settle(&mut self, cost: u64, id: u8) {
        let ((algorithm, rate, period), Some(open)) = (self.limit(), self.holds.remove(&id)) else {
            return;
        };
        self.add(cost.saturating_sub(open.estimate));
        let (unspent, to_go) = (
            open.estimate.saturating_sub(cost),
            open.lapses_at.saturating_sub(self.now),
        );
        self.level = match algorithm {
            _ if to_go == 0 || unspent == 0 => self.level,
            Algorithm::TokenBucket if to_go * rate >= unspent * period => {
                self.level.saturating_sub(unspent * period)
            }
            // Only what has not refilled comes back, in whole tokens.
            Algorithm::TokenBucket => {
                self.level
                    .div_ceil(period)
                    .saturating_sub((to_go * rate).div_ceil(period))
                    * period
            }
            _ => self.level - unspent,
        };
    }
}

fn any_model(rng: &mut Rng, bucket: usize) -> Model {
    use Algorithm::*;
    let algorithm = [TokenBucket, FixedWindow, SlidingWindow, Concurrency][bucket];
    let (rate, period) = match algorithm {
        Concurrency => (rng.u64(1..5), "20s"),
        TokenBucket => (rng.u64(5..200), ["7s", "1m"][rng.usize(..2)]),
        _ => (
            rng.u64(5..200),
            ["7s", "1m", "1d", "1 month"][rng.usize(..4)],
        ),
    };
    let rule = Charge {
        lockout: if algorithm != Concurrency && rng.u8(..3) == 0 {
            rng.u32(1..30_000)
        } else {
            0
        },
        ..charge(
            limit(algorithm, rate, period).aligned(any_alignment(rng)),
            1,
            Action::Take,
        )
    };
    Model {
        rule,
        now: START,
        level: 0,
        previous: 0,
        locked_until: 0,
        holds: HashMap::new(),
    }
}

fn any_charge(rng: &mut Rng, model: &Model, id: Option<u8>, settles: bool) -> Option<Charge> {
    let (algorithm, rate, _) = model.limit();
    let is_for_slot = algorithm == Algorithm::Concurrency;
    let may_wait = algorithm == Algorithm::TokenBucket && !settles && rng.bool();
    let charge = Charge {
        action: if settles {
            Action::Settle { replaces: true }
        } else {
            Action::Take
        },
        cost: match rng.u8(..10) {
            _ if is_for_slot => 1,
            0 => 0,
            1 => rng.u64(..3 * rate),
            _ => rng.u64(..rate / 2),
        },
        hold: id.map(|id| Hold::new(&[id])),
        max_wait: if may_wait { rng.u32(..30_000_000) } else { 0 },
        ..model.rule
    };
    (rng.u8(..4) > 0 && (id.is_some() || !is_for_slot)).then_some(charge)
}

fn check(models: &mut [Model], call: &[Charge], id: Option<u8>, outcomes: &[Outcome]) {
    let is_repeat = |model: &Model| id.is_some_and(|id| model.holds.contains_key(&id));
    let fits = |charge: &Charge| {
        let model = &models[charge.bucket.0 as usize];
        charge.action != Action::Take || is_repeat(model) || model.fits(charge)
    };
    let fits: Vec<_> = call.iter().map(fits).collect();
    for ((charge, outcome), &fit) in call.iter().zip(outcomes).zip(&fits) {
        let model = &mut models[charge.bucket.0 as usize];
        let (now, needs, context) = (
            model.now,
            charge.cost.max(1),
            format!("{charge:?} {outcome:?}"),
        );
        if fit && charge.action == Action::Take && !is_repeat(model) {
            let delay = u64::from(outcome.delay);
            assert!(model.at(now + delay).room() >= needs, "{context}");
            assert!(
                delay == 0 || model.at(now + delay - 1).room() < needs,
                "{context}"
            );
        }
        match (charge.action, id) {
            (Action::Settle { .. }, Some(id)) => model.settle(charge.cost, id),
            _ if !fits.contains(&false) => model.take(charge.cost, id),
            _ if !fit && !model.is_locked() && (1..=model.limit().1).contains(&charge.cost) => {
                model.locked_until = now + 1_000 * u64::from(charge.lockout);
            }
            _ => {}
        }
        let remaining = if model.is_locked() { 0 } else { model.room() };
        assert_eq!(
            (outcome.fits(), outcome.remaining),
            (fit, remaining),
            "{context}"
        );
        match outcome.wait {
            Wait::None => {}
            Wait::Forever => assert!(charge.cost > model.limit().1, "{context}"),
            Wait::For(wait) => {
                let around = [wait - 1, wait].map(|wait| model.at(now + wait).fits(charge));
                assert_eq!(around, [false, true], "{context}");
            }
        }
    }
}

#[tokio::test]
async fn both_stores_follow_the_model_and_then_hold_nothing() {
    let mut stores = Stores::start().await;
    for seed in 0..40 {
        let rng = &mut Rng::with_seed(seed);
        stores.memory = MemoryStore::new(1_000, Clock::Manual(stores.now.clone()));
        let mut models: Vec<_> = (0..4).map(|bucket| any_model(rng, bucket)).collect();
        let mut elapsed = 0;
        for _ in 0..80 {
            elapsed += match rng.u8(..40) {
                0 => rng.u64(..40 * 86_400) * SECOND,
                1..20 => rng.u64(..10 * SECOND),
                _ => 0,
            };
            stores.set_time(elapsed);
            for model in &mut models {
                *model = model.at(START + elapsed);
            }
            let id = (rng.u8(..5) > 0).then(|| rng.u8(..8));
            let settles = id.is_some() && rng.u8(..3) == 0;
            let call = models
                .iter()
                .filter_map(|model| any_charge(rng, model, id, settles));
            let call: Vec<_> = call.collect();
            check(&mut models, &call, id, &stores.call(&call).await);
        }
        stores.set_time(elapsed + 20 * 365 * 86_400 * SECOND);
        assert!(stores.server.keys().is_empty());
    }
}

fn slot(limit: Limit, id: usize, action: Action) -> Charge {
    Charge {
        hold: Some(Hold::new(&id.to_be_bytes())),
        ..charge(limit, 1, action)
    }
}

#[tokio::test]
async fn a_bucket_of_many_slots_stays_small_and_frees_each_within_an_eighth_more() {
    let (stores, limit) = (
        Stores::start().await,
        limit(Algorithm::Concurrency, 1_000, "80s"),
    );
    let settle = Action::Settle { replaces: false };
    for id in 0..160 {
        stores.set_time(id as u64 * SECOND);
        let in_use = 1_000 - stores.apply(slot(limit, id, Action::Take)).await.remaining;
        assert!(
            ((id as u64 + 1).min(80)..=90).contains(&in_use),
            "{in_use} at {id}"
        );
    }
    let length = |key: &Vec<u8>| {
        stores
            .server
            .query::<u64>(&["STRLEN", str::from_utf8(key).unwrap()])
    };
    assert!(stores.server.keys().iter().map(length).max() < Some(200));
    for id in 0..160 {
        stores.apply(slot(limit, id, settle)).await;
    }
    stores.set_time(170 * SECOND);
    assert_eq!(stores.take(limit, 0).await.remaining, 1_000);
    assert!(stores.server.keys().is_empty());
}

#[tokio::test]
async fn a_reset_ends_a_lockout_and_a_debt_but_a_refund_does_not_end_a_lockout() {
    let (stores, limit) = (Stores::start().await, bucket(5, "15m", 5));
    let login = Charge {
        lockout: 900_000,
        ..charge(limit, 1, Action::Take)
    };
    stores.apply(slot(limit, 1, Action::Take)).await;
    stores
        .apply(Charge {
            cost: 7,
            ..slot(limit, 1, Action::Settle { replaces: true })
        })
        .await;
    assert_eq!(stores.apply(login).await.wait, Wait::For(900 * SECOND));
    stores.apply(charge(limit, 100, Action::Refund)).await;
    assert!(!stores.apply(login).await.fits());
    stores.apply(Charge::refill(login.bucket)).await;
    assert_eq!(stores.apply(login).await.remaining, 4);
}

#[tokio::test]
async fn the_next_call_counts_the_slots_that_were_never_settled() {
    let (stores, limit) = (
        Stores::start().await,
        limit(Algorithm::Concurrency, 3, "10s"),
    );
    for id in 0..3 {
        stores.apply(slot(limit, id, Action::Take)).await;
    }
    stores
        .apply(slot(limit, 0, Action::Settle { replaces: false }))
        .await;
    stores.set_time(19 * SECOND);
    assert_eq!(stores.take(limit, 0).await.expired_slots, 2);
    assert_eq!(stores.take(limit, 0).await.expired_slots, 0);
}
