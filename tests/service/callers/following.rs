//! Changes to the table, and the log by which replicas follow them.

use sqlx::{AssertSqlSafe, PgConnection, query_scalar, raw_sql};

use super::*;

async fn execute(connection: &mut PgConnection, sql: &str) {
    raw_sql(AssertSqlSafe(sql))
        .execute(connection)
        .await
        .unwrap();
}

fn full_reads(server: &Rategate) -> usize {
    server.process.log().matches("callers loaded").count()
}

fn set_plan(plan: &str, condition: &str) -> String {
    format!("UPDATE rategate.callers SET adds = '{{plan={plan}}}' WHERE {condition}")
}

#[tokio::test]
async fn a_change_is_live_by_notify_with_no_other_row_read_and_no_rule_compiled() {
    let postgres = Postgres::start().await;
    let server = on(&postgres.url(), "1h").start().await;
    assert_changes_reach(&server, &postgres, "").await;
    // For the TRUNCATE.
    assert_eq!(full_reads(&server), 1);
    assert!(!server.process.log().contains("rules reloaded"));
}

#[tokio::test]
async fn writers_do_not_wait_for_each_other_and_may_commit_in_any_order() {
    let postgres = Postgres::start().await;
    let server = on(&postgres.url(), "1h").start().await;
    postgres.execute("CREATE ROLE app; GRANT USAGE ON SCHEMA rategate TO app; GRANT INSERT ON rategate.callers TO app").await;
    let mut writers = Vec::new();
    for key in ["first", "undone", "last"] {
        let mut writer = postgres.connect().await;
        let begin = "SET ROLE app; SET lock_timeout = '1s'; BEGIN ISOLATION LEVEL SERIALIZABLE";
        execute(&mut writer, begin).await;
        execute(&mut writer, &insert(key, "pro")).await;
        writers.push(writer);
    }
    execute(&mut writers[2], "COMMIT").await;
    wait_for(&server, "last", PRO).await;
    execute(&mut writers[1], "ROLLBACK").await;
    execute(&mut writers[0], "COMMIT").await;
    wait_for(&server, "first", PRO).await;
    assert_eq!(
        (limit(&server, "undone").await, full_reads(&server)),
        (UNKNOWN, 0)
    );
}

#[tokio::test]
async fn a_change_made_while_the_connection_was_down_is_caught() {
    let postgres = Postgres::start().await;
    let server = on(&postgres.url(), "1h").start().await;
    server.process.freeze();
    postgres.execute("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = 'rategate'").await;
    postgres.execute(&insert("ann", "pro")).await;
    server.process.thaw();
    wait_for(&server, "ann", PRO).await;
}

#[tokio::test]
async fn the_log_is_bounded_holds_no_key_and_a_replica_that_fell_behind_it_reads_all() {
    let postgres = Postgres::start().await;
    let (current, behind) = (on(&postgres.url(), "1h"), on(&postgres.url(), "1h"));
    let (current, behind) = (current.start().await, behind.start().await);
    behind.process.freeze();
    postgres.execute(&insert("k_live_secret", "gold")).await;
    postgres.execute(&insert_many(9000, "pro")).await;
    for round in 0..13 {
        let (plan, wanted) = [("gold", GOLD), ("pro", PRO)][round % 2];
        postgres
            .execute(&set_plan(plan, "value <> 'k_live_secret'"))
            .await;
        wait_for(&current, "k1", wanted).await;
    }
    let log = "SELECT count(*) < 102000 AND NOT bool_or(c::text LIKE '%k_live%' OR \
        digest IS NOT DISTINCT FROM sha256('k_live_secret')) FROM rategate.caller_changes AS c";
    assert!(
        query_scalar::<_, bool>(log)
            .fetch_one(&mut postgres.connect().await)
            .await
            .unwrap()
    );
    behind.process.thaw();
    wait_for(&behind, "k_live_secret", GOLD).await;
    assert_eq!((full_reads(&current), full_reads(&behind)), (0, 1));
}

