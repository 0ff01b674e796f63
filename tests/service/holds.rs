//! Holds, concurrency, waiting and lockouts, through every API and on every kind of store.

use std::time::{Duration, Instant};

use futures_util::future::join_all;
use rategate::proto::v1::rate_limiter_client::RateLimiterClient;
use rategate::proto::v1::{Reason, SettleRequest, ShouldRateLimitRequest};
use serde_json::{Value, json};

use crate::support::{Fleet, Rategate, call, eventually, request};

const RULES: &str = "
rules:
  - {name: requests, match: [route=chat, key], rate: 60, period: 1y}
  - {name: tokens,   match: [route=chat, key], rate: 50000, period: 1y, unit: tokens}
  - {name: budget,   match: [route=chat, key], rate: 20000000, period: 1y, algorithm: fixed_window, unit: microusd}
  - {name: streams,  match: [route=stream, key], rate: 3, period: 1h, algorithm: concurrency}
  - {name: starts,   match: [route=stream, key], rate: 5, period: 1y}
  - {name: brief,    match: [route=brief], rate: 2, period: 1s, algorithm: concurrency}
  - {name: partner,  match: [route=partner], rate: 10, period: 1s, burst: 1}
  - {name: login,    match: [route=login, key], rate: 5, period: 15m, lockout: 15m}";

impl Fleet {
    async fn assert_explains(&self, call: &str, phrases: &[&str]) {
        let says_all = async || {
            let (_, text) = self.cli(&format!("explain {call}")).await;
            println!("{text}");
            phrases.iter().all(|phrase| text.contains(phrase))
        };
        // In a Cluster, what a denied call took on another shard goes back a moment later.
        eventually("explain says all", says_all).await;
    }

    async fn holds(&self, event: &str) -> f64 {
        let count = async |replica: &Rategate| {
            replica
                .metrics()
                .await
                .sum("rategate_holds_total", &[("event", event)])
        };
        join_all(self.replicas.iter().map(count))
            .await
            .into_iter()
            .sum()
    }
}

fn chat(key: &str, hold: impl ToString, tokens: u64) -> Value {
    json!({"route": "chat", "key": key, "hold": hold.to_string(), "costs": {"tokens": tokens, "microusd": tokens * 15}})
}

async fn estimates_hold_and_are_settled_once(fleet: &Fleet) {
    let answers = join_all((0..50).map(|n| fleet.post(n, "check", chat("ann", n, 8_000)))).await;
    let passed: Vec<_> = (0..50).filter(|&n| answers[n]["allowed"] == true).collect();
    assert_eq!(passed.len(), 6);
    let balances = [
        "54 of 60",
        "2,000 tokens of 50,000 tokens",
        "$19.28 of $20.00",
        "50,000 tokens a year",
    ];
    fleet.assert_explains("chat ann", &balances).await;

    for is_first in [true, false] {
        for &n in &passed {
            let answer = fleet.post(n + 1, "settle", chat("ann", n, 1_000)).await;
            assert_eq!(answer, json!({"settled": is_first, "degraded": false}));
        }
    }
    fleet
        .assert_explains("chat ann", &["54 of 60", "44,000 tokens of", "$19.91 of"])
        .await;
    assert_eq!(
        [
            fleet.holds("opened").await,
            fleet.holds("settled").await,
            fleet.holds("unknown").await
        ],
        [6.0; 3]
    );
}

async fn debt_is_owed_in_full_and_a_retry_is_free(fleet: &Fleet) {
    assert_eq!(
        fleet.post(0, "check", chat("bob", "x", 50_001)).await["reason"],
        "cost_above_burst"
    );
    for replica in 0..3 {
        assert_eq!(
            fleet.post(replica, "check", chat("bob", "a", 50_000)).await["allowed"],
            true
        );
    }
    fleet
        .assert_explains("chat bob", &["59 of 60", "0 tokens of 50,000"])
        .await;
    assert_eq!(
        fleet
            .cli("settle chat bob --hold a --cost tokens=150000")
            .await,
        (0, "settled\n".into())
    );
    assert_eq!(
        fleet
            .cli("settle chat bob --hold a --cost tokens=0")
            .await
            .0,
        1
    );
    let years = fleet.post(1, "check", chat("bob", "b", 50_000)).await["retry_after"]
        .as_f64()
        .unwrap()
        / 365.0
        / 86_400.0;
    assert!((2.999..=3.0).contains(&years), "{years}");
    fleet
        .assert_explains("chat bob", &["100,000 tokens owed", "$19.25 of"])
        .await;
}

