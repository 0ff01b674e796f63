//! Any replica speaks for all that share its Redis.

use futures_util::future::join_all;
use serde_json::{Value, json};

use super::{TOKEN, assert_has, cli, unaligned, with_admin};
use crate::redis_proxy::{proxy, three_servers, twemproxy};
use crate::support::{Builder, Rategate, Redis, Signal, eventually, http, rategate, run};

const RULES: &str =
    "rules: [{name: orders, match: [route=orders, key], per: [key], rate: 5, period: 1d}]";
/// As the manual of 0.1.0 has it.
const FIRST_ACL: &str = "ACL SETUSER rategate on >PASSWORD ~rg:* +eval +evalsha +time +mget +set +del +select +asking +cluster|slots +role";

fn on(url: &str) -> Builder {
    let redis = ["--redis-url", url, "--redis-timeout", "10s"];
    with_admin()
        .rules(RULES)
        .args(redis)
        .args(["--drain-delay", "0"])
}

async fn start<const N: usize>(settings: [&Builder; N]) -> [Rategate; N] {
    let replicas = join_all(settings.map(Builder::start)).await;
    lists(&replicas[0], N).await;
    replicas.try_into().ok().unwrap()
}

async fn api(replica: &Rategate, path: &str, body: Option<Value>) -> Value {
    let url = format!("http://{}/api/v1/{path}", replica.admin_addr);
    let client = http().build().unwrap();
    let request = body.map_or(client.get(&url), |body| client.post(&url).json(&body));
    let response = request.bearer_auth(TOKEN).send().await.unwrap();
    response.json().await.unwrap()
}

async fn listed(replica: &Rategate) -> Vec<Value> {
    let status = api(replica, "status", None).await;
    status["replicas"].as_array().unwrap().clone()
}

async fn lists(replica: &Rategate, count: usize) {
    let holds = async || listed(replica).await.len() == count;
    eventually(&format!("{count} replicas are listed"), holds).await;
}

async fn assert_adds_up(url: &str) -> [Rategate; 3] {
    let replicas = start([&on(url); 3]).await;
    assert_eq!(
        replicas[2].grpc.admitted("orders", "lone-caller", 8).await,
        5
    );
    for replica in &replicas {
        replica.grpc.check("orders", "everywhere").await;
        replica
            .grpc
            .allows("default", &["stray=unmatched-value"])
            .await;
    }
    for replica in &replicas {
        let top = unaligned(&cli(replica, &["top"]).await.stdout);
        let rows = [
            "on 3 replicas:",
            "8 3 key=lone-caller",
            "3 0 key=everywhere",
        ];
        assert_has(&top, &rows);
    }
    let asked = &replicas[0];
    assert_eq!(api(asked, "unmatched", None).await["shapes"][0]["count"], 3);
    let traffic = &api(asked, "rule?name=orders", None).await["traffic"];
    assert_eq!([&traffic["allowed"], &traffic["denied"]], [8, 3]);
    eventually("the seconds add up", async || {
        let traffic = api(asked, "traffic", None).await;
        let seconds = || traffic["seconds"].as_array().unwrap().iter();
        let sum = |key: &str| seconds().map(|s| s[key].as_u64().unwrap()).sum::<u64>();
        [sum("allowed"), sum("denied")] == [11, 3]
    })
    .await;
    replicas
}

#[tokio::test]
async fn totals_match_under_the_first_acl_and_redis_holds_no_caller() {
    let redis = Redis::start().await;
    redis.query::<()>(&Vec::from_iter(FIRST_ACL.split(' ')));
    let replicas = assert_adds_up(&format!("redis://rategate:PASSWORD@{}", redis.addr())).await;
    let found = cli(&replicas[0], &["top", "--caller", "lone-call"]).await;
    assert!(found.stdout.contains("lone-caller") && !found.stdout.contains("everywhere"));
    assert_eq!(found.stderr, "");

    let keys: Vec<String> = redis.query(&["KEYS", "rg:fleet*r"]);
    assert_eq!(keys.len(), 3);
    for key in keys {
        let report: Vec<u8> = redis.query(&["GET", &key]);
        assert!(rategate::stats::Report::decode(&report).is_none());
    }
    for key in redis.query::<Vec<String>>(&["KEYS", "*"]) {
        let value: Vec<u8> = redis.query(&["GET", &key]);
        let text = String::from_utf8_lossy(&value);
        assert!(
            !text.contains("lone-call") && !text.contains("unmatched-value"),
            "{key}"
        );
    }
}

