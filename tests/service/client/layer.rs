//! What the layer answers, in axum and tonic servers.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use axum::Router;
use rategate::client::{Call, Client, Code, RateLimitLayer, WhenUnavailable};
use tokio::net::TcpListener;
use tonic::transport::Server;
use tonic::transport::server::TcpIncoming;
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;

use super::{App, call_for, client, hasty_client, start, used};
use crate::support::{Grpc, PROGRAM, Process, eventually, free_port, get, http};

fn says_hello() -> Router {
    Router::new().fallback(async || "hello")
}

async fn app(client: Client) -> App {
    App::start(says_hello(), RateLimitLayer::new(client, call_for)).await
}

#[tokio::test]
async fn requests_get_200_and_then_429_with_the_headers_for_one_call_each() {
    let server = start().await;
    let app = app(client(&server.grpc_addr)).await;
    for (status, remaining, body) in [
        (200, "1", "hello"),
        (200, "0", "hello"),
        (429, "0", "too many requests\n"),
    ] {
        let response = app.get("/orders", "ann").await;
        assert_eq!(response.status(), status);
        assert_eq!(response.headers()["x-ratelimit-remaining"], remaining);
        assert_eq!(
            response.headers().contains_key("retry-after"),
            status == 429
        );
        assert_eq!(response.content_length(), Some(body.len() as u64));
        assert_eq!(response.text().await.unwrap(), body);
    }
    assert_eq!(app.get("/orders", "bob").await.status(), 200);
    assert_eq!(app.get("/orders", "").await.status(), 403);
    server.wait_for_metric("rategate_calls_total", 5).await;
    assert_eq!(*app.errors.lock(), []);
}

#[tokio::test]
async fn a_key_that_is_not_utf8_is_limited() {
    let server = start().await;
    let app = app(client(&server.grpc_addr)).await;
    for status in [200, 200, 429] {
        assert_eq!(app.get("/orders", b"a\xff\"").await.status(), status);
    }
}

#[tokio::test]
async fn a_request_whose_own_content_fails_the_call_gets_400() {
    let server = start().await;
    let app = app(client(&server.grpc_addr)).await;
    for (path, key, cause) in [
        ("/", "ann".into(), "`route` must not be empty"),
        ("/orders", "k".repeat(70_000), "65536 bytes at most"),
    ] {
        let response = app.get(path, key).await;
        assert_eq!(response.status(), 400);
        assert!(response.text().await.unwrap().contains(cause));
    }
    assert_eq!(
        *app.errors.lock(),
        [Code::InvalidArgument, Code::OutOfRange]
    );
}

#[tokio::test]
async fn while_the_service_is_away_the_choice_decides_and_each_failure_is_told() {
    let (frozen, mut killed) = (start().await, start().await);
    frozen.process.freeze();
    killed.process.kill();
    for (client, code) in [
        (hasty_client(&frozen.grpc_addr), Code::DeadlineExceeded),
        (client(&killed.grpc_addr), Code::Unavailable),
    ] {
        let allows = RateLimitLayer::new(client, call_for);
        let denies = allows.clone().when_unavailable(WhenUnavailable::Deny);
        for (layer, status) in [(allows, 200), (denies, 503)] {
            let app = App::start(says_hello(), layer).await;
            assert_eq!(app.get("/orders", "ann").await.status(), status);
            assert_eq!(*app.errors.lock(), [code]);
        }
    }
}

#[tokio::test]
async fn a_request_with_no_call_goes_through_unasked() {
    let server = start().await;
    server.process.freeze();
    let layer = RateLimitLayer::new(hasty_client(&server.grpc_addr), |request| {
        (request.uri != "/healthz").then(|| call_for(request))
    });
    let app = App::start(says_hello(), layer.when_unavailable(WhenUnavailable::Deny)).await;
    assert_eq!(app.get("/healthz", "").await.status(), 200);
    assert_eq!(app.get("/orders", "ann").await.status(), 503);
}

