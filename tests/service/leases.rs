//! Leases and remembered denials, on real replicas and a real Redis.

use futures_util::{StreamExt, stream};
use nix::sys::signal::Signal;

use crate::support::{Rategate, Redis, eventually};

const RULES: &str = "
rules:
  - {name: all,   match: [route=shared], rate: 1000000, period: 1y, algorithm: fixed_window}
  - {name: each,  match: [route=own, key], rate: 1, period: 1d, burst: 1000}
  - {name: exact, match: [route=exact, key], rate: 1000000, period: 1y, lease: off}";

async fn replica(url: &str) -> Rategate {
    let settings = Rategate::builder().rules(RULES);
    settings
        .args(["--redis-url", url, "--lease", "10s", "--workers", "2"])
        .start()
        .await
}

/// Sends `calls`, 20 at a time, to each replica in turn, and counts those admitted.
async fn admitted(replicas: &[Rategate], route: &str, calls: usize) -> usize {
    let call = async |n: usize| replicas[n % replicas.len()].grpc.check(route, "ann").await;
    let answers: Vec<_> = stream::iter(0..calls)
        .map(call)
        .buffer_unordered(20)
        .collect()
        .await;
    assert!(answers.iter().all(|answer| !answer.degraded));
    answers.iter().filter(|answer| answer.allowed).count()
}

async fn decided_by(replica: &Rategate, by: &str) -> f64 {
    replica
        .metrics()
        .await
        .sum("rategate_local_decisions_total", &[("by", by)])
}

#[tokio::test]
async fn two_replicas_with_leases_admit_the_limit_and_no_more() {
    let (single, cluster) = tokio::join!(Redis::start(), Redis::start_cluster(3, &[]));
    for url in [single.url(), Redis::cluster_url(&cluster)] {
        let replicas: [_; 2] = tokio::join!(replica(&url), replica(&url)).into();
        assert_eq!(admitted(&replicas, "own", 4_000).await, 1_000);
        assert!(decided_by(&replicas[0], "lease").await > 0.0);
    }
}

#[tokio::test]
async fn a_rule_can_decline_leases() {
    let redis = Redis::start().await;
    let replicas = [replica(&redis.url()).await];
    assert_eq!(admitted(&replicas, "exact", 500).await, 500);
    assert_eq!(decided_by(&replicas[0], "lease").await, 0.0);
}

#[tokio::test]
async fn a_replica_that_stops_returns_its_tokens_and_one_that_crashes_loses_them() {
    for signal in [Signal::SIGINT, Signal::SIGKILL] {
        let redis = Redis::start().await;
        let url = redis.url();
        let (mut leaving, staying) = tokio::join!(replica(&url), replica(&url));
        let (mut spent, left) = (0, async || {
            staying.grpc.look("shared", "ann").await.remaining
        });
        // Slow calls get a long lease.
        eventually("a lease is out", async || {
            spent += leaving.grpc.admitted("shared", "ann", 1).await as i64;
            spent > 20 && left().await < 1_000_000 - spent - 10
        })
        .await;
        leaving.process.stop(signal);
        assert_eq!(left().await == 1_000_000 - spent, signal == Signal::SIGINT);
        assert!(left().await <= 1_000_000 - spent);
    }
}

#[tokio::test]
async fn a_flood_on_a_spent_bucket_is_denied_from_memory() {
    let redis = Redis::start().await;
    let replicas = [Rategate::builder().rules(RULES).redis(&redis).start().await];
    assert!(replicas[0].grpc.charge("own", "ann", 1_000).await.allowed);
    eventually("a denial is remembered", async || {
        assert_eq!(admitted(&replicas, "own", 200).await, 0);
        decided_by(&replicas[0], "remembered_denial").await > 0.0
    })
    .await;
}
