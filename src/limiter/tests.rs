mod bounds;

use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};

use jiff::Timestamp;

use super::*;
use crate::engine::bucket::Wait;
use crate::engine::rules::Entry;
use crate::engine::{Descriptor, parse_limit};
use crate::source::yaml::{FileFormat, RuleFiles};
use crate::store::redis::{Health, RedisAddress, RedisSettings, Sharding};
use crate::store::{Clock, RedisStore};

struct Fixture {
    limiter: Limiter,
    rules: RuleSet,
    now: Arc<AtomicU64>,
}

impl Fixture {
    /// Buckets in memory, on a clock that stands still.
    fn new(yaml: &str) -> Self {
        Self::with(yaml, None)
    }

    /// With a Redis that is not there.
    fn in_an_outage(yaml: &str) -> Self {
        let settings = RedisSettings {
            address: RedisAddress::parse("unix:///nonexistent/redis.sock", None, None).unwrap(),
            prefix: String::new(),
            timeout: Duration::from_secs(10),
            clock: Clock::Real,
            health: Health::default(),
            sharding: Sharding::default(),
        };
        Self::with(yaml, Some(RedisStore::start(&settings.into()).unwrap()))
    }

    fn with(yaml: &str, redis: Option<RedisStore>) -> Self {
        let yaml = format!("rules:{yaml}");
        let parsed = RuleFiles.parse(&Path::new("r").into(), yaml.as_bytes());
        let now = Arc::new(AtomicU64::new(1));
        let shared = Shared {
            policy: Policy::new(FailurePolicy::Local, parse_limit("2/1h").ok(), true),
            catalog: Arc::default(),
            memory: MemoryStore::new(10_000, Clock::Manual(now.clone())).into(),
            collectors: Vec::new(),
        };
        let store = match redis {
            Some(redis) => AnyStore::redis(redis, shared.memory.clone(), Arc::default()),
            None => AnyStore::Memory(shared.memory.clone()),
        };
        Self {
            limiter: Limiter::new(shared.into(), store),
            rules: RuleSet::new(&parsed.unwrap().definitions, None, Timestamp::UNIX_EPOCH),
            now,
        }
    }

    fn wait(&self, time: Duration) {
        self.now
            .fetch_add(time.as_micros() as u64, Ordering::Relaxed);
    }

    async fn try_decide(&self, descriptors: Vec<Descriptor>) -> Result<Decision<'_>, Unavailable> {
        let call = Call::new("default".into(), descriptors).unwrap();
        self.limiter.decide(&self.rules, &call, None).await
    }

    async fn decide(&self, descriptors: &[&str]) -> Decision<'_> {
        let descriptors = descriptors.iter().copied().map(descriptor).collect();
        self.try_decide(descriptors).await.unwrap()
    }

    /// The shadow rules that would have denied the call.
    async fn reported(&self, descriptors: &[&str]) -> Vec<String> {
        let decision = self.decide(descriptors).await;
        assert!(decision.allowed);
        let denials = decision
            .verdicts
            .iter()
            .filter(|v| !v.passes() && !v.repeated);
        denials
            .map(|verdict| verdict.rule.id.name.clone())
            .collect()
    }

    async fn allowed_of(&self, calls: usize, descriptors: &[&str]) -> usize {
        let mut allowed = 0;
        for _ in 0..calls {
            allowed += usize::from(self.decide(descriptors).await.allowed);
        }
        allowed
    }
}

/// `key=value,key=value`, then perhaps ` COST`.
fn descriptor(text: &str) -> Descriptor {
    let (entries, cost) = text.split_once(' ').unwrap_or((text, ""));
    let entries = entries.split(',').filter_map(|pair| pair.split_once('='));
    Descriptor {
        entries: entries.map(|(key, value)| Entry::new(key, value)).collect(),
        cost: cost.parse().ok(),
        ..Descriptor::default()
    }
}

fn tightest_rule<'a>(decision: &'a Decision) -> &'a str {
    &decision.tightest().unwrap().rule.id.name
}

fn remaining(decision: &Decision) -> u64 {
    decision.tightest().unwrap().outcome().unwrap().remaining
}

#[tokio::test]
async fn a_refused_call_does_not_drain_a_wider_limit() {
    let shop = Fixture::new(
        "
        - {name: shop, match: [shop], rate: 6, period: 1m}
        - {name: export, match: [export], rate: 2, period: 1m}",
    );
    assert_eq!(shop.allowed_of(5, &["shop=a", "export=a"]).await, 2);
    assert_eq!(shop.allowed_of(9, &["shop=a"]).await, 4);
}

