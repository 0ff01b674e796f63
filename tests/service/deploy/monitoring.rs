//! The alerts and the dashboard, against a real Prometheus.

use std::fs;

use serde_json::Value;
use tempfile::TempDir;

use super::{documents, items, read, text};
use crate::support::{
    Process, Rategate, Redis, eventually, free_port, http, must_succeed, repo_path, tool,
};

#[test]
fn promtool_passes_the_configuration_and_the_alerts_tests() {
    for args in [
        ["check", "config", "prometheus.yaml"],
        ["check", "rules", "alerts.yaml"],
        ["test", "rules", "alerts_test.yaml"],
    ] {
        must_succeed(
            tool("promtool")
                .args(args)
                .current_dir(repo_path("deploy/prometheus")),
        );
    }
}

#[tokio::test]
async fn prometheus_scrapes_the_service_and_answers_every_query() {
    let (redis, dir, port) = (Redis::start().await, TempDir::new().unwrap(), free_port());
    let server = Rategate::builder()
        .redis(&redis)
        .args(["--default-limit", "2/1h"])
        .start()
        .await;
    let config = read("deploy/prometheus/prometheus.yaml")
        .replace("rategate:9464", &server.metrics_addr)
        .replace("5s", "500ms");
    fs::write(dir.path().join("prometheus.yaml"), config).unwrap();
    let mut command = tool("prometheus");
    command
        .args(["--config.file=prometheus.yaml", "--storage.tsdb.path=data"])
        .current_dir(&dir);
    command.arg(format!("--web.listen-address=127.0.0.1:{port}"));
    let _prometheus = Process::spawn(command);

    let dashboard: Value = serde_json::from_str(&read("deploy/grafana/dashboard.json")).unwrap();
    let panels = items(&dashboard["panels"]).flat_map(|panel| items(&panel["targets"]));
    let panels = panels.map(|target| {
        text(&target["expr"])
            .replace("$job", "rategate")
            .replace("$__rate_interval", "1m")
    });
    // Without its threshold, an alert's query has an answer if its series exist.
    let alerts = documents(&read("deploy/prometheus/alerts.yaml")).remove(0);
    let alerts = items(&alerts["groups"][0]["rules"]).map(|rule| {
        text(&rule["expr"])
            .rsplit_once(['<', '>'])
            .unwrap()
            .0
            .to_owned()
    });
    let queries: Vec<_> = panels.chain(alerts).collect();
    assert!(queries.len() > 20);

    let client = http().build().unwrap();
    for query in queries {
        eventually(&format!("{query} has an answer"), async || {
            server
                .grpc
                .admitted("orders", &fastrand::u32(..).to_string(), 3)
                .await;
            let request = client
                .get(format!("http://127.0.0.1:{port}/api/v1/query"))
                .query(&[("query", &query)]);
            let answer = async { request.send().await?.json::<Value>().await }
                .await
                .unwrap_or_default();
            assert_ne!(answer["status"], "error", "{answer}");
            answer["data"]["result"][0]["value"][1]
                .as_str()
                .is_some_and(|value| value != "NaN")
        })
        .await;
    }
}
