//! `rategate callers list`, `get`, `set` and `delete`.

use reqwest::Method;
use serde_json::json;
use tempfile::NamedTempFile;

use super::{DIGEST_OF_ABC, Site, assert_has, cli, commit_once_awaited, unaligned, with_admin};
use crate::support::{Postgres, rategate, run};

#[tokio::test]
async fn set_changes_only_what_it_is_given() {
    let site = Site::start(with_admin()).await;
    let set = async |rest: &str| site.cli(&format!("callers set key=k1 {rest}")).await;
    assert_has(
        &site.try_cli("callers set key=k1").await.stderr,
        &["needs KEY=VALUE"],
    );
    assert_has(&set("customer=42 --dry-run").await, &["would be added"]);
    assert_eq!(site.callers().await, "");
    assert_eq!(
        set("customer=42 plan=free").await,
        "The caller is added: customer=42 plan=free\n"
    );
    assert_has(&set("plan=free").await, &["is unchanged"]);
    set("plan=pro tz= --expires-at 2999-01-01T01:00:00+01:00").await;
    set("--unset customer").await;
    assert_eq!(
        site.callers().await,
        "default key k1 {plan=pro,tz=} 2999-01-01 00:00:00"
    );

    set("--expires-at 2020-01-01").await;
    assert_has(
        &site.cli("callers get key=k1").await,
        &["key=k1 expired Postgres plan=pro"],
    );
    assert_has(
        &site.try_cli("callers set key=k1 plan=max").await.stderr,
        &["has expired"],
    );
    assert_has(&set("--expires-in 2h").await, &["until "]);
    set("--expires-at never").await;

    let caller = json!({"caller": {"entry": "key", "value": "k1"}});
    assert_eq!(
        site.api(Method::POST, "callers/delete?dry_run=true", caller)
            .await
            .0,
        400
    );
    site.cli("callers delete key=k1 --dry-run").await;
    assert_eq!(
        site.try_cli("callers delete key=k1 --domain edge")
            .await
            .code,
        2
    );
    assert_eq!(site.callers().await, "default key k1 {plan=pro,tz=}");
    site.cli("callers delete key=k1").await;
    assert_eq!(site.callers().await, "");
}

#[tokio::test]
async fn set_keeps_what_the_application_writes_at_the_same_time() {
    let site = Site::start(with_admin()).await;
    site.cli("callers set key=k1 plan=free").await;
    let mut application = site.postgres.connect().await;
    let upgrade = sqlx::raw_sql("BEGIN; UPDATE rategate.callers SET adds = '{plan=pro}'");
    upgrade.execute(&mut application).await.unwrap();
    let commit = commit_once_awaited(application);
    tokio::join!(site.cli("callers set key=k1 customer=42"), commit);
    assert_eq!(
        site.callers().await,
        "default key k1 {plan=pro,customer=42}"
    );
}

#[tokio::test]
async fn a_key_finds_its_digest_and_never_replaces_it() {
    let site = Site::start(with_admin()).await;
    site.cli("callers set key=abc customer=42").await;
    site.cli("callers set key=abc --hash").await;
    site.cli("callers set key=abc plan=pro").await;
    assert_eq!(
        site.callers().await,
        format!("default key {DIGEST_OF_ABC} {{customer=42,plan=pro}}")
    );
    assert_eq!(
        site.json("callers get key=abc").await["value"],
        DIGEST_OF_ABC
    );

    let input = NamedTempFile::new().unwrap();
    std::fs::write(&input, "abc\r\n").unwrap();
    let mut delete = rategate(&[
        "callers",
        "delete",
        "key=-",
        "--database-url",
        &site.postgres.url(),
    ]);
    delete.stdin(input.reopen().unwrap());
    assert_has(&run(delete).await.stdout, &["is removed"]);
    assert_eq!(site.callers().await, "");
}