#[tokio::test]
async fn the_longest_wait_is_reported_in_either_order() {
    let both = Fixture::new(
        "
        - {name: minute, match: [m], rate: 1, period: 1m}
        - {name: hour, match: [h], rate: 1, period: 1h}",
    );
    assert!(both.decide(&["m=1", "h=1"]).await.allowed);
    for descriptors in [&["m=1", "h=1"][..], &["h=1", "m=1"], &["m=1,h=1"]] {
        let decision = both.decide(descriptors).await;
        assert_eq!(
            decision.tightest().unwrap().wait(),
            Wait::For(3_600_000_000)
        );
    }
}

#[tokio::test]
async fn a_bucket_that_several_descriptors_reach_is_charged_once_at_the_largest_cost() {
    let plans = Fixture::new(
        "
        - {name: free, match: [key], rate: 10, algorithm: fixed_window}
        - {name: pro, overrides: free, match: [plan=pro], rate: 100}",
    );
    assert_eq!(
        remaining(&plans.decide(&["key=a 2", "key=a,x=1 3", "key=a"]).await),
        7
    );
    let mixed = plans.decide(&["key=a,plan=pro", "key=a"]).await;
    assert_eq!((tightest_rule(&mixed), remaining(&mixed)), ("free", 6));
}

#[tokio::test]
async fn a_shadow_rule_changes_nothing_for_the_others() {
    let trial = Fixture::new(
        "
        - {name: real, match: [key], rate: 5}
        - {name: trial, match: [key], rate: 1, mode: shadow}
        - {name: ban, match: [key], rate: 0, mode: shadow}",
    );
    assert_eq!(trial.allowed_of(4, &["key=a"]).await, 4);
    let last = trial.decide(&["key=a"]).await;
    assert_eq!((last.allowed, tightest_rule(&last)), (true, "real"));
    assert_eq!(last.verdicts.iter().filter(|v| !v.passes()).count(), 2);
}

#[tokio::test]
async fn a_block_charges_nothing_but_an_overdraft() {
    let blocked = Fixture::new(
        "
        - {name: calls, match: [key], rate: 10}
        - {name: tokens, match: [model], rate: 100, overdraft: true}
        - {name: ban, match: [banned], rate: 5, burst: 0}",
    );
    let decision = blocked.decide(&["key=a", "model=m 30", "banned=1"]).await;
    assert_eq!((decision.allowed, tightest_rule(&decision)), (false, "ban"));
    assert_eq!(remaining(&blocked.decide(&["key=a 0"]).await), 10);
    assert_eq!(remaining(&blocked.decide(&["model=m 0"]).await), 70);
}

#[tokio::test]
async fn a_callers_limit_replaces_the_rules_but_lifts_no_block() {
    let fixture = Fixture::new(
        "
        - {name: one, match: [key], rate: 1}
        - {name: ban, match: [key=eve], rate: 0}",
    );
    let with_limit = |text| Descriptor {
        limit: parse_limit("50/1s").ok(),
        ..descriptor(text)
    };
    let decision = fixture.try_decide(vec![with_limit("key=a")]).await.unwrap();
    assert_eq!(remaining(&decision), 49);
    assert_eq!(fixture.allowed_of(2, &["key=a"]).await, 1);
    assert!(
        !fixture
            .try_decide(vec![with_limit("key=eve")])
            .await
            .unwrap()
            .allowed
    );
}

#[tokio::test]
async fn the_default_limit_covers_route_and_key_calls_that_no_enforcing_rule_matches() {
    let Fixture { limiter, rules, .. } =
        Fixture::new(" [{name: s, match: [key], rate: 9, mode: shadow}]");
    let allowed = async |route: &str, attributes| {
        let call = Call::route_and_key(
            String::new(),
            route.into(),
            "k".into(),
            descriptor(attributes),
        );
        limiter
            .decide(&rules, &call.unwrap(), None)
            .await
            .unwrap()
            .allowed
    };
    assert!(allowed("a", "x=1").await && allowed("a", "x=2").await);
    assert!(!allowed("a", "x=3").await);
    assert!(allowed("b", "").await);
}

