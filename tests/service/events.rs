//! Events in a file and on standard output. Those in Postgres are in `admin/events.rs`.

use std::fs;
use std::path::Path;

use serde_json::Value;
use tempfile::TempDir;

use crate::support::{Builder, Rategate, Redis, eventually, rategate, run};

const RULES: &str = "
rules:
  - {name: yearly, match: [route=orders, key], rate: 1000, period: 1y, algorithm: fixed_window}
  - {name: login, match: [route=login, key], rate: 2, period: 1d, lockout: 1h}
  - {name: tried, match: [route=search, key], rate: 1, period: 1d, mode: shadow}
  - {name: closed, match: [route=closed, key], rate: 0}";

fn writing_to(sink: impl AsRef<Path>) -> Builder {
    let settings = Rategate::builder()
        .rules(RULES)
        .args(["--drain-delay", "0"]);
    settings.env("RATEGATE_EVENTS", sink.as_ref())
}

/// `KIND RULE COUNT CALLER` for each event among these lines, sorted.
fn summary(lines: &str) -> Vec<String> {
    let events = lines
        .lines()
        .filter(|line| line.starts_with('{'))
        .map(|line| {
            let event: Value = serde_json::from_str(line).unwrap();
            let parts = ["kind", "rule", "count", "caller"].map(|field| event[field].to_string());
            parts.join(" ").replace('"', "")
        });
    let mut events: Vec<_> = events.collect();
    events.sort();
    events
}

fn summary_of(file: &Path) -> Vec<String> {
    summary(&fs::read_to_string(file).unwrap_or_default())
}

#[tokio::test]
async fn each_kind_goes_to_standard_output() {
    let mut server = writing_to("stdout").start().await;
    assert_eq!(server.grpc.admitted("login", "ann", 3).await, 2);
    assert_eq!(server.grpc.admitted("search", "ann", 2).await, 2);
    assert_eq!(server.grpc.admitted("closed", "a\nb", 1).await, 0);
    assert_eq!(server.grpc.admitted("orders", "ann", 1).await, 1);
    server.shut_down().await;
    assert_eq!(
        summary(&server.process.log()),
        [
            r"denied closed 1 [route=closed,key=a\\nb]",
            "locked_out login 1 [route=login,key=ann]",
            "near_limit login 1 [route=login,key=ann]",
            "shadow_denied tried 1 [route=search,key=ann]",
        ]
    );
}

#[tokio::test]
async fn callers_on_one_deny_list_have_an_event_each_and_an_added_key_is_hidden() {
    let rules = "
callers:
  - {entry: key, value: k_one, adds: [list=deny, key=k_new]}
  - {entry: key, value: k_two, adds: [list=deny]}
rules:
  - {name: deny-list, match: [list=deny], rate: 0}";
    let mut server = writing_to("stdout").rules(rules).start().await;
    for key in ["k_one", "k_two"] {
        assert!(!server.grpc.check("orders", key).await.allowed);
    }
    server.shut_down().await;
    let log = server.process.log();
    assert_eq!(summary(&log), ["denied deny-list 1 [list=deny]"; 2]);
    assert!(!log.contains("k_"), "{log}");
}

#[tokio::test]
async fn a_file_can_be_rotated_and_one_that_is_gone_drops_events() {
    let dir = TempDir::new().unwrap();
    let [file, rotated] = ["events", "events.1"].map(|name| dir.path().join(name));
    let server = writing_to(&file).start().await;
    for (written, key) in [(1, "ann"), (2, "bob")] {
        fs::rename(&file, &rotated).unwrap();
        server.grpc.check("closed", key).await;
        server
            .wait_for_metric("rategate_events_total", written)
            .await;
    }
    assert_eq!(
        summary_of(&rotated),
        ["denied closed 1 [route=closed,key=ann]"]
    );
    assert_eq!(
        summary_of(&file),
        ["denied closed 1 [route=closed,key=bob]"]
    );

    dir.close().unwrap();
    assert_eq!(server.grpc.admitted("closed", "cat", 3).await, 0);
    server.wait_for_metric("rategate_events_total", 5).await;
    let dropped = [("result", "dropped")];
    assert_eq!(
        server
            .metrics()
            .await
            .sum("rategate_events_total", &dropped),
        3.0
    );
    assert_eq!(
        server.process.log().matches("cannot write events").count(),
        1
    );
}

