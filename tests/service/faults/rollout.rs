//! Replicas that come and go.

use std::cell::Cell;
use std::time::Duration;

use futures_util::future::join_all;
use hyper::Request;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::rounds;
use crate::edge::Edge;
use crate::support::{Proxy, Rategate, Redis, Signal, eventually, http};

#[tokio::test]
async fn a_rolling_restart_behind_envoy_failing_closed_gives_no_5xx() {
    let redis = Redis::start().await;
    let rules = "domain: edge\nrules: [{name: all, match: [route], rate: 50}]";
    let settings = Rategate::builder()
        .rules(rules)
        .redis(&redis)
        .args(["--drain-delay", "4s"]);
    let mut replicas: [_; 2] = tokio::join!(settings.start(), settings.start()).into();
    let edge = Edge::start(Proxy::Envoy, &[&replicas[0], &replicas[1]], &[]).await;

    let (done, client) = (Cell::new(false), http().build().unwrap());
    let visitor = async |_| {
        while !done.get() {
            let response = client
                .get(format!("http://127.0.0.1:{}/", edge.port))
                .send()
                .await
                .unwrap();
            assert!(
                matches!(response.status().as_u16(), 200 | 429),
                "{response:?}"
            );
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    let rollout = async {
        for turn in 0..2 * rounds().end as usize {
            let replica = &mut replicas[turn % 2];
            replica.process.signal(Signal::SIGTERM);
            eventually("it is not ready", async || {
                replica.probe("/readyz").await == Some(503)
            })
            .await;
            assert_eq!(replica.process.wait_for_exit().await.code(), Some(0));
            replica.restart().await;
            eventually("Envoy calls it again", async || {
                replica.metrics().await.sum("rategate_calls_total", &[]) > 0.0
            })
            .await;
        }
        done.set(true);
    };
    tokio::join!(join_all((0..4).map(visitor)), rollout);
}

#[tokio::test]
async fn sigterm_lets_the_calls_in_flight_finish() {
    let redis = Redis::start().await;
    let mut server = Rategate::builder()
        .redis(&redis)
        .args(["--drain-delay", "0"])
        .start()
        .await;
    server.grpc.check("orders", "ann").await;
    redis.query::<()>(&["CLIENT", "PAUSE", "30000", "WRITE"]);
    let stop = async {
        eventually("a call waits", async || {
            redis
                .query::<String>(&["CLIENT", "LIST"])
                .lines()
                .any(|client| client.contains("flags=b") && client.contains("cmd=evalsha"))
        })
        .await;
        server.process.signal(Signal::SIGTERM);
        eventually("the port closes", async || {
            TcpStream::connect(&server.grpc_addr).await.is_err()
        })
        .await;
        redis.query::<()>(&["CLIENT", "UNPAUSE"]);
    };
    let (answer, ()) = tokio::join!(server.grpc.check("orders", "ann"), stop);
    assert!(answer.allowed && !answer.degraded);
    assert_eq!(server.process.wait_for_exit().await.code(), Some(0));
}

/// Envoy resets each call that times out, which to HTTP/2 can look like an attack.
#[tokio::test]
async fn a_stall_does_not_cost_the_caller_its_connection() {
    let server = Rategate::builder().start().await;
    let socket = TokioIo::new(TcpStream::connect(&server.grpc_addr).await.unwrap());
    let (sender, connection) = hyper::client::conn::http2::handshake(TokioExecutor::new(), socket)
        .await
        .unwrap();
    let connection = tokio::spawn(connection);
    let call = || {
        let request = Request::post("http://rategate/rategate.v1.RateLimiter/ShouldRateLimit");
        sender
            .clone()
            .send_request(request.body(axum::body::Body::empty()).unwrap())
    };
    call().await.unwrap();
    server.process.freeze();
    for _ in 0..3 {
        let answers = join_all((0..500).map(|_| timeout(Duration::from_millis(50), call()))).await;
        assert!(answers.iter().all(Result::is_err));
    }
    server.process.thaw();
    call().await.unwrap();
    assert!(!connection.is_finished());
}