#[tokio::test]
async fn in_an_outage_the_strictest_policy_of_a_calls_rules_decides() {
    let outage = Fixture::in_an_outage(
        "
        - {name: allow, match: [allow], rate: 1, on_failure: allow}
        - {name: local, match: [local], rate: 1}
        - {name: error, match: [error], rate: 1, on_failure: error}
        - {name: deny, match: [deny], rate: 1, on_failure: deny}
        - {name: trial, match: [trial], rate: 1, on_failure: deny, mode: shadow}
        - {name: ban, match: [ban], rate: 0}",
    );
    assert_eq!(outage.allowed_of(3, &["allow=1,trial=1"]).await, 3);
    assert_eq!(outage.allowed_of(3, &["allow=1,local=1"]).await, 1);
    let error = outage.try_decide(vec![descriptor("local=2,error=1")]).await;
    assert_eq!(error.unwrap_err(), Unavailable::Redis);
    let denied = outage.decide(&["error=1,deny=1"]).await;
    assert!(!denied.allowed && denied.degraded);
    let blocked = outage.decide(&["error=1,ban=1"]).await;
    assert!(!blocked.allowed && !blocked.degraded);
}

#[tokio::test]
async fn an_overdraft_stands_beside_a_costlier_plain_charge_on_its_bucket() {
    let billed = Fixture::new(
        "
        - {name: m, match: [m], rate: 100, period: 1h, overdraft: true, cost: 50}
        - {name: no, match: [no], rate: 0}",
    );
    assert!(!billed.decide(&["m=a", "m=a,z=1 30", "no=1"]).await.allowed);
    assert_eq!(remaining(&billed.decide(&["m=a 0"]).await), 50);
}

#[tokio::test]
async fn calls_under_a_faster_override_do_not_refill_the_roots_bucket() {
    let shop = Fixture::new(
        "
        - {name: hourly, match: [key], rate: 10, period: 1h}
        - {name: health, overrides: hourly, match: [route=health], rate: 1000, period: 1s}",
    );
    let mut orders = 0;
    for _ in 0..20 {
        orders += shop.allowed_of(12, &["key=a,route=orders"]).await;
        shop.wait(Duration::from_millis(30));
        assert!(shop.decide(&["key=a,route=health"]).await.allowed);
    }
    assert_eq!(orders, 10);
}

#[tokio::test]
async fn a_larger_override_does_not_lengthen_other_callers_debt() {
    let root = "
        - {name: m, match: [key], rate: 10, period: 10s, algorithm: sliding_window, overdraft: true}";
    let vip = "
        - {name: vip, overrides: m, match: [key=vip], rate: 1000}";
    for rules in [root.to_owned(), [root, vip].concat()] {
        let billed = Fixture::new(&rules);
        billed.decide(&["key=a 20"]).await;
        billed.wait(Duration::from_secs(15));
        assert_eq!(remaining(&billed.decide(&["key=a 0"]).await), 5);
    }
}

#[tokio::test]
async fn an_empty_key_that_is_allowed_still_meets_a_block() {
    let Fixture { limiter, rules, .. } = Fixture::new(
        "
        - {name: closed, match: [route=closed], rate: 0}
        - {name: small, match: [route=open], rate: 1}",
    );
    for (route, allowed, rule) in [
        ("closed", false, "closed"),
        ("open", true, "(empty-key)"),
        ("open", true, "(empty-key)"),
    ] {
        let call = Call::route_and_key(String::new(), route.into(), String::new(), descriptor(""));
        let decision = limiter.decide(&rules, &call.unwrap(), None).await.unwrap();
        assert_eq!(
            (decision.allowed, tightest_rule(&decision)),
            (allowed, rule)
        );
    }
}

#[tokio::test]
async fn repeating_a_descriptor_does_not_reorder_a_refund_and_a_charge() {
    let fixture =
        Fixture::new(" [{name: k, match: [k], rate: 1}, {name: x, match: [x], rate: 99}]");
    let refund = Descriptor {
        refund: true,
        ..descriptor("k=a")
    };
    assert!(fixture.decide(&["k=a"]).await.allowed);
    for repeats in 0..3 {
        let others = vec![descriptor("x=1"); repeats];
        for (pair, allowed) in [
            ([refund.clone(), descriptor("k=a")], true),
            ([descriptor("k=a"), refund.clone()], false),
        ] {
            let decision = fixture.try_decide([&pair[..], &others].concat()).await;
            assert_eq!(decision.unwrap().allowed, allowed, "{repeats}");
        }
        assert!(fixture.decide(&["k=a"]).await.allowed);
    }
}

