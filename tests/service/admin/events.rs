//! Events in Postgres, and the search for them.

use jiff::Timestamp;
use prost::Message;
use reqwest::Method;
use serde_json::{Value, json};
use tonic::client::Grpc;
use tonic_prost::ProstCodec;

use super::{NASTY, Site, assert_has, cli, with_admin};
use crate::support::{Builder, Postgres, eventually, rategate, run};

const RULES: &str = "
callers:
  - {entry: key, value: k_live_123, adds: [customer=42, plan=pro]}
  - {entry: key, value: k_live_456, adds: [customer=42, plan=pro]}
  - {entry: address, value: 10.0.0.0/8, adds: [list=deny]}
rules:
  - {name: orders, match: [route=orders, key], rate: 5, period: 1d}
  - {name: reports, match: [route=reports, customer], rate: 1, period: 1d}
  - {name: everyone, match: [route=search], rate: 1, period: 1d}
  - {name: deny-list, match: [list=deny], per: [address], rate: 0}
  - {name: users, match: [user], rate: 0}";
const WRITTEN: &str = "rategate_events_total";
const SINK_ERRORS: &str = "rategate_event_sink_errors_total";

fn recording() -> Builder {
    with_admin()
        .rules(RULES)
        .args(["--events", "postgres", "--drain-delay", "0"])
}

/// The whole table as text.
async fn stored(postgres: &Postgres) -> String {
    let select = "SELECT coalesce(string_agg(e::text, E'\\n'), '') FROM rategate.events e";
    let mut connection = postgres.connect().await;
    sqlx::query_scalar(select)
        .fetch_one(&mut connection)
        .await
        .unwrap()
}

impl Site {
    /// Stops the replica, which writes all its events, and starts it again.
    async fn flush(&mut self) {
        self.server.shut_down().await;
        self.server.restart().await;
    }

    async fn delete_rules(&self) {
        self.server.write_rules("rules: []");
        self.server
            .wait_for_metric("rategate_rules_loaded", 0)
            .await;
    }

    /// How many denials a search finds.
    async fn denials(&self, search: &str) -> u64 {
        let found = self.json(format!("events {search}").trim()).await;
        let events = found["events"].as_array().unwrap().iter();
        let denials = events.filter(|event| event["kind"] == "denied");
        denials.map(|event| event["count"].as_u64().unwrap()).sum()
    }
}

#[tokio::test]
async fn why_a_customer_was_limited_has_an_answer_after_a_restart() {
    let mut site = Site::start(recording()).await;
    let before = Timestamp::now();
    assert_eq!(site.server.grpc.admitted("orders", "ann", 105).await, 5);
    assert_eq!(site.server.grpc.admitted("orders", "bob", 6).await, 5);
    // They share a bucket, whose event keeps the entries of its first call.
    assert_eq!(site.server.grpc.admitted("search", "cat", 2).await, 1);
    assert!(!site.server.grpc.check("search", "dan").await.allowed);
    site.flush().await;

    assert_eq!(site.denials("orders ann").await, 100);
    assert_eq!(
        site.denials(&format!("key=ann --since {before}")).await,
        100
    );
    assert_eq!(site.denials("search dan").await, 2);
    assert_eq!(site.denials("--since 1h").await, 103);
    for nothing in [
        "orders eve",
        "orders ann --until 1h",
        "orders ann --domain other",
    ] {
        assert_has(
            &site.cli(&format!("events {nothing}")).await,
            &["No such events"],
        );
    }
    assert_has(
        &site.cli("events orders bob").await,
        &[
            "FROM FOR KIND COUNT RULE USED CALLER",
            "UTC 0s denied 1 orders 5 of 5 route=orders key=bob",
            "UTC 0s near_limit 1 orders 5 of 5 route=orders key=bob",
        ],
    );
    assert_eq!(site.json("events --limit 1").await["more"], true);

    // The rule has gone since, and the time is given as people write it.
    site.delete_rules().await;
    let moved = "UPDATE rategate.events SET first_at = '2027-01-07 14:02:30Z', last_at = '2027-01-07 14:03:30Z'";
    site.postgres.execute(moved).await;
    for (time, count) in [
        ("14:03", 100),
        ("15:03+01:00", 100),
        ("14:04", 0),
        ("14:02", 0),
    ] {
        let search = format!("orders ann --since 2027-01-07T{time} --until 2027-01-07T{time}");
        assert_eq!(site.denials(&search).await, count, "{time}");
    }
    for (bad, why) in [
        ("--since yesterday", "how long ago"),
        ("--since 1h --until 2h", "before"),
        ("--limit 10001", "from 1 to 10000"),
    ] {
        let output = site.try_cli(&format!("events {bad}")).await;
        assert!(
            output.code == 2 && output.stderr.contains(why),
            "{output:?}"
        );
    }
}

