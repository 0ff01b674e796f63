//! Resets and grants in the history and the log.

use reqwest::Method;
use serde_json::{Value, json};

use super::users::UsersFile;
use super::{DIGEST_OF_ABC, NASTY, SHOP, Site, assert_has, cli, with_admin};
use crate::support::{eventually, rategate, run};

/// The entry `key=abc` as the history has it.
fn masked_key() -> String {
    format!("key={}", &DIGEST_OF_ABC[..19])
}

async fn adjustments(site: &Site, flags: &str) -> Vec<Value> {
    let history = site.json(format!("rules history {flags}").trim()).await;
    history["adjustments"].as_array().unwrap().clone()
}

#[tokio::test]
async fn the_history_says_who_reset_or_granted_what_and_holds_no_key() {
    let users = UsersFile::new();
    let ann = users.add("ann", "support").await;
    let site = Site::start(users.give_to(with_admin())).await;
    site.postgres.execute(SHOP).await;
    site.cli("callers set key=abc customer=42").await;
    site.server.grpc.wait_for_rule("orders", "orders", 5).await;
    assert_eq!(site.server.grpc.admitted("orders", "abc", 6).await, 5);
    let revisions = site.json("rules history").await["revisions"].take();

    let as_ann = format!("--author cto --admin-token {ann}");
    site.cli(&format!("reset orders abc {as_ann}")).await;
    site.cli(&format!(
        "grant orders abc --rule orders --amount 7 {as_ann}"
    ))
    .await;
    let refused = site
        .try_cli("grant orders abc --rule other --amount 7")
        .await;
    assert_eq!(refused.code, 2);

    let caller = format!("route=orders {} customer=42", masked_key());
    let mut made = adjustments(&site, "").await;
    let times = Vec::from_iter(made.iter_mut().map(|made| made["at"].take()));
    let expected = |action: &str, amount: Option<i64>| {
        json!({"at": null, "author": "ann", "action": action, "domain": "default",
            "rules": ["orders"], "caller": caller, "amount": amount})
    };
    assert_eq!(made, [expected("grant", Some(7)), expected("reset", None)]);
    assert_eq!(site.json("rules history").await["revisions"], revisions);
    let printed = site.cli("rules history").await;
    assert_has(&printed, &[&format!("ann grant 7 default orders {caller}")]);
    let log = site.server.process.log();
    assert_has(&log, &[&format!("reset by ann for {caller}")]);
    assert!(!log.contains("=abc"));

    let until = format!("--until {}", times[0].as_str().unwrap());
    for (flags, count) in [
        ("orders", 2),
        ("orders-all", 0),
        ("--domain edge", 0),
        ("--limit 1", 1),
        ("--before 1", 0),
        ("--before 2", 2),
        (&until, 1),
    ] {
        assert_eq!(adjustments(&site, flags).await.len(), count, "{flags}");
    }
    let early = site.cli("rules history --until 2001-01-01T00:00:00Z").await;
    assert_eq!(early, "No revisions.\n");
}

#[tokio::test]
async fn a_reset_by_bucket_or_with_odd_text_is_recorded_too() {
    let site = Site::shop().await;
    site.server.grpc.admitted("orders", "abc", 6).await;
    let denied = async || site.json("top --rule orders").await["rules"][0]["most_denied"][0].take();
    eventually("top has the caller", async || !denied().await.is_null()).await;
    let call = json!({"route": "orders", "key": NASTY, "entries": ["path=/v1?key=secret"]});
    for reset in [
        json!({"bucket": denied().await["bucket"]}),
        json!({"bucket": "ff"}),
        json!({"call": call}),
    ] {
        let (status, done) = site.api(Method::POST, "reset?author=a%00%0Ab", reset).await;
        assert_eq!((status, &done["warning"]), (200, &Value::Null), "{done}");
    }
    let made = adjustments(&site, "").await;
    assert_eq!(made[2]["caller"], format!("route=orders {}", masked_key()));
    assert_eq!(made[2]["rules"], json!(["orders"]));
    assert_eq!(made[1]["caller"], format!("bucket {:032x}", 0xff));
    assert_eq!(made[0]["author"], r"a\0\nb");
    let caller = made[0]["caller"].as_str().unwrap();
    assert_has(caller, &["key=sha256:", "path=sha256:"]);
}

#[tokio::test]
async fn while_postgres_is_away_a_reset_works_and_is_logged() {
    let mut site = Site::shop().await;
    site.postgres.kill();
    assert_eq!(site.server.grpc.admitted("orders", "abc", 6).await, 5);
    let reset = site.try_cli("reset orders abc").await;
    assert_eq!(reset.code, 0, "{reset:?}");
    assert_has(&reset.stderr, &["warning: ", "not in the history"]);
    assert_has(
        &site.server.process.log(),
        &["reset by on-call", &masked_key()],
    );
    assert_eq!(site.server.grpc.admitted("orders", "abc", 6).await, 5);
}

#[tokio::test]
async fn without_postgres_a_reset_is_logged() {
    let rules = "rules: [{name: daily, match: [key], rate: 5, period: 1d}]";
    let server = with_admin().rules(rules).start().await;
    server.grpc.admitted("orders", "abc", 6).await;
    let reset = cli(&server, &["reset", "orders", "abc"]).await;
    assert!(
        reset.code == 0 && !reset.stderr.contains("warning"),
        "{reset:?}"
    );
    assert_has(
        &server.process.log(),
        &["reset by on-call", &masked_key(), "[daily]"],
    );
}

#[tokio::test]
async fn a_role_with_the_rights_of_an_older_release_still_reads_the_revisions() {
    let site = Site::shop().await;
    let reader = "CREATE ROLE reader; GRANT USAGE ON SCHEMA rategate TO reader; \
        GRANT SELECT ON rategate.rules, rategate.changes, rategate.revisions TO reader";
    site.postgres.execute(reader).await;
    let mut command = rategate(&["rules", "history", "--database-url", &site.postgres.url()]);
    command.env("PGOPTIONS", "-c role=reader");
    let history = run(command).await;
    assert_has(&history.stdout, &["Revision 1"]);
    assert_has(&history.stderr, &["Resets and grants are left out"]);
}
