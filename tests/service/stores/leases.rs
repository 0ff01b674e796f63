//! What the script does with leases.

use fastrand::Rng;
use rategate::engine::bucket::{Bucket, settle};

use super::*;

fn lease(limit: Limit, tokens: u64) -> Charge {
    let length = 10 * SECOND;
    Charge {
        role: Role::Shadow,
        ..charge(limit, tokens, Action::Lease { length })
    }
}

impl Stores {
    async fn in_redis(&self, charge: Charge) -> Outcome {
        let answers = self.redis.charge(&[charge], Access::Write, None).await;
        answers[0].counted().unwrap()
    }

    async fn left_in_redis(&self, limit: Limit) -> u64 {
        let look = charge(limit, 0, Action::Take);
        self.in_redis(look).await.remaining
    }
}

#[tokio::test]
async fn leased_tokens_refill_only_once_their_lease_has_ended() {
    let (stores, limit) = (Stores::start().await, bucket(10, "1s", 100));
    assert!(!stores.in_redis(lease(limit, 26)).await.fits());
    assert!(stores.in_redis(lease(limit, 25)).await.fits());
    for (tenths, left) in [(99, 75), (110, 85), (125, 100)] {
        stores.set_time(tenths * SECOND / 10);
        assert_eq!(stores.left_in_redis(limit).await, left, "{tenths}");
    }
    assert!(stores.server.keys().is_empty());
}

#[tokio::test]
async fn a_reset_leaves_leased_tokens_in_use_until_they_are_returned() {
    let stores = Stores::start().await;
    for algorithm in ALGORITHMS {
        let limit = limit(algorithm, 100, "1d");
        let leased = lease(limit, 20);
        let action = stores.in_redis(leased).await.undo.unwrap();
        stores.in_redis(charge(limit, 50, Action::Take)).await;
        stores.set_time(SECOND);
        stores.in_redis(Charge::refill(leased.bucket)).await;
        assert_eq!(stores.server.expire_as_of(START + 3_600 * SECOND), 0);
        assert_eq!(stores.left_in_redis(limit).await, 80, "{algorithm}");
        stores.in_redis(Charge { action, ..leased }).await;
        assert_eq!(stores.left_in_redis(limit).await, 100, "{algorithm}");
    }
}

#[tokio::test]
async fn tokens_that_are_returned_under_an_old_limit_leave_the_new_one_alone() {
    let stores = Stores::start().await;
    let (old, new) = (bucket(20, "1s", 20), bucket(1, "1h", 1_000));
    let action = stores.in_redis(lease(old, 5)).await.undo.unwrap();
    stores.in_redis(charge(new, 900, Action::Take)).await;
    stores.set_time(5 * SECOND);
    stores.in_redis(charge(old, 5, action)).await;
    stores.set_time(60 * SECOND);
    assert_eq!(stores.left_in_redis(new).await, 100);
}

const ALGORITHMS: [Algorithm; 3] = [
    Algorithm::TokenBucket,
    Algorithm::FixedWindow,
    Algorithm::SlidingWindow,
];

#[tokio::test]
async fn the_script_agrees_with_the_engine() {
    let stores = Stores::start().await;
    for seed in 0..60 {
        let rng = &mut Rng::with_seed(seed);
        stores.server.query::<()>(&["FLUSHALL"]);
        let rate = [40, 997, 999_999_937][rng.usize(..3)];
        let limit = limit(ALGORITHMS[seed as usize % 3], rate, "7s");
        let (mut bucket, mut elapsed, mut ends) = ([Bucket::default()], 0, vec![START]);
        for _ in 0..40 {
            elapsed += [0, rng.u64(..SECOND / 2), rng.u64(..2 * SECOND)][rng.usize(..3)];
            stores.set_time(elapsed);
            let any_charge = |_| {
                let ends_at = ends[ends.len().saturating_sub(rng.usize(1..4))];
                let action = match rng.u8(..9) {
                    0 => Action::Refund,
                    1 => Action::GiveBack { lapses_at: ends_at },
                    2 => Action::Record,
                    3 => Action::Take,
                    4 | 5 => Action::Release {
                        ends_at,
                        spent: rng.u64(..2) * rng.u64(..rate / 8),
                    },
                    _ => Action::Lease {
                        length: rng.u64(1..5 * SECOND),
                    },
                };
                Charge {
                    role: Role::Shadow,
                    ..charge(limit, rng.u64(..rate / 6), action)
                }
            };
            // The second charge shows whether the script's own state is right after the first.
            let call = [0, 1].map(any_charge);
            let expected = settle(&call, &[0, 0], &mut bucket, START + elapsed);
            let answers = stores.redis.charge(&call, Access::Write, None).await;
            let outcomes: Vec<_> = answers.iter().filter_map(Answer::counted).collect();
            assert_eq!(outcomes, expected, "seed {seed}: {call:?}");
            for outcome in outcomes {
                if let Some(Action::Release { ends_at, .. }) = outcome.undo {
                    ends.push(ends_at);
                }
            }
        }
    }
}
