//! Aligned windows, usage and grants, through every API and on every kind of store.

use jiff::tz::TimeZone;
use jiff::{Span, Timestamp};
use serde_json::{Value, json};

use crate::support::{Fleet, Rategate, eventually};

const RULES: &str = "
rules:
  - {name: yearly, match: [route=api, key], rate: 10, period: 1y, algorithm: fixed_window,
     starts_at: $since, time_zone: $zone}
  - {name: yearly-pro, overrides: yearly, match: [plan=pro], rate: 100}
  - {name: tokens,  match: [route=api, key], rate: 500, period: 1y, unit: tokens}
  - {name: trial,   match: [route=api, key], rate: 1, mode: shadow}
  - {name: all,     match: [route=api], rate: 1000, period: 1y}
  - {name: streams, match: [route=stream, key], rate: 3, algorithm: concurrency}
  - {name: banned,  match: [key=eve], rate: 0}";

/// A day that began the customer's year some days ago, and when that year ends in Kolkata.
fn anniversary() -> (String, String) {
    let zone = TimeZone::get("Asia/Kolkata").unwrap();
    let since = zone.to_datetime(Timestamp::now()).date() - Span::new().days(10);
    let end = zone.to_timestamp((since + Span::new().years(1)).into());
    (since.to_string(), end.unwrap().to_string())
}

async fn limit_named(fleet: &Fleet, call: &Value, rule: &str) -> Value {
    let usage = fleet.post(1, "usage", call.clone()).await;
    let mut limits = usage["limits"].as_array().unwrap().iter();
    limits
        .find(|limit| limit["rule"] == rule)
        .cloned()
        .unwrap_or_default()
}

async fn usage_is_read_and_a_grant_is_spent(fleet: Fleet) {
    let (since, end) = anniversary();
    let attributes = json!({"since": since, "zone": "Asia/Kolkata", "plan": "pro"});
    let ann = json!({"route": "api", "key": "ann", "attributes": attributes, "cost": 60, "costs": {"tokens": 7}});
    assert_eq!(fleet.post(0, "check", ann.clone()).await["allowed"], true);
    let yearly = |limit: u64, used: u64| json!({"rule": "yearly-pro", "unit": null, "limit": limit, "used": used, "remaining": limit - used, "resets_at": end});
    assert_eq!(
        limit_named(&fleet, &ann, "yearly-pro").await,
        yearly(100, 60)
    );
    let tokens = limit_named(&fleet, &ann, "tokens").await;
    assert_eq!(
        (&tokens["unit"], &tokens["used"]),
        (&json!("tokens"), &json!(7))
    );
    assert_eq!(limit_named(&fleet, &ann, "trial").await, Value::Null);
    assert_eq!(fleet.post(0, "check", ann.clone()).await["allowed"], false);

    let call = format!("api ann --attr since={since} --attr zone=Asia/Kolkata --attr plan=pro");
    let (code, said) = fleet
        .cli(&format!("grant {call} --rule yearly --amount 50"))
        .await;
    assert!(
        code == 0 && said.starts_with("yearly-pro: 50 granted in all, until 20"),
        "{said}"
    );
    let answer = fleet.post(1, "check", ann.clone()).await;
    assert_eq!(
        (&answer["limit"], &answer["remaining"]),
        (&json!(150), &json!(30))
    );
    assert_eq!(
        limit_named(&fleet, &ann, "yearly-pro").await,
        yearly(150, 120)
    );

    fleet
        .cli(&format!("grant {call} --rule yearly-pro --amount -25"))
        .await;
    let (_, table) = fleet.cli(&format!("usage {call}")).await;
    let words = Vec::from_iter(table.split_whitespace()).join(" ");
    assert!(words.contains("yearly-pro 120 125 5 -"), "{table}");
}

#[tokio::test]
async fn usage_and_grants_in_memory() {
    usage_is_read_and_a_grant_is_spent(Fleet::on(RULES, 0).await).await;
}

#[tokio::test]
async fn usage_and_grants_on_redis() {
    usage_is_read_and_a_grant_is_spent(Fleet::on(RULES, 1).await).await;
}

#[tokio::test]
async fn usage_and_grants_on_a_cluster() {
    usage_is_read_and_a_grant_is_spent(Fleet::on(RULES, 3).await).await;
}