#[tokio::test]
async fn a_denial_keeps_its_headers_through_an_outer_layer() {
    let server = start().await;
    let client = client(&server.grpc_addr);
    let inner = says_hello().layer(RateLimitLayer::new(client.clone(), call_for));
    let app = App::start(
        inner,
        RateLimitLayer::new(client, |_| Call::new("all", "all")),
    )
    .await;
    for status in [200, 429] {
        let response = app.get("/paced", "ann").await;
        assert_eq!(response.status(), status);
        assert_eq!(response.headers()["x-ratelimit-remaining"], "0");
    }
}

#[tokio::test]
async fn a_request_that_is_told_to_wait_its_turn_does() {
    let server = start().await;
    let layer = RateLimitLayer::new(client(&server.grpc_addr), |request| Call {
        max_wait: Duration::from_hours(1).try_into().ok(),
        ..call_for(request)
    });
    let app = App::start(says_hello(), layer).await;
    assert_eq!(app.get("/paced", "ann").await.status(), 200);
    let second = tokio::spawn(app.request("/paced", "ann").send());
    server.wait_for_metric("rategate_calls_total", 2).await;
    assert_eq!(app.get("/paced", "bob").await.status(), 200);
    assert!(!second.is_finished());
}

#[tokio::test]
async fn a_tonic_server_answers_in_grpc_and_holds_a_slot_for_a_stream() {
    let mut server = start().await;
    let layer = RateLimitLayer::new(client(&server.grpc_addr), |request| {
        let is_stream = request.uri.path().ends_with("/Watch");
        Call {
            route: if is_stream { "stream" } else { "orders" }.into(),
            ..call_for(request)
        }
    });
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let mut health = HealthClient::new(Grpc::new(&listener.local_addr().unwrap().to_string()).0);
    let (_reporter, service) = tonic_health::server::health_reporter();
    let app = Server::builder()
        .layer(layer.when_unavailable(WhenUnavailable::Deny))
        .add_service(service);
    tokio::spawn(app.serve_with_incoming(TcpIncoming::from(listener)));
    let from = |key: &str| {
        let mut request = tonic::Request::new(HealthCheckRequest::default());
        request
            .metadata_mut()
            .insert("x-api-key", key.parse().unwrap());
        request
    };

    for remaining in ["1", "0"] {
        let response = health.check(from("ann")).await.unwrap();
        assert_eq!(
            response.metadata().get("x-ratelimit-remaining").unwrap(),
            remaining
        );
    }
    let denial = health.check(from("ann")).await.unwrap_err();
    assert_eq!(denial.code(), Code::ResourceExhausted);
    assert!(denial.metadata().contains_key("retry-after"));
    assert_eq!(
        health.check(from("")).await.unwrap_err().code(),
        Code::PermissionDenied
    );

    let mut stream = health.watch(from("ann")).await.unwrap().into_inner();
    assert!(stream.message().await.unwrap().is_some());
    assert_eq!(
        health.watch(from("ann")).await.unwrap_err().code(),
        Code::ResourceExhausted
    );
    drop(stream);
    eventually("the slot is free", async || {
        used(&server, "stream").await == 0
    })
    .await;

    server.process.kill();
    assert_eq!(
        health.check(from("bob")).await.unwrap_err().code(),
        Code::Unavailable
    );
}

#[tokio::test]
async fn the_axum_example_runs() {
    let server = start().await;
    let addr = format!("127.0.0.1:{}", free_port());
    // `cargo test` builds the examples too.
    let mut command = Command::new(Path::new(PROGRAM).with_file_name("examples/axum"));
    command.args([&format!("http://{}", server.grpc_addr), &addr]);
    let mut example = Process::spawn(command);
    let url = |path: &str| format!("http://{addr}/{path}");
    let refuses = async |_: &_| matches!(get(&url("orders")).await, Ok((403, _)));
    example
        .wait_until("it refuses a request with no key", refuses)
        .await;

    let status = async |path| {
        let request = http().build().unwrap().get(url(path));
        request
            .header("x-api-key", "ann")
            .send()
            .await
            .unwrap()
            .status()
    };
    eventually("ann gets 429", async || status("orders").await == 429).await;
    assert_eq!(status("chat").await, 200);
    eventually("the chat is settled", async || {
        used(&server, "chat").await == 1350
    })
    .await;
}
