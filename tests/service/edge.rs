//! Requests through real Envoy, set up by the files in `deploy/envoy/`.

use std::fs;
use std::time::Instant;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::support::{
    Envoy, Postgres, Rategate, Redis, Signal, eventually, free_port, repo_path, start_app,
};

pub struct Edge {
    pub port: u16,
    _envoy: Envoy,
}

impl Edge {
    /// The shipped configuration, on loopback. It is made to wait and to fail closed, so that a
    /// busy machine cannot let a request through.
    pub async fn start(replicas: &[&Rategate], trusted_hops: u8) -> Self {
        let ports: Vec<_> = replicas.iter().map(|replica| replica.grpc_port()).collect();
        let hops = format!("xff_num_trusted_hops: {trusted_hops}");
        Self::start_edited(&ports, &[("xff_num_trusted_hops: 0", &hops)]).await
    }

    /// The same, for replicas on these ports, and with `further` edits made last.
    pub async fn start_edited(replicas: &[&str], further: &[(&str, &str)]) -> Self {
        let (port, app) = (free_port(), start_app().await);
        let endpoint = |port: &str| {
            let address = format!("{{socket_address: {{address: 127.0.0.1, port_value: {port}}}}}");
            format!("        - endpoint: {{address: {address}}}\n")
        };
        let endpoints: String = replicas.iter().map(|port| endpoint(port)).collect();
        let edits: [(&str, &str); _] = [
            (&endpoint("8081"), &endpoints),
            (&endpoint("8000"), &endpoint(&app.to_string())),
            (
                r#""::", ipv4_compat: true, port_value: 10000"#,
                &format!("127.0.0.1, port_value: {port}"),
            ),
            ("timeout: 1s", "timeout: 20s"),
            ("timeout: 0.02s", "timeout: 20s"),
            ("failure_mode_deny: false", "failure_mode_deny: true"),
        ];
        let edits = [&edits, further].concat();
        let _envoy = Envoy::start_edited("deploy/envoy/envoy.yaml", &edits).await;
        Self { port, _envoy }
    }

    /// Written by hand, because an HTTP client would tidy the path and refuse some bytes.
    async fn get(&self, path: &str, header: impl AsRef<[u8]>) -> Reply {
        let mut stream = TcpStream::connect(("127.0.0.1", self.port)).await.unwrap();
        let start = format!("GET {path} HTTP/1.1\r\nhost: shop\r\nconnection: close\r\n");
        let request = [start.as_bytes(), header.as_ref(), b"\r\n\r\n"].concat();
        stream.write_all(&request).await.unwrap();
        let mut reply = String::new();
        stream.read_to_string(&mut reply).await.unwrap();
        Reply(reply)
    }

    pub async fn status_of(&self, path: &str) -> u16 {
        self.get(path, NO_HEADER).await.status()
    }

    /// Sends request `n` for n = 0, 1, ... until one gets 429. That must be the doing of `rule`,
    /// after its `burst` and what has been refilled since, at `burst` in `period_seconds`.
    async fn assert_held_to(
        &self,
        (rule, burst, period_seconds): (&str, u64, u64),
        request: impl Fn(u64) -> (&'static str, Vec<u8>),
    ) {
        let start = Instant::now();
        for n in 0.. {
            let (path, header) = request(n);
            let reply = self.get(path, header).await;
            if reply.status() == 429 {
                assert!(n >= burst, "request {n} was denied:\n{}", reply.0);
                return reply.assert_rule(rule);
            }
            assert_eq!(reply.status(), 200, "{path}");
            let refilled = start.elapsed().as_millis() as u64 * burst / (period_seconds * 1000);
            assert!(
                n < burst + refilled,
                "request {n}, for {path}, slipped past {rule}"
            );
        }
    }
}

struct Reply(String);

impl Reply {
    fn status(&self) -> u16 {
        self.0.split(' ').nth(1).unwrap().parse().unwrap()
    }

