//! Negations, lists, templates and the functions of `per`, as an operator meets them.

use reqwest::Method;
use serde_json::json;

use super::{Site, assert_has, cli, with_admin};

async fn admitted(site: &Site, descriptors: &[&str]) -> usize {
    let mut count = 0;
    for descriptor in descriptors {
        count += usize::from(site.server.grpc.allows("default", &[descriptor]).await);
    }
    count
}

#[tokio::test]
async fn one_rule_limits_everything_but_health_checks_and_staff() {
    let site = Site::start(with_admin()).await;
    let set = [
        "rules",
        "set",
        "rest",
        "--rate",
        "2",
        "--period",
        "1d",
        "--match",
        "path not in [/health, /ready]",
        "--match",
        "!staff",
        "--per",
        "lower(key),network(ip, 24, 48)",
    ];
    assert_eq!(cli(&site.server, &set).await.code, 0);
    let calls = [
        "key=Ann,ip=10.0.0.1,path=/a",
        "key=ann,ip=10.0.0.2",
        "key=ANN,ip=10.0.0.3",
    ];
    assert_eq!(admitted(&site, &calls).await, 2);
    let left_out = [
        "key=ann,ip=10.0.0.1,path=/health",
        "key=ann,ip=10.0.0.1,staff=1",
    ];
    assert_eq!(admitted(&site, &left_out).await, 2);

    assert_has(&site.cli("top").await, &["rest 3 1 key=ann ip=10.0.0.0/24"]);
    assert_has(
        &site.cli("explain path=/health staff=1").await,
        &[
            "it leaves out calls where path is /health; it leaves out calls that have the entry staff",
        ],
    );
    assert_has(
        &site.cli("rules get rest").await,
        &[
            "for each key (in any letter case) and ip (by IPv4 /24 or IPv6 /48) \
           where path is not in [/health, /ready] and staff is absent",
        ],
    );
    let file = tempfile::NamedTempFile::with_suffix(".yaml").unwrap();
    std::fs::write(&file, site.try_cli("rules export").await.stdout).unwrap();
    let before = site.json("rules get rest").await["rule"].clone();
    site.cli("rules delete rest").await;
    site.cli(&format!("rules apply {}", file.path().display()))
        .await;
    assert_eq!(site.json("rules get rest").await["rule"], before);
}

#[tokio::test]
async fn a_term_that_the_shell_or_postgres_splits_is_refused() {
    let site = Site::start(with_admin()).await;
    for term in [
        "k != v",
        "k in [a,b]",
        "path like /users/{id}",
        "ip not in 10.0.0.0/8",
    ] {
        let output = site
            .try_cli(&format!("rules set r --rate 1 --match {term}"))
            .await;
        assert_has(&output.stderr, &["put quotes around"]);
    }
    let insert = r#"INSERT INTO rategate.rules (name, match, per, rate) VALUES
        ('list', '{k in [a, b]}', NULL, 1), ('per', '{k}', '{network(k, 24)}', 1),
        ('good', '{route=good,!staff,k != v,"k not in [a, b]"}', '{"network(k, 24)"}', 7)"#;
    site.postgres.execute(insert).await;
    site.server.grpc.wait_for_rule("good", "good", 7).await;
    for name in ["list", "per"] {
        let rule = site.json(&format!("rules get {name}")).await;
        assert_has(rule["error"].as_str().unwrap(), &["put quotes around"]);
    }
}

#[tokio::test]
async fn raising_a_caller_raises_all_its_spellings() {
    let site = Site::start(with_admin()).await;
    for (per, term, spellings) in [
        ("lower(user)", "user", ["user=Ann", "user=aNN"]),
        (
            "network(ip)",
            "ip",
            ["ip=2001:db8::1", "ip=[2001:db8::2]:80"],
        ),
        (
            "id",
            "path like /users/{id}",
            ["path=/users/7", "path=/users/7/?a"],
        ),
    ] {
        let set = [
            "rules", "set", "r", "--match", term, "--per", per, "--rate", "5",
        ];
        assert_eq!(cli(&site.server, &set).await.code, 0);
        let mut raised = json!(null);
        for (entry, limit) in spellings.into_iter().zip([5, 10]) {
            let (_, found) = site
                .api(Method::POST, "explain", json!({"entries": [entry]}))
                .await;
            assert_eq!(found["applying"][0]["limit"], limit, "{entry}");
            raised = found["applying"][0]["override"].clone();
            assert_eq!(site.api(Method::PUT, "rule", raised.clone()).await.0, 200);
        }
        assert_eq!(raised["rule"]["overrides"], "r");
        site.cli(&format!(
            "rules delete {}",
            raised["rule"]["name"].as_str().unwrap()
        ))
        .await;
    }
}

#[tokio::test]
async fn explain_shows_no_other_caller_of_a_list_or_a_negation() {
    let rules = "
rules:
  - {name: friends, match: ['key in [ann, secret]'], rate: 1}
  - {name: others,  match: ['key not in [ann, secret]'], rate: 1}
  - {name: most,    match: [key != secret], rate: 1}";
    let site = Site::start(with_admin().rules(rules)).await;
    for key in ["ann", "bob"] {
        let said = site.cli(&format!("explain key={key} --json")).await;
        assert!(said.contains("most") && !said.contains("secret"), "{said}");
    }
}
