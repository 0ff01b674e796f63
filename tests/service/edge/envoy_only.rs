//! Envoy's health checks, and its spelling of paths, which `/v1/auth` must match.

use super::{Edge, NO_HEADER, send, with_rules};
use crate::support::{Proxy, Rategate, Signal, eventually};

#[tokio::test]
async fn envoy_stops_calling_a_replica_that_is_draining() {
    let settings = Rategate::builder().args(["--drain-delay", "1h"]);
    let (leaving, staying) = (settings.start().await, settings.start().await);
    let edge = Edge::start(Proxy::Envoy, &[&leaving, &staying], &[]).await;
    leaving.process.signal(Signal::SIGTERM);
    let calls = async || leaving.metrics().await.sum("rategate_calls_total", &[]);
    eventually("Envoy leaves the replica out", async || {
        let before = calls().await;
        for _ in 0..4 {
            assert_eq!(edge.get("/", NO_HEADER).await.status(), 200);
        }
        calls().await == before
    })
    .await;
}

const TAKEN_BY_BOTH: &str = r#"
    / /. /.. /./ /../ /a/. /a/.. /a/./ /a/../ /a/b/../.. /a/b/../../.. /../a /a/./b /a//b //a//
    /a/... /a/..b /a/b.. /.a /a/.;x /a/.;x/b /a/..; /a/..;x/b /a;x/b /a/;x /;x /a/..%3b/b
    /%2e /%2E%2e /a/%2e/b /a/.%2E/b /a/%2e./b /a%2eb /%2e%2e%2e /a/%252e%252e/b
    /%41 /%6a /%7e /%7E /%2d%5f /%30 /%20 /%3a /%3A /%3b /%3f /%23 /%25 /%2b /%40 /%7f /%0a /%c3%a9 /%C3%A9 /%ff
    /% /%2 /%zz /a% /%25%32%65 /%41%42
    /a\b /a\..\b /\a /a\ /a\\b /A/b /a+b /a:b@c /a,b=c&d /a'(b)*! /a$b /[a] /a|b /a^b /a"b /<a> /{a} /a`b
    /? /a? /a?b /a?b/../c /a/..?b /a?%2f /a??b //../a /a/../b//c /a//./b /a//.
"#;
const REFUSED_BY_BOTH: &str = "/a%2fb /a%2Fb /a%5cb /a%5Cb /a/..%2fb /a#b /a?b#c /a%00 /a/;x/b";
const REFUSED_BY_ENVOY: &str = "/é /a/%2e%2e;x/b /%2e;/b";
/// Envoy hands its own reading of these to the application. The other proxies do not.
const REFUSED_BY_US: &str = "/a//../b /a//b/../c /a/;x/../b /%%41 /%%32%66 /%2%65";

#[tokio::test]
async fn forward_auth_spells_a_path_as_envoy_does() {
    let rules = "domain: edge\nrules: [{name: each, match: [path, user], rate: 9, period: 1y}]";
    let (edge, server) = with_rules(Proxy::Envoy, rules).await;
    let port = server.http_port().parse().unwrap();
    let mut differences = Vec::new();
    for (paths, expected) in [
        (TAKEN_BY_BOTH, [200; 2]),
        (REFUSED_BY_BOTH, [400; 2]),
        (REFUSED_BY_ENVOY, [400, 200]),
        (REFUSED_BY_US, [200, 400]),
    ] {
        for path in paths.split_whitespace() {
            // Each path has a user of its own, so the second call finds a token gone only if it
            // has the same `path` as the first.
            let user = format!("x-user-id: {path}");
            let envoys = edge.get(path, &user).await;
            let headers =
                format!("{user}\r\nx-forwarded-uri: {path}\r\nx-forwarded-for: 192.0.2.1");
            let ours = send(port, "GET /v1/auth", headers.as_bytes(), "").await;
            let statuses = [envoys.status(), ours.status()];
            if statuses != expected
                || statuses == [200; 2] && ours.header("x-ratelimit-remaining") != "7"
            {
                differences.push(format!(
                    "{path}: {statuses:?}, Envoy's is {}",
                    envoys.body()
                ));
            }
        }
    }
    assert!(differences.is_empty(), "{}", differences.join("\n"));
}
