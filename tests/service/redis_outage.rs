//! Each failure policy with Redis gone, and the way back.

use std::time::Duration;

use rategate::proto::v1::Reason;
use tonic::{Code, Request};

use crate::support::{Rategate, Redis, call, eventually, request};

const RULES: &str = "
rules:
  - {name: orders, match: [route=orders, key], rate: 2, period: 1h}
  - {name: payments, match: [route=payments, key], rate: 2, period: 1h, on_failure: deny}
  - {name: closed, match: [route=closed], rate: 5, burst: 0}
";

async fn start(policy: &str) -> (Rategate, Redis) {
    let redis = Redis::start().await;
    let settings = Rategate::builder().rules(RULES).redis(&redis);
    let server = settings.args(["--on-redis-failure", policy]).start().await;
    assert!(!server.grpc.check("orders", "first").await.degraded);
    (server, redis)
}

async fn without_redis(policy: &str) -> Rategate {
    start(policy).await.0
}

#[tokio::test]
async fn local_keeps_limiting_and_the_probes_keep_passing() {
    let server = without_redis("local").await;
    for allowed in [true, true, false] {
        let answer = server.grpc.check("orders", "ann").await;
        assert_eq!((answer.allowed, answer.degraded), (allowed, true));
    }
    let metrics = server.metrics().await;
    assert_eq!(metrics.value("rategate_degraded_total"), 3.0);
    assert_eq!(metrics.value("rategate_redis_up"), 0.0);
    assert!(metrics.value("rategate_redis_errors_total") > 0.0);
    assert_eq!(server.probe("/healthz").await, Some(200));
    assert_eq!(server.probe("/readyz").await, Some(200));
}

#[tokio::test]
async fn allow_lets_all_through_but_blocks_and_rules_with_their_own_policy() {
    let server = without_redis("allow").await;
    for _ in 0..3 {
        let answer = server.grpc.check("orders", "ann").await;
        assert_eq!(
            (answer.allowed, answer.degraded, answer.remaining),
            (true, true, -1)
        );
        assert_eq!(answer.headers["X-RateLimit-Remaining"], "-1");
    }
    assert!(!server.grpc.check("payments", "ann").await.allowed);
    let block = server.grpc.check("closed", "ann").await;
    assert_eq!((block.reason(), block.degraded), (Reason::Blocked, false));
}

#[tokio::test]
async fn deny_refuses() {
    let server = without_redis("deny").await;
    let answer = server.grpc.check("orders", "ann").await;
    assert_eq!(
        (answer.allowed, answer.reason()),
        (false, Reason::StoreUnavailable)
    );
    assert!(
        !server
            .grpc
            .allows("default", &["route=orders,key=ann"])
            .await
    );
    assert!(server.grpc.allows("default", &["route=unlimited"]).await);
}

#[tokio::test]
async fn error_answers_unavailable() {
    let server = without_redis("error").await;
    let backend = server.grpc.send(call("orders", "ann")).await.unwrap_err();
    let envoy = server
        .grpc
        .envoy(request("default", &["route=orders,key=ann"]))
        .await;
    assert_eq!(
        [backend.code(), envoy.unwrap_err().code()],
        [Code::Unavailable; 2]
    );
}

#[tokio::test]
async fn a_silent_redis_does_not_hold_a_call_past_its_deadline() {
    let (server, redis) = start("local").await;
    redis.process.freeze();
    // Shorter than the server's own timeout, and tonic fails the call when it has passed.
    let mut hurried = Request::new(call("orders", "ann"));
    hurried.set_timeout(Duration::from_secs(1));
    let answer = server.grpc.send(hurried).await.unwrap();
    assert!(answer.allowed && answer.degraded);
}

#[tokio::test]
async fn it_reconnects_by_itself() {
    let (server, mut redis) = start("allow").await;
    redis.process.kill();
    assert!(server.grpc.check("orders", "ann").await.degraded);
    redis.restart().await;
    let exact = async || !server.grpc.look("orders", "ann").await.degraded;
    eventually("answers are exact again", exact).await;
    assert_eq!(server.grpc.admitted("orders", "ann", 3).await, 2);
    server.wait_for_metric("rategate_redis_up", 1).await;
}