#[tokio::test]
async fn an_override_with_only_a_cost_combines_with_whichever_limit_wins() {
    let plans = Fixture::new(
        "
        - {name: free, match: [key], rate: 100}
        - {name: pro, overrides: free, match: [plan=pro], rate: 10000}
        - {name: post, overrides: free, match: [method=POST], cost: 5}
        - {name: upload, overrides: post, match: [path=upload], cost: 20}",
    );
    for (call, rule, left) in [
        ("key=a,plan=pro,method=POST", "pro", 9995),
        ("key=b,method=POST", "free", 95),
        ("key=b,method=GET", "free", 94),
        ("key=b,method=POST,path=upload", "free", 74),
        ("key=b,method=POST 2", "free", 72),
    ] {
        let decision = plans.decide(&[call]).await;
        assert_eq!(
            (tightest_rule(&decision), remaining(&decision)),
            (rule, left)
        );
    }
}

const PLANS: &str = "
        - {name: daily, match: [key], rate: 1000, period: 1d, algorithm: fixed_window}
        - {name: pro, overrides: daily, match: [plan=pro], rate: 100000}";

#[tokio::test]
async fn a_shadow_override_reports_those_whom_enforcing_it_would_deny() {
    let mut plans = Fixture::new(PLANS);
    plans
        .decide(&["key=free 900", "key=rich,plan=pro 900"])
        .await;
    let trial = "
        - {name: trial, overrides: daily, match: [], rate: 500, mode: shadow}";
    plans.rules = Fixture::new(&[PLANS, trial].concat()).rules;

    assert_eq!(plans.reported(&["key=free", "key=free"]).await, ["trial"]);
    assert_eq!(remaining(&plans.decide(&["key=free 0"]).await), 99);
    assert!(plans.reported(&["key=rich,plan=pro 900"]).await.is_empty());
    assert!(plans.reported(&["key=new 500"]).await.is_empty());
    assert_eq!(plans.reported(&["key=new"]).await, ["trial"]);
}

#[tokio::test]
async fn a_shadow_token_bucket_starts_from_the_inherited_usage_and_refills_at_its_own_rate() {
    let root = "
        - {name: root, match: [key], rate: 100}";
    let mut shop = Fixture::new(root);
    shop.decide(&["key=zed 8"]).await;
    let trial = "
        - {name: trial, overrides: root, match: [key=zed], rate: 1, burst: 10, mode: shadow}";
    shop.rules = Fixture::new(&[root, trial].concat()).rules;

    assert!(shop.reported(&["key=zed 2"]).await.is_empty());
    assert_eq!(shop.reported(&["key=zed"]).await, ["trial"]);
    shop.wait(Duration::from_secs(1));
    assert!(shop.reported(&["key=zed"]).await.is_empty());
    assert_eq!(shop.reported(&["key=zed"]).await, ["trial"]);
}

#[tokio::test]
async fn a_shadow_overdraft_inherits_the_usage_in_a_blocked_call_too() {
    let root = "
        - {name: root, match: [key], rate: 100, overdraft: true}
        - {name: ban, match: [banned], rate: 0}";
    let mut shop = Fixture::new(root);
    shop.decide(&["key=zed 8"]).await;
    let trial = "
        - {name: trial, overrides: root, match: [key=zed], rate: 1, burst: 10, mode: shadow}";
    shop.rules = Fixture::new(&[root, trial].concat()).rules;

    assert!(!shop.decide(&["key=zed 2", "banned=1"]).await.allowed);
    assert_eq!(shop.reported(&["key=zed"]).await, ["trial"]);
}

#[tokio::test]
async fn a_shadow_cost_is_tried_under_the_limit_that_wins() {
    let price = "
        - {name: dear, overrides: daily, match: [method=POST], cost: 400, mode: shadow}";
    let plans = Fixture::new(&[PLANS, price].concat());
    for denied in [false, false, true] {
        let reported = plans.reported(&["key=a,method=POST"]).await;
        assert_eq!(reported == ["dear"], denied);
        assert!(
            plans
                .reported(&["key=b,method=POST,plan=pro"])
                .await
                .is_empty()
        );
    }
    assert_eq!(remaining(&plans.decide(&["key=a 0"]).await), 997);
}

#[tokio::test]
async fn a_refund_is_not_near_the_limit() {
    let shop = Fixture::new(" [{name: shop, match: [shop], rate: 100, period: 1m}]");
    let near = |decision: Decision| decision.cost_near_limit(&decision.verdicts[0], 0.8);
    assert_eq!(near(shop.decide(&["shop=a 95"]).await), 15);
    let refund = Descriptor {
        refund: true,
        ..descriptor("shop=a 5")
    };
    assert_eq!(near(shop.try_decide(vec![refund]).await.unwrap()), 0);
}
