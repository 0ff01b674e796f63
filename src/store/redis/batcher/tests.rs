//! The queue, the timeouts and the breaker, on paused time.

mod distance;
mod large_calls;

use futures_util::future::join_all;

use super::scripted::{Fault, ScriptedRedis};
use super::*;
use crate::engine::bucket::{Action, BucketId};
use crate::store::clock::Clock;
use crate::store::redis::address::RedisAddress;
use crate::store::redis::queue::QUEUE;
use crate::store::redis::sharding::Sharding;
use crate::store::redis::window::BATCHES_IN_FLIGHT;

const TIMEOUT: Duration = ms(50);

const fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

/// Tests tell calls apart by their cost.
fn charge(action: Action, cost: u64) -> Charge {
    Charge {
        cost,
        action,
        ..Charge::refill(BucketId(0))
    }
}

/// The batcher's task first runs when the test first waits.
fn start() -> (Batcher, ScriptedRedis) {
    let settings = RedisSettings {
        address: RedisAddress::parse("unix:///unused", None, None).unwrap(),
        prefix: String::new(),
        timeout: TIMEOUT,
        clock: Clock::Real,
        health: Health::default(),
        sharding: Sharding::default(),
    };
    let redis = ScriptedRedis::new();
    (Batcher::start(settings.into(), redis.clone(), 0), redis)
}

impl Batcher {
    /// Queues a call without waiting.
    fn queue(&self, charges: Vec<Charge>) -> oneshot::Receiver<Reply> {
        self.queue.submit(
            charges,
            Access::Write,
            Instant::now() + TIMEOUT,
            Instant::now(),
            None,
        )
    }

    async fn take(&self, cost: u64) -> Answer {
        self.take_within(cost, TIMEOUT).await
    }

    async fn take_within(&self, cost: u64, wait: Duration) -> Answer {
        let charges = vec![charge(Action::Take, cost)];
        self.charge(charges, Access::Write, Instant::now() + wait, None)
            .await
            .remove(0)
    }

    fn breaker_is_open(&self) -> bool {
        !self.settings.health.is_up()
    }
}

fn takes(cost: u64) -> Vec<Charge> {
    vec![charge(Action::Take, cost)]
}

fn batch_sizes(redis: &ScriptedRedis) -> Vec<usize> {
    redis.script().batches.iter().map(Vec::len).collect()
}

async fn late(answer: Answer) -> Answer {
    match answer {
        Answer::Late(answer) => answer.await,
        _ => panic!("the answer is not late"),
    }
}

#[tokio::test(start_paused = true)]
async fn a_lone_call_does_not_wait_for_a_batch_to_fill() {
    let (batcher, redis) = start();
    redis.script().delay = ms(3);
    assert_eq!(batcher.take(7).await.counted().unwrap().remaining, 7);
    assert_eq!(redis.now(), 3);
}

#[tokio::test(start_paused = true)]
async fn waiting_calls_share_batches_and_each_gets_its_own_reply() {
    let (batcher, redis) = start();
    let replies = join_all((0..100).map(|cost| batcher.queue(takes(cost)))).await;
    assert_eq!(batch_sizes(&redis), [32, 32, 32, 4]);
    for (cost, reply) in (0..).zip(replies) {
        assert_eq!(answer_at(0, &reply).counted().unwrap().remaining, cost);
    }
}

#[tokio::test(start_paused = true)]
async fn batches_grow_with_the_queue_and_eight_are_in_flight_until_the_distance_is_known() {
    let (batcher, redis) = start();
    redis.script().delay = ms(10);
    let _replies: Vec<_> = (0..800).map(|_| batcher.queue(takes(1))).collect();
    sleep(ms(9)).await;
    assert_eq!(batch_sizes(&redis), [100, 87, 76, 67, 58, 51, 45, 39]);
}

#[tokio::test(start_paused = true)]
async fn a_batch_holds_512_charges_and_a_larger_call_goes_alone() {
    let (batcher, redis) = start();
    let call = |size: u64| batcher.queue(takes(size).repeat(size as usize));
    join_all([500, 12, 1, 600, 2].map(call)).await;
    assert_eq!(
        redis.script().batches,
        [vec![500, 12], vec![1], vec![600], vec![2]]
    );
}

