//! Callers in rule files, and what added entries do to limits, `explain` and `reset`.

use rategate::proto::envoy::Unit;
use rategate::proto::envoy::rate_limit_descriptor::RateLimitOverride;

use super::*;
use crate::support::{Browser, replace_file};

const CUSTOMERS: &str = "
rules:
  - {name: each-key, match: [route=orders, key], rate: 100, period: 1d}
  - {name: monthly, match: [customer], rate: 3, period: 1d}
  - {name: each-plan, match: [plan], rate: 1000, period: 1d}
  - {name: each-region, match: [region], rate: 1000, period: 1d}
callers:
  - {entry: key, value: k_live_a, adds: [customer=42, plan=pro, region=eu]}
  - {entry: key, value: k_live_b, adds: [customer=42, plan=pro, region=eu]}
";

async fn with_customers() -> Rategate {
    let others = (0..100).map(|n| format!("  - {{entry: key, value: {n}, adds: [region=eu]}}\n"));
    let rules = CUSTOMERS.to_owned() + &String::from_iter(others);
    Rategate::builder()
        .rules(&rules)
        .env("RATEGATE_ADMIN_TOKEN", TOKEN)
        .start()
        .await
}

#[tokio::test]
async fn two_keys_share_their_customers_bucket_which_reset_and_raise_take_for_their_own() {
    let server = with_customers().await;
    assert_eq!(server.grpc.admitted("orders", "k_live_a", 2).await, 2);
    assert_eq!(server.grpc.admitted("orders", "k_live_b", 2).await, 1);

    let explained = cli(&server, "explain orders k_live_a --json").await;
    let explained: serde_json::Value = serde_json::from_str(&explained).unwrap();
    let raise = |name: &str| {
        let mut applying = explained["applying"].as_array().unwrap().iter();
        &applying.find(|rule| rule["rule"] == name).unwrap()["override"]
    };
    assert_eq!(
        raise("monthly")["rule"]["match"],
        serde_json::json!(["customer=42"])
    );
    assert!(raise("each-plan").is_null() && raise("each-region").is_null());

    for call in ["orders k_live_b", "route=orders key=k_live_b"] {
        let said = cli(&server, &format!("reset {call}")).await;
        for part in [
            "refilled: each-key",
            "refilled: monthly",
            "left alone: each-plan",
            "left alone: each-region",
        ] {
            assert!(said.contains(part), "{said}");
        }
        assert_eq!(server.grpc.admitted("orders", "k_live_b", 4).await, 3);
    }
    let metrics = server.metrics().await;
    assert!(!metrics.series().any(|(name, _)| name.contains("k_live")));
    assert!(!server.process.log().contains("k_live"));
}

#[tokio::test]
async fn explain_shows_what_the_lookup_added() {
    let (server, browser) = tokio::join!(with_customers(), Browser::start());
    let said = cli(&server, "explain orders k_live_a plan=gold").await;
    assert!(
        said.contains("key customer=42 plan=pro region=eu (in place of the call's plan)"),
        "{said}"
    );
    let said = cli(&server, "explain orders nobody").await;
    assert!(
        said.contains("key nothing: no caller has this value"),
        "{said}"
    );

    browser
        .open(&format!("http://{}/#token={TOKEN}", server.admin_addr))
        .await;
    browser.wait_for("and 102 callers").await;
    browser.click("Explain").await;
    browser.type_in("route", "orders").await;
    browser.type_in("key", "k_live_a\u{E007}").await;
    browser.wait_for("customer=42 plan=pro region=eu").await;
    browser.assert_no_script_errors().await;
}

#[tokio::test]
async fn added_entries_move_no_bucket_of_the_tree_the_default_limit_or_a_callers_limit() {
    let file = |adds: &str| {
        format!(
            "domain: default\ndescriptors: [{{key: key, rate_limit: {{unit: year, requests_per_unit: 1}}}}]\n\
         callers: [{adds}]"
        )
    };
    let server = Rategate::builder()
        .rules(&file(""))
        .args(["--default-limit", "1/1d"])
        .start()
        .await;
    let allowed = async || {
        let mut limited = crate::support::request("default", &["other=x,key=ann"]);
        limited.descriptors[0].limit = Some(RateLimitOverride {
            requests_per_unit: 1,
            unit: Unit::Year.into(),
            ..Default::default()
        });
        [
            server.grpc.allows("default", &["key=ann"]).await,
            server.grpc.check("orders", "ann").await.allowed,
            server.grpc.envoy(limited).await.unwrap().overall_code == 1,
        ]
    };
    assert_eq!(allowed().await, [true; 3]);
    server.write_rules(&file(
        "{entry: key, value: ann, adds: [plan=pro, key=bob, route=other]}",
    ));
    server.wait_for_metric("rategate_callers_loaded", 1).await;
    assert_eq!(allowed().await, [false; 3]);
}

#[tokio::test]
async fn a_file_of_callers_reloads_without_the_rules_and_keeps_its_last_good_rows() {
    let dir = tempfile::TempDir::new().unwrap();
    let write = |adds: &str| {
        let text = format!("callers:\n- {{entry: key, value: ann, adds: [{adds}]}}");
        replace_file(&dir.path().join("callers.yaml"), text);
    };
    replace_file(&dir.path().join("rules.yaml"), RULES);
    write("plan=pro");
    let server = Rategate::builder()
        .env("RATEGATE_RULES", dir.path())
        .start()
        .await;
    assert_eq!(limit(&server, "ann").await, PRO);
    write("plan=gold");
    wait_for(&server, "ann", GOLD).await;
    assert!(!server.process.log().contains("rules reloaded"));

    write("pro");
    server.wait_for_metric("rategate_rules_rejected", 1).await;
    assert_eq!(limit(&server, "ann").await, GOLD);
    std::fs::remove_file(dir.path().join("callers.yaml")).unwrap();
    wait_for(&server, "ann", UNKNOWN).await;
}

#[tokio::test]
async fn validate_names_the_line_of_a_bad_caller_and_never_its_value() {
    let file = tempfile::NamedTempFile::new().unwrap();
    for (caller, cause) in [
        (
            "{entry: key, value: k_live_b, adds: [k_live_c]}",
            "must be `key=value`",
        ),
        (
            "{entry: key, value: k_live_a, adds: []}",
            "line 2 has the same",
        ),
        (
            "{entry: key, value: x, k_live_b, adds: []}",
            "unknown field",
        ),
        ("{k_live_b: [plan=pro]}", "unknown field"),
        ("{entry: key, value: k_live_b}", "adds"),
        ("{entry: key, value: [k_live_b], adds: []}", "plain text"),
        ("k_live_b", "fields"),
    ] {
        std::fs::write(
            &file,
            format!("callers:\n- {{entry: key, value: k_live_a, adds: []}}\n- {caller}\n"),
        )
        .unwrap();
        let output = run(rategate(&[
            "rules",
            "validate",
            file.path().to_str().unwrap(),
        ]))
        .await;
        let said = &output.stderr;
        assert!(
            output.code == 1 && said.contains(":3: ") && said.contains(cause),
            "{output:?}"
        );
        assert!(!said.contains("k_live"), "{said}");
    }
}
