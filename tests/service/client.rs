//! The Rust client and its tower layer, against the real service.

mod holds;
mod layer;

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use hyper::http::request::Parts;
use parking_lot::Mutex;
use rategate::client::{Call, Client, Code, RateLimitLayer};
use tokio::net::TcpListener;
use tonic::transport::Endpoint;

use crate::support::{PATIENCE, Rategate, Relay, eventually, http};

const RULES: &str = "rules:
  - {name: orders, match: [route=orders, key], rate: 2, period: 1d}
  - {name: pro, overrides: orders, match: [plan=pro], rate: 50}
  - {name: paced, match: [route=paced, key], rate: 1, period: 1h}
  - {name: tokens, match: [route=chat, key], rate: 10000, period: 365d, algorithm: fixed_window, unit: tokens}
  - {name: slots, match: [route=stream, key], rate: 1, period: 1h, algorithm: concurrency}
";

async fn start() -> Rategate {
    Rategate::builder().rules(RULES).start().await
}

/// With the default deadline, for calls that are meant to miss it.
fn hasty_client(addr: &str) -> Client {
    Client::new(format!("http://{addr}")).unwrap()
}

fn client(addr: &str) -> Client {
    hasty_client(addr).with_deadline(PATIENCE)
}

/// How much of the route's one limit ann has used.
async fn used(server: &Rategate, route: &str) -> u64 {
    let usage = client(&server.grpc_addr)
        .usage(&Call::new(route, "ann"))
        .await;
    usage.unwrap().limits[0].used
}

/// The path's first segment is the route. `chat` has an estimate.
fn call_for(request: &Parts) -> Call {
    let route = request.uri.path().split('/').nth(1).unwrap();
    let key = request.headers.get("x-api-key");
    let call = Call::new(route, key.map_or(&[][..], |key| key.as_bytes()));
    match route {
        "chat" => call.with_cost("tokens", 8000),
        _ => call,
    }
}

/// An axum server behind a layer, and the errors that the layer has reported.
struct App {
    addr: String,
    errors: Arc<Mutex<Vec<Code>>>,
}

impl App {
    async fn start(routes: Router, layer: RateLimitLayer) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let addr = listener.local_addr().unwrap().to_string();
        let errors = Arc::new(Mutex::new(Vec::new()));
        let seen = errors.clone();
        let layer = layer.on_error(move |status| seen.lock().push(status.code()));
        tokio::spawn(axum::serve(listener, routes.layer(layer)).into_future());
        Self { addr, errors }
    }

    fn request(&self, path: &str, key: impl AsRef<[u8]>) -> reqwest::RequestBuilder {
        let request = http()
            .build()
            .unwrap()
            .get(format!("http://{}{path}", self.addr));
        request.header("x-api-key", key.as_ref())
    }

    async fn get(&self, path: &str, key: impl AsRef<[u8]>) -> reqwest::Response {
        self.request(path, key).send().await.unwrap()
    }
}

#[tokio::test]
async fn one_call_serves_to_check_to_settle_and_to_read_usage() {
    let server = start().await;
    let client = client(&server.grpc_addr);
    let call = Call::new("chat", "ann").with_cost("tokens", 8000);
    let (first, second) = (call.clone().with_new_hold(), call.with_new_hold());
    assert!(client.check(&first).await.unwrap().allowed);
    assert!(!client.check(&second).await.unwrap().allowed);
    assert_eq!(used(&server, "chat").await, 8000);

    let first = first.with_cost("tokens", 1350);
    assert!(client.settle(&first).await.unwrap().settled);
    assert_eq!(used(&server, "chat").await, 1350);

    let pro = Call::new("orders", "ann").with_attribute("plan", "pro");
    assert_eq!(client.check(&pro).await.unwrap().rule, "pro");
    assert_eq!(client.usage(&pro).await.unwrap().limits[0].rule, "pro");
}

#[tokio::test]
async fn an_address_that_could_never_work_is_refused_at_once() {
    for address in ["localhost:8081", "grpc://localhost:8081", "http://a b", ""] {
        let error = Client::new(address).unwrap_err();
        assert!(error.message().contains("must be a URL"), "{error}");
    }
}

#[tokio::test]
async fn it_connects_when_the_service_comes_and_again_after_a_restart() {
    let mut server = start().await;
    server.process.kill();
    let endpoint = Endpoint::from_shared(format!("http://{}", server.grpc_addr)).unwrap();
    let client = Client::new(endpoint).unwrap().with_deadline(Duration::MAX);
    let call = Call::new("orders", "ann");
    assert_eq!(
        client.check(&call).await.unwrap_err().code(),
        Code::Unavailable
    );
    for _ in 0..2 {
        server.restart().await;
        assert_eq!(client.check(&call).await.unwrap().remaining, 1);
    }
}

#[tokio::test]
async fn every_call_to_a_frozen_service_ends_at_its_deadline() {
    let server = start().await;
    let call = Call::new("orders", "ann").with_new_hold();
    let connected = client(&server.grpc_addr);
    connected.check(&call).await.unwrap();
    server.process.freeze();

    // A TLS handshake with it never ends, so that client is still connecting at its deadline.
    let tls = Endpoint::from_shared(format!("https://{}", server.grpc_addr)).unwrap();
    let tls = tls.tls_config(Default::default()).unwrap();
    for client in [
        connected.with_deadline(Duration::from_millis(100)),
        hasty_client(&server.grpc_addr),
        Client::new(tls).unwrap(),
    ] {
        for error in [
            client.check(&call).await.unwrap_err(),
            client.settle(&call).await.unwrap_err(),
            client.usage(&call).await.unwrap_err(),
        ] {
            assert_eq!(error.code(), Code::DeadlineExceeded, "{error}");
            assert_eq!(error.message(), "rategate gave no answer within 100ms");
        }
    }
}

#[tokio::test]
async fn a_connection_that_falls_silent_is_replaced() {
    let server = start().await;
    let relay = Relay::to(&server.grpc_addr).await;
    let (client, call) = (hasty_client(&relay.addr), Call::new("orders", "ann"));
    let is_answered = async || client.check(&call).await.is_ok();
    eventually("a call is answered", is_answered).await;
    relay.silence();
    assert!(!is_answered().await);
    eventually("a call is answered again", is_answered).await;
}

#[tokio::test]
async fn no_call_fails_or_counts_twice_while_connections_are_retired() {
    let flags = [
        "--max-connection-age",
        "20ms",
        "--default-limit",
        "4000/365d",
    ];
    let server = Rategate::builder().args(flags).start().await;
    let (client, call) = (client(&server.grpc_addr), Call::new("orders", "ann"));
    let calls = async || {
        for _ in 0..500 {
            assert!(client.check(&call).await.unwrap().allowed);
        }
    };
    futures_util::future::join_all((0..8).map(|_| calls())).await;
    assert!(!client.check(&call).await.unwrap().allowed);
}
