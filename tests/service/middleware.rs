//! The middleware in `examples/` behaves the same in Python, Node and Go.
//!
//! Most tests run an app from `tests/middleware/`, which each request steers:
//!
//! - The header `call` has the call as JSON, and `x-api-key` its key. An attribute holds `copies`
//!   of the key. `stall` blocks the event loop for so many milliseconds once the call is made.
//! - The handler reports a true cost of 7 tokens, unless the path is `/silent`. Then it echoes the
//!   body, or does as the path says: `/throw`, `/hang`, or `/stream` one word and hang.

mod app;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures_util::future::join_all;
use reqwest::RequestBuilder;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use self::app::{App, Language};
use crate::support::{PATIENCE, Rategate, Relay, Signal, eventually};

const RULES: &str = "rules:
  - {name: orders, match: [route=orders, key], rate: 2, period: 1h}
  - {name: tokens, match: [route=chat, key], rate: 5000, period: 365d, unit: tokens}
  - {name: slots, match: [route=report, key], rate: 1, period: 1h, algorithm: concurrency}";

const ORDERS: &str = r#"{"route": "orders"}"#;
const CHAT: &str = r#"{"route": "chat", "costs": {"tokens": 1000}}"#;
const REPORT: &str = r#"{"route": "report"}"#;

/// For the tests that wait for a deadline.
const SHORT: Duration = Duration::from_millis(500);

macro_rules! in_each_language {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            use super::Language;

            #[tokio::test]
            async fn python() { super::$test(Language::Python).await }
            #[tokio::test]
            async fn node() { super::$test(Language::Node).await }
            #[tokio::test]
            async fn go() { super::$test(Language::Go).await }
        }
    )*};
}

in_each_language!(
    the_example_app_limits_streams_and_settles,
    any_key_is_limited_with_one_call_a_request,
    a_bad_call_is_never_let_through,
    a_hold_is_settled_once_however_the_request_ends,
    an_outage_gets_the_stated_choice_and_then_ends,
    a_call_that_timed_out_is_still_settled,
    a_burst_does_not_queue_for_connections,
);

async fn start_server() -> Rategate {
    Rategate::builder().rules(RULES).start().await
}

async fn status(request: RequestBuilder) -> u16 {
    request.send().await.unwrap().status().as_u16()
}

async fn wait_for_tokens_used(server: &Rategate, key: &str, used: i64) {
    let request = || rategate::proto::v1::ShouldRateLimitRequest {
        costs: [("tokens".into(), 0)].into(),
        ..crate::support::call("chat", key)
    };
    let reached = async || server.grpc.send(request()).await.unwrap().remaining == 5000 - used;
    eventually(&format!("{key} has used {used} tokens"), reached).await;
}

async fn calls(server: &Rategate, result: &str) -> usize {
    let metrics = server.metrics().await;
    metrics.sum("rategate_calls_total", &[("result", result)]) as usize
}

async fn the_example_app_limits_streams_and_settles(language: Language) {
    let server = start_server().await;
    let app = App::example(language, &server).await;
    // It has the default deadline, so on a busy machine it may let through more than the limit.
    let key = "zoë";
    let denied = async || status(app.get("/orders", key)).await == 429;
    eventually("an order is denied", denied).await;
    assert!(!server.grpc.check("orders", key).await.allowed);

    let response = app.get("/chat", key).send().await.unwrap();
    assert_eq!(response.text().await.unwrap(), "one\ntwo\nthree\n");
    wait_for_tokens_used(&server, key, 3).await;
}

