//! Limits of different sizes that take turns on one bucket, as plans do.

use fastrand::Rng;
use futures_util::future::join_all;
use rategate::bucket::{Sharing, Wait};

use super::*;

/// From the smallest to the largest.
fn sharing<const N: usize>(limits: [Limit; N]) -> [Limit; N] {
    std::array::from_fn(|at| {
        limits[at].with_sharing(Sharing {
            with_smaller: at > 0,
            with_larger: at < N - 1,
        })
    })
}

#[tokio::test]
async fn what_the_larger_has_used_stands_until_it_would_have_come_back() {
    let stores = Stores::start().await;
    let [small, large] = sharing([bucket(5, "1h", 5), bucket(1, "1s", 1000)]);
    stores.take(large, 100).await;
    stores.set_time(10 * SECOND);
    let (denied, wait) = (stores.take(small, 1).await, 90 * SECOND + 1);
    assert_eq!((denied.wait, denied.reset_after), (Wait::For(wait), wait));
    assert_eq!(stores.take(large, 0).await.remaining, 910);
    stores.set_time(100 * SECOND);
    assert_eq!(stores.take(small, 1).await.wait, Wait::For(1));
    stores.set_time(100 * SECOND + 1);
    assert_eq!(stores.take(small, 1).await.remaining, 4);
}

#[tokio::test]
async fn lowering_the_smaller_or_deleting_the_larger_forgets_the_excess() {
    let stores = Stores::start().await;
    let [small, large] = sharing([bucket(1, "1s", 50), bucket(1, "1s", 1000)]);
    let [lowered, _] = sharing([bucket(1, "1s", 10), large]);
    stores.take(small, 30).await;
    assert_eq!(stores.take(lowered, 1).await.wait, Wait::For(SECOND));
    stores.take(large, 500).await;
    assert_eq!(
        stores.take(bucket(1, "1s", 10), 1).await.wait,
        Wait::For(SECOND)
    );
}

#[tokio::test]
async fn the_smaller_carries_all_of_a_sliding_window_over() {
    let stores = Stores::start().await;
    let [small, large] =
        sharing([5, 100].map(|rate| limit(Algorithm::SlidingWindow, rate, "100s")));
    stores.take(large, 100).await;
    stores.set_time(101 * SECOND);
    assert_eq!(stores.take(small, 1).await.wait, Wait::For(95 * SECOND));
    assert_eq!(stores.take(large, 0).await.remaining, 1);
}

#[tokio::test]
async fn taking_turns_admits_no_more_than_the_largest_alone_and_every_wait_is_exact() {
    let (stores, rng) = (Stores::start().await, &mut Rng::with_seed(1));
    let limits = sharing([
        bucket(30, "1s", 20),
        bucket(11, "1s", 90),
        bucket(70, "1s", 300),
    ]);
    let (mut time, mut admitted) = (0, 0);
    for _ in 0..1000 {
        time += rng.u64(..SECOND / 10);
        stores.set_time(time);
        let limit = limits[rng.usize(..3)];
        let take = charge(limit, rng.u64(..=limit.capacity()), Action::Take);
        match stores.apply(take).await.wait {
            Wait::For(wait) => {
                for (wait, fits) in [(wait - 1, false), (wait, true)] {
                    stores.set_time(time + wait);
                    assert_eq!(stores.access(&[take], Access::DryRun).await[0].fits(), fits);
                }
            }
            _ => admitted += take.cost,
        }
        assert!(admitted <= 300 + 70 * time / SECOND);
    }
    assert!(admitted > 30 * time / SECOND, "{admitted} in {time}");
}

#[tokio::test]
async fn the_stores_agree_on_any_mix_of_actions() {
    let (stores, rng) = (Stores::start().await, &mut Rng::with_seed(2));
    let sizes = [(7, 20), (3, 90), (71, 300)];
    let kinds = [
        sharing(sizes.map(|(rate, burst)| bucket(rate, "1s", burst).with_overdraft(true))),
        sharing(sizes.map(|(_, rate)| limit(Algorithm::SlidingWindow, rate, "3s"))),
    ];
    let (mut time, mut fitted) = (0, 0);
    for _ in 0..500 {
        time += rng.u64(..SECOND);
        stores.set_time(time);
        let lapses_at = START + time + rng.u64(..5 * SECOND);
        let mut any_of = |actions: [Action; 2]| {
            let limit = kinds[rng.usize(..2)][rng.usize(..3)];
            charge(limit, rng.u64(..=limit.capacity()), actions[rng.usize(..2)])
        };
        // A call takes from a bucket once at most, but may also give to it.
        let (taking, giving) = (
            [Action::Take, Action::Overdraw],
            [Action::Refund, Action::GiveBack { lapses_at }],
        );
        let calls = [
            vec![any_of(taking), any_of(giving)],
            vec![any_of(taking)],
            vec![any_of(giving), any_of(taking)],
        ];
        let outcomes = join_all(calls.iter().map(|call| stores.call(call))).await;
        fitted += outcomes
            .iter()
            .flatten()
            .filter(|outcome| outcome.fits())
            .count();
    }
    assert!((1200..2400).contains(&fitted), "{fitted} of 2500");
}
