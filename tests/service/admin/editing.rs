//! `rategate rules`, through the admin API and straight to Postgres.

use std::fs;

use tempfile::TempDir;

use super::{Site, assert_has, unaligned, with_admin};
use crate::support::{Postgres, rategate, run};

/// Every field, and text that YAML could take for something else.
const ODD: &str = r#"
rules:
  - {name: a, match: [key], rate: 1000000000000, period: 1.5ms, burst: 7, cost: 0, on_failure: deny}
  - {name: "007", match: ["k=a, b]", "no", "k~^\\d{2}$", "k='\"\u00e9\n#"], rate: 0, mode: shadow}
  - {name: b, domain: "true", match: [], per: [], rate: 5, period: 1 month, algorithm: fixed_window}
  - {name: c, overrides: a, match: ["ip in ::/0"], unlimited: true, overdraft: false, mode: off}
  - {name: d, match: ["null"], per: ["1.0"], rate: 1, period: 1y, expires_at: "2099-01-01T00:00:00.123456789+02:00"}
  - {name: e, match: [k], rate: 1, period: 36h}
"#;

#[tokio::test]
async fn export_then_apply_changes_nothing_and_needs_no_service() {
    let (postgres, dir) = (Postgres::start().await, TempDir::new().unwrap());
    let rules = async |args: &[&str]| {
        let mut command = rategate(&[&["rules"], args].concat());
        command
            .env("RATEGATE_DATABASE_URL", postgres.url())
            .current_dir(&dir);
        run(command).await
    };
    assert_has(&rules(&["list"]).await.stderr, &["rategate migrate"]);
    fs::write(dir.path().join("odd.yaml"), ODD).unwrap();
    assert_has(
        &rules(&["apply", "odd.yaml"]).await.stdout,
        &["6 changes, as revision 1"],
    );
    fs::write(
        dir.path().join("exported.yaml"),
        rules(&["export"]).await.stdout,
    )
    .unwrap();
    for file in ["odd.yaml", "exported.yaml"] {
        let output = rules(&["apply", file, "--prune", "--all-domains"]).await;
        assert_eq!(output.stdout, "No changes.\n", "{output:?}");
    }

    // The history holds each rule whole.
    postgres.execute("TRUNCATE rategate.rules").await;
    assert_eq!(rules(&["export"]).await.stdout, "rules: []\n");
    assert_eq!(rules(&["rollback", "2"]).await.code, 0);
    assert_eq!(rules(&["diff", "odd.yaml"]).await.code, 0);
    assert_has(
        &rules(&["list", "--admin-addr", "127.0.0.1:1"]).await.stderr,
        &["admin token"],
    );
}

#[tokio::test]
async fn apply_shows_its_changes_and_deletes_only_when_told_to() {
    let (site, dir) = (Site::shop().await, TempDir::new().unwrap());
    site.cli("rules set theirs --domain other --match key --rate 1")
        .await;
    let path = dir.path().join("rules.yaml").display().to_string();
    let yaml = "rules:\n- {name: orders, match: [route=orders, key], rate: 6, period: 24h}\n- {name: new, match: [x], rate: 1}";
    fs::write(&path, yaml).unwrap();
    let names = async || {
        let list = site.json("rules list").await;
        let names = list["rules"]
            .as_array()
            .unwrap()
            .iter()
            .map(|view| view["rule"]["name"].as_str().unwrap());
        names.collect::<Vec<_>>().join(" ")
    };

    let planned =
        "+ default new match: [x], rate: 1\n~ default orders rate: 5 → 6\n2 changes, not made.\n";
    let diff = site.try_cli(&format!("rules diff {path}")).await;
    assert_eq!((diff.code, unaligned(&diff.stdout).as_str()), (1, planned));
    assert_has(&diff.stderr, &["Left alone: 2 rules"]);
    assert_eq!(
        site.cli(&format!("rules apply {path} --dry-run")).await,
        planned
    );
    assert_eq!(names().await, "orders orders-all theirs");
    for (flags, left) in [
        ("", "new orders orders-all theirs"),
        (" --prune", "new orders theirs"),
        (" --prune --all-domains", "new orders"),
    ] {
        site.cli(&format!("rules apply {path}{flags}")).await;
        assert_eq!(names().await, left);
    }
    assert_eq!(site.server.grpc.look("orders", "ann").await.limit, 6);

    fs::remove_file(&path).unwrap();
    let empty_folder = site
        .try_cli(&format!(
            "rules apply {} --prune --all-domains",
            dir.path().display()
        ))
        .await;
    assert_has(&empty_folder.stderr, &["holds no rule files"]);
}