#[tokio::test]
async fn no_bulk_change_leaves_a_replica_without_callers_or_holds_up_its_rules() {
    let postgres = migrated(&[]).await;
    postgres.execute(&insert_many(12_000, "pro")).await;
    let settings = on(&postgres.url(), "100ms");
    let server = settings.start().await;
    assert_eq!(limit(&server, "k12000").await, PRO);
    let always_known_until = async |wanted| {
        let reached = async || {
            let limit = limit(&server, "k12000").await;
            assert_ne!(limit, UNKNOWN);
            limit == wanted
        };
        eventually("the change is live", reached).await;
    };
    postgres.execute(&set_plan("gold", "true")).await;
    always_known_until(GOLD).await;

    let mut writer = postgres.connect().await;
    execute(&mut writer, "BEGIN; TRUNCATE rategate.callers").await;
    let mut late = settings.spawn();
    postgres
        .execute("INSERT INTO rategate.rules (name, match, rate) VALUES ('new', '{route=new}', 7)")
        .await;
    server.grpc.wait_for_rule("new", "new", 7).await;
    late.process.wait_for_log("cannot read callers").await;
    assert_eq!(
        (late.probe("/readyz").await, limit(&server, "k1").await),
        (Some(503), GOLD)
    );
    execute(&mut writer, &(insert_many(12_000, "pro") + "; COMMIT")).await;
    always_known_until(PRO).await;
    late.wait_until_ready().await;
    assert_eq!(limit(&late, "k1").await, PRO);

    // Many small statements are a bulk change too.
    let each = set_plan(
        "gold",
        "(domain, entry, value) = ('default', 'key', 'k' || n)",
    );
    postgres
        .execute(&format!(
            "DO $$ BEGIN FOR n IN 1..12000 LOOP {each}; END LOOP; END $$"
        ))
        .await;
    always_known_until(GOLD).await;
}

#[tokio::test]
async fn an_invalid_row_is_reported_by_its_digest_and_holds_up_no_other() {
    let postgres = Postgres::start().await;
    let server = on(&postgres.url(), "1h").start().await;
    postgres
        .execute(
            &[
                insert("k_live_secret", "pro,plan=gold"),
                insert("ann", "pro"),
            ]
            .join(";"),
        )
        .await;
    wait_for(&server, "ann", PRO).await;
    server
        .process
        .wait_for_log("same key as an earlier one")
        .await;
    let start = "SELECT left(encode(rategate.caller_digest('k_live_secret'), 'hex'), 8)";
    let start: String = query_scalar(start)
        .fetch_one(&mut postgres.connect().await)
        .await
        .unwrap();
    for said in [cli(&server, "status").await, server.process.log()] {
        assert!(said.contains(&start) && !said.contains("k_live"), "{said}");
    }
    server.wait_for_metric("rategate_callers_rejected", 1).await;
    postgres.execute(&set_plan("gold", "true")).await;
    server.wait_for_metric("rategate_callers_loaded", 2).await;
    server.wait_for_metric("rategate_callers_rejected", 0).await;
    assert!(cli(&server, "status").await.contains("Callers 2 callers"));
}

#[tokio::test]
async fn a_row_ends_at_its_time_with_no_refresh() {
    let postgres = Postgres::start().await;
    let server = on(&postgres.url(), "1h").start().await;
    let rows = "INSERT INTO rategate.callers (entry, value, adds, expires_at) VALUES \
        ('key', 'ann', '{plan=pro}', now() + '1s'), ('key', 'bob', '{plan=pro}', now() + '1h')";
    postgres.execute(rows).await;
    wait_for(&server, "bob", PRO).await;
    wait_for(&server, "ann", UNKNOWN).await;
    assert_eq!(limit(&server, "bob").await, PRO);
}
