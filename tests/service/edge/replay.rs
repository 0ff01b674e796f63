//! The replay of a real proxy's access log gives the answers that the service gave.

use std::collections::BTreeMap;
use std::fs;

use nix::sys::signal::kill;
use nix::unistd::Pid;
use serde_json::Value;
use tempfile::NamedTempFile;

use super::{Edge, Edits, settings, shipped_rules};
use crate::support::{Proxy, Signal, eventually, rategate, run};

const PATHS: [&str; 7] = [
    "/login",
    "/api/a?b=\"c",
    "//LOGIN",
    "/",
    "/a/../%6cogin",
    "/api",
    "/about",
];
const CLIENTS: [(&str, &str); 4] = [
    ("192.0.2.1", "192.0.2.1/32"),
    ("192.0.2.2", "192.0.2.2/32"),
    ("2001:db8::1", "2001:db8::/64"),
    ("2001:DB8::2", "2001:db8::/64"),
];
const REQUESTS: usize = 600;
const ONE_HOP: (&str, &str) = ("xff_num_trusted_hops: 0", "xff_num_trusted_hops: 1");

/// `edits` make the proxy take the test for its load balancer, and write its log to `LOG`.
async fn replay_agrees(proxy: Proxy, edits: Edits<'_>, hops: &str, sends_users: bool) {
    let log = NamedTempFile::new().unwrap();
    let path = log.path().to_str().unwrap();
    let edits = Vec::from_iter(
        edits
            .iter()
            .map(|(from, to)| (*from, to.replace("LOG", path))),
    );
    let edits = Vec::from_iter(edits.iter().map(|(from, to)| (*from, to.as_str())));
    // A log's times are not quite those of the decisions, so no token may come back meanwhile.
    let slower =
        |rules: String, period| rules.replace(&format!("period: {period}\n"), "period: 1y\n");
    let (rules, rule_file) = (
        ["1m", "10m", "15m", "1h"]
            .into_iter()
            .fold(shipped_rules(), slower),
        NamedTempFile::new().unwrap(),
    );
    fs::write(&rule_file, &rules).unwrap();
    let server = settings().rules(&rules).start().await;
    let edge = Edge::start(proxy, &[&server], &edits).await;

    let (mut denied, mut logins_denied) = (0, BTreeMap::new());
    for n in 0..REQUESTS {
        let (address, network) = CLIENTS[n % CLIENTS.len()];
        let mut headers = format!("x-forwarded-for: 10.0.0.1, {address}\r\nuser-agent: a \"b\"");
        if sends_users && n % 4 < 2 {
            headers += "\r\nx-user-id: ann\r\nx-device-id: phone";
        }
        let path = match n {
            // These are refused, after which Envoy takes a second to hang up.
            98 => "/a%2fb",
            99 => "/a/%2e%2e;/login",
            _ => PATHS[n % PATHS.len()],
        };
        if edge.get(path, headers).await.status() == 429 {
            denied += 1;
            if path.to_lowercase().ends_with("ogin") {
                *logins_denied
                    .entry(format!("masked_remote_address={network}"))
                    .or_insert(0) += 1;
            }
        }
    }
    // Envoy holds lines back for ten seconds, or until it stops.
    if proxy == Proxy::Envoy {
        kill(
            Pid::from_raw(edge._running.pid.cast_signed()),
            Signal::SIGTERM,
        )
        .unwrap();
    }
    eventually("the log is whole", async || {
        fs::read_to_string(path).unwrap().lines().count() >= REQUESTS
    })
    .await;

    let mut command = rategate(&["replay", path, "--json", "--trusted-hops", hops, "--rules"]);
    command.arg(rule_file.path());
    let output = run(command).await;
    assert_eq!(
        (output.code, output.stderr.is_empty()),
        (0, sends_users),
        "{output:?}"
    );
    let report: Value = serde_json::from_str(&output.stdout).unwrap();
    assert_eq!(
        (&report["denied"], &report["unreadable"]),
        (&denied.into(), &0.into()),
        "{report}"
    );
    let calls = report["requests"].as_u64().unwrap();
    eventually("the service has counted as many calls", async || {
        let metrics = server.metrics().await;
        let count = |result| metrics.sum("rategate_calls_total", &[("result", result)]) as u64;
        count("allowed") + count("denied") == calls
    })
    .await;
    let metrics = server.metrics().await;
    let rules = report["rules"].as_array().unwrap();
    for rule in rules {
        assert_eq!(
            rule["denied"],
            metrics.decisions(rule["rule"].as_str().unwrap(), "denied"),
            "{rule}"
        );
    }
    assert!(rules[1]["denied"].as_u64() > Some(0), "{report}");
    let logins = report["callers"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|row| row["rule"] == "login");
    let logins = logins.map(|row| {
        (
            row["caller"].as_str().unwrap().to_owned(),
            row["requests"].as_u64().unwrap(),
        )
    });
    assert_eq!(BTreeMap::from_iter(logins), logins_denied);
}

#[tokio::test]
async fn envoys_shipped_log() {
    let to_file = (
        "stream.v3.StdoutAccessLog",
        "file.v3.FileAccessLog\n              path: LOG",
    );
    replay_agrees(Proxy::Envoy, &[ONE_HOP, to_file], "0", true).await;
}

#[tokio::test]
async fn envoys_default_log() {
    let further = "access_log:\n          - {name: file, typed_config: {path: LOG, '@type': \
        type.googleapis.com/envoy.extensions.access_loggers.file.v3.FileAccessLog}}";
    replay_agrees(
        Proxy::Envoy,
        &[ONE_HOP, ("access_log:", further)],
        "1",
        false,
    )
    .await;
}

#[tokio::test]
async fn nginxs_default_log() {
    let edits = [
        ("# set_real_ip_from 10.", "set_real_ip_from 127."),
        ("listen 127.0.0.1:", "access_log LOG; listen 127.0.0.1:"),
    ];
    replay_agrees(Proxy::Nginx, &edits, "0", false).await;
}
