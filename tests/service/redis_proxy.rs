//! One address with several Redis servers behind it, through Envoy's `redis_proxy` or twemproxy.

use futures_util::{StreamExt, stream};
use serde_json::{Value, json};

use crate::support::{Envoy, Process, Rategate, Redis, Relay, eventually, free_port, tool};

const RULES: &str = "
rules:
  - {name: each, match: [key], rate: 20, period: 1d}
  - {name: wide, match: [key], rate: 1000, period: 1d}
";
const KEYS: usize = 24;

pub async fn proxy(servers: &[Redis], by_hash_tag: bool) -> (Envoy, String) {
    let address = |port| json!({"socket_address": {"address": "127.0.0.1", "port_value": port}});
    let endpoint = |redis: &Redis| json!({"endpoint": {"address": address(redis.port)}});
    let port = free_port();
    let bootstrap = json!({"static_resources": {
        "listeners": [{"address": address(port), "filter_chains": [{"filters": [{
            "name": "envoy.filters.network.redis_proxy",
            "typed_config": {
                "@type": "type.googleapis.com/envoy.extensions.filters.network.redis_proxy.v3.RedisProxy",
                "stat_prefix": "redis",
                "settings": {"op_timeout": "10s", "enable_hashtagging": by_hash_tag},
                "prefix_routes": {"catch_all_route": {"cluster": "redis"}},
            },
        }]}]}],
        "clusters": [{
            "name": "redis",
            "lb_policy": "MAGLEV",
            "load_assignment": {
                "cluster_name": "redis",
                "endpoints": [{"lb_endpoints": servers.iter().map(endpoint).collect::<Value>()}],
            },
        }],
    }});
    let envoy = Envoy::start(&bootstrap.to_string()).await;
    let addr = format!("127.0.0.1:{port}");
    eventually("Envoy listens", async || {
        std::net::TcpStream::connect(&addr).is_ok()
    })
    .await;
    (envoy, addr)
}

pub async fn three_servers() -> [Redis; 3] {
    tokio::join!(Redis::start(), Redis::start(), Redis::start()).into()
}

async fn two_replicas(addr: &str) -> [Rategate; 2] {
    let url = format!("redis://{addr}");
    let settings =
        Rategate::builder()
            .rules(RULES)
            .args(["--redis-url", &url, "--redis-timeout", "10s"]);
    tokio::join!(settings.start(), settings.start()).into()
}

/// Many keys at once, so that each of them meets many others in a script.
async fn assert_exact_and_spread(replicas: &[Rategate; 2], servers: &[Redis]) {
    let calls = stream::iter(0..KEYS * 100).map(async |n| {
        let key = (n * 7 + n / KEYS) % KEYS;
        let answer = replicas[n / 3 % 2]
            .grpc
            .check("orders", &key.to_string())
            .await;
        assert!(!answer.degraded);
        answer.allowed.then_some(key)
    });
    let mut admitted = [0; KEYS];
    let answers: Vec<_> = calls.buffer_unordered(40).collect().await;
    answers
        .into_iter()
        .flatten()
        .for_each(|key| admitted[key] += 1);
    assert_eq!(admitted, [20; KEYS]);
    assert!(servers.iter().all(|redis| !redis.keys().is_empty()));
}

#[tokio::test]
async fn a_sharding_proxy_is_exact_with_no_setting() {
    for by_hash_tag in [false, true] {
        let servers = three_servers().await;
        let (_envoy, addr) = proxy(&servers, by_hash_tag).await;
        assert_exact_and_spread(&two_replicas(&addr).await, &servers).await;
    }
}

/// As Redis Enterprise behaves: it refuses a script whose keys are in different slots, but it never
/// redirects and has no CLUSTER commands.
#[tokio::test]
async fn shards_behind_one_endpoint_without_cluster_commands_are_exact() {
    let servers = Redis::start_cluster(1, &[]).await;
    servers[0].query::<()>(&["ACL", "SETUSER", "default", "-cluster"]);
    assert_exact_and_spread(&two_replicas(&servers[0].addr()).await, &servers).await;
}

#[tokio::test]
async fn a_proxy_that_comes_up_after_the_service_is_exact_too() {
    let (servers, relay) = (
        three_servers().await,
        Relay::to(&format!("127.0.0.1:{}", free_port())).await,
    );
    let replicas = two_replicas(&relay.addr).await;
    let (_envoy, addr) = proxy(&servers, false).await;
    relay.point_at(&addr);
    for replica in &replicas {
        replica.process.wait_for_log("several shards").await;
        replica.wait_for_metric("rategate_redis_up", 1).await;
    }
    assert_exact_and_spread(&replicas, &servers).await;
}

#[tokio::test]
async fn a_proxy_with_one_server_keeps_the_larger_batches() {
    let servers = [Redis::start().await];
    let (_envoy, addr) = proxy(&servers, false).await;
    let replicas = two_replicas(&addr).await;
    assert_exact_and_spread(&replicas, &servers).await;
    assert!(!replicas[0].process.log().contains("several shards"));
}

#[tokio::test]
async fn a_replica_that_cannot_test_for_shards_still_reads_each_bucket_from_its_own() {
    let servers = three_servers().await;
    let (_envoy, addr) = proxy(&servers, false).await;
    assert_exact_and_spread(&two_replicas(&addr).await, &servers).await;
    for redis in &servers {
        redis.query::<()>(&["CONFIG", "SET", "maxmemory", "1"]);
    }
    let [newcomer, _] = two_replicas(&addr).await;
    for key in 0..KEYS {
        let answer = newcomer.grpc.check("orders", &key.to_string()).await;
        assert!(!answer.allowed && !answer.degraded, "{key}");
    }
}

/// It hangs up on any command that it does not know, such as CLIENT.
pub async fn twemproxy(servers: &[Redis]) -> (Process, String) {
    let addr = format!("127.0.0.1:{}", free_port());
    let mut config = format!(
        "pool:\n  listen: {addr}\n  redis: true\n  hash: murmur\n  distribution: modula\n  servers:\n"
    );
    for redis in servers {
        config += &format!("    - {}:1\n", redis.addr());
    }
    let file = servers[0].dir.path().join("nutcracker.yml");
    std::fs::write(&file, config).unwrap();
    let mut command = tool("nutcracker");
    command
        .arg("-c")
        .arg(file)
        .args(["-a", "127.0.0.1", "-s", &free_port().to_string()]);
    let mut process = Process::spawn(command);
    let listens = async |_: &_| std::net::TcpStream::connect(&addr).is_ok();
    process.wait_until("twemproxy listens", listens).await;
    (process, addr)
}

#[tokio::test]
async fn twemproxy_is_exact_on_one_shard_or_several() {
    for count in [1, 2] {
        let servers = &three_servers().await[..count];
        let (_proxy, addr) = twemproxy(servers).await;
        assert_exact_and_spread(&two_replicas(&addr).await, servers).await;
    }
}

#[tokio::test]
async fn twemproxy_with_a_shard_away_is_an_outage_and_no_refusal() {
    let mut servers = three_servers().await;
    let (_proxy, addr) = twemproxy(&servers).await;
    servers.iter_mut().for_each(|redis| redis.process.kill());
    let replicas = two_replicas(&addr).await;
    for redis in &mut servers {
        redis.restart().await;
    }
    for replica in &replicas {
        replica.process.wait_for_log("several shards").await;
        replica.wait_for_metric("rategate_redis_up", 1).await;
    }
    assert_exact_and_spread(&replicas, &servers).await;
}