#[tokio::test]
async fn totals_match_on_a_cluster_and_through_sentinel() {
    let (cluster, master) = tokio::join!(Redis::start_cluster(3, &[]), Redis::start());
    assert_adds_up(&Redis::cluster_url(&cluster)).await;
    let sentinel = master.start_sentinel().await;
    assert_adds_up(&format!("redis+sentinel://{}/main", sentinel.addr())).await;
}

#[tokio::test]
async fn totals_match_behind_sharding_proxies() {
    let servers = three_servers().await;
    let (_envoy, addr) = proxy(&servers, false).await;
    assert_adds_up(&format!("redis://{addr}")).await;
    let servers = three_servers().await;
    let (_twemproxy, addr) = twemproxy(&servers).await;
    assert_adds_up(&format!("redis://{addr}")).await;
}

#[tokio::test]
async fn status_shows_other_rules_and_loses_replicas_that_stop_or_die() {
    let redis = Redis::start().await;
    let stricter = on(&redis.url()).rules(&RULES.replace('5', "4"));
    let [asked, mut same, mut other] =
        start([&on(&redis.url()), &on(&redis.url()), &stricter]).await;
    let status = unaligned(&cli(&asked, &["status"]).await.stdout);
    let state_of = |replica: &Rategate| {
        let line = status
            .lines()
            .find(|line| line.contains(&replica.grpc_addr));
        line.unwrap()
            .split_once(env!("CARGO_PKG_VERSION"))
            .unwrap()
            .1
            .to_owned()
    };
    assert!(state_of(&same).ends_with(" ok"), "{status}");
    assert!(
        state_of(&other).ends_with(" serves other rules"),
        "{status}"
    );

    same.process.stop(Signal::SIGTERM);
    assert_eq!(listed(&asked).await.len(), 2);
    other.process.kill();
    let top = cli(&asked, &["top"]).await;
    assert_has(&top.stderr, &[&other.grpc_addr, "no answer in time"]);
    lists(&asked, 1).await;
}

#[tokio::test]
async fn status_shows_a_replica_whose_calls_fail() {
    let redis = Redis::start().await;
    redis.query::<()>(&["ACL", "SETUSER", "some", "on", ">p", "~*", "+@all"]);
    let limited = on(&format!("redis://some:p@{}", redis.addr()));
    let [asked, failing] = start([&on(&redis.url()), &limited]).await;
    redis.query::<()>(&["ACL", "SETUSER", "some", "resetkeys", "~rg:fleet*"]);
    eventually("it is listed as failing", async || {
        failing.grpc.check("orders", "ann").await;
        let listed = listed(&asked).await;
        [&listed[0]["failing"], &listed[1]["failing"]] == [false, true]
    })
    .await;
}

#[tokio::test]
async fn replicas_with_another_token_or_none_are_listed_and_said_to_be_left_out() {
    let redis = Redis::start().await;
    let other = on(&redis.url()).args(["--admin-token", "another"]);
    let none = Rategate::builder().rules(RULES).redis(&redis);
    let [asked, other, none] = start([&on(&redis.url()), &other, &none]).await;
    other.grpc.check("orders", "ann").await;
    let top = cli(&asked, &["top"]).await;
    assert_has(&top.stdout, &["no calls"]);
    assert_has(
        &top.stderr,
        &[
            &other.grpc_addr,
            &none.grpc_addr,
            "must share an admin token",
        ],
    );
}

#[tokio::test]
async fn a_file_of_users_does_in_place_of_a_shared_token() {
    let redis = Redis::start().await;
    let file = redis.dir.path().join("users");
    let users = ["--admin-users", file.to_str().unwrap()];
    let add = [&["users", "add", "ann", "--role", "viewer"][..], &users].concat();
    assert_eq!(run(rategate(&add)).await.code, 0);
    let only_users = Rategate::builder().rules(RULES).redis(&redis).args(users);
    let [asked, other] = start([&on(&redis.url()).args(users), &only_users]).await;
    other.grpc.check("orders", "bob").await;
    assert_has(&cli(&asked, &["top"]).await.stdout, &["key=bob"]);
}

