//! `clients/spring` in a real Spring Cloud Gateway. A JVM is slow to start, so each test takes its
//! gateway through several checks.

use std::fs;
use std::net::Ipv4Addr;
use std::process::Command;
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::routing::get;
use futures_util::{StreamExt, stream};
use reqwest::{RequestBuilder, Response};
use tempfile::TempDir;
use tokio::net::TcpListener;

use crate::support::{
    Gateway, Identity, Limiters, Pki, Postgres, Rategate, Redis, eventually, free_port, http,
    replace_file,
};

const RULES: &str = "INSERT INTO rategate.rules (name, match, rate, period, burst) VALUES
    ('user', '{route=user,key}', 864, '1 day', 2),
    ('uri', '{route=uri,key}', 1, '1 day', 1),
    ('address', '{route=address,key in 127.0.0.0/8}', 1, '1 day', 1);
    INSERT INTO rategate.rules (name, match, rate, period, algorithm) VALUES
    ('slots', '{route=slots,key}', 1, '1 hour', 'concurrency')";
/// So long that a busy machine does not make rategate seem away.
const PATIENT: &str = "-Drategate.timeout=20s";

/// An application that says "ok", except that `/slots/stream` never ends its body.
async fn start_app() -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = listener.local_addr().unwrap().port();
    let endless = async || {
        let start = stream::iter([Ok::<_, std::io::Error>("start")]);
        Body::from_stream(start.chain(stream::pending()))
    };
    let app = Router::new()
        .route("/slots/stream", get(endless))
        .fallback(async || "ok");
    tokio::spawn(axum::serve(listener, app).into_future());
    port
}

/// With the JVM set to start quickly.
async fn command(limiters: Limiters, settings: &[&str]) -> Command {
    let mut command = Gateway::command(limiters, start_app().await);
    command
        .args(["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC"])
        .args(settings);
    command
}

fn address(addr: &str) -> String {
    format!("-Drategate.address={addr}")
}

fn request(gateway: &Gateway, path: &str, from: Ipv4Addr) -> RequestBuilder {
    let client = http().local_address(Some(from.into())).build().unwrap();
    client.get(format!("http://127.0.0.1:{}{path}", gateway.port))
}

async fn visit(gateway: &Gateway, path: &str, user: &str) -> Response {
    let request = request(gateway, path, Ipv4Addr::LOCALHOST).header("x-user-id", user);
    request.send().await.unwrap()
}

async fn status(gateway: &Gateway, path: &str, user: &str) -> u16 {
    visit(gateway, path, user).await.status().as_u16()
}

async fn status_from(gateway: &Gateway, path: &str, host: u8) -> u16 {
    let request = request(gateway, path, Ipv4Addr::new(127, 0, 0, host));
    request.send().await.unwrap().status().as_u16()
}

/// The tokens left, the rate, the burst and the cost.
fn four_headers(response: &Response) -> [&str; 4] {
    [
        "remaining",
        "replenish-rate",
        "burst-capacity",
        "requested-tokens",
    ]
    .map(|name| {
        let value = response.headers().get(format!("x-ratelimit-{name}"));
        value.map_or("", |value| value.to_str().unwrap())
    })
}

#[tokio::test]
async fn a_gateway_that_has_the_redis_starter_takes_its_limits_from_postgres() {
    let (postgres, redis) = tokio::join!(Postgres::start(), Redis::start());
    let settings = Rategate::builder().postgres(&postgres).redis(&redis);
    let server = settings.start().await;
    postgres.execute(RULES).await;
    server.grpc.wait_for_rule("user", "user", 2).await;
    let its_redis = format!("-Dspring.data.redis.url={}", redis.url());
    let settings = [&address(&server.grpc_addr), &its_redis, PATIENT];
    let gateway = Gateway::start(command(Limiters::Both, &settings).await).await;

    users_get_the_four_headers(&gateway).await;
    keys_are_uris_and_addresses(&gateway).await;
    empty_keys_are_forbidden(&gateway).await;
    refused_calls_let_nothing_through(&gateway).await;
    a_slot_is_held_until_the_response_ends(&gateway, &server).await;
    a_slot_is_freed_if_the_client_left_before_the_answer(&gateway, &server, &redis).await;

    let edit = "UPDATE rategate.rules SET burst = 50, cost = 5 WHERE name = 'user'";
    postgres.execute(edit).await;
    server.grpc.wait_for_rule("user", "user", 50).await;
    let response = visit(&gateway, "/user", "cy").await;
    assert_eq!(four_headers(&response), ["45", "0.01", "50", "5"]);
    assert_eq!(status(&gateway, "/user", "ann").await, 200);
}