#[tokio::test]
async fn an_edit_that_would_leave_any_rule_invalid_changes_nothing() {
    let (site, dir) = (Site::shop().await, TempDir::new().unwrap());
    site.cli("rules set acme --overrides orders --match key=acme --rate 9")
        .await;
    let path = dir.path().join("rules.yaml").display().to_string();
    for (second_rule, cause) in [
        (
            "{name: bad, match: ['k~('], rate: 1}",
            "rules.yaml:3: rule \"bad\"",
        ),
        (
            "{name: bad, match: [k], rate: 1, overrides: nothing}",
            "no valid rule of that name",
        ),
        ("{name: bad, match: [\"k=\\0\"], rate: 1}", "Postgres"),
    ] {
        fs::write(
            &path,
            format!("rules:\n- {{name: good, match: [k], rate: 1}}\n- {second_rule}"),
        )
        .unwrap();
        let output = site.try_cli(&format!("rules apply {path}")).await;
        assert_eq!(output.code, 2);
        assert_has(&output.stderr, &[cause]);
    }
    for (line, cause) in [
        ("rules delete orders", "\"acme\" would be invalid"),
        ("rules set all --match --rate 0", "a value is required"),
        (
            "rules set all --match route=x,key --rate 1",
            "each term on its own",
        ),
        (
            "rules set orders --expires-in 1h --dry-run",
            "the whole rule ends",
        ),
        ("rules delete odrers", "no rule \"odrers\""),
        ("rules set odrers --rate 1", "a new one needs --match"),
        (
            "rules set orders --algorithm fixed_window --burst 2",
            "only to the token_bucket",
        ),
    ] {
        assert_has(&site.try_cli(line).await.stderr, &[cause]);
    }
    assert_eq!(
        site.json("rules history").await["revisions"][0]["revision"],
        2
    );
}

#[tokio::test]
async fn set_changes_only_the_fields_that_it_is_given() {
    let site = Site::shop().await;
    for (flags, summary) in [
        (
            "--burst 9 --mode shadow",
            "burst: (default) → 9, mode: (default) → shadow\n",
        ),
        (
            "--unset burst --per []",
            "burst: 9 → (default), per: (default) → []\n",
        ),
        (
            "--unlimited",
            "rate: 5 → (default), unlimited: (default) → true\n",
        ),
        (
            "--rate 3",
            "rate: (default) → 3, unlimited: true → (default)\n",
        ),
        ("--rate 3", "No changes."),
    ] {
        assert_has(
            &site.cli(&format!("rules set orders {flags}")).await,
            &[summary],
        );
    }
    assert_has(
        &site.cli("rules get orders").await,
        &["# From Postgres; state shadow", "period: 1d"],
    );
}

#[tokio::test]
async fn a_temporary_rule_ends_by_itself() {
    let site = Site::shop().await;
    site.cli("rules set block --match key=nobody --rate 0 --expires-in 1h")
        .await;
    assert_eq!(
        site.server.grpc.look("orders", "nobody").await.rule,
        "block"
    );
    site.postgres
        .execute("UPDATE rategate.rules SET expires_at = now() + '1s' WHERE name = 'block'")
        .await;
    site.server.grpc.wait_for_rule("orders", "orders", 5).await;
    assert_has(&site.cli("rules list block").await, &["block expired"]);
    assert_has(
        &site.try_cli("rules set block --rate 0").await.stderr,
        &["has expired"],
    );
    site.cli("rules set block --unset expires_at").await;
    assert_eq!(
        site.server.grpc.look("orders", "nobody").await.rule,
        "block"
    );
}

#[tokio::test]
async fn rules_from_files_are_shown_with_their_source_and_are_read_only() {
    let yaml = "rules: [{name: fixed, match: [key], rate: 1}]\n---\ndomain: tree\n\
                descriptors:\n- {key: k, value: v, rate_limit: {unit: day, requests_per_unit: 3}}";
    let site = Site::start(with_admin().rules(yaml)).await;
    assert_has(
        &site.cli("rules list").await,
        &[
            "rules.yaml:1 1 call a second for each key.",
            "tree k_v enforce",
            "rules.yaml:5 3 calls a day",
        ],
    );
    for line in [
        "rules set fixed --rate 2",
        "rules delete fixed",
        "rules set k_v --domain tree --rate 2",
    ] {
        assert_has(
            &site.try_cli(line).await.stderr,
            &["read-only", "rules.yaml"],
        );
    }
    site.cli("rules set more --overrides fixed --match key=acme --rate 2")
        .await;
    assert_eq!(site.cli("rules export").await.lines().count(), 2);
}

#[tokio::test]
async fn a_large_apply_says_how_it_is_getting_on() {
    let (site, file) = (Site::shop().await, tempfile::NamedTempFile::new().unwrap());
    let rules = (0..5000).map(|n| format!("- {{name: r{n}, match: [k={n}], rate: 1}}\n"));
    std::fs::write(&file, format!("rules:\n{}", String::from_iter(rules))).unwrap();
    let output = site
        .try_cli(&format!("rules apply {}", file.path().display()))
        .await;
    assert_eq!(output.code, 0, "{}", output.stderr);
    assert_has(&output.stderr, &["s  read 5000 rules"]);
}
