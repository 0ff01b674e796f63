//! `rategate callers import` and `export`. The forms of CSV are tested beside their reader.

use std::net::Ipv4Addr;

use reqwest::Method;
use serde_json::Value;
use tempfile::NamedTempFile;

use super::{DIGEST_OF_ABC, Site, TOKEN, assert_has, commit_once_awaited, with_admin};
use crate::support::{Output, Process, eventually, rategate};

async fn import(site: &Site, csv: &str, rest: &str) -> Output {
    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, csv).unwrap();
    let line = format!("callers import {} {rest}", file.path().display());
    site.try_cli(line.trim_end()).await
}

async fn counts(site: &Site, csv: &str, rest: &str) -> String {
    let output = import(site, csv, rest).await;
    assert_eq!(output.code, 0, "{output:?}");
    output.stdout.lines().last().unwrap().to_owned()
}

/// Counts the rows by the transaction that last wrote them.
async fn rows_by_age(site: &Site) -> Vec<i64> {
    let select =
        "SELECT count(*) FROM rategate.callers GROUP BY xmin::text::int8 ORDER BY xmin::text::int8";
    let mut connection = site.postgres.connect().await;
    sqlx::query_scalar(select)
        .fetch_all(&mut connection)
        .await
        .unwrap()
}

#[tokio::test]
async fn an_import_writes_only_what_differs_and_prunes_only_its_entry_and_domain() {
    let site = Site::start(with_admin()).await;
    let first = "\u{feff}Customers;;\r\nKey;Customer;Plan\r\nk1;1;pro\r\n\r\nk2;2;pro\r\nk3;3;pro\r\nk1;1;pro\r\n";
    assert_eq!(
        import(&site, first, "").await.stdout,
        "Entry: key. Adds: customer, plan. Domain: default.\n3 added, 0 changed, 0 unchanged, 0 removed.\n"
    );
    let others = "INSERT INTO rategate.callers VALUES ('edge', 'key', 'k3', '{a=1}'), ('default', 'user', 'k3', '{a=1}')";
    site.postgres.execute(others).await;

    let second = "key,plan,customer\nk1,pro,1\nk2,,2\nk4,free,4\n";
    let dry_run = counts(&site, second, "--prune --dry-run").await;
    assert_has(
        &dry_run,
        &["1 added, 1 changed, 1 unchanged, 1 removed; a dry run"],
    );
    assert_eq!(rows_by_age(&site).await, [3, 2]);
    assert_has(
        &import(&site, second, "").await.stderr,
        &["Left alone: 1 caller "],
    );
    assert_eq!(rows_by_age(&site).await, [2, 2, 2]);
    assert_has(
        &import(&site, "key,plan\n", "--prune").await.stderr,
        &["has no rows"],
    );
    assert_eq!(
        counts(&site, second, "--prune").await,
        "0 added, 0 changed, 3 unchanged, 1 removed."
    );
    assert_eq!(
        site.callers().await,
        "default key k1 {customer=1,plan=pro}\ndefault key k2 {customer=2}\n\
         default key k4 {plan=free,customer=4}\ndefault user k3 {a=1}\nedge key k3 {a=1}"
    );
}

#[tokio::test]
async fn one_list_does_not_prune_another() {
    let site = Site::start(with_admin()).await;
    let rows = "INSERT INTO rategate.callers (entry, value, adds) VALUES ('remote_address', '192.0.2.1', '{list=allow}'),
        ('remote_address', '192.0.2.2', '{list=deny}'), ('remote_address', '192.0.2.3/32', '{list=deny}')";
    site.postgres.execute(rows).await;
    assert_eq!(
        counts(
            &site,
            "192.0.2.3\n",
            "list=deny --entry remote_address --prune"
        )
        .await,
        "0 added, 0 changed, 1 unchanged, 1 removed."
    );
    assert_eq!(
        site.callers().await,
        "default remote_address 192.0.2.1 {list=allow}\ndefault remote_address 192.0.2.3/32 {list=deny}"
    );
}

#[tokio::test]
async fn an_import_sets_and_prunes_only_the_keys_that_it_names() {
    let site = Site::start(with_admin()).await;
    site.cli("callers set key=k1 customer=42 plan=pro --expires-at 2999-01-01")
        .await;
    site.cli("callers set key=k4 []").await;
    let deny = "list=deny --entry key --prune";
    let output = import(&site, "k1\nk2\n", deny).await;
    assert_has(&output.stdout, &["1 added, 1 changed"]);
    assert_has(
        &output.stderr,
        &["1 of these callers expired or will expire"],
    );
    assert_has(&counts(&site, "k1\nk2\n", deny).await, &["2 unchanged"]);
    counts(&site, "key,customer,plan\nk1,43,\n", "--prune").await;
    assert_eq!(
        site.callers().await,
        "default key k1 {customer=43,list=deny} 2999-01-01 00:00:00\n\
         default key k2 {list=deny}\ndefault key k4 {}"
    );
    assert_eq!(
        counts(&site, "k3\n", deny).await,
        "1 added, 1 changed, 0 unchanged, 1 removed."
    );
    assert_eq!(
        site.callers().await,
        "default key k1 {customer=43} 2999-01-01 00:00:00\n\
         default key k3 {list=deny}\ndefault key k4 {}"
    );

    site.postgres.execute("TRUNCATE rategate.callers").await;
    site.cli("callers set key=abc customer=42").await;
    counts(&site, "abc\n", "list=deny --entry key --hash").await;
    assert_eq!(
        site.callers().await,
        format!("default key {DIGEST_OF_ABC} {{customer=42,list=deny}}")
    );
}

