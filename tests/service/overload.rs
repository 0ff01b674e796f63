//! Every bound, and what happens past it.

mod clients;

use std::time::Duration;

use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tonic::Code;

use crate::support::{Grpc, Rategate, Redis, call, eventually, http};

async fn overloads(server: &Rategate, bound: &str) -> f64 {
    server
        .metrics()
        .await
        .sum("rategate_overload_total", &[("bound", bound)])
}

fn peak_megabytes(server: &Rategate) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/{}/status", server.process.pid())).unwrap();
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:"));
    peak.unwrap()
        .trim_end_matches("kB")
        .trim()
        .parse::<u64>()
        .unwrap()
        / 1000
}

#[tokio::test]
async fn a_connection_past_the_cap_is_closed_and_counted_while_probes_pass() {
    let server = Rategate::builder()
        .args(["--max-connections", "1"])
        .start()
        .await;
    server.grpc.check("orders", "ann").await;
    let mut extra = TcpStream::connect(&server.http_addr).await.unwrap();
    assert_eq!(extra.read(&mut [0]).await.unwrap(), 0);
    assert_eq!(overloads(&server, "connections").await, 1.0);
    assert!(server.grpc.check("orders", "ann").await.allowed);
}

#[tokio::test]
async fn an_old_connection_is_retired_without_failing_its_calls() {
    let redis = Redis::start().await;
    let settings = Rategate::builder().redis(&redis);
    let server = settings
        .args(["--max-connection-age", "500ms", "--redis-timeout", "1500ms"])
        .start()
        .await;
    // So that the call outlasts its connection's age.
    redis.process.freeze();
    assert!(server.grpc.check("orders", "ann").await.degraded);
    server.wait_for_metric("rategate_connections", 0).await;
    assert!(server.grpc.check("orders", "ann").await.allowed);
}

#[tokio::test]
async fn bodies_that_never_end_cannot_take_more_than_the_budget() {
    let server = Rategate::builder().args(["--workers", "1"]).start().await;
    let start = "POST /v1/check HTTP/1.1\r\nhost: a\r\ncontent-length: 4000001\r\n\r\n";
    let request = [start.as_bytes(), &vec![b' '; 4_000_000]].concat();
    let mut stalled = Vec::new();
    for _ in 0..40 {
        let mut socket = TcpStream::connect(&server.http_addr).await.unwrap();
        // The refusal may come before all is written.
        let _ = socket.write_all(&request).await;
        stalled.push(socket);
    }
    eventually("most are refused", async || {
        overloads(&server, "memory").await >= 24.0
    })
    .await;
    let large = call("orders", &"k".repeat(4_000_000));
    assert!(server.grpc.send(large).await.unwrap().allowed);
}

#[tokio::test]
async fn a_body_past_the_limit_is_refused_by_name() {
    let server = Rategate::builder().start().await;
    let request = http()
        .build()
        .unwrap()
        .post(format!("http://{}/json", server.http_addr));
    let response = request
        .body(vec![b' '; (4 << 20) + 1])
        .send()
        .await
        .unwrap();
    assert_eq!(response.status(), 413);
    assert!(response.text().await.unwrap().contains("4194304"));
    let status = server
        .grpc
        .send(call("orders", &"k".repeat(4 << 20)))
        .await
        .unwrap_err();
    assert_eq!(status.code(), Code::OutOfRange);
    assert!(status.message().contains("4194304"), "{status}");
}

