//! Rule fields as columns, and columns that this version does not know.

use crate::support::{Builder, Output, Postgres, Rategate, rategate, run};

async fn rules(postgres: &Postgres, line: &str) -> Output {
    let line = format!("rules {line} --database-url {}", postgres.url());
    run(rategate(&line.split(' ').collect::<Vec<_>>())).await
}

/// A database as a later version would leave it, with a column `flavour` that no rule uses yet.
async fn with_a_new_column() -> (Postgres, Builder, Rategate) {
    let postgres = Postgres::start().await;
    let settings = Rategate::builder()
        .postgres(&postgres)
        .env("RATEGATE_ADMIN_TOKEN", "the-token-of-the-tests")
        .args(["--default-limit", "off"]);
    let server = settings.start().await;
    let sql = "ALTER TABLE rategate.rules ADD COLUMN flavour text;
        INSERT INTO rategate.rules (name, overrides, match, rate) VALUES
            ('chat', NULL, '{route=chat,key}', 60), ('chat-ann', 'chat', '{key=ann}', 70),
            ('chat-bob', 'chat', '{key=bob}', 80), ('search', NULL, '{route=search}', 1)";
    postgres.execute(sql).await;
    server.grpc.wait_for_rule("chat", "chat", 60).await;
    (postgres, settings, server)
}

#[tokio::test]
async fn a_rule_with_an_unknown_field_and_its_overrides_keep_their_last_good_versions() {
    let (postgres, settings, server) = with_a_new_column().await;
    for sql in [
        "UPDATE rategate.rules SET flavour = 'tokens', rate = 50000 WHERE name = 'chat'",
        "UPDATE rategate.rules SET rate = 60000 WHERE name = 'chat'",
        "UPDATE rategate.rules SET rate = 70000 WHERE name = 'chat-ann'",
        "INSERT INTO rategate.rules (name, overrides, match, rate, flavour) VALUES
            ('chat-eve', 'chat-bob', '{key=eve}', 90000, NULL), ('new', NULL, '{route=new}', 5, 'x')",
        "UPDATE rategate.rules SET rate = 2 WHERE name = 'search'",
    ] {
        postgres.execute(sql).await;
    }
    for replica in [&server, &settings.start().await] {
        replica.grpc.wait_for_rule("search", "search", 2).await;
        for (key, limit) in [("ann", 70), ("bob", 80), ("eve", 60), ("joe", 60)] {
            assert_eq!(replica.grpc.look("chat", key).await.limit, limit, "{key}");
        }
        assert_eq!(replica.grpc.look("new", "ann").await.rule, "");
        replica.wait_for_metric("rategate_rules_rejected", 4).await;
        let log = replica.process.log();
        assert!(log.contains("unknown field `flavour`"), "{log}");
    }
}

#[tokio::test]
async fn adding_and_dropping_a_column_is_noticed() {
    let (postgres, _, server) = with_a_new_column().await;
    for (change, rejected) in [("ADD weight float DEFAULT 1.5", 4), ("DROP weight", 0)] {
        let sql = format!("ALTER TABLE rategate.rules {change}; NOTIFY rategate_rules");
        postgres.execute(&sql).await;
        server
            .wait_for_metric("rategate_rules_rejected", rejected)
            .await;
        assert_eq!(server.grpc.look("chat", "joe").await.limit, 60);
    }
}

#[tokio::test]
async fn no_edit_destroys_or_half_copies_a_rule_with_an_unknown_field() {
    let (postgres, _, server) = with_a_new_column().await;
    for sql in [
        "DELETE FROM rategate.rules WHERE name = 'chat-bob'",
        "UPDATE rategate.rules SET flavour = 'tokens' WHERE name IN ('chat-ann', 'search')",
        "DELETE FROM rategate.rules WHERE name = 'search'",
    ] {
        postgres.execute(sql).await;
    }
    server.grpc.wait_for_rule("search", "", 0).await;
    let file = postgres.dir.path().join("rules.yaml");
    std::fs::write(&file, "rules: [{name: chat, match: [key], rate: 1}]").unwrap();
    let on_the_service = async |line: &str| {
        let addr = &server.admin_addr;
        let line = format!("rules {line} --admin-addr {addr} --admin-token the-token-of-the-tests");
        run(rategate(&line.split(' ').collect::<Vec<_>>())).await
    };
    for line in [
        "set chat-ann --rate 1",
        "delete chat-ann",
        "delete chat",
        &format!("apply {} --prune", file.display()),
        "rollback 1",
        "rollback 3",
        "rollback 4",
        "export",
    ] {
        let output = on_the_service(line).await;
        assert!(
            output.code == 2 && output.stderr.contains("unknown field `flavour`"),
            "{line}: {output:?}"
        );
    }

    let output = on_the_service("set chat --rate 61").await;
    assert!(output.stdout.contains("as revision 5"), "{output:?}");
    let history = rules(&postgres, "history").await.stdout;
    assert!(
        history.contains("rate: 60 → 61") && history.contains("unknown field `flavour`"),
        "{history}"
    );
}

#[tokio::test]
async fn an_update_writes_and_clears_every_field() {
    let postgres = Postgres::start().await;
    let file = postgres.dir.path().join("rules.yaml");
    for rule in [
        "match: [key], rate: 1",
        "overrides: root, match: [key=a], rate: 2, period: 3mo, burst: 4, cost: 2, \
         algorithm: token_bucket, per: [key], mode: shadow, overdraft: true, on_failure: deny, \
         expires_at: \"2999-01-01T00:00:00.000001Z\", lease: 1500ms",
        "match: [], unlimited: true",
        "match: [key], rate: 1",
    ] {
        let text =
            format!("rules:\n  - {{name: a, {rule}}}\n  - {{name: root, match: [key], rate: 1}}\n");
        std::fs::write(&file, &text).unwrap();
        let output = rules(&postgres, &format!("apply {}", file.display())).await;
        assert_eq!(output.code, 0, "{output:?}");
        assert_eq!(rules(&postgres, "export").await.stdout, text);
    }

    // A field that has no column is an error, never left out.
    postgres
        .execute("ALTER TABLE rategate.rules DROP COLUMN on_failure")
        .await;
    let output = rules(&postgres, "set a --on-failure deny").await;
    assert!(
        output.code == 2 && output.stderr.contains("on_failure"),
        "{output:?}"
    );
}

#[tokio::test]
async fn the_table_takes_an_override_that_states_only_a_cost() {
    let (postgres, ..) = with_a_new_column().await;
    let update = |change| format!("UPDATE rategate.rules SET {change} WHERE name = 'chat-ann'");
    postgres.execute(&update("rate = NULL, cost = 5")).await;
    for (change, cause) in [
        ("cost = NULL", "rate_is_required"),
        ("overrides = NULL", "rate_is_required"),
        ("burst = 1", "override_without_rate"),
        ("period = '1s'", "override_without_rate"),
        ("algorithm = 'token_bucket'", "override_without_rate"),
        ("per = '{}'", "override_without_rate"),
        ("overdraft = false", "override_without_rate"),
        ("on_failure = 'deny'", "override_without_rate"),
        ("lease = 'off'", "override_without_rate"),
    ] {
        let error = postgres.try_execute(&update(change)).await.unwrap_err();
        assert!(error.to_string().contains(cause), "{change}: {error}");
    }
}
