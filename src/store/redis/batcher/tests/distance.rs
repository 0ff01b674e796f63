//! A Redis that is far away, or slow for a moment.

use super::*;

/// What a call with Envoy's usual 20 ms waits for Redis.
const WAIT: Duration = ms(15);

/// Makes a call each millisecond, and gives each one's answer and the time that it took.
async fn steady_calls(batcher: &Batcher, count: u64) -> Vec<(Answer, Duration)> {
    let call = async |number: u64| {
        sleep(ms(number)).await;
        let began = Instant::now();
        (batcher.take_within(number, WAIT).await, began.elapsed())
    };
    let calls: FuturesUnordered<_> = (0..count).map(call).collect();
    calls.collect().await
}

fn all_counted(answers: &[(Answer, Duration)]) -> bool {
    answers.iter().all(|(answer, _)| answer.counted().is_some())
}

#[tokio::test(start_paused = true)]
async fn calls_to_a_distant_redis_take_one_round_trip() {
    for distance in (1..15).map(ms) {
        let (batcher, redis) = start();
        redis.script().delay = distance;
        batcher.take(0).await;
        for (answer, took) in steady_calls(&batcher, 300).await {
            assert!(
                answer.counted().is_some() && took <= distance + ms(1),
                "{took:?} at {distance:?}"
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn they_do_so_at_fifty_thousand_a_second_too() {
    for distance in [1, 10, 13, 30].map(ms) {
        let (batcher, redis) = start();
        redis.script().delay = distance;
        batcher.take(0).await;
        let mut calls = Vec::new();
        for _ in 0..100 {
            let began = Instant::now();
            let replies = join_all((0..50).map(|_| batcher.queue(takes(1))));
            calls.push(tokio::spawn(replies.map(move |_| began.elapsed())));
            sleep(ms(1)).await;
        }
        for took in join_all(calls).await {
            assert!(took.unwrap() <= distance + ms(1), "{distance:?}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_paced_batch_takes_all_that_wait_and_a_near_redis_gets_none() {
    for (distance, paced) in [(1, &[][..]), (10, &[277])] {
        let (batcher, redis) = start();
        redis.script().delay = ms(distance);
        batcher.take(0).await;
        redis.script().delay = ms(40);
        let _replies: Vec<_> = (0..800).map(|_| batcher.queue(takes(1))).collect();
        sleep(ms(30)).await;
        assert_eq!(batch_sizes(&redis)[1 + BATCHES_IN_FLIGHT..], *paced);
    }
}

#[tokio::test(start_paused = true)]
async fn pacing_stops_at_4096_charges_in_flight() {
    let (batcher, redis) = start();
    redis.script().delay = ms(30);
    batcher.take(0).await;
    let _replies: Vec<_> = (0..10_000).map(|_| batcher.queue(takes(1))).collect();
    sleep(ms(29)).await;
    assert_eq!(batch_sizes(&redis)[1..].iter().sum::<usize>(), 4096);
}

#[tokio::test(start_paused = true)]
async fn a_call_does_not_wait_for_a_redis_that_is_too_far_but_is_still_charged() {
    let (batcher, redis) = start();
    redis.script().delay = ms(18);
    steady_calls(&batcher, 150).await;
    for (answer, took) in steady_calls(&batcher, 300).await {
        assert_eq!(took, Duration::ZERO);
        assert!(late(answer).await.counted().is_some());
    }
    assert!(batcher.take(1).await.counted().is_some(), "a patient call");
    assert!(!batcher.breaker_is_open());

    redis.script().delay = ms(2);
    late(batcher.take_within(1, WAIT).await).await;
    assert!(all_counted(&steady_calls(&batcher, 10).await));
}

#[tokio::test(start_paused = true)]
async fn a_stall_degrades_no_call_after_it() {
    for quiet in [0, 200, 2_000, 20_000].map(ms) {
        let (batcher, redis) = start();
        redis.script().delay = ms(2);
        steady_calls(&batcher, 300).await;
        sleep(quiet).await;
        redis.script().delay = ms(45);
        for (answer, _) in steady_calls(&batcher, 5).await {
            late(answer).await;
        }
        redis.script().delay = ms(2);
        sleep(quiet).await;
        assert!(all_counted(&steady_calls(&batcher, 10).await), "{quiet:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn an_old_distance_is_forgotten() {
    let (batcher, redis) = start();
    redis.script().delay = ms(18);
    steady_calls(&batcher, 300).await;
    sleep(ms(11_000)).await;
    redis.script().delay = ms(2);
    assert!(all_counted(&steady_calls(&batcher, 1).await));
}

#[tokio::test(start_paused = true)]
async fn a_redis_that_cannot_keep_up_answers_the_newer_calls_in_time() {
    let (batcher, redis) = start();
    // It settles about ten of these calls a millisecond, and is asked for thirty.
    redis.script().delay = ms(4);
    let call = async |number: u64| {
        sleep(ms(number / 30)).await;
        let charges = vec![charge(Action::Take, 1); 100];
        let answers = batcher.charge(charges, Access::Write, Instant::now() + ms(10), None);
        (number, answers.await.remove(0))
    };
    let calls: FuturesUnordered<_> = (0..3_000).map(call).collect();
    let mut answers: Vec<_> = calls.collect().await;
    answers.retain(|(number, _)| (1_500..2_700).contains(number));
    let counted = answers
        .iter()
        .filter(|(_, answer)| answer.counted().is_some());
    assert!(counted.count() >= 350);
    assert!(
        !answers
            .iter()
            .any(|(_, answer)| matches!(answer, Answer::Late(_)))
    );
}