/// The route still has `redis-rate-limiter` arguments, which allow far more.
async fn users_get_the_four_headers(gateway: &Gateway) {
    for (user, status, left) in [
        ("ann", 200, "1"),
        ("ann", 200, "0"),
        ("ann", 429, "0"),
        (r#"ann", "cost": 0"#, 200, "1"),
    ] {
        let response = visit(gateway, "/user", user).await;
        assert_eq!(response.status(), status);
        assert_eq!(four_headers(&response), [left, "0.01", "2", "1"]);
        let is_denied = status == 429;
        assert_eq!(response.headers().contains_key("retry-after"), is_denied);
        assert_eq!(response.text().await.unwrap() == "ok", !is_denied);
    }
}

async fn keys_are_uris_and_addresses(gateway: &Gateway) {
    for (path, host, expected) in [
        ("/uri/a", 1, 200),
        ("/uri/a", 2, 429),
        ("/uri/b", 1, 200),
        ("/address/a", 1, 200),
        ("/address/b", 1, 429),
        ("/address/a", 2, 200),
    ] {
        assert_eq!(status_from(gateway, path, host).await, expected, "{path}");
    }
}

async fn empty_keys_are_forbidden(gateway: &Gateway) {
    // With no key at all, Spring's filter decides.
    assert_eq!(status_from(gateway, "/user", 1).await, 403);
    assert_eq!(status_from(gateway, "/optional", 1).await, 200);
    assert_eq!(status(gateway, "/user", "").await, 403);
}

async fn refused_calls_let_nothing_through(gateway: &Gateway) {
    assert_eq!(status(gateway, "/user", &"k".repeat(16_384)).await, 200);
    assert_eq!(status(gateway, "/user", &"k".repeat(16_385)).await, 400);
    assert_eq!(status(gateway, "/nameless", "ann").await, 500);
    let cause = "`route` must not be empty";
    gateway.process.wait_for_log(cause).await;
}

async fn wait_for_holds(server: &Rategate, event: &str, count: u8) {
    eventually(&format!("{count} holds are {event}"), async || {
        let metrics = server.metrics().await;
        metrics.sum("rategate_holds_total", &[("event", event)]) == f64::from(count)
    })
    .await;
}

async fn a_slot_is_held_until_the_response_ends(gateway: &Gateway, server: &Rategate) {
    assert_eq!(status(gateway, "/slots/short", "ann").await, 200);
    wait_for_holds(server, "settled", 1).await;

    let mut endless = visit(gateway, "/slots/stream", "ann").await;
    assert_eq!(endless.chunk().await.unwrap().unwrap(), "start");
    assert_eq!(status(gateway, "/slots/short", "ann").await, 429);
    drop(endless);
    wait_for_holds(server, "settled", 2).await;
}

async fn a_slot_is_freed_if_the_client_left_before_the_answer(
    gateway: &Gateway,
    server: &Rategate,
    redis: &Redis,
) {
    redis.process.freeze();
    let impatient = request(gateway, "/slots/stream", Ipv4Addr::LOCALHOST)
        .header("x-user-id", "ann")
        .timeout(Duration::from_millis(300));
    assert!(impatient.send().await.unwrap_err().is_timeout());
    // A further request gives the gateway time to see that connection close.
    assert_eq!(status_from(gateway, "/user", 1).await, 403);
    redis.process.thaw();
    wait_for_holds(server, "settled", 3).await;
    assert_eq!(status(gateway, "/slots/short", "ann").await, 200);
}

async fn wait_for_status(gateway: &Gateway, expected: u16) {
    let is_told = async || status(gateway, "/user", "ann").await == expected;
    eventually(&format!("the status is {expected}"), is_told).await;
}

async fn assert_passes_unlimited(gateway: &Gateway) {
    let response = visit(gateway, "/user", "ann").await;
    assert_eq!(response.status(), 200);
    assert_eq!(four_headers(&response), [""; 4]);
}

#[tokio::test]
async fn requests_pass_while_rategate_is_away_and_are_limited_when_it_is_back() {
    let blocks = "{domain: edge, rules: [{name: nobody, match: [key], rate: 0}]}";
    let mut server = Rategate::builder().rules(blocks).start().await;
    server.process.kill();
    let settings = [&address(&server.grpc_addr), "-Drategate.domain=edge"];
    let gateway = Gateway::start(command(Limiters::Rategate, &settings).await).await;

    for _ in 0..3 {
        assert_passes_unlimited(&gateway).await;
    }
    let warning = format!("rategate at {}, so requests pass", server.grpc_addr);
    assert!(gateway.process.log().contains(&warning));
    assert_eq!(status(&gateway, "/user", &"k".repeat(20_000)).await, 400);
    server.restart().await;
    wait_for_status(&gateway, 429).await;

    server.process.freeze();
    assert_passes_unlimited(&gateway).await;
    server.process.thaw();
    wait_for_status(&gateway, 429).await;

    server.process.kill();
    assert_passes_unlimited(&gateway).await;
    server.restart().await;
    wait_for_status(&gateway, 429).await;
}

#[tokio::test]
async fn a_strict_gateway_follows_its_certificate_and_the_replicas_of_a_name() {
    let (pki, dir, port) = (Pki::new(), TempDir::new().unwrap(), free_port());
    let identity = pki.issue("rategate.test");
    let settings = Rategate::builder()
        .args(["--tls-cert", &identity.cert, "--tls-key", &identity.key])
        .args(["--tls-client-ca", &pki.ca]);
    // Each replica is known by the burst in its answers.
    let replica = async |host: u8| {
        let (addr, limit) = (format!("127.0.0.{host}:{port}"), format!("{host}000/1s"));
        let flags = ["--grpc-addr", &addr, "--default-limit", &limit];
        settings.clone().args(flags).start().await
    };
    let (mut first, mut second) = tokio::join!(replica(1), replica(2));

    let [hosts, pem] = ["hosts", "client.pem"].map(|name| dir.path().join(name));
    let present = |Identity { cert, key }| {
        replace_file(
            &pem,
            [cert, key].map(|path| fs::read(path).unwrap()).concat(),
        );
    };
    present(Pki::new().issue("stranger"));
    replace_file(&hosts, "127.0.0.1 rategate.test\n");
    let bundle = "-Dspring.ssl.bundle.pem.ours";
    let settings = [
        &address(&format!("rategate.test:{port}")),
        PATIENT,
        "-Drategate.on-failure=deny",
        "-Drategate.ssl.bundle=ours",
        &format!("{bundle}.truststore.certificate={}", pki.ca),
        &format!("{bundle}.keystore.certificate={}", pem.display()),
        &format!("{bundle}.keystore.private-key={}", pem.display()),
        &format!("{bundle}.reload-on-update=true"),
        "-Dspring.ssl.bundle.watch.file.quiet-period=100ms",
        // The JVM takes names from this file alone, and neither it nor gRPC remembers them.
        &format!("-Djdk.net.hosts.file={}", hosts.display()),
        "-Dsun.net.inetaddr.ttl=0",
        "-Dnetworkaddress.cache.ttl=0",
    ];
    let gateway = Gateway::start(command(Limiters::Rategate, &settings).await).await;
    let burst = async || four_headers(&visit(&gateway, "/user", "ann").await)[2].to_owned();

    assert_eq!(status(&gateway, "/user", "ann").await, 503);
    present(pki.issue("gateway"));
    wait_for_status(&gateway, 200).await;
    assert_eq!(burst().await, "1000");

    replace_file(&hosts, "127.0.0.1 rategate.test\n127.0.0.2 rategate.test\n");
    eventually("the new replica answers", async || burst().await == "2000").await;
    assert_eq!([burst().await, burst().await], ["1000", "2000"]);

    first.process.kill();
    let only_second = async || [burst().await, burst().await] == ["2000"; 2];
    eventually("the other replica takes every call", only_second).await;
    second.process.kill();
    assert_eq!(status(&gateway, "/user", "ann").await, 503);
}

#[tokio::test]
async fn a_gateway_without_an_address_does_not_start() {
    let mut gateway = Gateway::spawn(command(Limiters::Rategate, &[]).await);
    assert!(!gateway.process.wait_for_exit().await.success());
    let log = gateway.process.log();
    assert!(log.contains("rategate.address must be HOST:PORT"), "{log}");
}
