//! What the shipped Envoy configuration does when a replica dies, falls silent or sheds. `Edge` fails
//! closed, so each 500 here is a request that would have passed unlimited.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use futures_util::future::join_all;
use hyper::server::conn::http2;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::net::TcpListener;
use tonic::Status;

use crate::edge::Edge;
use crate::support::{Rategate, Redis, eventually, free_port, get};

const ONE_A_DAY: &str = "domain: edge\nrules: [{name: all, match: [route], rate: 1, period: 1d}]";
const CLIENTS: usize = 48;

/// Envoy, with its statistics.
struct Watched {
    edge: Edge,
    admin_port: u16,
}

impl Watched {
    async fn start(replicas: [&str; 2], edits: &[(&str, &str)]) -> Self {
        let admin_port = free_port();
        let admin = format!(
            "admin: {{address: {{socket_address: {{address: 127.0.0.1, port_value: {admin_port}}}}}}}\nstatic_resources:"
        );
        let edits = [edits, &[("static_resources:", &admin)]].concat();
        let edge = Edge::start_edited(&replicas, &edits).await;
        Self { edge, admin_port }
    }

    async fn stat(&self, name: &str) -> usize {
        let (port, name) = (self.admin_port, format!("cluster.rategate.{name}"));
        let (_, text) = get(&format!("http://127.0.0.1:{port}/stats?filter={name}$"))
            .await
            .unwrap();
        text.trim().rsplit(' ').next().unwrap().parse().unwrap()
    }

    /// How many requests do not get 429, when each client sends `each` in turn.
    async fn not_denied(&self, each: usize) -> usize {
        let client = async |_| {
            let mut count = 0;
            for _ in 0..each {
                count += usize::from(self.edge.status_of("/").await != 429);
            }
            count
        };
        join_all((0..CLIENTS).map(client)).await.into_iter().sum()
    }
}

/// Two replicas whose one limit is spent, behind a filter with this timeout.
async fn spent(timeout: &str) -> (Watched, [Rategate; 2], Redis) {
    let redis = Redis::start().await;
    let settings = Rategate::builder().rules(ONE_A_DAY).redis(&redis);
    let replicas = [settings.start().await, settings.start().await];
    assert!(replicas[0].grpc.allows("edge", &["route=site"]).await);
    let [from, to] = ["20s", timeout].map(|time| format!("edge\n              timeout: {time}"));
    let envoy = Watched::start(
        replicas.each_ref().map(Rategate::grpc_port),
        &[(&from, &to)],
    )
    .await;
    (envoy, replicas, redis)
}

#[tokio::test]
async fn killing_one_of_two_replicas_lets_nothing_through() {
    let (envoy, [mut doomed, _other], _redis) = spent("20s").await;
    assert_eq!(envoy.not_denied(2).await, 0);
    // It is stopped first, so that it dies with a call of every client in its hands.
    doomed.process.freeze();
    let kill = async {
        let all_wait = async || envoy.stat("upstream_rq_active").await >= CLIENTS;
        eventually("every client waits", all_wait).await;
        doomed.process.kill();
    };
    assert_eq!(tokio::join!(envoy.not_denied(20), kill).0, 0);
}

#[tokio::test]
async fn a_call_that_times_out_is_not_sent_again() {
    let (envoy, [silent, _other], _redis) = spent("0.5s").await;
    silent.process.freeze();
    let statuses = [
        envoy.edge.status_of("/").await,
        envoy.edge.status_of("/").await,
    ];
    assert!(statuses.contains(&500), "{statuses:?}");
    assert_eq!(envoy.stat("upstream_rq_retry").await, 0);
}

#[tokio::test]
async fn a_silent_replica_is_ejected_before_its_health_check_fails() {
    let (envoy, [silent, _other], _redis) = spent("0.2s").await;
    silent.process.freeze();
    eventually("the other replica takes every call", async || {
        envoy.not_denied(4).await == 0
    })
    .await;
    assert_eq!(envoy.stat("health_check.failure").await, 0);
}

/// Resets seven streams in a row, then answers one. Returns the port.
async fn start_shedding_replica() -> String {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let port = listener.local_addr().unwrap().port();
    let calls = Arc::new(AtomicU32::new(0));
    let service = service_fn(move |_| {
        let answer = match calls.fetch_add(1, Ordering::Relaxed) % 8 {
            0 => Ok(Status::ok("").into_http::<String>()),
            _ => Err(io::Error::other("shed")),
        };
        async { answer }
    });
    tokio::spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            socket.set_nodelay(true).unwrap();
            let server = http2::Builder::new(TokioExecutor::new());
            tokio::spawn(server.serve_connection(TokioIo::new(socket), service.clone()));
        }
    });
    port.to_string()
}

#[tokio::test]
async fn replicas_that_shed_most_calls_stay_in_use_and_a_call_is_retried_once_at_most() {
    let replicas = [
        start_shedding_replica().await,
        start_shedding_replica().await,
    ];
    let edits = [("grpc_health_check", "tcp_health_check")];
    let envoy = Watched::start(replicas.each_ref().map(String::as_str), &edits).await;
    let requests = 600;
    for _ in 0..requests {
        envoy.edge.status_of("/").await;
    }
    assert_eq!(
        envoy
            .stat("outlier_detection.ejections_enforced_total")
            .await,
        0
    );
    let retries = envoy.stat("upstream_rq_retry").await;
    assert!((1..=requests).contains(&retries), "{retries}");
}
