//! Requests through real proxies, set up by the files in `deploy/`. Each proxy runs the same cases.

mod answers;
mod away;
mod envoy_only;
mod replay;
mod ways_round;

use std::fs;
use std::time::Instant;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::support::{Builder, PATIENCE, Proxy, Rategate, RunningProxy, repo_path, start_app};

/// Makes a test of each case for each proxy, such as `edge::nginx::CASE`.
macro_rules! for_each_proxy {
    ($cases:tt) => {
        for_each_proxy!(envoy, Envoy, $cases);
        for_each_proxy!(nginx, Nginx, $cases);
        for_each_proxy!(caddy, Caddy, $cases);
        for_each_proxy!(traefik, Traefik, $cases);
    };
    ($name:ident, $proxy:ident, [$($topic:ident::$case:ident,)*]) => {
        mod $name {
            $(#[tokio::test]
            async fn $case() {
                super::$topic::$case(super::Proxy::$proxy).await;
            })*
        }
    };
}

for_each_proxy!([
    answers::enforces_postgres_rules_over_two_replicas_and_one_redis,
    answers::a_body_reaches_the_application,
    answers::keeps_its_connections_to_rategate,
    away::lets_requests_through_while_rategate_is_away,
    away::can_refuse_requests_while_rategate_is_away,
    away::goes_on_limiting_when_one_of_two_replicas_is_killed,
    away::does_not_hide_that_the_application_is_away,
    ways_round::no_spelling_of_a_path_slips_past_its_limit,
    ways_round::the_application_serves_the_path_that_was_counted,
    ways_round::a_forged_forwarding_header_does_not_change_the_address,
    ways_round::forged_forwarding_headers_change_no_entry,
    ways_round::behind_a_load_balancer_each_ipv4_address_and_each_ipv6_network_has_one_bucket,
    ways_round::without_a_user_header_the_lower_limit_applies,
    ways_round::made_up_users_are_held_to_their_address,
    ways_round::a_header_that_is_not_utf8_is_limited_like_any_other,
    ways_round::no_request_makes_rategate_seem_away,
]);