#[tokio::test]
async fn an_api_key_is_not_recorded_and_still_finds_its_events() {
    let mut site = Site::start(recording()).await;
    let grpc = &site.server.grpc;
    assert_eq!(grpc.admitted("orders", "k_live_123", 7).await, 5);
    assert_eq!(grpc.admitted("reports", "k_live_456", 2).await, 1);
    assert!(!grpc.allows("default", &["address=10.1.2.3"]).await);
    site.flush().await;

    let table = stored(&site.postgres).await;
    assert_has(&table, &["customer=42", "key=(hidden)", "address=10.1.2.3"]);
    assert!(!table.contains("k_live"), "{table}");
    assert_eq!(site.denials("orders k_live_123").await, 2);
    assert_eq!(site.denials("customer=42").await, 3);
    assert_eq!(site.denials("reports k_live_123").await, 1);

    site.delete_rules().await;
    assert_eq!(site.denials("key=k_live_123").await, 2);
}

/// Envoy's request and its parts, with a value that need not be UTF-8.
#[derive(Message)]
struct Nested {
    #[prost(bytes = "vec", tag = "1")]
    first: Vec<u8>,
    #[prost(bytes = "vec", tag = "2")]
    second: Vec<u8>,
}

#[tokio::test]
async fn a_callers_text_stays_text_and_is_found() {
    let mut site = Site::start(recording()).await;
    let huge = "x".repeat(100_000);
    let texts = [
        "a\0b",
        "two\nlines",
        NASTY,
        &format!("{huge}1"),
        &format!("{huge}2"),
    ];
    for value in texts
        .map(str::as_bytes)
        .into_iter()
        .chain([&b"\xff\xfe"[..]])
    {
        let pair = |first: Vec<u8>, second: Vec<u8>| Nested { first, second };
        let entry = pair("user".into(), value.into()).encode_to_vec();
        let request = pair("default".into(), pair(entry, Vec::new()).encode_to_vec());
        let mut client = Grpc::new(site.server.grpc.0.clone());
        client.ready().await.unwrap();
        let path = "/envoy.service.ratelimit.v3.RateLimitService/ShouldRateLimit";
        let codec = ProstCodec::<_, ()>::default();
        let sent = client.unary(tonic::Request::new(request), path.parse().unwrap(), codec);
        sent.await.unwrap();
    }
    site.flush().await;

    for text in texts.into_iter().chain([r"\xff\xfe", r"a\0b"]) {
        let search = json!({"call": {"entries": [format!("user={text}")]}});
        let (_, found) = site.api(Method::POST, "events", search).await;
        assert_eq!(found["events"].as_array().map(Vec::len), Some(1), "{found}");
        assert!(found.to_string().len() < 2_000);
    }
    let shown = site.cli("events").await;
    assert_eq!(shown.lines().count(), 7, "{shown}");
    assert_has(&shown, &[r"user=two\nlines", r"\u{1b}[2J", "blocked", "x…"]);
    let (status, found) = site
        .api(Method::POST, "events", json!({"call": {"domain": "\0"}}))
        .await;
    assert_eq!((status, &found["events"]), (200, &Value::Array(Vec::new())));
}

