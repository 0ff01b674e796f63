//! All of `deploy/` that can be checked without a Docker engine or a cluster.

mod kubernetes;
mod monitoring;

use std::fs;

use serde_json::Value;

use crate::support::{PROGRAM, free_port, must_succeed, rategate, repo_path, run, tool};

fn read(path: &str) -> String {
    fs::read_to_string(repo_path(path)).unwrap()
}

fn documents(yaml: &str) -> Vec<Value> {
    serde_saphyr::from_multiple(yaml).unwrap()
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn text(value: &Value) -> &str {
    value
        .as_str()
        .unwrap_or_else(|| panic!("{value} is no text"))
}

async fn assert_is_a_setting(variable: &str) {
    let help = run(rategate(&["serve", "--help"])).await.stdout;
    assert!(
        help.contains(&format!("{variable}=")) || help.contains(&format!("{variable}]")),
        "{variable}"
    );
}

#[tokio::test]
async fn compose_publishes_on_loopback_only_and_mounts_files_that_exist() {
    let mut compose = tool("docker-compose");
    compose
        .arg("-f")
        .arg(repo_path("deploy/compose.yaml"))
        .args(["config", "--format", "json"]);
    let config: Value =
        serde_json::from_str(&must_succeed(compose.env("RATEGATE_ADMIN_TOKEN", "t"))).unwrap();
    let services = config["services"].as_object().unwrap();
    let ports: Vec<_> = services
        .values()
        .flat_map(|service| items(&service["ports"]))
        .collect();
    assert!(
        ports.len() == 5 && ports.iter().all(|port| port["host_ip"] == "127.0.0.1"),
        "{ports:?}"
    );
    for volume in services
        .values()
        .flat_map(|service| items(&service["volumes"]))
    {
        assert!(fs::exists(text(&volume["source"])).unwrap(), "{volume}");
    }
    for variable in services["rategate"]["environment"]
        .as_object()
        .unwrap()
        .keys()
    {
        assert_is_a_setting(variable).await;
    }
}

#[tokio::test]
async fn the_dockerfile_sets_real_settings_and_is_given_all_that_the_build_reads() {
    let dockerfile = read("deploy/Dockerfile");
    let setting = dockerfile
        .lines()
        .find_map(|line| line.strip_prefix("ENV "))
        .unwrap();
    assert_is_a_setting(setting.split('=').next().unwrap()).await;
    let sent = read(".dockerignore");
    for needed in [
        "Cargo.lock",
        "build.rs",
        "benches",
        "migrations",
        "proto",
        "src",
    ] {
        assert!(
            sent.contains(&format!("!{needed}\n")) && repo_path(needed).exists(),
            "{needed}"
        );
    }
}

#[test]
fn envoy_takes_the_shipped_configuration_as_it_is() {
    must_succeed(
        tool("envoy")
            .args(["--mode", "validate", "-c"])
            .arg(repo_path("deploy/envoy/envoy.yaml")),
    );
}

#[test]
fn the_demo_shows_200s_turning_into_429s_and_cleans_up() {
    let temp = tempfile::TempDir::new().unwrap();
    fs::set_permissions(&temp, std::os::unix::fs::PermissionsExt::from_mode(0o755)).unwrap();
    let ports = ["EDGE_PORT", "APP_PORT", "GRPC_PORT"].map(|name| (name, free_port().to_string()));
    let mut demo = std::process::Command::new(repo_path("deploy/demo"));
    let said = must_succeed(
        demo.env("RATEGATE", PROGRAM)
            .env("TMPDIR", temp.path())
            .envs(ports.clone()),
    );
    let statuses = said
        .lines()
        .filter_map(|line| line.strip_prefix("  GET /login: ")?.get(..3));
    assert_eq!(
        statuses.collect::<Vec<_>>().join(" "),
        "200 200 200 200 200 429 429 200 200 429",
        "{said}"
    );
    assert_eq!(fs::read_dir(&temp).unwrap().count(), 0);
    assert!(
        ports
            .iter()
            .all(|(_, port)| std::net::TcpStream::connect(format!("127.0.0.1:{port}")).is_err())
    );
}