#[tokio::test(start_paused = true)]
async fn a_dry_run_shares_no_batch_with_writes() {
    let (batcher, redis) = start();
    let deadline = Instant::now() + TIMEOUT;
    let calls = [(1, Access::Write), (2, Access::DryRun), (3, Access::Write)];
    join_all(calls.map(|(cost, access)| {
        batcher
            .queue
            .submit(takes(cost), access, deadline, Instant::now(), None)
    }))
    .await;
    assert_eq!(redis.script().batches, [[1], [2], [3]]);
}

#[tokio::test(start_paused = true)]
async fn a_full_queue_refuses_at_once_and_keeps_the_calls_that_it_holds() {
    let (batcher, _redis) = start();
    let held: Vec<_> = (0..QUEUE).map(|_| batcher.queue(takes(1))).collect();
    let refused = batcher.take(1).now_or_never();
    assert!(matches!(refused, Some(Answer::NotStored(None))));
    for reply in held {
        assert!(matches!(reply.await, Ok(Reply::Stored(_))));
    }
    assert!(!batcher.breaker_is_open());
}

#[tokio::test(start_paused = true)]
async fn a_call_that_expires_in_the_queue_is_not_sent_unless_it_is_unconditional() {
    let (batcher, redis) = start();
    redis.script().delay = ms(30);
    for _ in 0..BATCHES_IN_FLIGHT {
        batcher.take_within(1, ms(1)).await;
    }
    let overdraft = vec![charge(Action::Overdraw, 2)];
    let overdraft = batcher.queue.submit(
        overdraft,
        Access::Write,
        Instant::now(),
        Instant::now(),
        None,
    );
    let expired = late(batcher.take_within(3, ms(1)).await).await;
    assert!(matches!(expired, Answer::NotStored(None)));
    assert!(matches!(overdraft.await, Ok(Reply::Stored(_))));
    assert_eq!(redis.script().batches[BATCHES_IN_FLIGHT..], [[2]]);
}

#[tokio::test(start_paused = true)]
async fn of_a_call_whose_caller_has_gone_only_unconditional_charges_are_sent() {
    let (batcher, redis) = start();
    drop(batcher.queue(takes(1)));
    drop(batcher.queue(vec![charge(Action::Take, 2), charge(Action::Overdraw, 3)]));
    sleep(ms(1)).await;
    assert_eq!(redis.script().batches, [[3]]);
}

#[tokio::test(start_paused = true)]
async fn a_short_deadline_gives_a_late_answer_and_leaves_the_breaker_closed() {
    let (batcher, redis) = start();
    redis.script().delay = ms(20);
    let answer = batcher.take_within(7, ms(5)).await;
    assert_eq!(redis.now(), 5);
    assert_eq!(late(answer).await.counted().unwrap().remaining, 7);
    assert!(!batcher.breaker_is_open());
}

#[tokio::test(start_paused = true)]
async fn a_timeout_opens_the_breaker_and_calls_then_fail_at_once() {
    let (batcher, redis) = start();
    redis.script().delay = ms(5_000);
    let _reply = batcher.queue(takes(1));
    sleep(TIMEOUT - ms(1)).await;
    assert!(!batcher.breaker_is_open());
    sleep(ms(2)).await;
    assert!(batcher.breaker_is_open());

    assert!(matches!(batcher.take(2).await, Answer::NotStored(None)));
    assert_eq!(redis.now(), 51);
    assert_eq!(redis.script().batches, [[1]]);
    assert_eq!(redis.script().discards, 1);
}

#[tokio::test(start_paused = true)]
async fn replies_after_the_timeout_are_still_delivered_and_nothing_is_sent_twice() {
    let (batcher, redis) = start();
    redis.script().delay = ms(59_000);
    // The second batch is still in flight when the first times out.
    let first = batcher.take_within(1, ms(10)).await;
    let second = batcher.take(2).await;
    assert_eq!(late(first).await.counted().unwrap().remaining, 1);
    assert_eq!(late(second).await.counted().unwrap().remaining, 2);
    assert_eq!(redis.script().batches, [[1], [2]]);
}

#[tokio::test(start_paused = true)]
async fn a_reply_that_is_over_a_minute_late_is_lost() {
    let (batcher, redis) = start();
    redis.script().delay = ms(90_000);
    assert!(matches!(late(batcher.take(1).await).await, Answer::Lost));
    assert_eq!(redis.now(), 60_050);
}

