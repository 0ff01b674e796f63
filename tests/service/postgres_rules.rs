//! Rules edited with plain SQL.

use crate::support::{Postgres, Rategate, Redis};

const INSERT: &str = "INSERT INTO rategate.rules (name, match, rate, period, burst)
                      VALUES ('orders', '{route=orders,key}', 1, '1 day', 100)";

async fn assert_edits_reach(replicas: &[Rategate], postgres: &Postgres) {
    for (edit, rule, limit) in [
        (INSERT, "orders", 100),
        ("UPDATE rategate.rules SET burst = 7", "orders", 7),
        ("DELETE FROM rategate.rules", "", 0),
        (INSERT, "orders", 100),
        ("TRUNCATE rategate.rules", "", 0),
    ] {
        postgres.execute(edit).await;
        for replica in replicas {
            replica.grpc.wait_for_rule("orders", rule, limit).await;
        }
    }
}

async fn two_replicas(postgres: &Postgres, refresh_interval: &str) -> [Rategate; 2] {
    let settings = Rategate::builder().postgres(postgres).args([
        "--default-limit",
        "off",
        "--refresh-interval",
        refresh_interval,
    ]);
    tokio::join!(settings.start(), settings.start()).into()
}

#[tokio::test]
async fn edits_reach_every_replica_by_notify() {
    let postgres = Postgres::start().await;
    let replicas = two_replicas(&postgres, "1h").await;
    assert_edits_reach(&replicas, &postgres).await;
}

#[tokio::test]
async fn edits_reach_every_replica_by_the_timer_when_notify_does_not_arrive() {
    let postgres = Postgres::start().await;
    let replicas = two_replicas(&postgres, "100ms").await;
    let notify_nobody = "
        DO $$ DECLARE source text; BEGIN
            SELECT pg_get_functiondef(oid) INTO STRICT source FROM pg_proc
            WHERE prosrc LIKE '%NOTIFY rategate_rules%';
            EXECUTE replace(source, 'NOTIFY rategate_rules', 'NOTIFY nobody');
        END $$";
    postgres.execute(notify_nobody).await;
    assert_edits_reach(&replicas, &postgres).await;
}

#[tokio::test]
async fn an_edit_keeps_what_was_used() {
    let (postgres, redis) = tokio::join!(Postgres::start(), Redis::start());
    let server = Rategate::builder()
        .postgres(&postgres)
        .redis(&redis)
        .start()
        .await;
    postgres.execute(INSERT).await;
    server.grpc.wait_for_rule("orders", "orders", 100).await;
    server.grpc.charge("orders", "ann", 4).await;
    server.grpc.charge("orders", "bob", 60).await;
    for (burst, ann, bob) in [(150, 146, 90), (10, 6, 0)] {
        postgres
            .execute(&format!("UPDATE rategate.rules SET burst = {burst}"))
            .await;
        server.grpc.wait_for_rule("orders", "orders", burst).await;
        assert_eq!(server.grpc.look("orders", "ann").await.remaining, ann);
        assert_eq!(server.grpc.look("orders", "bob").await.remaining, bob);
    }
}

#[tokio::test]
async fn the_table_refuses_a_bad_row_and_names_the_cause() {
    let postgres = Postgres::start().await;
    let _migrated = Rategate::builder().postgres(&postgres).start().await;
    postgres.execute(INSERT).await;
    for (change, cause) in [
        ("rate = -1", "rate_must_be"),
        ("rate = 1000000000001", "rate_must_be"),
        ("rate = NULL", "rate_is_required"),
        ("burst = -1", "burst_must_be"),
        ("burst = 4000", "refill_within_ten_years"),
        ("cost = -1", "cost_must_be"),
        ("period = '0'", "period_must_be"),
        ("period = '2 years', burst = 1", "period_must_be"),
        ("name = 'a \"b\"'", "name_must_be"),
        ("domain = ''", "domain_must_be"),
        ("match = '{key,NULL}'", "match_must_be"),
        ("mode = 'maybe'", "mode_must_be"),
        ("algorithm = 'leaky'", "algorithm_must_be"),
        ("on_failure = 'retry'", "on_failure_must_be"),
        ("unit = 'two words'", "unit_must_be"),
        ("lockout = '1 year'", "lockout_must_be"),
        ("lease = 'on'", "lease_must_be"),
        ("lease = '1'", "lease_must_be"),
        ("lease = '2 minutes'", "lease_must_be"),
        ("overrides = name", "override_itself"),
        ("unlimited = true", "unlimited_rule_cannot"),
    ] {
        let update = format!("UPDATE rategate.rules SET {change}");
        let error = postgres
            .try_execute(&update)
            .await
            .expect_err(change)
            .to_string();
        assert!(error.contains(cause), "{change}: {error}");
    }
}