async fn slots_and_rates_spend_nothing_for_each_other(fleet: &Fleet) {
    let start = async |replica| fleet.replica(replica).grpc.check("stream", "ann").await;
    let end = async |hold: &str| {
        let request = SettleRequest {
            route: "stream".into(),
            key: "ann".into(),
            hold: hold.into(),
            ..Default::default()
        };
        let mut client = RateLimiterClient::new(fleet.replica(1).grpc.0.clone());
        assert!(client.settle(request).await.unwrap().into_inner().settled);
    };
    let first = [start(0).await, start(1).await, start(0).await];
    let refused = start(1).await;
    assert_eq!(
        (refused.reason(), &*refused.rule, &*refused.hold),
        (Reason::OverLimit, "streams", "")
    );
    fleet
        .assert_explains(
            "stream ann",
            &["3 of 3 slots in use", "2 of 5", "3 calls at a time"],
        )
        .await;
    join_all(first.iter().map(|answer| end(&answer.hold))).await;
    assert!(start(0).await.allowed && start(1).await.allowed);
    assert_eq!(start(0).await.rule, "starts");
    fleet
        .assert_explains("stream ann", &["2 of 3 slots in use"])
        .await;
}

async fn a_crashed_callers_slot_ends_while_others_keep_calling(fleet: &Fleet) {
    let call = async |hold: &str| {
        fleet
            .post(
                hold.len(),
                "check",
                json!({"route": "brief", "key": "k", "hold": hold}),
            )
            .await["allowed"]
            == true
    };
    let crashed_at = Instant::now();
    assert!(call("crashed").await);
    eventually("the slot is free", async || {
        call("busy").await && call("waiting").await
    })
    .await;
    assert!(crashed_at.elapsed() >= Duration::from_secs(1));
    assert!(fleet.holds("expired").await >= 1.0);
}

async fn workers_take_turns_with_one_call_each(fleet: &Fleet) {
    let (began, mut latest_turn) = (Instant::now(), Duration::ZERO);
    for worker in 0..20 {
        let request = ShouldRateLimitRequest {
            max_wait: Duration::from_secs(60).try_into().ok(),
            ..call("partner", "k")
        };
        let answer = fleet.replica(worker).grpc.send(request).await.unwrap();
        assert!(answer.allowed);
        let wait = answer
            .wait
            .map_or_default(|wait| Duration::try_from(wait).unwrap());
        // It is no sooner than this, however long the answer took to come.
        latest_turn = began.elapsed() + wait;
        assert!(
            latest_turn >= Duration::from_millis(100) * worker as u32,
            "{worker}"
        );
        assert!(
            wait <= Duration::from_millis(100) * worker as u32,
            "{worker}"
        );
    }
    assert_eq!(fleet.cli("check partner k --max-wait 1m").await.0, 0);
    assert!(began.elapsed() >= Duration::from_secs(2), "{latest_turn:?}");
}

async fn five_failed_logins_lock_the_account(fleet: &Fleet) {
    assert_eq!(fleet.replica(0).grpc.admitted("login", "ann", 5).await, 5);
    let wait = async |replica| {
        fleet
            .replica(replica)
            .grpc
            .check("login", "ann")
            .await
            .retry_after
            .unwrap()
    };
    let (sixth, seventh) = (wait(1).await, wait(0).await);
    assert_eq!(
        (sixth.seconds, sixth.nanos, seventh.seconds < 900),
        (900, 0, true)
    );
    fleet
        .assert_explains(
            "login ann",
            &["locked out until 2", "then a lockout of 15m"],
        )
        .await;
    assert_eq!(fleet.cli("reset login ann").await.0, 0);
    assert!(fleet.replica(1).grpc.check("login", "ann").await.allowed);
}

async fn every_case(fleet: Fleet) {
    estimates_hold_and_are_settled_once(&fleet).await;
    debt_is_owed_in_full_and_a_retry_is_free(&fleet).await;
    slots_and_rates_spend_nothing_for_each_other(&fleet).await;
    a_crashed_callers_slot_ends_while_others_keep_calling(&fleet).await;
    workers_take_turns_with_one_call_each(&fleet).await;
    five_failed_logins_lock_the_account(&fleet).await;
}

