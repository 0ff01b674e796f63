//! `rategate replay` on logs that the tests write. `edge/replay.rs` has those of real proxies.

use serde_json::{Value, json};

use super::Desk;

/// In nginx's default format.
pub fn line(second: u32, client: u8, path: &str) -> String {
    format!(
        "192.0.2.{client} - - [08/Jan/2027:14:03:{second:02} +0000] \"GET {path} HTTP/1.1\" 200 5 \"-\" \"curl\"\n"
    )
}

async fn report(log: &str, new: &str, old: &str) -> Value {
    let desk = Desk::with(&[("log", log), ("new.yaml", new), ("old.yaml", old)]);
    let output = desk
        .sh("gzip <log | rategate replay - --rules new.yaml --against old.yaml --json")
        .await;
    assert_eq!(output.code, 0, "{output:?}");
    serde_json::from_str(&output.stdout).unwrap()
}

fn row(caller: &str, rule: &str, requests: u64) -> Value {
    json!({"caller": caller, "rule": rule, "requests": requests})
}

#[tokio::test]
async fn buckets_refill_and_rules_expire_by_the_logs_clock() {
    let rules = "rules:
  - {name: each, match: [remote_address], rate: 1, period: 10s}
  - {name: ban, match: [remote_address=192.0.2.2], rate: 0, expires_at: 2027-01-08T14:03:15Z}
  - {name: trial, match: [], rate: 1, period: 1d, mode: shadow}";
    let lines = [(10, 1), (0, 1), (20, 1), (21, 1), (16, 2), (14, 2)];
    let log = lines
        .map(|(second, client)| line(second, client, "/"))
        .concat();
    let report = report(&log, rules, "rules: []").await;
    assert_eq!(
        (&report["denied"], &report["warnings"]),
        (&json!(2), &json!([]))
    );
    assert_eq!(
        report["callers"],
        json!([
            row("", "trial", 4),
            row("", "ban", 1),
            row("remote_address=192.0.2.1", "each", 1)
        ])
    );
    assert_eq!(report["rules"][0]["shadow"], true);
}

#[tokio::test]
async fn against_lists_who_is_newly_denied_and_newly_allowed() {
    let rules = |rate, pro| {
        format!(
            "callers: [{{entry: remote_address, value: 192.0.2.2, adds: [plan=pro]}}]
rules:
  - {{name: each, match: [remote_address], rate: {rate}, period: 1d}}
  - {{name: pro, overrides: each, match: [plan=pro], rate: {pro}}}"
        )
    };
    let log: String = (0..21)
        .map(|n| line(n, if n < 20 { 1 + n as u8 % 2 } else { 3 }, "/"))
        .collect();
    let report = report(&log, &rules(2, 9), &rules(5, 7)).await;
    let expected = json!({
        "denied": 8,
        "newly_denied": [row("remote_address=192.0.2.1", "each", 3)],
        "newly_allowed": [row("remote_address=192.0.2.2", "pro", 2)],
    });
    assert_eq!(
        (&report["against"], &report["warnings"]),
        (&expected, &json!([]))
    );
}

#[tokio::test]
async fn it_warns_of_what_it_could_not_try() {
    let rules = "rules:
  - {name: by-user, match: [path], per: [user], rate: 100}
  - {name: streams, match: [path], rate: 1, period: 1h, algorithm: concurrency}
  - {name: tokens, match: [path], rate: 1, unit: tokens}";
    let report = report(
        &[line(0, 1, "/"), "oops\n".into(), line(1, 1, "/")].concat(),
        rules,
        rules,
    )
    .await;
    assert_eq!(
        [
            &report["requests"],
            &report["denied"],
            &report["unreadable"]
        ],
        [2, 0, 1]
    );
    let warnings = report["warnings"].as_array().unwrap();
    let ends = [
        "oops",
        "\"user\", which these rules need: by-user",
        "freed: streams",
        "unit: tokens",
    ];
    assert_eq!(warnings.len(), ends.len(), "{report}");
    for (warning, end) in warnings.iter().zip(ends) {
        assert!(warning.as_str().unwrap().ends_with(end), "{warning}");
    }
}

#[tokio::test]
async fn a_callers_text_stays_text() {
    let log = json!({"time": 1_800_000_000, "who": "\u{1b}[2J\n\ta"}).to_string();
    let desk = Desk::with(&[
        ("log", &log),
        ("rules.yaml", "rules: [{name: no, match: [user], rate: 0}]"),
    ]);
    let output = desk
        .sh("rategate replay log --rules rules.yaml --field user=who")
        .await;
    assert!(
        output.stdout.contains(r"user=\u{1b}[2J\n\ta  no"),
        "{output:?}"
    );
}

#[tokio::test]
async fn the_callers_that_it_keeps_are_bounded_and_include_the_most_denied() {
    let user = |n: u32| {
        format!(
            "{{\"time\":1800000000,\"user\":{}}}\n",
            if n.is_multiple_of(1000) { 0 } else { n }
        )
    };
    let log: String = (0..210_000).map(user).collect();
    let desk = Desk::with(&[
        ("log", &log),
        ("rules.yaml", "rules: [{name: no, match: [user], rate: 0}]"),
    ]);
    let output = desk
        .sh("rategate replay log --rules rules.yaml --limit 1")
        .await;
    assert!(
        output.stdout.contains("Denied: 210000") && output.stdout.ends_with("user=0  no    210\n"),
        "{output:?}"
    );
    assert!(
        output.stderr.contains("Showing 1 of 109791 callers")
            && output.stderr.contains("least denied are left out"),
        "{output:?}"
    );
}

#[tokio::test]
async fn bad_input_is_an_error_that_names_its_cause() {
    let desk = Desk::with(&[
        ("log", &line(0, 1, "/")),
        ("one.yaml", "rules: [{name: a, match: [], rate: 1}]"),
        (
            "two.yaml",
            "rules: [{domain: edge, name: a, match: [], rate: 1}]",
        ),
        ("bad.yaml", "rules: [{name: a, match: []}]"),
    ]);
    for (script, message) in [
        (
            "rategate replay none --rules one.yaml",
            "cannot replay none: No such file",
        ),
        (
            "rategate replay one.yaml --rules one.yaml",
            "no request could be read; see line 1",
        ),
        (
            "true | rategate replay - --rules one.yaml",
            "it holds no request",
        ),
        (
            "gzip <log | head -c 30 | rategate replay - --rules one.yaml",
            "cannot read past line 0",
        ),
        (
            "rategate replay log --rules one.yaml --against bad.yaml",
            "bad.yaml:1",
        ),
        (
            "rategate replay log --rules one.yaml --against two.yaml",
            "--domain: default, edge",
        ),
        (
            "rategate replay log --rules one.yaml --domain edge",
            "no rule has the domain \"edge\"",
        ),
    ] {
        let output = desk.sh(script).await;
        assert!(
            output.code == 2 && output.stderr.contains(message),
            "{script}: {output:?}"
        );
    }
}
