use super::*;

fn daily(rate: u64) -> Charge {
    take(Algorithm::FixedWindow, rate, "1d", "1s")
}

#[tokio::test(start_paused = true)]
async fn a_busy_bucket_needs_few_trips_and_its_unused_tokens_go_back() {
    let (redis, charge) = (Redis::new(1), daily(1_000_000));
    assert_eq!(redis.replica().load(&[charge], 5, 4_000).await, 20_000);
    assert!(redis.calls() < 100, "{}", redis.calls());
    assert!(redis.remaining(charge) < 980_000);
    sleep(Duration::from_millis(1_100)).await;
    assert_eq!(redis.remaining(charge), 980_000);
}

#[tokio::test(start_paused = true)]
async fn a_quiet_caller_takes_no_lease() {
    let (redis, charge) = (Redis::new(1), daily(1_000));
    let replica = redis.replica();
    for left in (990..1_000).rev() {
        assert!(replica.admits(&[charge]).await);
        sleep(Duration::from_secs(2)).await;
        assert_eq!(
            (redis.remaining(charge), redis.calls() as u64),
            (left, 1_000 - left)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn leases_shrink_so_that_replicas_drain_a_bucket_to_the_last_token() {
    let (redis, call) = (Redis::new(1), [daily(1_000)]);
    let (one, other) = (redis.replica(), redis.replica());
    let admitted = tokio::join!(one.load(&call, 2, 1_000), other.load(&call, 1, 1_000));
    assert_eq!(admitted.0 + admitted.1, 1_000);
}

#[tokio::test(start_paused = true)]
async fn a_replica_that_stops_returns_its_tokens_at_once() {
    let (redis, charge) = (Redis::new(1), daily(1_000_000));
    let replica = redis.replica();
    replica.load(&[charge], 1, 500).await;
    let stopped_at = Instant::now();
    replica.leases.return_all().await;
    assert!(stopped_at.elapsed() < 30 * MILLISECOND);
    assert_eq!(redis.remaining(charge), 999_500);
}

#[tokio::test(start_paused = true)]
async fn a_call_that_another_limit_denies_spends_no_leased_token() {
    let (redis, shared) = (Redis::new(1), daily(1_000_000));
    let replica = redis.replica();
    let own = Charge {
        bucket: BucketId(2),
        ..take(Algorithm::TokenBucket, 100, "1s", "off")
    };
    let admitted = replica.load(&[shared, own], 1, 3_000).await as u64;
    // The failure policy denies these.
    replica.is_cut.store(true, Relaxed);
    assert!(!replica.admits(&[shared, own]).await);
    replica.is_cut.store(false, Relaxed);
    replica.leases.return_all().await;
    assert_eq!(redis.remaining(shared), 1_000_000 - admitted);
}

#[tokio::test(start_paused = true)]
async fn a_replicas_own_lease_denies_it_nothing_and_hides_no_refund() {
    let (redis, charge) = (Redis::new(1), daily(1_000));
    let replica = redis.replica();
    replica.load(&[charge], 1, 100).await;
    sleep(30 * MILLISECOND).await;
    assert!(redis.remaining(charge) < 900);
    let refund = Charge {
        action: Action::Refund,
        cost: 100,
        ..charge
    };
    replica.call(&[refund]).await;
    assert!(
        replica
            .admits(&[Charge {
                cost: 1_000,
                ..charge
            }])
            .await
    );
}

#[tokio::test(start_paused = true)]
async fn an_edit_takes_effect_at_the_next_call() {
    let replica = Redis::new(1).replica();
    replica.load(&[daily(1_000_000)], 1, 100).await;
    assert_eq!(replica.load(&[daily(110)], 1, 100).await, 10);
}

#[tokio::test(start_paused = true)]
async fn a_lease_that_arrives_late_is_returned() {
    let (redis, charge) = (Redis::new(1), daily(1_000));
    let replica = redis.replica();
    let lease = Charge {
        action: Action::Lease { length: 1_000_000 },
        role: Role::Shadow,
        cost: 100,
        ..charge
    };
    redis.state.lock().faults = [0.0, 0.0, 1.0];
    assert!(replica.call(&[lease]).await[0].counted().is_none());
    redis.state.lock().faults = [0.0; 3];
    assert_eq!(redis.remaining(charge), 900);
    sleep(400 * MILLISECOND).await;
    assert_eq!(redis.remaining(charge), 1_000);
}

#[tokio::test(start_paused = true)]
async fn leases_start_even_if_redis_is_too_far_for_every_caller() {
    let (replica, call) = (Redis::new(1).replica(), [daily(1_000_000)]);
    let mut answers = Vec::new();
    for _ in 0..400 {
        let deadline = Some(Instant::now().into_std());
        answers.extend(replica.store.charge(&call, Access::Write, deadline).await);
        sleep(MILLISECOND).await;
    }
    assert!(
        answers[200..]
            .iter()
            .all(|answer| matches!(answer, Answer::Local(_)))
    );
}

#[tokio::test(start_paused = true)]
async fn unused_tokens_do_not_weigh_on_the_next_sliding_window() {
    let (redis, charge) = (
        Redis::new(1),
        take(Algorithm::SlidingWindow, 100_000, "1s", "10s"),
    );
    sleep(500 * MILLISECOND).await;
    redis.replica().load(&[charge], 1, 300).await;
    sleep((redis.started + Duration::from_secs(1)) - Instant::now()).await;
    assert_eq!(redis.remaining(charge), 99_700);
}
