//! A database that 0.1.0 wrote, as `pg_dump --inserts` gave it, beside what 0.1.0 printed for
//! `rules export` and `rules history --json`.

use std::fs;

use serde_json::Value;

use crate::support::{Postgres, Rategate, rategate, repo_path, run};

fn fixture(name: &str) -> String {
    fs::read_to_string(repo_path("tests/fixtures/0.1.0").join(name)).unwrap()
}

#[tokio::test]
async fn rules_and_history_are_migrated_whole() {
    let postgres = Postgres::start().await;
    postgres.execute(&fixture("postgres.sql")).await;
    let server = Rategate::builder().postgres(&postgres).start().await;
    let url = postgres.url();
    let rules = async |args: &[&str]| {
        let args = [&["rules"], args, &["--database-url", &url]].concat();
        let output = run(rategate(&args)).await;
        assert_eq!(output.code, 0, "{output:?}");
        output.stdout
    };

    // Of the nine rules, one is off.
    server.wait_for_metric("rategate_rules_loaded", 8).await;
    assert_eq!(server.metrics().await.value("rategate_rules_rejected"), 0.0);
    for (route, key, rule, limit) in [
        ("orders", "ann", "orders", 20),
        ("orders", "acme", "orders-acme", 500),
        ("reports", "ann", "monthly", 1000),
        ("exports", "ann", "exports", 7),
    ] {
        let answer = server.grpc.look(route, key).await;
        assert_eq!((&*answer.rule, answer.limit), (rule, limit));
    }
    assert!(!server.grpc.check("/wp-admin", "ann").await.allowed);

    assert_eq!(rules(&["export"]).await, fixture("postgres-export.yaml"));
    let json = |text: String| serde_json::from_str::<Value>(&text).unwrap();
    let mut history = json(fixture("postgres-history.json"));
    history["adjustments"] = Value::Array(Vec::new());
    assert_eq!(json(rules(&["history", "--json"]).await), history);

    assert!(rules(&["rollback", "5"]).await.contains("as revision 6"));
    server.grpc.wait_for_rule("uploads", "uploads", 9).await;
    assert!(rules(&["rollback", "4"]).await.contains("1mo → 30d"));
    assert!(rules(&["rollback", "2"]).await.contains("rate: 10 → 5"));

    // Undoing the first revision compares every field of its rules with the table, and undoing
    // that writes every field.
    let before = rules(&["export"]).await;
    assert!(rules(&["rollback", "1"]).await.contains("8 changes"));
    rules(&["rollback", "9"]).await;
    assert_eq!(rules(&["export"]).await, before);
}