#[tokio::test]
async fn each_call_that_is_refused_is_counted_once() {
    let server = Rategate::builder().start().await;
    let too_long = " ".repeat((4 << 20) + 1);
    for path in ["json", "v1/check"] {
        for body in ["{", r#"{"rote": "a"}"#, "{}", &too_long] {
            let request = http()
                .build()
                .unwrap()
                .post(format!("http://{}/{path}", server.http_addr));
            assert!(
                request
                    .body(body.to_owned())
                    .send()
                    .await
                    .unwrap()
                    .status()
                    .is_client_error()
            );
        }
    }
    server
        .grpc
        .send(call("orders", &too_long))
        .await
        .unwrap_err();
    server
        .grpc
        .envoy(crate::support::request("d", &["k=v"; 1025]))
        .await
        .unwrap_err();
    let refused = server
        .metrics()
        .await
        .sum("rategate_calls_total", &[("result", "refused")]);
    assert_eq!(refused, 10.0);
}

#[tokio::test]
async fn buckets_dropped_from_memory_are_counted() {
    let settings =
        Rategate::builder().args(["--max-local-buckets", "256", "--default-limit", "1/1d"]);
    let server = settings.start().await;
    let keys: Vec<_> = (0..600).map(|n| n.to_string()).collect();
    join_all(keys.iter().map(|key| server.grpc.check("orders", key))).await;
    let metrics = server.metrics().await;
    let [held, dropped] = ["rategate_local_buckets", "rategate_local_evictions_total"]
        .map(|name| metrics.value(name));
    assert!(
        held <= 256.0 && held + dropped == 600.0,
        "{held} and {dropped}"
    );
}