    fn header(&self, name: &str) -> &str {
        let value = self
            .0
            .lines()
            .find_map(|line| line.strip_prefix(&format!("{name}: ")));
        value.unwrap_or_else(|| panic!("no {name} in:\n{}", self.0))
    }

    fn assert_rule(&self, rule: &str) {
        let limit = self.header("x-ratelimit-limit");
        assert!(limit.ends_with(&format!(";name=\"{rule}\"")), "{limit}");
    }
}

const NO_HEADER: &str = "accept: */*";
const ADDRESS: (&str, u64, u64) = ("address", 600, 60);
const ANONYMOUS: (&str, u64, u64) = ("api-anonymous", 60, 3600);
const DEVICE: (&str, u64, u64) = ("device", 100, 600);
const LOGIN: (&str, u64, u64) = ("login", 5, 900);

async fn with_shipped_rules(trusted_hops: u8) -> (Edge, Rategate) {
    let rules = fs::read_to_string(repo_path("deploy/envoy/rules.yaml")).unwrap();
    let server = Rategate::builder().rules(&rules).start().await;
    (Edge::start(&[&server], trusted_hops).await, server)
}

#[tokio::test]
async fn envoy_enforces_postgres_rules_over_two_replicas_and_one_redis() {
    let (postgres, redis) = tokio::join!(Postgres::start(), Redis::start());
    let settings = Rategate::builder().postgres(&postgres).redis(&redis);
    let replicas = [&settings.start().await, &settings.start().await];
    let edge = Edge::start(&replicas, 0).await;
    postgres
        .execute(
            "INSERT INTO rategate.rules (domain, name, match, rate, period)
             VALUES ('edge', 'per-user', '{route=api,user}', 6, '1 day')",
        )
        .await;
    for replica in replicas {
        replica.wait_for_metric("rategate_rules_loaded", 1).await;
    }

    for remaining in (0..6).rev() {
        let reply = edge.get("/api/orders", "x-user-id: ann").await;
        assert_eq!(reply.status(), 200);
        assert!(reply.0.ends_with("\r\n/api/orders"), "{}", reply.0);
        assert_eq!(
            reply.header("x-ratelimit-limit"),
            r#"6, 6;w=86400;name="per-user""#
        );
        assert_eq!(reply.header("x-ratelimit-remaining"), remaining.to_string());
    }
    let reply = edge.get("/api/orders", "x-user-id: ann").await;
    assert_eq!(reply.status(), 429);
    assert_eq!(reply.header("x-ratelimit-remaining"), "0");
    assert_eq!(
        reply.header("x-ratelimit-reset"),
        reply.header("retry-after")
    );
    let wait: u32 = reply.header("retry-after").parse().unwrap();
    assert!(
        (14_340..=14_400).contains(&wait),
        "a token takes four hours, not {wait} s"
    );
    assert_eq!(
        edge.get("/api/orders", "x-user-id: bob").await.status(),
        200
    );

    // The marker arrives with the update, and shows that each replica has it.
    postgres
        .execute(
            "UPDATE rategate.rules SET rate = 8;
             INSERT INTO rategate.rules (name, match, rate) VALUES ('marker', '{marker}', 1)",
        )
        .await;
    for replica in replicas {
        replica.wait_for_metric("rategate_rules_loaded", 2).await;
    }
    for status in [200, 200, 429] {
        let reply = edge.get("/api/orders", "x-user-id: ann").await;
        assert_eq!(reply.status(), status);
        assert_eq!(
            reply.header("x-ratelimit-limit"),
            r#"8, 8;w=86400;name="per-user""#
        );
    }

    let metrics = [replicas[0].metrics().await, replicas[1].metrics().await];
    let counts = |result| metrics.each_ref().map(|m| m.decisions("per-user", result));
    assert_eq!(counts("allowed").iter().sum::<u64>(), 9);
    assert_eq!(counts("denied").iter().sum::<u64>(), 2);
    assert!(
        !counts("allowed").contains(&0),
        "one replica took every call"
    );
}

#[tokio::test]
async fn no_spelling_of_a_path_slips_past_its_limit() {
    let (edge, _server) = with_shipped_rules(0).await;
    edge.assert_held_to(LOGIN, |_| ("/login", NO_HEADER.into()))
        .await;
    for path in [
        "/login?next=/",
        "//login",
        "/./login",
        "/static/../login",
        "/static/%2e%2E/login",
        "/static/..;/login",
        r"/static\..\login",
        "/%6cogin",
        "/LOGIN",
        "/login/",
        "/login;id=1",
        "/login.json",
        "http://shop/login",
    ] {
        assert_eq!(edge.get(path, NO_HEADER).await.status(), 429, "{path}");
    }
    for path in ["/static/..%2flogin", "/static/..%5Clogin", "/login#x"] {
        assert_eq!(edge.get(path, NO_HEADER).await.status(), 400, "{path}");
    }
    assert_eq!(edge.get("/loginhelp", NO_HEADER).await.status(), 200);
}

#[tokio::test]
async fn a_forged_forwarding_header_does_not_change_the_address() {
    let (edge, _server) = with_shipped_rules(0).await;
    let forged = |n| ("/login", format!("x-forwarded-for: 203.0.113.{n}").into());
    edge.assert_held_to(LOGIN, forged).await;
}

#[tokio::test]
async fn behind_a_load_balancer_each_ipv4_address_and_each_ipv6_network_has_one_bucket() {
    let (edge, _server) = with_shipped_rules(1).await;
    for client in [
        "2001:db8:0:1::N",
        "2001:db8:0:2:N::1",
        "203.0.113.1",
        "203.0.113.2",
    ] {
        // The balancer appends the true address to whatever the client sent.
        let forwarded = |n: u64| {
            let client = client.replace('N', &n.to_string());
            (
                "/login",
                format!("x-forwarded-for: 198.51.100.{n}, {client}").into(),
            )
        };
        edge.assert_held_to(LOGIN, forwarded).await;
    }
}

#[tokio::test]
async fn without_a_user_header_the_lower_limit_applies() {
    let (edge, server) = with_shipped_rules(0).await;
    let paths = [
        "/api/orders",
        "/API/orders",
        "//api",
        "/%61pi/orders",
        "/api;v=1/orders",
    ];
    let anonymous = |n| (paths[n as usize % paths.len()], NO_HEADER.into());
    edge.assert_held_to(ANONYMOUS, anonymous).await;

    assert_eq!(
        edge.get("/api/orders", "x-user-id: ann").await.status(),
        200
    );
    assert_eq!(edge.get("/about", NO_HEADER).await.status(), 200);
    let metrics = server.metrics().await;
    assert_eq!(metrics.decisions("api-user", "allowed"), 1);
    let anonymous = metrics.decisions("api-anonymous", "allowed");
    assert_eq!(metrics.decisions("api-total", "allowed"), anonymous + 1);
}

#[tokio::test]
async fn made_up_users_are_held_to_their_address() {
    let (edge, _server) = with_shipped_rules(0).await;
    let made_up = |n| ("/api/orders", format!("x-user-id: user-{n}").into());
    edge.assert_held_to(ADDRESS, made_up).await;
}

#[tokio::test]
async fn a_header_that_is_not_utf8_is_limited_like_any_other() {
    let (edge, _server) = with_shipped_rules(0).await;
    edge.assert_held_to(DEVICE, |_| ("/", b"x-device-id: \xff\xe9".into()))
        .await;
    assert_eq!(edge.get("/", b"x-device-id: \xfe\xe9").await.status(), 200);
}

#[tokio::test]
async fn envoy_stops_calling_a_replica_that_is_draining() {
    let settings = Rategate::builder().args(["--drain-delay", "1h"]);
    let (leaving, staying) = (settings.start().await, settings.start().await);
    let edge = Edge::start(&[&leaving, &staying], 0).await;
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
