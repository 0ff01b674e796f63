//! The admin API itself.

use reqwest::Method;
use serde_json::{Value, json};

use super::{Site, assert_has};

#[tokio::test]
async fn the_description_is_whole_and_each_operation_in_it_is_served() {
    let site = Site::shop().await;
    let (_, description) = site.api(Method::GET, "openapi.json", Value::Null).await;
    for reference in description
        .to_string()
        .split("#/components/schemas/")
        .skip(1)
    {
        let name = reference.split('"').next().unwrap();
        assert!(
            description["components"]["schemas"][name].is_object(),
            "{name}"
        );
    }
    let paths = description["paths"].as_object().unwrap();
    assert_eq!(paths.len(), 22);
    for (path, methods) in paths {
        for method in methods.as_object().unwrap().keys() {
            let (method, path) = (
                method.to_uppercase().parse().unwrap(),
                &path["/api/v1/".len()..],
            );
            let (status, body) = site.api(method, path, json!({})).await;
            assert!(
                status == 200 || (status == 400 && body["error"].is_string()),
                "{path}: {status} {body}"
            );
        }
    }
}

#[tokio::test]
async fn of_two_people_who_edit_one_rule_the_second_gets_a_conflict() {
    let site = Site::shop().await;
    let (_, seen) = site.api(Method::GET, "rule?name=orders", Value::Null).await;
    let save = async |rate: u64, version: &Value| {
        let mut rule = seen["rule"].clone();
        rule["rate"] = rate.into();
        site.api(
            Method::PUT,
            "rule",
            json!({"rule": rule, "version": version}),
        )
        .await
        .0
    };
    let mut statuses: [_; 2] =
        tokio::join!(save(6, &seen["version"]), save(7, &seen["version"])).into();
    statuses.sort_unstable();
    assert_eq!(statuses, [200, 409]);
    assert_eq!(save(8, &Value::Null).await, 409);

    let version = seen["version"].as_str().unwrap();
    for edit in ["set orders --rate 9", "delete orders"] {
        let late = site
            .try_cli(&format!("rules {edit} --if-version {version}"))
            .await;
        assert_has(&late.stderr, &["someone has changed the rule"]);
    }
}

#[tokio::test]
async fn a_preview_restates_a_rule_or_says_what_is_wrong() {
    let site = Site::shop().await;
    for (fields, part, said) in [
        (
            json!({"rate": 1200, "period": "1 minute", "burst": 50}),
            "words",
            "1,200 calls a minute, in bursts of up to 50, for each key.",
        ),
        (
            json!({"rate": 9, "overrides": "orders", "match": ["key=acme"]}),
            "words",
            "9 calls a day in all where key is acme, in place of orders.",
        ),
        (
            json!({"rate": 9, "per": [], "algorithm": "fixed_window", "mode": "shadow"}),
            "words",
            "in fixed windows, for all callers together where key is present. It only counts",
        ),
        (
            json!({"rate": 0, "match": ["ip in 10.0.0.0/8"]}),
            "words",
            "Blocks every call where ip is in 10.0.0.0/8.",
        ),
        (
            json!({"rate": 0}),
            "words",
            "Blocks every call where key is present.",
        ),
        (
            json!({"rate": 0, "match": null}),
            "error",
            "`match` is blank",
        ),
        (
            json!({"rate": 900, "period": "1d", "match": ["route=orders", "key=acme"]}),
            "warning",
            "add `overrides: orders`",
        ),
        (json!({"rate": "many"}), "error", "rate: invalid type"),
        (
            json!({"rate": 1, "period": "60"}),
            "error",
            "a number and a unit",
        ),
        (
            json!({"rate": 1, "overrides": "nothing"}),
            "error",
            "no valid rule of that name",
        ),
    ] {
        let mut rule = json!({"name": "new", "match": ["key"]});
        rule.as_object_mut()
            .unwrap()
            .extend(fields.as_object().unwrap().clone());
        let (_, preview) = site.api(Method::POST, "preview", rule).await;
        assert_has(
            preview[part].as_str().unwrap_or(&preview.to_string()),
            &[said],
        );
    }
}

#[tokio::test]
async fn rules_are_searched_and_paged_and_a_misspelt_option_changes_nothing() {
    let site = Site::shop().await;
    let many = "INSERT INTO rategate.rules (name, match, rate) SELECT 'r' || n, ARRAY['Tenant=' || n], 1 FROM generate_series(100, 399) n";
    site.postgres.execute(many).await;
    site.server
        .wait_for_metric("rategate_rules_loaded", 302)
        .await;
    let (_, page) = site
        .api(
            Method::GET,
            "rules?search=tenant%3D2&offset=97&limit=2",
            Value::Null,
        )
        .await;
    let names: Vec<_> = page["rules"]
        .as_array()
        .unwrap()
        .iter()
        .map(|view| &view["rule"]["name"])
        .collect();
    assert_eq!(
        json!([page["total"], names]),
        json!([100, ["r297", "r298"]])
    );

    let (status, _) = site
        .api(Method::POST, "rollback?dryrun=true", json!({"revision": 2}))
        .await;
    assert_eq!(status, 400);
    assert_eq!(site.json("status").await["rules"], 302);
}

#[tokio::test]
async fn status_tells_of_redis_and_postgres_going_away() {
    let mut site = Site::shop().await;
    assert_has(
        &site.cli("status").await,
        &["2 active rules", " up\n", " ago\n"],
    );
    site.redis.process.kill();
    site.postgres.kill();
    site.server.wait_for_metric("rategate_redis_up", 0).await;
    site.server.process.wait_for_log("cannot read rules").await;
    let status = site.try_cli("status").await;
    assert_eq!(status.code, 1);
    assert_has(&status.stdout, &["failing: "]);
    assert_has(&site.cli("rules list").await, &["orders-all"]);
    assert_has(
        &site.try_cli("rules delete orders").await.stderr,
        &["Postgres"],
    );
    assert_has(
        &site.try_cli("reset orders ann").await.stderr,
        &["Redis gave no answer"],
    );
}
