//! Restores, replication, poolers and roles with few rights.

use super::*;
use crate::support::{Signal, must_succeed};

const AS_REPLICA: &str = "SET session_replication_role = replica";

/// Waits until a refresh has failed since this was called.
async fn assert_outage(server: &Rategate) {
    let errors = async || {
        server
            .metrics()
            .await
            .value("rategate_rules_refresh_errors_total")
    };
    let before = errors().await;
    eventually("refreshes fail", async || {
        assert_eq!(limit(server, "ann").await, PRO);
        errors().await >= before + 3.0
    })
    .await;
}

#[tokio::test]
async fn a_restore_or_a_schema_made_anew_leaves_the_callers_serving() {
    let postgres = migrated(&[]).await;
    postgres.execute(&insert("ann", "pro")).await;
    let server = on(&postgres.url(), "100ms").start().await;
    let client = |program, args: &str| must_succeed(postgres.client(program).args(args.split(' ')));
    let restore = |how| {
        client(
            "pg_restore",
            &format!("{how} --exit-on-error -d postgres dump"),
        )
    };
    client("pg_dump", "-Fc -f dump");

    postgres.execute("DROP SCHEMA rategate CASCADE").await;
    for step in ["--section=pre-data", "--section=data"] {
        restore(step);
        assert_outage(&server).await;
    }
    restore("--section=post-data");
    for how in ["--clean --jobs=2", "--clean --single-transaction"] {
        postgres
            .execute("UPDATE rategate.callers SET adds = '{plan=gold}'")
            .await;
        wait_for(&server, "ann", GOLD).await;
        restore(how);
        wait_for(&server, "ann", PRO).await;
    }

    postgres.execute("DROP SCHEMA rategate CASCADE").await;
    run(rategate(&["migrate", "--database-url", &postgres.url()])).await;
    assert_outage(&server).await;
    assert!(!server.process.log().contains("count=0"));
    postgres.execute(&insert("bob", "pro")).await;
    wait_for(&server, "ann", UNKNOWN).await;
}

#[tokio::test]
async fn writes_that_skip_ordinary_triggers_are_live() {
    let postgres = Postgres::start().await;
    let server = on(&postgres.url(), "100ms").start().await;
    assert_changes_reach(&server, &postgres, AS_REPLICA).await;
    for switch in ["DISABLE", "ENABLE"] {
        postgres
            .execute(&format!(
                "ALTER TABLE rategate.callers {switch} TRIGGER ALL"
            ))
            .await;
        assert_changes_reach(&server, &postgres, AS_REPLICA).await;
    }

    let status = cli(&server, "status").await;
    let cure = &status[status.find("ALTER TABLE").unwrap()..];
    let (cure, _list_of_replicas) = cure.split_once(" REPLICA VERSION").unwrap();
    let unseen = format!(
        "ALTER TABLE rategate.callers DISABLE TRIGGER ALL; {}; {cure}",
        insert("ann", "pro")
    );
    postgres.execute(cure).await;
    eventually("it is mended", async || {
        !cli(&server, "status").await.contains("ALTER")
    })
    .await;
    postgres.execute(&unseen).await;
    wait_for(&server, "ann", PRO).await;
}

#[tokio::test]
async fn writes_by_logical_replication_are_live() {
    for tables in [
        "TABLE rategate.callers",
        "TABLE rategate.callers, rategate.caller_changes",
    ] {
        let (publisher, subscriber) =
            tokio::join!(migrated(&["wal_level=logical"]), Postgres::start());
        let server = on(&subscriber.url(), "100ms").start().await;
        publisher
            .execute(&format!(
                "{}; CREATE PUBLICATION p FOR {tables}",
                insert("old", "pro")
            ))
            .await;
        subscriber
            .execute(&format!(
                "CREATE SUBSCRIPTION s CONNECTION '{}' PUBLICATION p",
                publisher.url()
            ))
            .await;
        wait_for(&server, "old", PRO).await;
        publisher.execute("DELETE FROM rategate.callers").await;
        assert_changes_reach(&server, &publisher, "").await;
    }
}

#[tokio::test]
async fn a_standby_follows_commits_that_are_out_of_order() {
    let (primary, mut standby) = tokio::join!(migrated(&[]), Postgres::start());
    standby.process.stop(Signal::SIGINT);
    for file in std::fs::read_dir(standby.dir.path()).unwrap() {
        let path = file.unwrap().path();
        std::fs::remove_file(&path)
            .or_else(|_| std::fs::remove_dir_all(&path))
            .unwrap();
    }
    must_succeed(
        primary
            .client("pg_basebackup")
            .args(["-R", "-N", "-c", "fast", "-D"])
            .arg(standby.dir.path()),
    );
    standby.restart().await;
    let server = on(&standby.url(), "100ms").start().await;
    assert_changes_reach(&server, &primary, "").await;

    let mut slow = primary.connect().await;
    let begin = sqlx::AssertSqlSafe(format!("BEGIN; {}", insert("first", "pro")));
    sqlx::raw_sql(begin).execute(&mut slow).await.unwrap();
    primary.execute(&insert("last", "pro")).await;
    wait_for(&server, "last", PRO).await;
    sqlx::raw_sql("COMMIT").execute(&mut slow).await.unwrap();
    wait_for(&server, "first", PRO).await;
}

#[tokio::test]
async fn through_pgbouncer_the_timer_catches_what_notify_misses() {
    let postgres = Postgres::start().await;
    let (_pgbouncer, url) = postgres.behind_pgbouncer().await;
    let server = on(&url, "100ms").start().await;
    assert_changes_reach(&server, &postgres, "").await;
    assert_eq!(
        server
            .metrics()
            .await
            .value("rategate_rules_refresh_errors_total"),
        0.0
    );
}

#[tokio::test]
async fn a_role_with_rights_on_the_older_tables_serves_and_is_told_what_to_grant() {
    let postgres = migrated(&[]).await;
    let role = "CREATE ROLE reader LOGIN; ALTER ROLE reader SET default_transaction_read_only = on; \
        GRANT USAGE ON SCHEMA rategate TO reader; GRANT SELECT ON rategate.rules, rategate.state, \
        rategate.changes, rategate.revisions, rategate.migrations TO reader";
    postgres
        .execute(&format!("{role}; {}", insert("ann", "pro")))
        .await;
    let server = on(&postgres.url().replace("postgres@", "reader@"), "100ms")
        .start()
        .await;
    assert_eq!(limit(&server, "ann").await, UNKNOWN);
    let grant = "GRANT SELECT ON rategate.callers, rategate.caller_changes";
    assert!(cli(&server, "status").await.contains(grant));
    assert_eq!(
        server
            .metrics()
            .await
            .value("rategate_rules_refresh_errors_total"),
        0.0
    );

    postgres.execute(&format!("{grant} TO reader")).await;
    wait_for(&server, "ann", PRO).await;
    assert!(!cli(&server, "status").await.contains(grant));
    postgres
        .execute("REVOKE SELECT ON rategate.callers FROM reader")
        .await;
    assert_outage(&server).await;
}
