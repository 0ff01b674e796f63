//! Every way to reach Redis.

use futures_util::{StreamExt, stream};
use tempfile::TempDir;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpListener;

use crate::support::{Builder, Pki, Process, Rategate, Redis, free_port, request_costing, tool};

const RULES: &str = "
rules:
  - {name: user, match: [key], rate: 3, period: 1d}
  - {name: wide, match: [wide], rate: 1, period: 1d, burst: 500}
  - {name: narrow, match: [narrow], rate: 1, period: 1d, burst: 20}
";

pub fn on(url: &str) -> Builder {
    Rategate::builder()
        .rules(RULES)
        .args(["--redis-timeout", "10s", "--redis-url", url])
}

pub async fn assert_exact(settings: Builder) -> Rategate {
    let (server, key) = (settings.start().await, fastrand::u64(..).to_string());
    assert_eq!(server.grpc.admitted("orders", &key, 5).await, 3);
    assert_eq!(server.metrics().await.value("rategate_degraded_total"), 0.0);
    server
}

#[tokio::test]
async fn a_password_a_database_and_a_socket() {
    let dir = TempDir::new().unwrap();
    let [socket, file] =
        ["redis.sock", "password"].map(|name| dir.path().join(name).display().to_string());
    let redis = Redis::start_with(&["--requirepass", "p/w#", "--unixsocket", &socket]).await;
    let url = format!("redis://:p%2Fw%23@{}/3", redis.addr());
    assert_exact(on(&url)).await;
    assert_eq!(Redis::keys_at(&url).len(), 1);
    std::fs::write(&file, "p/w#\n").unwrap();
    assert_exact(on(&format!("unix://{socket}")).args(["--redis-password-file", &file])).await;
    assert!(on(&redis.url()).fails_to_start().await.contains("password"));
}

#[tokio::test]
async fn a_user_with_only_the_documented_rights() {
    let redis = Redis::start().await;
    let manual = std::fs::read_to_string(crate::support::repo_path("docs/operating.md")).unwrap();
    let grant = manual
        .lines()
        .find(|line| line.starts_with("ACL SETUSER"))
        .unwrap();
    redis.query::<()>(&grant.split(' ').collect::<Vec<_>>());
    let url = format!("redis://rategate:PASSWORD@{}/1", redis.addr());
    assert_exact(on(&url)).await;
    let log = on(&url)
        .args(["--redis-prefix", "other:"])
        .fails_to_start()
        .await;
    assert!(log.contains("may not run scripts on our keys"), "{log}");
}

#[tokio::test]
async fn tls_with_a_private_ca_and_a_client_certificate() {
    let (pki, stranger, port) = (Pki::new(), Pki::new(), free_port().to_string());
    let (server, client) = (pki.issue("redis"), pki.issue("client"));
    let tls = [
        "--tls-port",
        &port,
        "--tls-cert-file",
        &server.cert,
        "--tls-key-file",
        &server.key,
        "--tls-ca-cert-file",
        &pki.ca,
    ];
    let _redis = Redis::start_with(&tls).await;
    let trusting = |ca| on(&format!("rediss://localhost:{port}")).args(["--redis-tls-ca", ca]);
    let identity = [
        "--redis-tls-cert",
        &client.cert,
        "--redis-tls-key",
        &client.key,
    ];
    assert_exact(trusting(&pki.ca).args(identity)).await;
    assert!(
        trusting(&stranger.ca)
            .args(identity)
            .fails_to_start()
            .await
            .contains("TLS to Redis fails")
    );
}

#[tokio::test]
async fn a_script_error_stops_the_start_unless_waiting_may_cure_it() {
    let redis = Redis::start_with(&["--rename-command", "TIME", ""]).await;
    let log = on(&redis.url()).fails_to_start().await;
    assert!(log.contains("cannot run our script"), "{log}");
    for passing in [["--maxmemory", "1"], ["--min-replicas-to-write", "1"]] {
        let redis = Redis::start_with(&passing).await;
        on(&redis.url()).start().await;
    }
}

#[tokio::test]
async fn valkey() {
    let port = free_port().to_string();
    let mut command = tool("valkey-server");
    command.args(["--bind", "127.0.0.1", "--port", &port, "--save", ""]);
    let valkey = Process::spawn(command);
    valkey.wait_for_log("Ready to accept").await;
    assert_exact(on(&format!("redis://127.0.0.1:{port}"))).await;
}

#[tokio::test]
async fn sentinel_with_a_password_of_its_own() {
    let redis = Redis::start().await;
    let sentinel = redis.start_sentinel().await;
    sentinel.query::<()>(&["ACL", "SETUSER", "default", ">secret"]);
    let url = format!(
        "redis+sentinel://127.0.0.1:{},{}/main/2?sentinel_password=secret",
        free_port(),
        sentinel.addr()
    );
    assert_exact(on(&url)).await;
    assert_eq!(Redis::keys_at(&format!("{}/2", redis.url())).len(), 1);
}