#[tokio::test]
async fn an_invalid_rule_is_reported_while_its_last_good_version_and_other_edits_apply() {
    let postgres = Postgres::start().await;
    let settings = Rategate::builder()
        .postgres(&postgres)
        .args(["--default-limit", "off"]);
    let server = settings.start().await;
    postgres.execute(INSERT).await;
    server.grpc.wait_for_rule("orders", "orders", 100).await;

    postgres
        .execute(
            "UPDATE rategate.rules SET match = '{route~(orders,key}', burst = 5;
             INSERT INTO rategate.rules (name, match, rate) VALUES ('search', '{route=search}', 9)",
        )
        .await;
    server.grpc.wait_for_rule("search", "search", 9).await;
    assert_eq!(server.grpc.look("orders", "ann").await.limit, 100);
    assert_eq!(server.metrics().await.value("rategate_rules_rejected"), 1.0);
    let log = server.process.log();
    let report = log
        .lines()
        .find(|line| line.contains("rule rejected"))
        .unwrap();
    assert!(
        report.contains("orders") && report.contains("route~(orders"),
        "{report}"
    );

    // A new replica finds that version in the history.
    let newcomer = settings.start().await;
    assert_eq!(newcomer.grpc.look("search", "ann").await.limit, 9);
    assert_eq!(newcomer.grpc.look("orders", "ann").await.limit, 100);

    postgres
        .execute("UPDATE rategate.rules SET match = '{route=orders}' WHERE name = 'orders'")
        .await;
    server.grpc.wait_for_rule("orders", "orders", 5).await;
    assert_eq!(server.metrics().await.value("rategate_rules_rejected"), 0.0);
}

#[tokio::test]
async fn postgres_rules_apply_beside_a_files_and_cannot_take_their_names() {
    let postgres = Postgres::start().await;
    let file = "rules: [{name: search, match: [route=search], rate: 9}]";
    let server = Rategate::builder()
        .rules(file)
        .postgres(&postgres)
        .start()
        .await;
    postgres.execute(INSERT).await;
    server.grpc.wait_for_rule("orders", "orders", 100).await;

    postgres
        .execute(
            "INSERT INTO rategate.rules (name, match, rate) VALUES ('search', '{route=search}', 1)",
        )
        .await;
    server.wait_for_metric("rategate_rules_rejected", 1).await;
    assert_eq!(server.grpc.look("search", "ann").await.limit, 9);
}

#[tokio::test]
async fn a_files_override_that_postgres_has_made_invalid_does_not_stop_the_start() {
    let postgres = Postgres::start().await;
    let file = "rules:
        - {name: ann, overrides: orders, match: [key=ann], rate: 1, burst: 2}
        - {name: search, match: [route=search], rate: 9}";
    let settings = Rategate::builder().rules(file).postgres(&postgres);
    let window = "INSERT INTO rategate.rules (name, match, rate, algorithm)
                  VALUES ('orders', '{route=orders}', 5, 'fixed_window')";
    for edit in ["", window, "DELETE FROM rategate.rules"] {
        postgres.execute(edit).await;
        let server = settings.start().await;
        assert_eq!(server.grpc.look("search", "ann").await.limit, 9);
        server.wait_for_metric("rategate_rules_rejected", 1).await;
    }

    // What is wrong whatever Postgres holds still stops it.
    let settings = settings.rules(&file.replace("key=ann", "key~(ann"));
    assert!(settings.fails_to_start().await.contains("key~(ann"));
    let alone = Rategate::builder().rules(file).fails_to_start().await;
    assert!(alone.contains("it overrides \"orders\""), "{alone}");
}