#[tokio::test]
async fn in_memory() {
    every_case(Fleet::on(RULES, 0).await).await;
}

#[tokio::test]
async fn on_redis() {
    every_case(Fleet::on(RULES, 1).await).await;
}

#[tokio::test]
async fn in_a_cluster() {
    every_case(Fleet::on(RULES, 3).await).await;
}

#[tokio::test]
async fn a_settlement_while_redis_is_away_lands_when_it_is_back() {
    let fleet = Fleet::on(RULES, 1).await;
    let stream = json!({"route": "stream", "key": "ann", "hold": "s"});
    for call in [chat("ann", "a", 8_000), stream.clone()] {
        assert_eq!(fleet.post(0, "check", call).await["allowed"], true);
    }
    fleet.redis[0].process.freeze();
    for call in [chat("ann", "a", 1_000), stream] {
        assert_eq!(fleet.post(1, "settle", call).await["degraded"], true);
    }
    fleet.redis[0].process.thaw();
    fleet
        .assert_explains("chat ann", &["49,000 tokens of"])
        .await;
    fleet
        .assert_explains("stream ann", &["0 of 3 slots in use"])
        .await;
}

#[tokio::test]
async fn a_check_that_timed_out_and_is_sent_again_is_charged_once() {
    let fleet = Fleet::on(RULES, 1).await;
    fleet.post(0, "check", chat("ann", "warm", 0)).await;
    fleet.redis[0].process.freeze();
    assert_eq!(
        fleet.post(0, "check", chat("ann", "a", 8_000)).await["degraded"],
        true
    );
    fleet.redis[0].process.thaw();
    let is_exact =
        async || fleet.post(1, "check", chat("ann", "a", 8_000)).await["degraded"] == false;
    eventually("the retry is exact", is_exact).await;
    fleet
        .assert_explains("chat ann", &["58 of 60", "42,000 tokens of"])
        .await;
}

#[tokio::test]
async fn a_hold_outlives_an_edit_of_its_rule_but_not_of_its_unit() {
    let fleet = Fleet::on(RULES, 0).await;
    fleet.post(0, "check", chat("ann", "a", 8_000)).await;
    fleet
        .replica(0)
        .write_rules(&RULES.replace("50000", "30000").replace("microusd", "cents"));
    fleet
        .assert_explains("chat ann", &["22,000 tokens of 30,000"])
        .await;
    let costs =
        json!({"route": "chat", "key": "ann", "hold": "a", "costs": {"tokens": 1_000, "cents": 5}});
    assert_eq!(fleet.post(0, "settle", costs).await["settled"], true);
    fleet
        .assert_explains("chat ann", &["29,000 tokens of", "20,000,000 cents of"])
        .await;
}

#[tokio::test]
async fn envoys_entries_name_the_hold_and_the_unit() {
    let fleet = Fleet::on(RULES, 0).await;
    let send = async |further: &str, tokens| {
        let plain = format!("route=chat,key=ann,rategate.hold=h{further}");
        let mut request = request(
            "default",
            &[&plain, &format!("{plain},rategate.unit=tokens")],
        );
        request.descriptors[1].hits_addend = Some(tokens);
        fleet.replica(0).grpc.envoy(request).await.unwrap()
    };
    send("", 8_000).await;
    fleet
        .assert_explains("chat ann", &["59 of 60", "42,000 tokens of"])
        .await;
    send(",rategate.settle=true", 1_000).await;
    fleet
        .assert_explains("chat ann", &["59 of 60", "49,000 tokens of"])
        .await;
}

#[tokio::test]
async fn a_bad_call_is_told_why() {
    let fleet = Fleet::on(RULES, 0).await;
    let many: serde_json::Map<_, _> = (0..65).map(|n| (n.to_string(), json!(1))).collect();
    for (path, field, value, cause) in [
        ("settle", "hold", json!(""), "`hold` must not be empty"),
        (
            "check",
            "refund",
            json!(true),
            "`refund` cannot go with `hold`",
        ),
        ("check", "max_wait", json!(-1), "`max_wait` must be"),
        ("check", "max_wait", json!(3_601), "`max_wait` must be"),
        ("check", "costs", many.into(), "`costs` may have 64"),
    ] {
        let mut body = chat("ann", "a", 1);
        body[field] = value;
        let answer = fleet.post(0, path, body).await;
        assert!(
            answer["error"].as_str().unwrap().contains(cause),
            "{answer}"
        );
    }
}