#[tokio::test(start_paused = true)]
async fn a_failed_batch_is_not_stored_only_if_the_error_proves_it() {
    for (fault, is_lost) in [
        (Fault::ConnectionReset, true),
        (Fault::Error("ERR the proxy timed out"), true),
        (Fault::Error("LOADING the data set"), false),
        (Fault::WriteRefused("READONLY replica"), false),
    ] {
        let (batcher, redis) = start();
        redis.script().faults.push_back(fault);
        match batcher.take(1).await {
            Answer::Lost => assert!(is_lost),
            answer => assert!(!is_lost && matches!(answer, Answer::NotStored(None))),
        }
        sleep(ms(1)).await;
        assert!(batcher.breaker_is_open());
    }
}

#[tokio::test(start_paused = true)]
async fn a_redis_that_is_out_of_memory_reports_buckets_and_leaves_the_breaker_closed() {
    let (batcher, redis) = start();
    redis
        .script()
        .faults
        .push_back(Fault::WriteRefused("OOM no room"));
    assert!(matches!(batcher.take(1).await, Answer::NotStored(Some(_))));
    assert!(batcher.take(2).await.counted().is_some());
}

#[tokio::test(start_paused = true)]
async fn while_a_slot_moves_calls_are_sent_again_one_by_one() {
    let (batcher, redis) = start();
    redis
        .script()
        .faults
        .push_back(Fault::Error("TRYAGAIN moving"));
    let replies = join_all([1, 2].map(|cost| batcher.queue(takes(cost)))).await;
    assert!(
        replies
            .iter()
            .all(|reply| matches!(reply, Ok(Reply::Stored(_))))
    );
    assert_eq!(redis.script().batches, [vec![1, 2], vec![1], vec![2]]);
}

#[tokio::test(start_paused = true)]
async fn a_slot_that_keeps_moving_fails_the_call_and_leaves_the_breaker_closed() {
    let (batcher, redis) = start();
    redis.script().faults = (0..100).map(|_| Fault::Error("TRYAGAIN moving")).collect();
    assert!(matches!(batcher.take(1).await, Answer::NotStored(None)));
    sleep(ms(1)).await;
    assert!(!batcher.breaker_is_open());
}

#[tokio::test(start_paused = true)]
async fn a_connection_is_tried_every_100_ms_until_redis_is_back() {
    let (batcher, redis) = start();
    redis.script().is_down = true;
    sleep(ms(250)).await;
    redis.script().is_down = false;
    assert!(batcher.breaker_is_open());
    sleep(ms(250)).await;
    assert!(!batcher.breaker_is_open());
    assert!(batcher.take(1).await.counted().is_some());
    assert_eq!(redis.script().connected_at, [0, 100, 200, 300]);
}

#[tokio::test(start_paused = true)]
async fn a_server_that_connects_but_fails_every_batch_gets_the_same_pauses() {
    let (batcher, redis) = start();
    redis.script().faults = (0..100).map(|_| Fault::ConnectionReset).collect();
    while redis.now() < 250 {
        assert!(batcher.take(1).await.counted().is_none());
        sleep(ms(3)).await;
    }
    assert_eq!(redis.script().connected_at, [0, 100, 200]);
}

#[tokio::test(start_paused = true)]
async fn the_heartbeat_finds_a_dead_connection_without_a_call() {
    let (batcher, redis) = start();
    sleep(ms(2_500)).await;
    redis.script().is_down = true;
    assert!(!batcher.breaker_is_open());
    sleep(ms(501)).await;
    assert!(batcher.breaker_is_open());
    assert_eq!(redis.script().probed_at, [1_000, 2_000, 3_000]);
}

#[tokio::test(start_paused = true)]
async fn a_busy_batcher_tests_for_sharding_every_five_seconds() {
    let (batcher, redis) = start();
    for _ in 0..110 {
        batcher.take(1).await;
        sleep(ms(100)).await;
    }
    assert_eq!(redis.script().sharding_tests, 2);
}

#[tokio::test(start_paused = true)]
async fn a_dropped_batcher_stops_reconnecting() {
    let (batcher, redis) = start();
    redis.script().is_down = true;
    sleep(ms(150)).await;
    drop(batcher);
    sleep(ms(1_000)).await;
    assert_eq!(redis.script().connected_at, [0, 100]);
}

#[tokio::test(start_paused = true)]
async fn a_caller_that_leaves_redis_no_time_does_not_make_it_look_unwell() {
    let (batcher, redis) = start();
    redis.script().delay = ms(10);
    batcher.take_within(1, Duration::from_micros(200)).await;
    assert!(batcher.settings.health.is_well());
    batcher.take_within(1, ms(5)).await;
    assert!(!batcher.settings.health.is_well());
}
