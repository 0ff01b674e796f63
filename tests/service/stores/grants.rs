//! Room beyond a bucket's limit.

use fastrand::Rng;
use rategate::engine::bucket::{Hold, Wait};

use super::*;

const MINUTE: Micros = 60 * SECOND;

impl Stores {
    async fn grant(&self, limit: Limit, amount: i64) -> Outcome {
        let action = Action::Grant {
            revokes: amount < 0,
        };
        self.apply(charge(limit, amount.unsigned_abs(), action))
            .await
    }
}

#[tokio::test]
async fn a_windows_grant_lasts_until_the_window_ends() {
    let stores = Stores::start().await;
    let window = limit(Algorithm::FixedWindow, 10, "1m");
    assert_eq!(stores.grant(window, 100).await.remaining, 110);
    assert_eq!(stores.grant(window, -70).await.remaining, 40);
    stores.set_time(MINUTE / 2);
    assert_eq!(stores.take(window, 35).await.remaining, 5);
    assert_eq!(stores.take(window, 6).await.wait, Wait::For(MINUTE / 2));
    assert_eq!(stores.take(window, 11).await.wait, Wait::Forever);
    stores
        .apply(Charge::refill(charge(window, 0, Action::Take).bucket))
        .await;
    assert_eq!(
        stores.take(window, 0).await.remaining,
        40,
        "a reset keeps it"
    );
    stores.set_time(MINUTE);
    assert_eq!(stores.take(window, 0).await.remaining, 10);
    assert!(stores.server.keys().is_empty());
}

#[tokio::test]
async fn a_token_buckets_grant_is_spent_last_and_never_refills() {
    let stores = Stores::start().await;
    let limit = bucket(10, "1m", 10);
    stores.grant(limit, 100).await;
    assert_eq!(stores.take(limit, 10).await.granted, 100);
    stores.set_time(1_000 * MINUTE);
    assert_eq!(stores.take(limit, 40).await.granted, 70);
    assert_eq!(stores.take(limit, 75).await.wait, Wait::For(MINUTE / 2));
    stores.set_time(2_000 * MINUTE);
    assert_eq!(stores.take(limit, 80).await.remaining, 0);
    stores.set_time(3_000 * MINUTE);
    assert_eq!(stores.take(limit, 0).await.remaining, 10);
}

#[tokio::test]
async fn a_token_buckets_grant_is_neither_revived_by_a_reset_nor_eaten_by_a_smaller_plan() {
    let stores = Stores::start().await;
    let (large, small) = (bucket(100, "1d", 100), bucket(10, "1d", 10));
    stores.take(large, 100).await;
    stores.grant(large, 50).await;
    assert_eq!(stores.take(small, 20).await.remaining, 30);
    stores.apply(Charge::refill(BucketId(0))).await;
    assert_eq!(stores.take(small, 0).await.remaining, 40);
}

#[tokio::test]
async fn only_what_the_grant_does_not_cover_becomes_debt() {
    let stores = Stores::start().await;
    let window = limit(Algorithm::FixedWindow, 10, "1m");
    let held = |cost, action| Charge {
        hold: Some(Hold::new(b"a")),
        ..charge(window, cost, action)
    };
    stores.grant(window, 20).await;
    stores.apply(held(1, Action::Take)).await;
    stores
        .apply(held(34, Action::Settle { replaces: true }))
        .await;
    assert_eq!(stores.take(window, 0).await.reset_after, 2 * MINUTE);
    stores.set_time(MINUTE);
    assert_eq!(stores.take(window, 0).await.remaining, 6);
}

#[tokio::test]
async fn a_grant_adds_just_its_amount_and_the_advised_wait_stays_exact() {
    use Algorithm::{FixedWindow, SlidingWindow, TokenBucket};
    let stores = Stores::start().await;
    let mut elapsed: Micros = 0;
    for seed in 0..60 {
        let rng = &mut Rng::with_seed(seed);
        let limit = limit(
            [TokenBucket, FixedWindow, SlidingWindow][seed as usize % 3],
            10,
            "1m",
        );
        elapsed = elapsed.next_multiple_of(MINUTE) + 10 * MINUTE;
        let (from, mut admitted) = (elapsed, 0);
        stores.set_time(elapsed);
        let mut granted = stores.grant(limit, -1_000).await.granted;
        for _ in 0..30 {
            let cost = rng.u64(1..15);
            if rng.u8(..5) == 0 {
                let before = stores.take(limit, 0).await.remaining;
                assert!(stores.grant(limit, cost as i64).await.remaining <= before + cost);
                granted += cost;
                continue;
            }
            match stores.take(limit, cost).await.wait {
                Wait::None => {}
                Wait::Forever => continue,
                Wait::For(wait) => {
                    elapsed += wait;
                    for (time, fits) in [(elapsed - 1, false), (elapsed, true)] {
                        stores.set_time(time);
                        assert_eq!(stores.take(limit, cost).await.fits(), fits, "seed {seed}");
                    }
                }
            }
            admitted += cost;
        }
        assert!(
            admitted <= granted + 10 * (1 + (elapsed - from).div_ceil(MINUTE)),
            "seed {seed}"
        );
    }
}

/// `Stores` insists that the script and Rust give the same outcomes.
#[tokio::test]
async fn both_stores_agree_on_grants_among_all_other_actions() {
    use Algorithm::{FixedWindow, SlidingWindow, TokenBucket};
    let stores = Stores::start().await;
    let (mut elapsed, mut with_grant) = (0, 0);
    for seed in 0..90 {
        let rng = &mut Rng::with_seed(seed);
        let algorithm = [TokenBucket, FixedWindow, SlidingWindow][seed as usize % 3];
        let limit = limit(algorithm, rng.u64(5..50), "1m").with_overdraft(rng.bool());
        let bucket = BucketId(u128::from(seed) << 8);
        for _ in 0..40 {
            elapsed += rng.u64(..MINUTE / 8);
            stores.set_time(elapsed);
            let hold = Some(Hold::new(&[rng.u8(..3)]));
            let (action, hold) = match rng.u8(..10) {
                0 | 1 => (
                    Action::Grant {
                        revokes: rng.u8(..4) == 0,
                    },
                    None,
                ),
                2 => (Action::Refund, None),
                3 => (Action::Overdraw, None),
                4 => (Action::Record, None),
                5 => (
                    Action::Lease {
                        length: 20 * SECOND,
                    },
                    None,
                ),
                6 => (Action::Settle { replaces: true }, hold),
                _ => (Action::Take, hold.filter(|_| rng.bool())),
            };
            let most = if matches!(action, Action::Lease { .. }) {
                4
            } else {
                40
            };
            let may_wait = action == Action::Take && algorithm == TokenBucket && rng.bool();
            let charge = Charge {
                bucket,
                hold,
                max_wait: if may_wait { 20_000_000 } else { 0 },
                ..charge(limit, rng.u64(..most), action)
            };
            with_grant += u32::from(stores.apply(charge).await.granted > 0);
            let inherit = Charge {
                action: Action::Inherit,
                hold: None,
                max_wait: 0,
                ..charge
            };
            let shadow = Charge {
                bucket: BucketId(bucket.0 + 64),
                action: Action::Take,
                ..inherit
            };
            stores.call(&[inherit, shadow]).await;
        }
    }
    assert!(with_grant > 1_000, "{with_grant}");
}