#[tokio::test]
async fn rows_that_sql_wrote_are_found_in_any_spelling() {
    let site = Site::start(with_admin()).await;
    let rows = "INSERT INTO rategate.callers (entry, value, adds) VALUES
        ('ip', '10.0.0.0/8', '{list=deny}'), ('ip', '10.1.2.3/16', '{list = allow}'),
        ('ip', '2001:DB8::1', '{list=deny}'), ('ip', '10.0.0.0/33', '{list=deny}')";
    site.postgres.execute(rows).await;
    assert_eq!(
        site.json("callers get ip=10.1.9.9").await["value"],
        "10.1.2.3/16"
    );
    assert_eq!(site.json("callers list list=allow").await["total"], 1);
    assert_eq!(site.try_cli("callers delete ip=10.1.9.9").await.code, 2);
    assert_has(
        &site.cli("callers list").await,
        &["10.0.0.0/33 invalid Postgres `value` starts"],
    );
    assert_has(
        &site.try_cli("callers export").await.stderr,
        &["is invalid"],
    );

    site.cli("callers set ip=2001:db8:0::1 list=allow").await;
    for value in ["10.0.0.0/33", "10.1.0.0/16", "10.0.0.0/8"] {
        site.cli(&format!("callers delete ip={value}")).await;
    }
    assert_eq!(site.callers().await, "default ip 2001:DB8::1 {list=allow}");
}

#[tokio::test]
async fn the_list_is_searched_and_paged() {
    let site = Site::start(with_admin()).await;
    let rows = "INSERT INTO rategate.callers (entry, value, adds)
        SELECT 'key', 'k' || n, ARRAY['customer=' || n / 2, 'plan=pro'] FROM generate_series(100, 219) n";
    site.postgres.execute(rows).await;
    let page = site.try_cli("callers list").await;
    assert_eq!(page.stdout.lines().count(), 51);
    assert_has(&page.stderr, &["Showing 50 of 120 callers"]);
    assert_eq!(
        site.cli("callers list --limit all").await.lines().count(),
        121
    );
    assert_eq!(
        site.json("callers list").await["callers"]
            .as_array()
            .unwrap()
            .len(),
        120
    );
    assert_eq!(
        site.cli("callers list plan=pro customer=60").await,
        "DOMAIN CALLER STATE SOURCE ADDS\n\
         default key=k120 active Postgres customer=60 plan=pro\n\
         default key=k121 active Postgres customer=60 plan=pro\n"
    );
    for filter in ["customer=6", "--entry ip", "--domain edge"] {
        assert_eq!(
            site.cli(&format!("callers list {filter}")).await,
            "No callers.\n"
        );
    }
    let (_, page) = site
        .api(Method::POST, "callers/list", json!({"offset": 119}))
        .await;
    assert_eq!(
        json!([page["total"], page["callers"][0]["value"]]),
        json!([120, "k219"])
    );
}

#[tokio::test]
async fn a_key_is_in_no_message_log_or_history_and_rules_leave_callers_alone() {
    let site = Site::start(with_admin().args(["--log-level", "debug"])).await;
    for (line, code) in [
        ("get key=k_secret", 2),
        ("get k_secret", 2),
        ("delete key=k_secret", 2),
        ("set key=k1 k_secret", 2),
        ("set key=sha256:k_secret plan=pro", 2),
        ("set key=k_secret plan=pro", 0),
    ] {
        let output = site.try_cli(&format!("callers {line}")).await;
        assert_eq!(output.code, code, "{output:?}");
        assert!(!format!("{output:?}").contains("k_secret"), "{output:?}");
    }
    assert_eq!(site.cli("rules history").await, "No revisions.\n");
    assert!(!site.server.process.log().contains("k_secret"));

    let rules = NamedTempFile::new().unwrap();
    std::fs::write(&rules, "rules: []").unwrap();
    site.cli(&format!(
        "rules apply {} --prune --all-domains",
        rules.path().display()
    ))
    .await;
    assert_eq!(site.callers().await, "default key k_secret {plan=pro}");
}

#[tokio::test]
async fn the_commands_need_no_service_and_work_through_pgbouncer() {
    let postgres = Postgres::start().await;
    let (_bouncer, url) = postgres.behind_pgbouncer().await;
    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, "key,plan\nk1,pro\nk2,free\n").unwrap();
    for (line, said) in [
        ("set key=k1 plan=free", "is added"),
        (
            &format!("import {}", file.path().display()),
            "1 added, 1 changed",
        ),
        ("get key=k1", "plan=pro"),
        ("list plan=free", "key=k2"),
        ("delete key=k2", "is removed"),
        ("export", "key,plan\nk1,pro\n"),
    ] {
        let mut command = rategate(&["callers"]);
        command.args(line.split(' ')).args(["--database-url", &url]);
        let output = run(command).await;
        assert!(output.stdout.contains(said), "{line}: {output:?}");
    }
}