#[tokio::test]
async fn near_limit_comes_once_over_replicas_leases_grants_and_restarts() {
    let cluster = Redis::start_cluster(3, &[]).await;
    for lease in ["off", "10s"] {
        let dir = TempDir::new().unwrap();
        let file = dir.path().join("events");
        let settings = writing_to(&file).redis(&cluster[0]);
        let settings = settings.env("RATEGATE_REDIS_URL", Redis::cluster_url(&cluster));
        let settings = settings.args(["--lease", lease, "--admin-token", "t"]);
        let mut replicas = [settings.start().await, settings.start().await];
        for _ in 0..45 {
            for replica in &replicas {
                assert_eq!(replica.grpc.admitted("orders", lease, 10).await, 10);
            }
        }
        let leased = replicas[0]
            .metrics()
            .await
            .value("rategate_local_decisions_total");
        assert_eq!(leased > 0.0, lease != "off");

        // The grant puts the bucket back under the line, which it then crosses again.
        let mut grant = rategate(&[
            "grant", "orders", lease, "--rule", "yearly", "--amount", "500",
        ]);
        grant.args([
            "--admin-token",
            "t",
            "--admin-addr",
            &replicas[0].admin_addr,
        ]);
        assert_eq!(run(grant).await.code, 0);
        for replica in &mut replicas {
            replica.shut_down().await;
        }
        replicas[0].restart().await;
        assert!(replicas[0].grpc.charge("orders", lease, 400).await.allowed);
        replicas[0].shut_down().await;
        assert_eq!(
            summary_of(&file),
            [format!("near_limit yearly 1 [route=orders,key={lease}]")]
        );
    }
}

#[tokio::test]
async fn near_limit_waits_for_redis_to_return_and_denials_do_not() {
    let (dir, mut redis) = (TempDir::new().unwrap(), Redis::start().await);
    let file = dir.path().join("events");
    let settings = writing_to(&file).redis(&redis);
    let mut replicas = [settings.start().await, settings.start().await];
    redis.process.kill();
    for replica in &replicas {
        assert!(replica.grpc.charge("orders", "ann", 900).await.degraded);
        assert!(!replica.grpc.charge("orders", "ann", 900).await.allowed);
    }
    eventually("both denials are there", async || {
        summary_of(&file).len() == 2
    })
    .await;
    let lines = fs::read_to_string(&file).unwrap();
    assert_eq!(lines.matches(r#""degraded":true"#).count(), 2);
    assert!(!lines.contains("near_limit"));

    redis.restart().await;
    eventually("near_limit is there", async || summary_of(&file).len() == 3).await;
    for replica in &mut replicas {
        replica.wait_for_metric("rategate_redis_up", 1).await;
        replica.shut_down().await;
    }
    assert_eq!(
        summary_of(&file)[2..],
        ["near_limit yearly 1 [route=orders,key=ann]"]
    );
}

#[tokio::test]
async fn a_sink_that_cannot_work_stops_the_start() {
    let dir = TempDir::new().unwrap();
    for (sink, why) in [
        ("postgres", "needs --database-url"),
        ("postgres://ann:secret@127.0.0.1/db", "takes no URL"),
        (dir.path().to_str().unwrap(), "cannot write --events"),
    ] {
        let log = writing_to(sink).fails_to_start().await;
        assert!(log.contains(why) && !log.contains("secret"), "{log}");
    }
}
