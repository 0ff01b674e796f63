//! The layer settles a hold once, however its request ends.

use std::convert::Infallible;
use std::future::pending;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use axum::body::Body;
use axum::routing::get;
use axum::{Extension, Router};
use futures_util::stream;
use rategate::client::{Call, Client, Costs, RateLimitLayer, WhenUnavailable};
use tokio::sync::Semaphore;
use tonic::codegen::Service;

use super::{App, call_for, client, start, used};
use crate::support::{Rategate, Relay, eventually};

/// `/ROUTE/chunks` sends three chunks of 100 tokens, each when `gate` has a permit for it.
fn routes(gate: Arc<Semaphore>) -> Router {
    let chunks = async move |Extension(costs): Extension<Costs>| {
        Body::from_stream(stream::unfold(1, move |count| {
            let (gate, costs) = (gate.clone(), costs.clone());
            async move {
                (count <= 3).then_some(())?;
                gate.acquire().await.unwrap().forget();
                costs.set("tokens", 100 * count);
                Some((Ok::<_, Infallible>("chunk"), count + 1))
            }
        }))
    };
    let panics = async |Extension(costs): Extension<Costs>| -> () {
        costs.set("tokens", 7);
        panic!("as the test means it to")
    };
    Router::new()
        .route("/{route}/chunks", get(chunks))
        .route("/{route}/panics", get(panics))
        .route("/{route}/hangs", get(pending::<()>))
        .route("/{route}/empty", get(async || ()))
}

async fn app(client: Client) -> (App, Arc<Semaphore>) {
    let gate = Arc::new(Semaphore::new(0));
    let layer = RateLimitLayer::new(client, call_for);
    (App::start(routes(gate.clone()), layer).await, gate)
}

async fn wait_until_used(server: &Rategate, route: &str, wanted: u64) {
    let what = format!("{wanted} of {route} are used");
    eventually(&what, async || used(server, route).await == wanted).await;
}

/// Waits for that many settlements, and sees that none was of a hold that was not open.
async fn wait_until_settled(server: &Rategate, wanted: u8) {
    let count = async |event| {
        server
            .metrics()
            .await
            .sum("rategate_holds_total", &[("event", event)])
    };
    eventually("the holds are settled", async || {
        count("settled").await == f64::from(wanted)
    })
    .await;
    assert_eq!(count("unknown").await, 0.0);
}

#[tokio::test]
async fn a_hold_lasts_until_the_body_ends_and_takes_the_costs_that_the_stream_reported() {
    let server = start().await;
    let (app, gate) = app(client(&server.grpc_addr)).await;
    for (route, during, after) in [("chat", 8000, 300), ("stream", 1, 0)] {
        let path = format!("/{route}/chunks");
        gate.add_permits(1);
        let mut response = app.get(&path, "ann").await;
        assert_eq!(response.chunk().await.unwrap().unwrap(), "chunk");
        assert_eq!(used(&server, route).await, during);
        assert_eq!(app.get(&path, "ann").await.status(), 429);
        gate.add_permits(2);
        assert_eq!(response.text().await.unwrap(), "chunkchunk");
        wait_until_used(&server, route, after).await;
    }
    wait_until_settled(&server, 2).await;
}

#[tokio::test]
async fn a_client_that_leaves_in_mid_stream_pays_for_what_was_reported() {
    let server = start().await;
    let (app, gate) = app(client(&server.grpc_addr)).await;
    for (route, after) in [("chat", 100), ("stream", 0)] {
        gate.add_permits(1);
        let mut response = app.get(&format!("/{route}/chunks"), "ann").await;
        response.chunk().await.unwrap();
        drop(response);
        wait_until_used(&server, route, after).await;
    }
    wait_until_settled(&server, 2).await;
}

#[tokio::test]
async fn a_hold_is_settled_when_the_handler_panics() {
    let server = start().await;
    let (app, _) = app(client(&server.grpc_addr)).await;
    for route in ["chat", "stream"] {
        let request = app.request(&format!("/{route}/panics"), "ann");
        request.send().await.unwrap_err();
    }
    wait_until_settled(&server, 2).await;
    assert_eq!(
        [used(&server, "chat").await, used(&server, "stream").await],
        [7, 0]
    );
}

#[tokio::test]
async fn a_hold_is_settled_when_the_client_leaves_before_the_response() {
    let server = start().await;
    let (app, _) = app(client(&server.grpc_addr)).await;
    let request = tokio::spawn(app.request("/stream/hangs", "ann").send());
    wait_until_used(&server, "stream", 1).await;
    request.abort();
    wait_until_settled(&server, 1).await;
}

#[tokio::test]
async fn the_estimate_stands_if_the_handler_reports_nothing() {
    let server = start().await;
    let (app, _) = app(client(&server.grpc_addr)).await;
    assert_eq!(app.get("/chat/empty", "ann").await.status(), 200);
    wait_until_settled(&server, 1).await;
    assert_eq!(used(&server, "chat").await, 8000);
}

#[tokio::test]
async fn a_request_that_is_dropped_during_its_check_keeps_nothing() {
    let server = start().await;
    let layer = RateLimitLayer::new(client(&server.grpc_addr), call_for);
    let mut app = routes(Arc::new(Semaphore::new(0))).layer(layer);
    for route in ["chat", "stream"] {
        let request = hyper::Request::get(format!("/{route}/hangs")).header("x-api-key", "ann");
        let response = app.call(request.body(Body::empty()).unwrap());
        assert!(futures_util::FutureExt::now_or_never(response).is_none());
    }
    wait_until_settled(&server, 2).await;
    assert_eq!(
        [used(&server, "chat").await, used(&server, "stream").await],
        [0, 0]
    );
}

#[tokio::test]
async fn a_hold_whose_answer_came_too_late_is_settled_all_the_same() {
    for (choice, status, after) in [
        (WhenUnavailable::Allow, 200, 300),
        (WhenUnavailable::Deny, 503, 0),
    ] {
        let server = start().await;
        let delay = Arc::new(AtomicU64::new(0));
        let current = delay.clone();
        let current = move || Duration::from_secs(current.load(Ordering::Relaxed));
        let client = client(&Relay::delaying(&server.grpc_addr, current).await.addr);
        client.usage(&Call::new("chat", "ann")).await.unwrap();
        delay.store(1, Ordering::Relaxed);

        let client = client.with_deadline(Duration::from_millis(500));
        let layer = RateLimitLayer::new(client, call_for).when_unavailable(choice);
        let app = App::start(routes(Arc::new(Semaphore::new(3))), layer).await;
        let response = app.get("/chat/chunks", "ann").await;
        assert_eq!(response.status(), status);
        response.text().await.unwrap();
        wait_until_settled(&server, 1).await;
        assert_eq!(used(&server, "chat").await, after);
    }
}

#[tokio::test]
async fn a_settlement_that_fails_is_told() {
    let mut server = start().await;
    let (app, gate) = app(client(&server.grpc_addr)).await;
    let response = app.get("/stream/chunks", "ann").await;
    server.process.kill();
    gate.add_permits(3);
    assert_eq!(response.text().await.unwrap(), "chunkchunkchunk");
    eventually("it is told", async || app.errors.lock().len() == 1).await;
}
