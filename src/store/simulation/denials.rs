use super::*;
use crate::engine::bucket::Wait;

/// A replica, and a bucket that it has spent.
async fn spent(rate: u64, period: &str) -> (Arc<Redis>, Replica, Charge) {
    let (redis, charge) = (
        Redis::new(1),
        take(Algorithm::TokenBucket, rate, period, "off"),
    );
    let replica = redis.replica();
    assert!(
        replica
            .admits(&[Charge {
                cost: rate,
                ..charge
            }])
            .await
    );
    (redis, replica, charge)
}

#[tokio::test(start_paused = true)]
async fn a_flood_costs_redis_the_same_at_any_rate_and_loses_no_token() {
    for (rate, period, refilled) in [(10, "1h", 0), (100, "1s", 50)] {
        let mut trips = Vec::new();
        for each_millisecond in [1, 100] {
            let (redis, replica, charge) = spent(rate, period).await;
            let other = Charge {
                bucket: BucketId(2),
                ..take(Algorithm::TokenBucket, 999, "1s", "off")
            };
            // The flood has to be noticed first.
            let early = replica.load(&[charge, other], each_millisecond, 40).await;
            let before = redis.calls();
            let admitted = replica.load(&[other, charge], each_millisecond, 460).await;
            assert_eq!(early + admitted, refilled);
            trips.push(redis.calls() - before);
        }
        assert!(trips[1] <= trips[0] + 1 && trips[0] <= 50, "{trips:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_caller_who_is_not_flooding_always_gets_the_answer_of_redis() {
    let (redis, replica, charge) = spent(10, "1h").await;
    for _ in 0..100 {
        assert!(!replica.admits(&[charge]).await);
        sleep(2 * MILLISECOND).await;
    }
    assert_eq!(redis.calls(), 101);
}

#[tokio::test(start_paused = true)]
async fn a_flood_sees_a_reset_within_20_ms_and_its_own_refund_at_once() {
    let (redis, replica, charge) = spent(10, "1h").await;
    replica.load(&[charge], 10, 30).await;
    replica
        .call(&[Charge {
            action: Action::Refund,
            ..charge
        }])
        .await;
    assert!(replica.admits(&[charge]).await);
    redis.settle(&[Charge::refill(charge.bucket)]);
    assert_eq!(replica.load(&[charge], 10, 20).await, 10);
}

#[tokio::test(start_paused = true)]
async fn a_remembered_denial_has_the_true_wait_and_spares_what_still_fits() {
    let (redis, replica, charge) = spent(10, "1h").await;
    replica
        .call(&[Charge {
            action: Action::Refund,
            ..charge
        }])
        .await;
    let dear = Charge { cost: 5, ..charge };
    replica.load(&[dear], 10, 10).await;
    let (Answer::Local(Some(outcome)), exact) = (
        replica.call(&[dear]).await.remove(0),
        redis.settle(&[dear])[0],
    ) else {
        panic!("the denial was not remembered");
    };
    let [Wait::For(told), Wait::For(exact)] = [outcome.wait, exact.wait] else {
        panic!("{outcome:?}");
    };
    assert!(told <= exact && exact - told <= 2_000, "{told} and {exact}");
    assert!(replica.admits(&[charge]).await);
}

#[tokio::test(start_paused = true)]
async fn a_bucket_that_refills_within_a_round_trip_makes_no_call_wait_for_another() {
    let (_, replica, charge) = spent(5_000, "1s").await;
    let timed = async {
        for _ in 0..50 {
            let asked_at = Instant::now();
            replica.call(&[charge]).await;
            assert!(asked_at.elapsed() <= 2 * MILLISECOND);
        }
    };
    let flood = [charge];
    assert!(tokio::join!(replica.load(&flood, 20, 100), timed).0 >= 450);
}