#[tokio::test]
async fn without_the_rights_one_replica_is_shown_and_redis_is_well() {
    let redis = Redis::start().await;
    redis.query::<()>(&["ACL", "SETUSER", "default", "resetkeys", "~rg:1*"]);
    let [server] = start([&on(&redis.url())]).await;
    server.grpc.check("orders", "ann").await;
    for command in ["top", "unmatched", "status"] {
        let output = cli(&server, &[command]).await;
        assert_eq!(output.code, 0);
        assert_has(
            &output.stderr,
            &["only this replica", "may not use the keys rg:fleet*"],
        );
    }
    let reset = cli(&server, &["reset", "orders", "ann"]).await;
    assert_has(
        &(reset.stdout + &reset.stderr),
        &["refilled", "may go on from the old count"],
    );
    assert_eq!(
        server
            .metrics()
            .await
            .sum("rategate_redis_errors_total", &[]),
        0.0
    );
    assert_eq!(server.process.log().matches("rg:fleet").count(), 1);
}

#[tokio::test]
async fn rubbish_in_redis_and_a_long_search_do_no_harm() {
    let redis = Redis::start().await;
    let entry = json!({"member": {"name": "\u{1b}[2J"}, "seen": [u64::MAX, u64::MAX]});
    let (entry, huge) = (format!("12345678{entry}"), "x".repeat(1 << 20));
    for (name, value) in [("1", &*entry), ("1r", &huge), ("2", &huge), ("3", "x")] {
        redis.query::<()>(&["SET", &format!("rg:fleet{{mm}}{name}"), value]);
    }
    for name in ["last-reset", "resets", "last-question", "questions"] {
        redis.query::<()>(&["SET", &format!("rg:fleet{{mm}}{name}"), &huge]);
    }
    let settings = on(&redis.url());
    let (asked, other) = tokio::join!(settings.start(), settings.start());
    lists(&asked, 3).await;
    other.grpc.check("orders", "ann").await;
    let top = api(&asked, "top", None).await;
    assert_eq!(top["rules"][0]["busiest"][0]["caller"], "key=ann");
    assert_has(
        top["fleet"]["notes"][0].as_str().unwrap(),
        &[r"\u{1b}[2J: left out"],
    );
    let refused = api(&asked, "top", Some(json!({"caller": huge}))).await;
    assert_has(refused["error"].as_str().unwrap(), &["1024 bytes"]);
}

#[tokio::test]
async fn after_a_reset_an_outage_brings_the_old_count_back_on_no_replica() {
    let mut redis = Redis::start().await;
    let without_admin = Rategate::builder().rules(RULES).redis(&redis);
    let [asked, other] = start([&on(&redis.url()), &without_admin]).await;
    for key in ["ann", "bob"] {
        assert_eq!(other.grpc.admitted("orders", key, 6).await, 5);
    }
    let reset = cli(&asked, &["reset", "orders", "ann"]).await;
    assert_eq!((reset.code, &*reset.stderr), (0, ""));
    redis.process.kill();
    assert_eq!(other.grpc.admitted("orders", "ann", 6).await, 5);
    assert_eq!(other.grpc.admitted("orders", "bob", 6).await, 0);
    assert_has(&cli(&asked, &["top"]).await.stderr, &["only this replica"]);
}

#[tokio::test]
async fn a_replica_that_was_frozen_is_named_and_hears_of_the_reset_later() {
    let mut redis = Redis::start().await;
    let [asked, other] = start([&on(&redis.url()); 2]).await;
    assert_eq!(other.grpc.admitted("orders", "ann", 6).await, 5);
    other.process.freeze();
    let reset = cli(&asked, &["reset", "orders", "ann"]).await;
    assert_has(&reset.stderr, &[&other.grpc_addr, "did not confirm"]);
    other.process.thaw();
    eventually("it answers again", async || {
        api(&asked, "top", None).await["fleet"]["replicas"][1].is_string()
    })
    .await;
    redis.process.kill();
    assert_eq!(other.grpc.admitted("orders", "ann", 6).await, 5);
}
