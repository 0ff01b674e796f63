//! Streaming responses through real Envoy, set up by `deploy/envoy/llm.yaml`.

use std::convert::Infallible;
use std::fs;

use axum::Router;
use axum::body::Body;
use axum::routing::get;
use futures_util::{StreamExt, stream};
use serde_json::Value;
use tokio::net::TcpListener;
use tokio::sync::watch;

use crate::support::{
    Envoy, Rategate, Redis, eventually, free_port, http, rategate, repo_path, run,
};

const USAGE: &str = r#"{"usage": {"total_tokens": 1350}}"#;

/// An LLM API whose streams tell their usage and end once `finish` is sent.
async fn start_model(finish: watch::Receiver<bool>) -> u16 {
    let events = move || {
        let mut finish = finish.clone();
        let last = async move {
            finish.wait_for(|&finish| finish).await.unwrap();
            format!("data: {USAGE}\n\ndata: [DONE]\n\n")
        };
        let events =
            stream::iter(["data: {\"usage\": null}\n\n".to_owned()]).chain(stream::once(last));
        let body = Body::from_stream(events.map(Ok::<_, Infallible>));
        async { ([("content-type", "text/event-stream")], body) }
    };
    let app = Router::new().route("/stream", get(events)).route(
        "/plain",
        get(async || ([("content-type", "application/json")], USAGE)),
    );
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = listener.local_addr().unwrap().port();
    tokio::spawn(axum::serve(listener, app).into_future());
    port
}

#[tokio::test]
async fn a_stream_holds_its_slot_until_it_ends_and_is_settled_from_its_response() {
    // A day's window could end during the test.
    let rules = fs::read_to_string(repo_path("deploy/envoy/llm-rules.yaml"))
        .unwrap()
        .replace("1d", "1y");
    let (redis, (finish, finished)) = (Redis::start().await, watch::channel(false));
    let server = Rategate::builder()
        .rules(&rules)
        .redis(&redis)
        .args(["--admin-token", "t"])
        .start()
        .await;
    let (port, model) = (free_port(), start_model(finished).await);
    let edits: [(&str, &str); _] = [
        (
            "port_value: 8081",
            &format!("port_value: {}", server.grpc_port()),
        ),
        ("port_value: 8000", &format!("port_value: {model}")),
        (
            r#""::", ipv4_compat: true, port_value: 10000"#,
            &format!("127.0.0.1, port_value: {port}"),
        ),
        ("timeout: 0.02s", "timeout: 20s"),
    ];
    let _envoy = Envoy::start_edited("deploy/envoy/llm.yaml", &edits).await;

    // Every request claims the same ids.
    let get = async |path: &str| {
        let request = http()
            .build()
            .unwrap()
            .get(format!("http://127.0.0.1:{port}{path}"));
        let request = ["x-user-id", "x-request-id", "x-rategate-hold"]
            .into_iter()
            .fold(request, |request, name| request.header(name, "ann"));
        request.send().await.unwrap()
    };
    let comes_to = async |slots: u64, tokens: u64| {
        let explain = [
            "explain",
            "--json",
            "--domain",
            "llm",
            "user=ann",
            "--admin-token",
            "t",
        ];
        let explain = [&explain[..], &["--admin-addr", &server.admin_addr]].concat();
        eventually(&format!("{slots} slots and {tokens} tokens are in use"), async || {
            let found: Value = serde_json::from_str(&run(rategate(&explain)).await.stdout).unwrap();
            let rules = found["applying"].as_array().unwrap();
            let left = |name: &str| &rules.iter().find(|rule| rule["rule"] == name).unwrap()["remaining"];
            *left("streams") == 3 - slots && *left("tokens") == 1_000_000 - tokens
        })
        .await;
    };

    let mut streams = vec![
        get("/stream").await,
        get("/stream").await,
        get("/stream").await,
    ];
    assert!(streams.iter().all(|stream| stream.status() == 200));
    assert_eq!(get("/stream").await.status(), 429);
    comes_to(3, 24_000).await;

    // A client that goes away frees its slot, and its estimate stands.
    streams.pop();
    comes_to(2, 24_000).await;

    finish.send(true).unwrap();
    for stream in streams {
        assert!(stream.text().await.unwrap().ends_with("[DONE]\n\n"));
    }
    comes_to(0, 8_000 + 2 * 1_350).await;
    assert_eq!(get("/plain").await.text().await.unwrap(), USAGE);
    comes_to(0, 8_000 + 3 * 1_350).await;
}