#[tokio::test]
async fn an_import_keeps_what_the_application_writes_at_the_same_time() {
    let site = Site::start(with_admin()).await;
    site.cli("callers set key=k1 plan=free").await;
    let mut application = site.postgres.connect().await;
    let write = "BEGIN; UPDATE rategate.callers SET adds = '{plan=pro}';
        INSERT INTO rategate.callers VALUES ('default', 'key', 'k2', '{plan=max}')";
    sqlx::raw_sql(write)
        .execute(&mut application)
        .await
        .unwrap();
    let commit = commit_once_awaited(application);
    tokio::join!(counts(&site, "k1\nk2\n", "list=deny --entry key"), commit);
    assert_eq!(
        site.callers().await,
        "default key k1 {plan=pro,list=deny}\ndefault key k2 {plan=max,list=deny}"
    );
}

#[tokio::test]
async fn a_new_row_that_hides_a_wider_range_is_warned_of() {
    let site = Site::start(with_admin()).await;
    site.cli("callers set ip=10.0.0.0/8 list=deny").await;
    for (rest, warns) in [
        ("10.1.0.1 customer=1", true),
        ("10.1.0.2 customer=1 list=deny", false),
        ("10.2.0.0/16 []", false),
        ("10.2.0.1 customer=1", false),
    ] {
        let output = site.try_cli(&format!("callers set ip={rest}")).await;
        assert_eq!(
            (output.code, output.stderr.contains("range's `list`")),
            (0, warns),
            "{rest}"
        );
    }
    let csv = "ip,customer\n10.1.0.3,1\n10.2.0.3,1\n11.0.0.1,1\n";
    assert_has(
        &import(&site, csv, "--dry-run").await.stderr,
        &["`list` no longer applies to 1 of the new callers"],
    );
}

#[tokio::test]
async fn import_and_delete_say_when_a_rule_file_wins() {
    let rules = "callers: [{entry: key, value: k1, adds: [plan=pro]}]";
    let site = Site::start(with_admin().rules(rules)).await;
    let both = "key,plan\nk1,free\nk2,free\n";
    for (csv, rest) in [(both, ""), ("key,plan\nk2,free\n", "--prune --dry-run")] {
        assert_has(
            &import(&site, csv, rest).await.stderr,
            &["for 1 of these callers a rule file"],
        );
    }
    assert_has(
        &site.try_cli("callers delete key=k1").await.stderr,
        &["stays active"],
    );
    assert_eq!(site.try_cli("callers delete key=k2").await.stderr, "");
}

#[tokio::test]
async fn hashing_replaces_a_stored_key_and_a_later_import_keeps_the_digest() {
    let site = Site::start(with_admin()).await;
    counts(&site, "key,plan\nabc,free\n", "").await;
    for (plan, flag, said) in [
        ("free", "--hash", "1 changed"),
        ("free", "--hash", "1 unchanged"),
        ("pro", "--prune", "1 changed"),
    ] {
        assert_has(
            &counts(&site, &format!("key,plan\nabc,{plan}\n"), flag).await,
            &[said],
        );
        assert_eq!(
            site.callers().await,
            format!("default key {DIGEST_OF_ABC} {{plan={plan}}}")
        );
    }
}

#[tokio::test]
async fn a_bad_file_changes_nothing_and_is_told_its_lines() {
    let site = Site::start(with_admin()).await;
    let csv = "key,plan\nk_secret1,pro\nk_secret2,#N/A\nk3,pro\nk_secret1,free\n";
    let output = import(&site, csv, "").await;
    assert_eq!(output.code, 2);
    assert_has(
        &output.stderr,
        &["line 3: column 2", "line 5: line 2 has the same caller"],
    );
    assert!(!output.stderr.contains("k_secret"));
    let many = import(
        &site,
        &format!("key,plan\nk1,pro\n{}", "k2,#N/A\n".repeat(25)),
        "",
    )
    .await;
    assert_has(&many.stderr, &["line 12: ", "and 15 more"]);
    let elsewhere = import(&site, "key,plan,domain\nk1,pro,edge\n", "--domain core").await;
    assert_has(&elsewhere.stderr, &["line 2: column 3 has another domain"]);
    assert_eq!(site.callers().await, "");
}

