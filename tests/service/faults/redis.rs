//! One Redis, and Sentinel.

use std::time::{Duration, Instant};

use super::{on, rounds, under_load};
use crate::support::{Redis, Relay, eventually, free_port};

#[tokio::test]
async fn killed_and_restarted_empty() {
    let mut redis = Redis::start().await;
    let load = under_load(&on(&redis.url())).await;
    for _ in rounds() {
        load.until_exact().await;
        redis.process.kill();
        load.until_degraded().await;
        redis.restart().await;
        load.assert_recovers().await;
    }
    load.assert_sound(rounds().end).await;
}

#[tokio::test]
async fn frozen_and_thawed() {
    let redis = Redis::start().await;
    let load = under_load(&on(&redis.url())).await;
    for _ in rounds() {
        load.until_exact().await;
        redis.process.freeze();
        load.until_degraded().await;
        for replica in &load.replicas {
            replica.wait_for_metric("rategate_redis_up", 0).await;
            assert_eq!(replica.probe("/readyz").await, Some(200));
        }
        redis.process.thaw();
        load.assert_recovers().await;
    }
    load.assert_sound(0).await;
}

#[tokio::test]
async fn late_at_start() {
    let port = free_port();
    let load = under_load(&on(&format!("redis://127.0.0.1:{port}"))).await;
    load.until_degraded().await;
    let _redis = Redis::start_on(port, &[]).await;
    load.assert_recovers().await;
    load.assert_sound(0).await;
}

#[tokio::test]
async fn its_scripts_are_flushed_and_no_answer_degrades() {
    let redis = Redis::start().await;
    let load = under_load(&on(&redis.url()).redis(&redis)).await;
    let start = Instant::now();
    for _ in 0..3 * rounds().end {
        redis.query::<()>(&["SCRIPT", "FLUSH"]);
        load.until_exact().await;
    }
    assert!(load.since(start).iter().all(|record| !record.degraded));
    load.assert_sound(0).await;
}

#[tokio::test]
async fn out_of_memory() {
    let redis = Redis::start().await;
    let load = under_load(&on(&redis.url())).await;
    for _ in rounds() {
        load.until_exact().await;
        redis.query::<()>(&["CONFIG", "SET", "maxmemory", "1"]);
        load.until_degraded().await;
        redis.query::<()>(&["CONFIG", "SET", "maxmemory", "0"]);
        load.assert_recovers().await;
    }
    load.assert_sound(0).await;
}

#[tokio::test]
async fn demoted_to_a_replica_and_its_address_repointed() {
    let first = Redis::start().await;
    let (second, relay) = (first.start_replica().await, Relay::to(&first.addr()).await);
    let load = under_load(&on(&format!("redis://{}", relay.addr))).await;
    let (mut old, mut new) = (&first, &second);
    for _ in rounds() {
        load.until_exact().await;
        new.query::<()>(&["REPLICAOF", "NO", "ONE"]);
        old.query::<()>(&["REPLICAOF", "127.0.0.1", &new.port.to_string()]);
        load.until_degraded().await;
        relay.point_at(&new.addr());
        load.assert_recovers().await;
        (old, new) = (new, old);
    }
    load.assert_sound(rounds().end).await;
}

#[tokio::test]
async fn a_connection_goes_silent() {
    let redis = Redis::start().await;
    let relay = Relay::to(&redis.addr()).await;
    let load = under_load(&on(&format!("redis://{}", relay.addr))).await;
    for _ in rounds() {
        load.until_exact().await;
        let start = Instant::now();
        relay.silence();
        load.assert_recovers().await;
        assert!(load.since(start).iter().any(|record| record.degraded));
    }
    load.assert_sound(0).await;
}

#[tokio::test]
async fn a_foreign_value_under_one_of_our_keys_harms_no_call() {
    let redis = Redis::start().await;
    let load = under_load(&on(&redis.url()).redis(&redis)).await;
    let start = Instant::now();
    for _ in rounds() {
        for foreign in [
            &["SET", "text"][..],
            &["SET", "twelve bytes"],
            &["RPUSH", "item"],
        ] {
            load.until_exact().await;
            let key = String::from_utf8(redis.keys().remove(0)).unwrap();
            let replace = "redis.call('DEL', KEYS[1]); redis.call(ARGV[1], KEYS[1], ARGV[2])";
            redis.query::<()>(&[&["EVAL", replace, "1", &key], foreign].concat());
        }
    }
    load.until_exact().await;
    assert!(load.since(start).iter().all(|record| !record.degraded));
    load.assert_sound(3 * rounds().end).await;
}

#[tokio::test]
async fn sentinel_fails_over_on_request_and_after_a_crash() {
    let first = Redis::start().await;
    let mut replicas = vec![first.start_replica().await, first.start_replica().await];
    let sentinel = first.start_sentinel().await;
    let master = || {
        sentinel
            .query::<(String, u16)>(&["SENTINEL", "GET-MASTER-ADDR-BY-NAME", "main"])
            .1
    };
    let load = under_load(&on(&format!("redis+sentinel://{}/main", sentinel.addr()))).await;
    load.until_exact().await;

    let fail_over =
        async || Redis::query_at::<()>(&sentinel.url(), &["SENTINEL", "FAILOVER", "main"]).is_ok();
    eventually("Sentinel knows a replica", fail_over).await;
    sentinel.process.wait_for_log("+switch-master").await;
    let mut second = replicas.remove(
        replicas
            .iter()
            .position(|redis| redis.port == master())
            .unwrap(),
    );
    let scripts = |redis: &Redis| {
        redis
            .query::<String>(&["INFO", "commandstats"])
            .contains("cmdstat_evalsha")
    };
    eventually("the new master gets the calls", async || scripts(&second)).await;
    load.assert_recovers().await;

    // Sentinel has by now pointed the other replica at the new master.
    drop(first);
    tokio::time::sleep(Duration::from_secs(1)).await;
    second.process.kill();
    load.until_degraded().await;
    eventually("Sentinel names the last one", async || {
        master() == replicas[0].port
    })
    .await;
    load.assert_recovers().await;
    load.assert_sound(2).await;
}