#[tokio::test]
async fn a_cluster_spreads_its_buckets_batches_its_calls_and_never_over_admits() {
    let nodes = Redis::start_cluster(3, &[]).await;
    let server = assert_exact(on(&Redis::cluster_url(&nodes[..1]))).await;

    let grpc = &server.grpc;
    let callers =
        stream::iter(0..3000).map(async |n| grpc.check("orders", &n.to_string()).await.allowed);
    assert!(
        callers
            .buffer_unordered(1000)
            .all(async |allowed| allowed)
            .await
    );
    for node in &nodes {
        assert!((850..1150).contains(&node.query::<u64>(&["DBSIZE"])));
    }
    let metrics = server.metrics().await;
    assert!(
        metrics.value("rategate_redis_batch_size_sum")
            > metrics.value("rategate_redis_batch_size_count")
    );

    // Five pairs of buckets, of which some must be on different slots.
    for pair in 0..5 {
        let (wide, narrow) = (format!("wide={pair}"), format!("narrow={pair}"));
        let calls =
            stream::iter(0..100).map(async |_| grpc.allows("default", &[&wide, &narrow]).await);
        assert_eq!(
            calls
                .buffer_unordered(100)
                .filter(|&allowed| async move { allowed })
                .count()
                .await,
            20
        );
        let look = request_costing("default", &wide, 0);
        let left =
            async || grpc.envoy(look.clone()).await.unwrap().statuses[0].limit_remaining == 480;
        crate::support::eventually("what denied calls took is given back", left).await;
    }
}

#[tokio::test]
async fn a_cluster_behind_a_plain_address_shares_its_buckets_with_a_cluster_url() {
    let nodes = Redis::start_cluster(3, &[]).await;
    // The first node holds the first hash tag, and the second does not.
    let mut servers = Vec::new();
    for url in [nodes[0].url(), nodes[1].url(), Redis::cluster_url(&nodes)] {
        servers.push(assert_exact(on(&url)).await);
    }
    for key in 0..60 {
        for (n, server) in servers.iter().cycle().take(5).enumerate() {
            let answer = server.grpc.check("orders", &key.to_string()).await;
            assert_eq!((answer.allowed, answer.degraded), (n < 3, false));
        }
    }
    assert!(nodes.iter().all(|node| !node.keys().is_empty()));
}

#[tokio::test]
async fn a_master_that_sentinel_does_not_know_stops_the_start_but_one_that_is_down_does_not() {
    let mut redis = Redis::start().await;
    let sentinel = redis.start_sentinel().await;
    let named = |name| on(&format!("redis+sentinel://{}/{name}", sentinel.addr()));
    let log = named("mian").fails_to_start().await;
    assert!(log.contains("no Sentinel knows"), "{log}");
    redis.process.kill();
    sentinel.process.wait_for_log("+sdown").await;
    assert!(
        named("main")
            .start()
            .await
            .grpc
            .check("orders", "ann")
            .await
            .degraded
    );
}

#[tokio::test]
async fn protected_mode_stops_the_start() {
    // Redis does this only to callers on other machines.
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("redis://{}", listener.local_addr().unwrap());
    tokio::spawn(async move {
        while let Ok((mut socket, _)) = listener.accept().await {
            let _ = socket.write_all(b"-DENIED not from there\r\n").await;
        }
    });
    let log = on(&url).fails_to_start().await;
    assert!(log.contains("protected mode"), "{log}");
}

#[tokio::test]
async fn an_idle_worker_sends_each_node_one_heartbeat_a_second_and_still_sees_it_die() {
    let mut nodes = Redis::start_cluster(2, &[]).await;
    let server = assert_exact(on(&Redis::cluster_url(&nodes)).args(["--workers", "1"])).await;
    tokio::time::sleep(std::time::Duration::from_millis(500)).await;
    let started = std::time::Instant::now();
    nodes[0].query::<()>(&["CONFIG", "RESETSTAT"]);
    tokio::time::sleep(std::time::Duration::from_secs(3)).await;
    let stats: String = nodes[0].query(&["INFO", "commandstats"]);
    let calls = stats.split("cmdstat_del:calls=").nth(1).unwrap();
    let calls: u64 = calls.split(',').next().unwrap().parse().unwrap();
    assert!(calls <= started.elapsed().as_secs() + 2, "{calls}");
    nodes[1].process.kill();
    server.wait_for_metric("rategate_redis_up", 0).await;
}
