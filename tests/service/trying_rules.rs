//! Rule tests, `explain --rules` and `replay`, which need no server, and the recipe that uses them.

mod recipe;
mod replay;

use std::fs;
use std::path::Path;

use tempfile::TempDir;

use crate::manual::{code_blocks, page, yaml_blocks};
use crate::support::{Output, PROGRAM, Rategate, call, repo_path, run, without_settings};

/// A folder in which to run commands.
struct Desk {
    folder: TempDir,
    variables: Vec<(&'static str, String)>,
}

impl Desk {
    fn with(files: &[(&str, &str)]) -> Self {
        let folder = TempDir::new().unwrap();
        for (name, text) in files {
            fs::write(folder.path().join(name), text).unwrap();
        }
        Self {
            folder,
            variables: Vec::new(),
        }
    }

    async fn sh(&self, script: &str) -> Output {
        let mut command = without_settings(Path::new("sh"));
        let script = format!("rategate() {{ '{PROGRAM}' \"$@\"; }}\n{script}");
        command
            .args(["-ec", &script])
            .current_dir(&self.folder)
            .envs(self.variables.clone());
        run(command).await
    }
}

async fn validate(rules: &str) -> Output {
    Desk::with(&[("rules.yaml", rules)])
        .sh("rategate rules validate rules.yaml")
        .await
}

#[tokio::test]
async fn the_manuals_test_passes_and_fails_as_shown() {
    let page = page("trying-rules.md");
    let rules = yaml_blocks(&page).next().unwrap();
    assert_eq!(
        validate(rules).await.stdout,
        "Valid: 1 active rule, 0 warnings, 1 test passed.\n"
    );
    let looser = rules.replace("rate: 5", "rate: 6");
    let output = validate(&looser).await;
    assert_eq!(
        (output.code, &*output.stderr),
        (1, code_blocks(&page, "text\n").next().unwrap())
    );

    let server = Rategate::builder().rules(&looser).start().await;
    assert_eq!(
        server
            .grpc
            .send(call("login", "ann"))
            .await
            .unwrap()
            .remaining,
        5
    );
}

#[tokio::test]
async fn the_shipped_rules_pass_their_tests() {
    for file in ["rules.yaml", "llm-rules.yaml"] {
        let output =
            validate(&fs::read_to_string(repo_path("deploy/envoy").join(file)).unwrap()).await;
        assert!(output.stdout.ends_with(" tests passed.\n"), "{output:?}");
    }
}

const SHOP: &str = "\
rules:
  - {name: month, match: [key], rate: 2, period: 1 month, algorithm: fixed_window}
  - {name: pro, overrides: month, match: [plan=pro], rate: 4}
  - {name: trial, match: [route=new], rate: 1, period: 1h, mode: shadow}
  - {name: ban, match: [key=eve], rate: 0, expires_at: 2030-01-01T00:00:00Z}
callers: [{entry: key, value: acme, adds: [plan=pro]}]
";

#[tokio::test]
async fn tests_have_callers_a_clock_and_buckets_of_their_own() {
    let tests = "tests:
  - {call: [key=acme], rules: [pro], allowed: 4, denied_by: pro}
  - {call: [key=acme], cost: 2, allowed: 2, denied_by: pro}
  - {call: [key=ann], at: 2027-01-31T23:59:59Z, allowed: 2, denied_by: month, then: [{after: 1s, allowed: 2}]}
  - {call: [route=new], allowed: 1, shadow_denied_by: trial}
  - {call: [key=eve], at: 2030-01-01T00:00:00Z, allowed: 1}
  - {call: [key=eve], at: 2029-12-31T00:00:00Z, denied_by: ban, then: [{after: 1d, allowed: 1}]}
  - {call: [key=ann], domain: other, rules: []}";
    let desk = Desk::with(&[("rules.yaml", SHOP), ("tests.yaml", tests)]);
    let output = desk.sh("rategate rules validate .").await;
    assert!(output.stdout.ends_with("7 tests passed.\n"), "{output:?}");
}

#[tokio::test]
async fn a_failure_gives_its_line_and_what_was_expected_and_got() {
    for (test, message) in [
        (
            "{call: [key=acme], rules: [month]}",
            "8: test: expected the rules [month], got [pro]",
        ),
        (
            "{call: [key=a], allowed: 3}",
            "expected call 3 to be allowed, but it was denied by month",
        ),
        (
            "{call: [kye=a], denied_by: month}",
            "but it was allowed, since no rule applies",
        ),
        (
            "{call: [key=a], allowed: 2, denied_by: pro}",
            "denied by pro, but it was denied by month",
        ),
        (
            "{call: [route=new], allowed: 1, denied_by: trial}",
            "but it was shadow-denied by trial",
        ),
        (
            "{call: [route=new], allowed: 2, shadow_denied_by: trial}",
            "expected call 2 to be allowed",
        ),
        (
            "{call: [key=a], allowed: 2, then: [\n      {allowed: 1}]}",
            "9: test: expected call 1",
        ),
        ("{call: [key=a]}", "it expects nothing"),
        ("{allowed: 1}", "give a `call`"),
        (
            "{call: [a], allowed: 1}",
            "write the entry \"a\" as KEY=VALUE",
        ),
        ("{call: [a=b], allowed: 1000001}", "1000000 at most"),
        (
            "{call: [a=b], allowed: 1, at: 9999-01-01T00:00:00Z}",
            "between the years",
        ),
        (
            "{call: [a=b], allowed: 1, then: [{at: 2001-01-01T00:00:00Z}]}",
            "turn the clock back",
        ),
        ("{call: [a=b], denied: month}", "did you mean `denied_by`?"),
    ] {
        let output = validate(&format!("{SHOP}tests:\n  - {test}")).await;
        let is_said =
            output.stderr.starts_with("error: rules.yaml:") && output.stderr.contains(message);
        assert!(output.code == 1 && is_said, "{test}: {output:?}");
    }
}

#[tokio::test]
async fn explain_with_files_answers_as_a_new_server_does() {
    let server = Rategate::builder()
        .rules(SHOP)
        .env("RATEGATE_ADMIN_TOKEN", recipe::TOKEN)
        .start()
        .await;
    let desk = Desk::with(&[("rules.yaml", SHOP)]);
    let to_server = format!(
        "--admin-addr {} --admin-token {}",
        server.admin_addr,
        recipe::TOKEN
    );
    for (words, code) in [
        ("orders acme", 0),
        ("route=new --json", 0),
        ("route=new key=a --cost 2", 0),
        ("a b --domain c", 0),
        ("a ''", 1),
    ] {
        let ours = desk
            .sh(&format!("rategate explain {words} --rules rules.yaml"))
            .await;
        let servers = desk
            .sh(&format!("rategate explain {words} {to_server}"))
            .await;
        assert_eq!(
            (ours.code, &ours.stdout),
            (code, &servers.stdout),
            "{ours:?}"
        );
    }
}
