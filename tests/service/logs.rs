//! What the service says, and what it keeps to itself.

use serde_json::Value;

use crate::support::{Postgres, Rategate, Redis, call, rategate, run};

const PASSWORD: &str = "hunter2";

#[tokio::test]
async fn the_start_says_where_things_are_and_calls_add_nothing() {
    let server = Rategate::builder().start().await;
    server.process.wait_for_log("check orders").await;
    let log = server.process.log();
    assert!(log.lines().count() <= 2, "{log}");
    for fact in [
        &server.grpc_addr,
        &server.metrics_addr,
        "no rules",
        "memory",
    ] {
        assert!(log.contains(fact), "no {fact} in {log}");
    }

    server.grpc.check("orders", "ann").await;
    server.grpc.charge("orders", "ann", 5_000).await;
    server.grpc.check("orders", "").await;
    server.grpc.send(call("", "ann")).await.unwrap_err();
    server.grpc.allows("unknown", &["user=ann"]).await;
    assert_eq!(server.process.log(), log);
}

#[tokio::test]
async fn json_logs_are_one_object_a_line() {
    let server = Rategate::builder()
        .rules("rules: []")
        .args(["--log-format", "json"])
        .start()
        .await;
    server.write_rules("rules: [{name: \"two\\nlines\", match: [key], rate: 1}]");
    server.process.wait_for_log("rules reloaded").await;
    let log = server.process.log();
    assert!(log.contains("ERROR"), "{log}");
    for line in log.lines() {
        let event: Value = serde_json::from_str(line).unwrap();
        assert!(
            event["level"].is_string() && event["timestamp"].is_string(),
            "{line}"
        );
    }
}

#[tokio::test]
async fn no_password_and_no_callers_key_shows_even_in_an_outage() {
    let mut redis = Redis::start_with(&["--requirepass", PASSWORD]).await;
    let mut postgres = Postgres::start().await;
    let server = Rategate::builder()
        .args([
            "--redis-url",
            &format!("redis://:{PASSWORD}@{}", redis.addr()),
        ])
        .args([
            "--database-url",
            &postgres.url().replace('@', &format!(":{PASSWORD}@")),
        ])
        .start()
        .await;
    server.grpc.check("orders", "sk-live-1").await;
    redis.process.kill();
    postgres.kill();
    assert!(server.grpc.check("orders", "sk-live-1").await.degraded);
    server.process.wait_for_log("Redis failed").await;
    server.process.wait_for_log("cannot read rules").await;

    let said = server.process.log() + &server.metrics().await.text;
    assert!(said.contains(&redis.addr()), "{said}");
    assert!(
        !said.contains(PASSWORD) && !said.contains("sk-live"),
        "{said}"
    );
}

#[tokio::test]
async fn no_password_shows_in_an_error_or_in_the_help() {
    for (variable, url) in [
        ("RATEGATE_REDIS_URL", "redis://:hunter2@127.0.0.1:port"),
        ("RATEGATE_REDIS_URL", "rdis://:hunter2@127.0.0.1"),
        (
            "RATEGATE_REDIS_URL",
            "redis+cluster://:hunter2@127.0.0.1:port,127.0.0.1:port",
        ),
        (
            "RATEGATE_DATABASE_URL",
            "postgres://me:hunter2@127.0.0.1:port/db",
        ),
        ("RATEGATE_DATABASE_URL", "host=127.0.0.1 password=hunter2"),
    ] {
        let log = Rategate::builder()
            .env(variable, url)
            .fails_to_start()
            .await;
        assert!(log.contains("-url") && !log.contains(PASSWORD), "{log}");

        let mut help = rategate(&["serve", "--help"]);
        help.env(variable, url);
        let help = run(help).await.stdout;
        assert!(
            help.contains(variable) && !help.contains(PASSWORD),
            "{help}"
        );
    }
}
