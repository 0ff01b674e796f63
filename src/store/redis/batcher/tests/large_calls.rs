//! Calls of thousands of charges.

use super::*;

impl Batcher {
    /// As the store sends a large call. `None` if it got no turn.
    async fn take_many(&self, count: usize, wait: Duration) -> Option<Answer> {
        let deadline = Instant::now() + wait;
        let turn = self
            .settings
            .health
            .large_calls
            .turn(count, deadline)
            .await?;
        let charges = takes(count as u64).repeat(count);
        self.charge(charges, Access::Write, deadline, Some(turn))
            .await
            .pop()
    }
}

#[tokio::test(start_paused = true)]
async fn they_go_one_at_a_time_and_small_calls_pass_those_that_wait() {
    let (batcher, redis) = start();
    redis.script().delay = ms(20);
    let large = join_all((0..8).map(|_| batcher.take_many(10_240, TIMEOUT)));
    let (large, small) = tokio::join!(large, batcher.take(1));
    assert!(small.counted().is_some());
    assert_eq!(redis.script().batches, [[10_240], [1], [10_240], [10_240]]);
    assert_eq!(large.iter().filter(|answer| answer.is_none()).count(), 5);
    assert!(!batcher.breaker_is_open());
}

#[tokio::test(start_paused = true)]
async fn a_turn_lasts_until_redis_answers_though_the_caller_has_gone() {
    let (batcher, redis) = start();
    redis.script().delay = ms(20);
    drop(batcher.take_many(5_000, ms(1)).await);
    assert!(batcher.take_many(5_000, TIMEOUT).await.is_some());
    assert_eq!(redis.now(), 40);
}

#[tokio::test(start_paused = true)]
async fn too_many_charges_in_one_call_or_waiting_are_refused_at_once() {
    let (batcher, _redis) = start();
    assert!(batcher.take_many(32_769, TIMEOUT).await.is_none());
    let mut calls = [(); 6].map(|()| Box::pin(batcher.take_many(32_768, TIMEOUT)));
    let refused = calls.each_mut().map(|call| call.now_or_never().is_some());
    assert_eq!(refused, [false, false, false, false, false, true]);
}

#[tokio::test(start_paused = true)]
async fn their_slow_replies_do_not_make_redis_seem_far() {
    let (batcher, redis) = start();
    redis.script().delay = ms(40);
    for _ in 0..20 {
        batcher.take_many(5_000, TIMEOUT).await;
    }
    redis.script().delay = ms(1);
    assert!(batcher.take_within(1, ms(15)).await.counted().is_some());
}
