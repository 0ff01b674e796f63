//! Replicas that share a Redis give one exact answer.

use futures_util::{StreamExt, stream};
use rategate::proto::v1::ShouldRateLimitRequest;
use redis::InfoDict;

use crate::support::{Rategate, Redis, call, eventually};

async fn two_replicas(rules: &str) -> ([Rategate; 2], Redis) {
    let redis = Redis::start().await;
    let settings = Rategate::builder().rules(rules).redis(&redis);
    (
        tokio::join!(settings.start(), settings.start()).into(),
        redis,
    )
}

/// Sends `calls` on one bucket of `burst`, 500 at a time, over both replicas and both APIs.
async fn assert_exactly_the_burst_is_admitted(burst: u64, calls: usize) {
    let rules =
        format!("rules: [{{name: one, match: [key], rate: 1, period: 1d, burst: {burst}}}]");
    let (replicas, _redis) = two_replicas(&rules).await;
    let answers = stream::iter(0..calls).map(async |n| {
        let grpc = &replicas[n % 2].grpc;
        match n / 2 % 2 {
            0 => grpc.check("orders", "ann").await.allowed,
            _ => grpc.allows("default", &["key=ann"]).await,
        }
    });
    let answers: Vec<bool> = answers.buffer_unordered(500).collect().await;
    assert_eq!(
        answers.iter().filter(|&&allowed| allowed).count() as u64,
        burst
    );

    let (mut allowed, mut denied) = (0, 0);
    for replica in &replicas {
        let metrics = replica.metrics().await;
        assert_eq!(metrics.value("rategate_degraded_total"), 0.0);
        allowed += metrics.decisions("one", "allowed");
        denied += metrics.decisions("one", "denied");
    }
    assert_eq!((allowed, denied), (burst, calls as u64 - burst));
}

#[tokio::test]
async fn twenty_thousand_calls_on_a_bucket_of_a_thousand_admit_a_thousand() {
    assert_exactly_the_burst_is_admitted(1_000, 20_000).await;
}

#[tokio::test]
async fn a_flood_that_arrives_at_once_on_a_new_bucket_gets_only_the_burst() {
    assert_exactly_the_burst_is_admitted(50, 500).await;
}

#[tokio::test]
async fn a_refund_is_seen_by_every_replica_and_stops_at_the_capacity() {
    let ([a, b], _redis) =
        two_replicas("rules: [{name: r, match: [key], rate: 4, period: 1h}]").await;
    let refund = |cost| ShouldRateLimitRequest {
        cost: Some(cost),
        refund: true,
        ..call("login", "ann")
    };
    assert_eq!(b.grpc.admitted("login", "ann", 5).await, 4);
    assert!(a.grpc.send(refund(2)).await.unwrap().allowed);
    assert_eq!(b.grpc.admitted("login", "ann", 5).await, 2);
    assert_eq!(a.grpc.send(refund(99)).await.unwrap().remaining, 4);
    assert_eq!(b.grpc.admitted("login", "ann", 5).await, 4);
}

#[tokio::test]
async fn denials_by_one_rule_leave_another_alone() {
    let ([a, b], _redis) = two_replicas(
        "rules:
           - {name: export, match: [route=export, key], rate: 2, period: 1h}
           - {name: all, match: [key], rate: 6, period: 1h}",
    )
    .await;
    assert_eq!(a.grpc.admitted("export", "ann", 5).await, 2);
    assert_eq!(b.grpc.admitted("browse", "ann", 6).await, 4);
}

#[tokio::test]
async fn a_call_passes_once_the_advised_wait_is_over() {
    let ([a, b], _redis) =
        two_replicas("rules: [{name: r, match: [key], rate: 2, burst: 1}]").await;
    let mut wait = None;
    eventually("a call is denied", async || {
        wait = a.grpc.check("orders", "ann").await.retry_after;
        wait.is_some()
    })
    .await;
    let wait: std::time::Duration = wait.unwrap().try_into().unwrap();
    assert!(wait.as_millis() <= 500, "{wait:?}");
    tokio::time::sleep(wait).await;
    assert!(b.grpc.check("orders", "ann").await.allowed);
}

#[tokio::test]
async fn usage_outlives_a_restart_of_the_service() {
    let ([mut a, _], _redis) =
        two_replicas("rules: [{name: r, match: [key], rate: 5, period: 1d}]").await;
    assert_eq!(a.grpc.admitted("orders", "ann", 3).await, 3);
    a.restart().await;
    assert_eq!(a.grpc.admitted("orders", "ann", 3).await, 2);
}

#[tokio::test]
async fn buckets_that_have_refilled_leave_redis() {
    let ([server, _other], redis) =
        two_replicas("rules: [{name: r, match: [user], rate: 2}]").await;
    let users: Vec<_> = (0..10_000).map(|n| format!("user={n}")).collect();
    let users: Vec<_> = users.iter().map(String::as_str).collect();
    for some in users.chunks(1_000) {
        assert!(server.grpc.allows("default", some).await);
    }
    eventually("Redis has only the replicas' entries", async || {
        redis.query::<u64>(&["DBSIZE"]) == 2
    })
    .await;
    let stats: InfoDict = redis.query(&["INFO", "stats"]);
    assert_eq!(stats.get("expired_keys"), Some(10_000));
}

#[tokio::test]
async fn redis_keys_have_the_prefix_one_length_and_nothing_of_the_caller() {
    let redis = Redis::start().await;
    let settings = Rategate::builder()
        .redis(&redis)
        .args(["--default-limit", "1/1d"]);
    let blue = settings
        .clone()
        .args(["--redis-prefix", "blue:"])
        .start()
        .await;
    for key in ["sk-secret", &"sk-secret".repeat(5_000)] {
        assert_eq!(blue.grpc.admitted("orders", key, 2).await, 1);
    }
    let keys = redis.keys();
    assert_eq!(keys.len(), 2);
    assert_eq!(keys[0].len(), keys[1].len());
    for key in keys.iter().map(|key| String::from_utf8_lossy(key)) {
        assert!(key.starts_with("blue:") && !key.contains("secret"), "{key}");
    }

    let other = settings.start().await;
    assert!(other.grpc.check("orders", "sk-secret").await.allowed);
}