#[tokio::test]
async fn an_import_shows_its_progress_and_is_undone_if_postgres_refuses_its_last_row() {
    let site = Site::start(with_admin()).await;
    site.cli("callers set key=old plan=pro").await;
    let gate = "CREATE FUNCTION gate() RETURNS trigger LANGUAGE plpgsql AS
            'BEGIN PERFORM pg_advisory_xact_lock(7); RAISE ''refused''; END';
        CREATE TRIGGER gate BEFORE INSERT ON rategate.callers FOR EACH ROW
            WHEN (NEW.value = 'k10000') EXECUTE FUNCTION gate()";
    site.postgres.execute(gate).await;
    let mut holder = site.postgres.connect().await;
    sqlx::raw_sql("SELECT pg_advisory_lock(7)")
        .execute(&mut holder)
        .await
        .unwrap();

    let file = NamedTempFile::new().unwrap();
    let rows = String::from_iter((0..=10_000).map(|n| format!("k{n},pro\n")));
    std::fs::write(&file, format!("key,plan\n{rows}")).unwrap();
    let mut command = rategate(&["callers", "import", "--prune", "--admin-token", TOKEN]);
    command
        .args(["--admin-addr", &site.server.admin_addr])
        .arg(file.path());
    let mut import = Process::spawn(command);
    import.wait_for_log("writing: 10000 of 10001 rows").await;
    assert_eq!(site.callers().await, "default key old {plan=pro}");
    // Other rows can be written meanwhile.
    site.cli("callers set user=ann plan=pro").await;
    site.cli("callers delete user=ann").await;

    drop(holder);
    assert_eq!(import.wait_for_exit().await.code(), Some(2));
    assert_has(&import.log(), &["Postgres: refused"]);
    assert_eq!(site.callers().await, "default key old {plan=pro}");
    let (_, progress) = site.api(Method::GET, "callers/import", Value::Null).await;
    assert_eq!(progress["stage"], Value::Null);
}

#[tokio::test]
async fn importing_an_export_gives_the_same_rows() {
    let site = Site::start(with_admin()).await;
    let rows = r#"INSERT INTO rategate.callers VALUES
        ('default', 'key', '=1+1', '{Plan=@x,note=,domain=a;-b}', '2999-01-01 00:00:00.123456Z'),
        ('-edge', 'X-Api-Key', ' ''k1 ', '{"note=a,\"b\"",id=007}', NULL),
        ('default', 'remote_address', '10.0.0.0/8', '{}', '9998-12-31Z')"#;
    site.postgres.execute(rows).await;
    let list = async || {
        let mut page = site.json("callers list").await;
        for caller in page["callers"].as_array_mut().unwrap() {
            caller["adds"]
                .as_array_mut()
                .unwrap()
                .sort_by_key(Value::to_string);
        }
        page
    };
    let (before, csv) = (list().await, site.try_cli("callers export").await.stdout);
    assert_has(
        &counts(&site, &csv, "--prune").await,
        &["0 changed, 3 unchanged, 0 removed"],
    );
    site.postgres.execute("TRUNCATE rategate.callers").await;
    assert_has(&counts(&site, &csv, "").await, &["3 added"]);
    assert_eq!(list().await, before);
    assert_eq!(
        site.cli("callers export --entry remote_address").await,
        "remote_address,domain,expires_at\n'10.0.0.0/8,default,9998-12-31T00:00:00Z\n"
    );
}

#[tokio::test]
async fn a_deny_list_of_100_000_addresses_and_ranges_is_one_rule_and_one_import() {
    let rules = "rules: [{name: deny-list, match: [list=deny], rate: 0}]";
    let site = Site::start(with_admin().rules(rules)).await;
    let lines = (0..100_000_u32).map(|n| match n % 3 {
        0 => format!("{}\n", Ipv4Addr::from(0x0a00_0001 + (n << 8))),
        1 => format!("{}/24\n", Ipv4Addr::from(0x0a00_0000 + (n << 8))),
        _ => format!("2001:db8:{:x}:{:x}::/64\n", n >> 16, n & 0xffff),
    });
    let said = counts(
        &site,
        &String::from_iter(lines),
        "list=deny --entry remote_address",
    )
    .await;
    assert_has(&said, &["100000 added"]);
    site.server
        .wait_for_metric("rategate_callers_loaded", 100_000)
        .await;

    let allows = async |address: &str| {
        let descriptor = format!("remote_address={address}");
        site.server.grpc.allows("default", &[&descriptor]).await
    };
    for denied in [
        "10.0.0.1",
        "10.0.1.77",
        "::ffff:10.0.1.77",
        "2001:db8:0:2::9",
        "11.134.159.1",
    ] {
        assert!(!allows(denied).await, "{denied}");
    }
    for allowed in ["10.0.0.2", "10.0.2.1", "2001:db8:0:3::9"] {
        assert!(allows(allowed).await, "{allowed}");
    }
    site.cli("callers set remote_address=10.0.1.77 []").await;
    eventually("the exception is live", async || allows("10.0.1.77").await).await;
    assert!(!allows("10.0.1.78").await);
}