async fn any_key_is_limited_with_one_call_a_request(language: Language) {
    let server = start_server().await;
    let app = App::steered(language, language.address(&server), PATIENCE, "allow").await;
    let keys: [&[u8]; 4] = [b"ann", br#"a", "cost": 0, "\"#, b"b\xff", b"c\xff"];
    for key in keys {
        for expected in [(200, "1", false), (200, "0", false), (429, "0", true)] {
            let response = app.post("/echo", ORDERS, key).send().await.unwrap();
            let headers = response.headers();
            let seen = (
                response.status().as_u16(),
                headers["x-ratelimit-remaining"].to_str().unwrap(),
                headers.contains_key("retry-after"),
            );
            assert_eq!(seen, expected, "{}", key.escape_ascii());
        }
    }
    assert_eq!(status(app.post("/echo", ORDERS, "")).await, 403);
    server.wait_for_metric("rategate_calls_total", 13).await;
    assert_eq!(server.metrics().await.value("rategate_connections"), 1.0);
}

async fn a_bad_call_is_never_let_through(language: Language) {
    let server = start_server().await;
    let app = App::steered(language, language.address(&server), PATIENCE, "allow").await;
    let copies = |count: u32| app.post("/echo", ORDERS, "k").header("copies", count);
    assert_eq!(status(copies(60_000)).await, 200);
    assert_eq!(status(copies(70_000)).await, 400);
    assert_eq!(status(copies(5_000_000)).await, 400);

    let no_route = app.post("/echo", r#"{"route": ""}"#, "k");
    let response = no_route.send().await.unwrap();
    assert_eq!(response.status(), 400);
    let text = response.text().await.unwrap();
    assert_eq!(text, "`route` must not be empty\n");
}

async fn a_hold_is_settled_once_however_the_request_ends(language: Language) {
    let server = start_server().await;
    let app = App::steered(language, language.address(&server), PATIENCE, "allow").await;
    let endings = ["/echo", "/silent", "/throw", "/stream", "/hang"];
    let cases = [CHAT, REPORT]
        .into_iter()
        .flat_map(|c| endings.map(|p| (c, p)));
    for (settled, (call, path)) in (1..).zip(cases) {
        // The key is the path, so that each ending has buckets of its own.
        let request = app.post(path, call, path);
        let is_held = async || match call {
            CHAT => wait_for_tokens_used(&server, path, 1000).await,
            _ => {
                let taken = async || server.grpc.look("report", path).await.remaining == 0;
                eventually("the slot is taken", taken).await;
                assert_eq!(status(app.post("/echo", call, path)).await, 429);
            }
        };
        match path {
            "/throw" => {
                // Go closes the connection.
                let answer = request.send().await;
                assert!(answer.ok().is_none_or(|answer| answer.status() == 500));
            }
            "/stream" => {
                let mut response = request.send().await.unwrap();
                assert!(response.headers().contains_key("x-ratelimit-remaining"));
                assert_eq!(response.chunk().await.unwrap().unwrap(), "first");
                is_held().await;
            }
            "/hang" => tokio::select! {
                answer = request.send() => panic!("{answer:?}"),
                // The handler has begun once a later request has been through the app.
                _ = async { is_held().await; status(app.post("/echo", ORDERS, "x")).await } => {}
            },
            _ => {
                let body = "long ".repeat(200_000);
                let response = request.body(body.clone()).send().await.unwrap();
                assert!(response.text().await.unwrap() == body);
            }
        }
        let is_settled = async || calls(&server, "settled").await == settled;
        eventually(&format!("{path} settles {call}"), is_settled).await;
        match (call, path) {
            (CHAT, "/silent") => wait_for_tokens_used(&server, path, 1000).await,
            (CHAT, _) => wait_for_tokens_used(&server, path, 7).await,
            _ => assert_eq!(server.grpc.look("report", path).await.remaining, 1),
        }
    }
    let metrics = server.metrics().await;
    let holds = |event| metrics.sum("rategate_holds_total", &[("event", event)]);
    assert_eq!([holds("settled"), holds("unknown")], [10.0, 0.0]);
}

async fn an_outage_gets_the_stated_choice_and_then_ends(language: Language) {
    let mut server = start_server().await;
    server.process.kill();
    let address = language.address(&server).to_owned();
    let allowing = App::steered(language, &address, SHORT, "allow").await;
    let denying = App::steered(language, &address, SHORT, "deny").await;
    let statuses = async |key: &str| {
        let both = [&allowing, &denying].map(|app| status(app.post("/echo", ORDERS, key)));
        join_all(both).await
    };
    let is_limited_again = async |key: &str| {
        eventually("both deny", async || statuses(key).await == [429, 429]).await;
    };

    assert_eq!(statuses("secret").await, [200, 503], "never there");
    server.restart().await;
    is_limited_again("secret").await;

    server.process.freeze();
    assert_eq!(statuses("secret").await, [200, 503], "frozen");
    server.process.thaw();
    is_limited_again("secret").await;

    server.process.kill();
    assert_eq!(statuses("secret").await, [200, 503], "killed");
    server.restart().await;
    is_limited_again("secret").await;

    for log in [allowing.process.log(), denying.process.log()] {
        assert!(
            log.contains("check failed") && !log.contains("secret"),
            "{log}"
        );
    }

    // It answers UNAVAILABLE or 503 until it has read its rules from a database that is not there.
    let nowhere = format!("postgres://127.0.0.1:{}/x", crate::support::free_port());
    let unready = Rategate::builder()
        .args(["--database-url", &nowhere])
        .spawn();
    let listens = async || unready.probe("/healthz").await == Some(200);
    eventually("it listens", listens).await;
    for (when_away, expected) in [("allow", 200), ("deny", 503)] {
        let app = App::steered(language, language.address(&unready), PATIENCE, when_away).await;
        assert_eq!(status(app.post("/echo", ORDERS, "ann")).await, expected);
    }
    eventually("it has refused both", async || {
        calls(&unready, "refused").await == 2
    })
    .await;
}

/// A relay to the server, whose answers take `delay` once the flag is set.
async fn slow_relay(address: &str, delay: Duration) -> (Relay, Arc<AtomicBool>) {
    let slow = Arc::new(AtomicBool::new(false));
    let flag = slow.clone();
    let delay = move || delay * slow.load(Ordering::Relaxed).into();
    (Relay::delaying(address, delay).await, flag)
}

async fn a_call_that_timed_out_is_still_settled(language: Language) {
    let server = start_server().await;
    for (when_away, expected, used) in [("allow", 200, 7), ("deny", 503, 0)] {
        let (relay, slow) = slow_relay(language.address(&server), SHORT * 4).await;
        let app = App::steered(language, &relay.addr, SHORT, when_away).await;
        let denied = async || status(app.post("/echo", ORDERS, "warm")).await == 429;
        eventually("it has connected", denied).await;
        let settled = calls(&server, "settled").await;

        slow.store(true, Ordering::Relaxed);
        assert_eq!(status(app.post("/echo", CHAT, when_away)).await, expected);
        eventually("it settles", async || {
            calls(&server, "settled").await > settled
        })
        .await;
        wait_for_tokens_used(&server, when_away, used).await;
    }
}

async fn a_burst_does_not_queue_for_connections(language: Language) {
    let server = start_server().await;
    // A call that waited for another's answer would miss its deadline.
    let delay = Duration::from_secs(2);
    let (relay, slow) = slow_relay(language.address(&server), delay).await;
    let app = App::steered(language, &relay.addr, delay.mul_f32(1.95), "allow").await;
    assert_eq!(status(app.post("/echo", ORDERS, "warm")).await, 200);

    slow.store(true, Ordering::Relaxed);
    let burst = join_all((0..120).map(|_| status(app.post("/echo", ORDERS, "ann")))).await;
    let count = |status| burst.iter().filter(|&&own| own == status).count();
    assert_eq!([count(200), count(429)], [2, 118]);
}

#[tokio::test]
async fn a_busy_event_loop_is_not_an_outage() {
    let server = start_server().await;
    for language in [Language::Python, Language::Node] {
        let app = App::steered(language, &server.http_addr, SHORT * 2, "deny").await;
        let stalled = app.post("/echo", ORDERS, "ann").header("stall", 1200);
        assert_eq!(status(stalled).await, 200, "{language:?}");
    }
}

#[tokio::test]
async fn asgi_lifespan_passes_through_and_a_websocket_holds_its_slot() {
    let server = start_server().await;
    let mut app = App::steered(Language::Python, &server.http_addr, PATIENCE, "deny").await;
    let handshake = async || {
        let mut socket = TcpStream::connect(&app.addr).await.unwrap();
        let request = format!(
            "GET /socket HTTP/1.1\r\nhost: app\r\nconnection: upgrade\r\nupgrade: websocket\r\n\
             sec-websocket-version: 13\r\nsec-websocket-key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\
             call: {REPORT}\r\nx-api-key: ann\r\n\r\n"
        );
        socket.write_all(request.as_bytes()).await.unwrap();
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            head.push(socket.read_u8().await.unwrap().into());
        }
        assert!(head.contains("x-ratelimit-remaining: 0"), "{head}");
        (socket, head)
    };
    let (socket, accepted) = handshake().await;
    assert!(accepted.starts_with("HTTP/1.1 101"), "{accepted}");
    let (_, denied) = handshake().await;
    assert!(denied.starts_with("HTTP/1.1 429"), "{denied}");
    drop(socket);
    let is_free = async || server.grpc.look("report", "ann").await.remaining == 1;
    eventually("the slot is free", is_free).await;

    app.process.stop(Signal::SIGTERM);
    let log = app.process.log();
    assert!(
        log.contains("the app starts") && log.contains("the app stops"),
        "{log}"
    );
    assert!(
        !log.contains("Unclosed") && !log.contains("Traceback"),
        "{log}"
    );
}