#[tokio::test]
async fn a_mistyped_address_is_refused_by_set_and_in_a_rule_file() {
    let (site, file) = (
        Site::start(with_admin()).await,
        NamedTempFile::new().unwrap(),
    );
    for value in ["1.2.3.*", "1.2.3.4-1.2.3.9", "1.2.3.400", "2001:db8::*"] {
        let yaml = format!("callers: [{{entry: ip, value: '{value}', adds: [list=deny]}}]");
        std::fs::write(&file, yaml).unwrap();
        for line in [
            format!("callers set ip={value} list=deny"),
            format!("rules validate {}", file.path().display()),
        ] {
            assert_has(&site.try_cli(&line).await.stderr, &["not an address"]);
        }
    }
    assert_eq!(site.callers().await, "");
}

#[tokio::test]
async fn joined_keys_are_refused_and_what_is_printed_can_be_pasted() {
    let site = Site::start(with_admin()).await;
    for line in [
        "set key=k1 customer=1,plan=pro",
        "set key=k1 customer=9, plan=pro",
        "set key=k1,customer=9 plan=pro",
        "list customer=1,plan=pro",
        "import none.csv list=deny,why=spam",
    ] {
        let output = site.try_cli(&format!("callers {line}")).await;
        assert_has(&output.stderr, &["an argument of its own"]);
    }
    let set = [
        "callers",
        "set",
        "key=k1",
        "regions=eu,us",
        "name=Ann's shop",
    ];
    assert_eq!(
        cli(&site.server, &set).await.stdout,
        "The caller is added: regions=eu,us 'name=Ann'\\''s shop'\n"
    );
}

const CALLER_IN_A_FILE: &str = "callers: [{entry: key, value: k1, adds: [plan=pro]}]\n";

#[tokio::test]
async fn callers_in_files_are_listed_but_read_only() {
    let server = with_admin().rules(CALLER_IN_A_FILE).start().await;
    for (line, said) in [
        ("list plan=pro", "default key=k1 active files plan=pro"),
        ("list plan=free", "No callers."),
        ("get key=k1", "files plan=pro"),
        ("set key=k1 plan=free", "read-only"),
        ("delete key=k1", "read-only"),
        ("set key=k2 plan=free", "no --database-url"),
        ("export", "no --database-url"),
    ] {
        let args = Vec::from_iter(["callers"].into_iter().chain(line.split(' ')));
        let output = cli(&server, &args).await;
        assert_has(&unaligned(&(output.stdout + &output.stderr)), &[said]);
    }

    let site = Site::start(with_admin().rules(CALLER_IN_A_FILE)).await;
    site.cli("callers set key=k0 plan=free").await;
    for (offset, source) in [(0, "files"), (1, "Postgres")] {
        let filter = json!({"offset": offset, "limit": 1});
        let (_, page) = site.api(Method::POST, "callers/list", filter).await;
        assert_eq!(page["callers"].as_array().unwrap().len(), 1);
        assert_eq!(
            json!([page["total"], page["callers"][0]["source"]]),
            json!([2, source])
        );
    }
}

#[tokio::test]
async fn applying_rules_says_that_it_leaves_out_their_callers() {
    let (site, file) = (Site::shop().await, NamedTempFile::new().unwrap());
    let apply = format!(
        "rules apply {} --prune --all-domains",
        file.path().display()
    );
    std::fs::write(&file, CALLER_IN_A_FILE).unwrap();
    assert_has(&site.try_cli(&apply).await.stderr, &["holds only callers"]);
    assert_eq!(site.json("rules list").await["total"], 2);

    std::fs::write(&file, format!("{CALLER_IN_A_FILE}rules: []")).unwrap();
    let output = site.try_cli(&apply).await;
    assert_has(&output.stdout, &["2 changes"]);
    assert_has(&output.stderr, &["left out: 1 caller ", "callers import"]);
}
