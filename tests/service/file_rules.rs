//! Rules from YAML files, edited while the service runs.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use tempfile::TempDir;

use crate::support::{Builder, Rategate, eventually, replace_file};

/// One rule, named after its route.
fn rule(route: &str, rate: impl std::fmt::Display) -> String {
    format!("rules:\n  - name: {route}\n    match: [route={route}]\n    rate: {rate}\n")
}

/// With the timer out of the way, so that only the change itself can cause a reload.
fn watching(path: &Path) -> Builder {
    Rategate::builder().env("RATEGATE_RULES", path).args([
        "--refresh-interval",
        "1h",
        "--default-limit",
        "off",
    ])
}

#[tokio::test]
async fn a_file_is_reloaded_whether_it_is_replaced_or_written_in_place() {
    let dir = TempDir::new().unwrap();
    let path = dir.path().join("limits.yaml");
    fs::write(&path, rule("orders", 1)).unwrap();
    let server = watching(&path).start().await;
    assert_eq!(server.grpc.look("orders", "ann").await.limit, 1);
    for rate in [2, 4] {
        replace_file(&path, rule("orders", rate));
        server.grpc.wait_for_rule("orders", "orders", rate).await;
        fs::write(&path, rule("orders", rate + 1)).unwrap();
        server
            .grpc
            .wait_for_rule("orders", "orders", rate + 1)
            .await;
    }
}

#[tokio::test]
async fn files_can_join_and_leave_a_folder() {
    let dir = TempDir::new().unwrap();
    fs::write(dir.path().join("orders.yaml"), rule("orders", 1)).unwrap();
    fs::write(dir.path().join("orders.yaml~"), "an editor's backup").unwrap();
    let server = watching(dir.path()).start().await;
    fs::write(dir.path().join("search.yml"), rule("search", 2)).unwrap();
    server.grpc.wait_for_rule("search", "search", 2).await;
    fs::remove_file(dir.path().join("orders.yaml")).unwrap();
    server.grpc.wait_for_rule("orders", "", 0).await;
}

/// Updates a mounted ConfigMap as the kubelet does: a new folder, then one swap of `..data`.
fn publish(mount: &Path, version: u64) {
    let folder = |version| format!("..2030_01_01_00_00_0{version}.1");
    fs::create_dir(mount.join(folder(version))).unwrap();
    fs::write(
        mount.join(folder(version)).join("rules.yaml"),
        rule("orders", version),
    )
    .unwrap();
    symlink(folder(version), mount.join("..data_tmp")).unwrap();
    fs::rename(mount.join("..data_tmp"), mount.join("..data")).unwrap();
    match version {
        1 => symlink("..data/rules.yaml", mount.join("rules.yaml")).unwrap(),
        _ => fs::remove_dir_all(mount.join(folder(version - 1))).unwrap(),
    }
}

#[tokio::test]
async fn a_config_map_loads_once_and_each_swap_takes_effect() {
    let mount = TempDir::new().unwrap();
    publish(mount.path(), 1);
    let by_folder = watching(mount.path()).start().await;
    let by_file = watching(&mount.path().join("rules.yaml")).start().await;
    for version in 2..=4 {
        publish(mount.path(), version);
        for server in [&by_folder, &by_file] {
            server.grpc.wait_for_rule("orders", "orders", version).await;
            let metrics = server.metrics().await;
            assert_eq!(metrics.value("rategate_rules_loaded"), 1.0);
            assert_eq!(metrics.value("rategate_rules_rejected"), 0.0);
        }
    }
}

#[tokio::test]
async fn a_broken_file_keeps_its_last_good_rules_while_another_changes() {
    let dir = TempDir::new().unwrap();
    let (red, blue) = (dir.path().join("red.yaml"), dir.path().join("blue.yaml"));
    fs::write(&red, rule("red", 1)).unwrap();
    fs::write(&blue, rule("blue", 1)).unwrap();
    let server = watching(dir.path()).start().await;
    let breakages = [
        (rule("red", "lots"), "red.yaml:4"),
        (rule("red", 5).replace("rate", "rte"), "did you mean `rate`"),
        (String::new(), "rules: []"),
        (rule("red", 5).replace("route=", "route~("), "route~(red"),
    ];
    for (rate, (broken, report)) in (2..).zip(breakages) {
        replace_file(&red, broken);
        replace_file(&blue, rule("blue", rate));
        server.process.wait_for_log(report).await;
        server.grpc.wait_for_rule("blue", "blue", rate).await;
        assert_eq!(server.grpc.look("red", "ann").await.limit, 1, "{report}");
        server.wait_for_metric("rategate_rules_rejected", 1).await;
    }
    replace_file(&red, rule("red", 9));
    server.grpc.wait_for_rule("red", "red", 9).await;
    server.wait_for_metric("rategate_rules_rejected", 0).await;
}

#[tokio::test]
async fn a_file_that_has_gone_keeps_its_rules_until_it_is_back() {
    let dir = TempDir::new().unwrap();
    let path = dir.path().join("limits.yaml");
    fs::write(&path, rule("orders", 1)).unwrap();
    let server = watching(&path).start().await;
    fs::remove_file(&path).unwrap();
    let errors = async || {
        server
            .metrics()
            .await
            .value("rategate_rules_refresh_errors_total")
    };
    eventually("the loss is noticed", async || errors().await > 0.0).await;
    assert_eq!(server.grpc.look("orders", "ann").await.limit, 1);
    replace_file(&path, rule("orders", 2));
    server.grpc.wait_for_rule("orders", "orders", 2).await;
}

#[tokio::test]
async fn a_bad_file_stops_the_start_and_is_shown_where() {
    let twice = format!(
        "{}  - {{name: orders, match: [key], rate: 1}}\n",
        rule("orders", 1)
    );
    for (yaml, place, cause) in [
        (
            rule("orders", 1).replace("rate", "rte"),
            "rules.yaml:4",
            "did you mean `rate`",
        ),
        (rule("orders", "1000000000001"), "rules.yaml:2", "rate"),
        (
            rule("orders", "1\n    overrides: nothing"),
            "rules.yaml:2",
            "nothing",
        ),
        (twice, "rules.yaml:5", "orders"),
        (String::new(), "rules.yaml", "rules: []"),
    ] {
        let log = Rategate::builder().rules(&yaml).fails_to_start().await;
        assert!(log.contains(place) && log.contains(cause), "{yaml}\n{log}");
    }
}

#[tokio::test]
async fn a_file_as_people_save_it_means_what_it_says() {
    let yaml = "\u{feff}rules:\r\n- name: orders\r\n  match: [route = orders, key]\r\n  \
                rate: \"2\"\r\n  period: 1 hour\r\n  mode: Enforce\r\n";
    let server = Rategate::builder().rules(yaml).start().await;
    assert_eq!(server.grpc.admitted("orders", "ann", 3).await, 2);
}