#[tokio::test]
async fn a_grant_that_would_not_help_one_caller_is_refused() {
    let fleet = Fleet::on(RULES, 0).await;
    for (grant, why) in [
        ("api ann --rule all --amount 5", "would go to all of them"),
        (
            "api ann --rule trial --amount 5",
            "only yearly, tokens, all",
        ),
        ("api ann --rule tokens --amount 0", "from 1 to 10^12"),
        ("api ann --rule yearly --amount 5", "missing or unreadable"),
        ("api eve --rule banned --amount 5", "lifts no block"),
        ("stream ann --rule streams --amount 5", "add an override"),
    ] {
        let (code, said) = fleet.cli(&format!("grant {grant}")).await;
        assert!(code == 2 && said.contains(why), "{grant}: {said}");
    }
    let (_, said) = fleet.cli("explain api ann").await;
    assert_eq!(said.matches("missing or unreadable").count(), 1, "{said}");
    let banned = limit_named(&fleet, &json!({"route": "api", "key": "eve"}), "banned").await;
    assert_eq!(
        (&banned["limit"], &banned["resets_at"]),
        (&json!(0), &Value::Null)
    );
    let no_key = fleet.post(0, "usage", json!({"route": "api"})).await;
    assert_eq!(no_key["error"], "`key` must not be empty");
}

#[tokio::test]
async fn without_redis_no_usage_is_told_and_nothing_is_granted_but_a_windows_grant_holds() {
    let mut fleet = Fleet::on(RULES, 1).await;
    let attributes = json!({"since": anniversary().0, "zone": "UTC"});
    let ann = |cost, tokens| json!({"route": "api", "key": "ann", "attributes": attributes, "cost": cost, "costs": {"tokens": tokens}});
    let grant = format!(
        "grant api ann --attr since={} --attr zone=UTC --amount 100 --rule",
        anniversary().0
    );
    for rule in ["yearly", "tokens"] {
        assert_eq!(fleet.cli(&format!("{grant} {rule}")).await.0, 0);
    }
    fleet.redis[0].process.kill();
    assert_eq!(
        fleet.post(0, "usage", ann(0, 0)).await["error"],
        "Redis gave no answer"
    );
    let (code, said) = fleet.cli(&format!("{grant} yearly")).await;
    assert!(code == 2 && said.contains("nothing was granted"), "{said}");
    // A token bucket's grant waits for Redis, which would not learn that it had been spent.
    for (cost, tokens, allowed) in [(1, 600, false), (110, 1, true), (1, 1, false)] {
        assert_eq!(
            fleet.post(0, "check", ann(cost, tokens)).await["allowed"],
            allowed
        );
    }
}

#[tokio::test]
async fn an_entry_that_is_missing_or_unreadable_leaves_the_default_alignment_and_is_counted() {
    let fleet = Fleet::on(RULES, 0).await;
    let next_year = TimeZone::UTC.to_datetime(Timestamp::now()).year() + 1;
    for attributes in [
        json!({}),
        json!({"since": "15.01.2027", "zone": "Mars/Olympus"}),
    ] {
        let call = json!({"route": "api", "key": "ann", "attributes": attributes});
        assert_eq!(fleet.post(0, "check", call.clone()).await["allowed"], true);
        let usage = limit_named(&fleet, &call, "yearly").await;
        assert_eq!(usage["resets_at"], format!("{next_year}-01-01T00:00:00Z"));
    }
    let count = async || {
        fleet
            .replica(0)
            .metrics()
            .await
            .sum("rategate_unaligned_total", &[("rule", "yearly")])
    };
    eventually("both are counted", async || count().await == 2.0).await;
}

#[tokio::test]
async fn a_rule_that_cannot_be_aligned_says_why() {
    for (fields, why) in [
        (
            "algorithm: fixed_window, time_zone: Berlin",
            "IANA name, such as Europe/Berlin",
        ),
        (
            "algorithm: fixed_window, starts_at: 15/01/2027",
            "such as 2027-01-15",
        ),
        (
            "algorithm: fixed_window, starts_at: '${start}'",
            "such as $billing_start",
        ),
        (
            "time_zone: Europe/Berlin",
            "needs `algorithm: fixed_window`",
        ),
    ] {
        let rules = format!("rules: [{{name: a, match: [key], rate: 1, period: 1d, {fields}}}]");
        let said = Rategate::builder().rules(&rules).fails_to_start().await;
        assert!(said.contains(why), "{said}");
    }
}