#[tokio::test]
async fn a_message_of_a_million_empty_items_is_refused_before_it_is_decoded() {
    let server = Rategate::builder().args(["--envoy-metadata"]).start().await;
    let mut many = crate::support::request("d", &["k=v"]);
    many.descriptors.resize(1_000_000, Default::default());
    assert_eq!(
        server.grpc.envoy(many).await.unwrap_err().code(),
        Code::InvalidArgument
    );
    let items = format!("[{}{{}}]", "{},".repeat(1_000_000));
    let attributes: String = (0..350_000).map(|n| format!(r#""{n:x}":"","#)).collect();
    let attributes = format!(r#"{{{attributes}"a":""}}"#);
    let before = peak_megabytes(&server);
    for (path, body) in [
        (
            "json",
            r#"{"domain": "d", "descriptors": [{"entries": ITEMS}]}"#,
        ),
        (
            "json",
            r#"{"descriptors": [{"entries": ITEMS, "entries": []}]}"#,
        ),
        ("json", r#"{"descriptors": [{"entries": ITEMS}, 1]}"#),
        ("json", r#"{"descriptors": ITEMS, "descriptors": [{}]}"#),
        (
            "json",
            r#"{"descriptors": null, "\u0064escriptors": ITEMS}"#,
        ),
        ("json", r#"{"descriptors": ITEMS"#),
        ("v1/check", r#"{"route": "r", "attributes": ATTRIBUTES}"#),
        ("v1/check", r#"["r", "k", 1, "d", ATTRIBUTES]"#),
    ] {
        let url = format!("http://{}/{path}", server.http_addr);
        let filled = body
            .replace("ITEMS", &items)
            .replace("ATTRIBUTES", &attributes);
        let response = http().build().unwrap().post(url).body(filled).send().await;
        assert_eq!(response.unwrap().status(), 400, "{body}");
        let peak = peak_megabytes(&server);
        assert!(
            peak < 120 && peak < before + 35,
            "{before} MB, then {peak}: {body}"
        );
    }
}

#[tokio::test]
async fn a_full_queue_gets_the_failure_policy_and_no_error() {
    let redis = Redis::start().await;
    let settings = Rategate::builder()
        .redis(&redis)
        .env("RATEGATE_REDIS_TIMEOUT", "1m");
    let server = settings.args(["--workers", "1"]).start().await;
    server.grpc.check("orders", "ann").await;
    redis.process.freeze();
    let clients: Vec<_> = (0..20).map(|_| Grpc::new(&server.grpc_addr)).collect();
    let calls = stream::iter(0..18_000).map(|n| clients[n % 20].check("orders", "ann"));
    let thaw = async {
        eventually("the queue is full", async || {
            overloads(&server, "redis_queue").await > 0.0
        })
        .await;
        redis.process.thaw();
    };
    let (answers, ()) = tokio::join!(calls.buffer_unordered(usize::MAX).collect::<Vec<_>>(), thaw);
    let degraded = answers.iter().filter(|answer| answer.degraded).count();
    assert_eq!(degraded as f64, overloads(&server, "redis_queue").await);
}

#[tokio::test]
async fn one_callers_short_deadline_degrades_no_other() {
    let redis = Redis::start().await;
    let server = Rategate::builder().redis(&redis).start().await;
    server.grpc.check("orders", "ann").await;
    redis.process.freeze();
    let hurried = async {
        let mut request = tonic::Request::new(call("orders", "ann"));
        request.set_timeout(Duration::from_millis(800));
        let answer = server.grpc.send(request).await;
        redis.process.thaw();
        answer.unwrap()
    };
    let (hurried, patient) = tokio::join!(hurried, server.grpc.check("orders", "bob"));
    assert!(hurried.degraded && !patient.degraded);
    assert_eq!(
        server.metrics().await.value("rategate_redis_errors_total"),
        0.0
    );
}

/// `tests/soak` sends ten million keys.
#[tokio::test]
async fn distinct_keys_and_ten_times_the_usual_load_leave_memory_flat() {
    let keys: usize = std::env::var("SOAK_KEYS").map_or(100_000, |keys| keys.parse().unwrap());
    let (redis, rules) = (
        Redis::start().await,
        "rules: [{name: r, match: [user], rate: 1, period: 1m}]",
    );
    let settings = Rategate::builder().rules(rules).args([
        "--max-local-buckets",
        "10000",
        "--admin-token",
        "t",
    ]);
    for settings in [settings.clone(), settings.redis(&redis)] {
        let server = settings.start().await;
        let clients: Vec<_> = (0..3).map(|_| Grpc::new(&server.grpc_addr)).collect();
        let call = async |n: usize| {
            let users: Vec<_> = (0..10).map(|user| format!("user={n}-{user}")).collect();
            assert!(
                clients[n % 3]
                    .allows(
                        "default",
                        &users.iter().map(String::as_str).collect::<Vec<_>>()
                    )
                    .await
            );
        };
        let mut sizes = Vec::new();
        for wave in 0..keys.div_ceil(25_600) {
            join_all((wave * 2560..(wave + 1) * 2560).map(call)).await;
            sizes.push(server.process.resident_megabytes());
        }
        let (early, late) = sizes.split_at(sizes.len() / 2);
        let [early, late] = [early, late].map(|sizes| sizes.iter().copied().fold(0.0, f64::max));
        println!("{keys} keys: {early:.0} MB in the first half, {late:.0} MB in the second");
        assert!(late < 1.25 * early + 10.0, "{sizes:?}");
        assert_eq!(server.metrics().await.value("rategate_degraded_total"), 0.0);
    }
}

#[tokio::test]
async fn calls_that_were_given_up_during_a_stall_are_shed_and_counted() {
    let server = Rategate::builder()
        .args(["--default-limit", "1000/1y"])
        .start()
        .await;
    server.grpc.check("orders", "ann").await;
    server.process.freeze();
    let hurried = |_| {
        let mut request = tonic::Request::new(call("orders", "ann"));
        request.set_timeout(Duration::from_millis(300));
        server.grpc.send(request)
    };
    assert!(
        join_all((0..100).map(hurried))
            .await
            .iter()
            .all(Result::is_err)
    );
    // The resets are sent while this waits.
    let patient = server.grpc.check("orders", "ann");
    let thaw = async {
        tokio::time::sleep(Duration::from_millis(100)).await;
        server.process.thaw();
    };
    assert_eq!(tokio::join!(patient, thaw).0.remaining, 998);
    assert_eq!(overloads(&server, "deadline").await, 100.0);
}