type Edits<'a> = &'a [(&'a str, &'a str)];
/// A rule's name, its burst, and the seconds in which that is refilled.
type Limit = (&'static str, u64, u64);

const NO_HEADER: &str = "accept: */*";
const BLOCK_ALL: &str = "domain: edge\nrules: [{name: all, match: [path], rate: 0}]";

pub struct Edge {
    pub port: u16,
    proxy: Proxy,
    _running: RunningProxy,
}

impl Edge {
    /// The shipped configuration, on loopback and made to wait, with `further` edits made last.
    pub async fn start(proxy: Proxy, replicas: &[&Rategate], further: Edits<'_>) -> Self {
        let ports: Vec<_> = replicas.iter().map(|one| port_for(proxy, one)).collect();
        Self::on_ports(proxy, &ports, &[proxy.patience(), further].concat()).await
    }

    /// The same for Envoy, with replicas on these ports.
    pub async fn start_edited(replicas: &[&str], further: Edits<'_>) -> Self {
        let edits = [Proxy::Envoy.patience(), further].concat();
        Self::on_ports(Proxy::Envoy, replicas, &edits).await
    }

    async fn on_ports(proxy: Proxy, replicas: &[&str], edits: Edits<'_>) -> Self {
        let running = proxy.start(start_app().await, replicas, edits).await;
        Self {
            port: running.port,
            proxy,
            _running: running,
        }
    }

    async fn get(&self, path: &str, header: impl AsRef<[u8]>) -> Reply {
        send(self.port, &format!("GET {path}"), header.as_ref(), "").await
    }

    async fn post(&self, path: &str, header: &str, body: &str) -> Reply {
        let headers = format!("{header}\r\ncontent-length: {}", body.len());
        send(self.port, &format!("POST {path}"), headers.as_bytes(), body).await
    }

    pub async fn status_of(&self, path: &str) -> u16 {
        self.get(path, NO_HEADER).await.status()
    }

    /// Sends request `n` for n = 0, 1, ... until one gets 429. That must be the doing of `rule`,
    /// after its `burst` and what has been refilled since, at `burst` in `period_seconds`.
    async fn assert_held_to(
        &self,
        limit @ (rule, burst, period_seconds): Limit,
        request: impl Fn(u64) -> (&'static str, Vec<u8>),
    ) {
        let start = Instant::now();
        for n in 0.. {
            let (path, header) = request(n);
            let reply = self.get(path, header).await;
            if reply.status() == 429 {
                assert!(n >= burst, "request {n} was denied:\n{}", reply.0);
                return self.assert_limit(&reply, limit);
            }
            assert_eq!(reply.status(), 200, "{path}");
            let refilled = start.elapsed().as_millis() as u64 * burst / (period_seconds * 1000);
            assert!(
                n < burst + refilled,
                "request {n}, for {path}, slipped past {rule}"
            );
        }
    }

    /// Envoy writes headers of its own. The others pass on rategate's, which name no rule.
    fn assert_limit(&self, reply: &Reply, (rule, burst, seconds): Limit) {
        if self.proxy == Proxy::Envoy {
            let expected = format!("{burst}, {burst};w={seconds};name=\"{rule}\"");
            return assert_eq!(reply.header("x-ratelimit-limit"), expected);
        }
        let number = |name| reply.header(name).parse::<f64>().unwrap();
        assert_eq!(number("x-ratelimit-burst-capacity"), burst as f64, "{rule}");
        let refilled = number("x-ratelimit-replenish-rate") * seconds as f64;
        assert_eq!(refilled.round(), burst as f64, "{rule}");
        assert_eq!(number("x-ratelimit-requested-tokens"), 1.0);
    }
}

/// Written by hand, because an HTTP client would tidy the path and refuse some bytes.
async fn send(port: u16, method_and_path: &str, headers: &[u8], body: &str) -> Reply {
    let mut stream = TcpStream::connect(("127.0.0.1", port)).await.unwrap();
    let start = format!("{method_and_path} HTTP/1.1\r\nhost: shop\r\nconnection: close\r\n");
    let request = [start.as_bytes(), headers, b"\r\n\r\n", body.as_bytes()].concat();
    // A proxy that refuses a request may hang up before its end, and the reply is there all the same.
    let _ = stream.write_all(&request).await;
    let mut reply = Vec::new();
    let _ = tokio::time::timeout(PATIENCE, stream.read_to_end(&mut reply))
        .await
        .unwrap();
    let mut reply = &*String::from_utf8_lossy(&reply);
    while reply.starts_with("HTTP/1.1 100 ") {
        reply = reply.split_once("\r\n\r\n").unwrap().1;
    }
    Reply(reply.into())
}

struct Reply(String);

impl Reply {
    fn status(&self) -> u16 {
        self.0.split(' ').nth(1).expect("a reply").parse().unwrap()
    }

    fn header(&self, name: &str) -> &str {
        let mut headers = self.0.lines().filter_map(|line| line.split_once(": "));
        let header = headers.find(|(own, _)| own.eq_ignore_ascii_case(name));
        header
            .unwrap_or_else(|| panic!("no {name} in:\n{}", self.0))
            .1
    }

    fn body(&self) -> &str {
        self.0.split_once("\r\n\r\n").unwrap().1
    }
}

fn settings() -> Builder {
    Rategate::builder().args(Proxy::AUTH_FLAGS)
}

fn shipped_rules() -> String {
    fs::read_to_string(repo_path("deploy/envoy/rules.yaml")).unwrap()
}

fn port_for(proxy: Proxy, replica: &Rategate) -> &str {
    match proxy {
        Proxy::Envoy => replica.grpc_port(),
        _ => replica.http_port(),
    }
}

async fn with_rules(proxy: Proxy, rules: &str) -> (Edge, Rategate) {
    let server = settings().rules(rules).start().await;
    (Edge::start(proxy, &[&server], &[]).await, server)
}

/// Set up as the proxy's file says to, with the test as the load balancer.
async fn behind_a_load_balancer(proxy: Proxy, rules: &str) -> (Edge, Rategate) {
    let (edit, hops) = match proxy {
        Proxy::Envoy => (("xff_num_trusted_hops: 0", "xff_num_trusted_hops: 1"), "0"),
        Proxy::Nginx => (("# set_real_ip_from 10.", "set_real_ip_from 127."), "0"),
        Proxy::Caddy => (
            (
                "# trusted_proxies static 10.",
                "trusted_proxies static 127.",
            ),
            "0",
        ),
        Proxy::Traefik => (
            (
                "# forwardedHeaders: {trustedIPs: [10.",
                "forwardedHeaders: {trustedIPs: [127.",
            ),
            "1",
        ),
    };
    let settings = settings().rules(rules).args(["--auth-trusted-hops", hops]);
    let server = settings.start().await;
    (Edge::start(proxy, &[&server], &[edit]).await, server)
}