#[tokio::test]
async fn calls_go_on_while_postgres_is_frozen_or_away_and_their_events_follow() {
    let mut site = Site::start(recording()).await;
    site.postgres.freeze();
    assert_eq!(site.server.grpc.admitted("orders", "ann", 8).await, 5);
    site.postgres.kill();
    let has_failed = async || site.server.metrics().await.value(SINK_ERRORS) > 0.0;
    eventually("a write fails", has_failed).await;
    assert_eq!(site.server.grpc.admitted("orders", "ann", 10).await, 0);
    site.postgres.restart().await;
    site.server.wait_for_metric(WRITTEN, 14).await;
    assert_eq!(site.denials("orders ann").await, 13);

    site.postgres.freeze();
    assert!(!site.server.grpc.check("orders", "ann").await.allowed);
    site.server.shut_down().await;
    assert_has(
        &site.server.process.log(),
        &["the last events were not written"],
    );
}

#[tokio::test]
async fn old_events_are_deleted_through_pgbouncer() {
    let postgres = Postgres::start().await;
    let (_bouncer, url) = postgres.behind_pgbouncer().await;
    let settings = recording().args(["--database-url", &url, "--events-retention", "3s"]);
    let server = settings.start().await;
    // More than one transaction deletes, and one that must stay.
    let fill = "INSERT INTO rategate.events SELECT n, 'denied', at, at, 1, 'd', 'r', NULL, '{}', '{}', \
        NULL, NULL, NULL, false, 'h', '{}' FROM generate_series(0, 12000) n, \
        LATERAL (SELECT now() + interval '1 hour' - n * interval '1 day') AS t (at)";
    postgres.execute(fill).await;
    assert_eq!(server.grpc.admitted("orders", "ann", 6).await, 5);
    let finds = async || {
        cli(&server, &["events", "orders", "ann"])
            .await
            .stdout
            .contains("denied")
    };
    eventually("the denial is found", finds).await;
    eventually("one is left", async || {
        stored(&postgres).await.lines().count() == 1
    })
    .await;
    assert_has(&stored(&postgres).await, &["(0,denied"]);
    assert_eq!(server.metrics().await.value(SINK_ERRORS), 0.0);
}

#[tokio::test]
async fn a_read_only_role_needs_only_the_grant_that_the_manual_gives() {
    let postgres = Postgres::start().await;
    assert_eq!(
        run(rategate(&["migrate", "--database-url", &postgres.url()]))
            .await
            .code,
        0
    );
    let role = "CREATE ROLE reader LOGIN; GRANT USAGE ON SCHEMA rategate TO reader; \
        GRANT SELECT ON ALL TABLES IN SCHEMA rategate TO reader";
    postgres.execute(role).await;
    let url = postgres.url().replace("//postgres@", "//reader@");

    let without = with_admin()
        .rules(RULES)
        .args(["--database-url", &url])
        .start()
        .await;
    assert_eq!(without.grpc.admitted("orders", "ann", 6).await, 5);
    let with = recording().args(["--database-url", &url, "--events-retention", "1s"]);
    let with = with.start().await;
    assert_eq!(with.grpc.admitted("orders", "bob", 6).await, 5);
    with.process
        .wait_for_log("permission denied for table events")
        .await;
    with.process.wait_for_log("cannot delete old events").await;
    let page = crate::manual::page("events.md");
    let grant = crate::manual::code_blocks(&page, "sql\n").find(|sql| sql.contains("GRANT"));
    postgres.execute(grant.unwrap()).await;
    with.wait_for_metric(WRITTEN, 2).await;
    with.process
        .wait_for_log("can delete old events again")
        .await;

    assert!(!without.process.log().contains("WARN"));
    assert!(!without.metrics().await.text.contains("rategate_event"));
    assert_has(
        &cli(&without, &["events", "orders", "ann"]).await.stdout,
        &["No such events"],
    );
}
