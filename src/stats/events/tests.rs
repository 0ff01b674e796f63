use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use jiff::Timestamp;

use super::backlog::Backlog;
use super::event::{Event, EventKind};
use super::near_limit::MarkStore;
use super::worker::Worker;
use crate::engine::bucket::{BucketId, Charge, FailurePolicy, Hold, Outcome};
use crate::engine::rules::{Entry, RuleSet};
use crate::engine::{Call, DecidedBy, Decision, Descriptor, Plan, Policy};
use crate::source::yaml::{FileFormat, RuleFiles};
use crate::stats::observer::Observer;
use crate::store::{Access, Clock, MemoryStore};

const HOUR: Duration = Duration::from_hours(1);

/// Replicas of one worker each, which share a store whose clock stands still.
struct Fleet {
    rules: RuleSet,
    policy: Policy,
    store: MemoryStore,
    clock: Arc<AtomicU64>,
    workers: [Worker; 2],
}

impl Fleet {
    fn new(rules: &str) -> Self {
        let yaml = format!("rules: [{rules}]");
        let parsed = RuleFiles.parse(&Path::new("r").into(), yaml.as_bytes());
        let clock = Arc::new(AtomicU64::new(1_000 * HOUR.as_micros() as u64));
        Self {
            rules: RuleSet::new(&parsed.unwrap().definitions, None, Timestamp::UNIX_EPOCH),
            policy: Policy::new(FailurePolicy::Local, None, true),
            store: MemoryStore::new(10_000, Clock::Manual(clock.clone())),
            clock,
            workers: ["a", "b"].map(|name| Worker::new(0.8, name.into())),
        }
    }

    fn wait(&self, time: Duration) {
        self.clock
            .fetch_add(time.as_micros() as u64, Ordering::Relaxed);
    }

    fn decide(&self, descriptor: Descriptor) -> (Call, Decision<'_>) {
        let call = Call::new("default".into(), vec![descriptor]).unwrap();
        let mut plan = Plan::new(&self.rules, &self.policy, &call);
        let outcomes = self.store.settle(&plan.charges, Access::Write);
        plan.set_results(|charge| DecidedBy::Bucket(outcomes[charge]));
        (call, plan.into_decision(false, false))
    }

    fn observe(&self, replica: usize, (call, decision): &(Call, Decision)) {
        self.workers[replica].decided(&self.rules, call, Some(decision), Duration::ZERO);
    }

    fn call(&self, replica: usize, descriptor: Descriptor) {
        self.observe(replica, &self.decide(descriptor));
    }

    /// All that both replicas have seen since the last time.
    async fn events(&self) -> Vec<Event> {
        let mut events = Vec::new();
        for worker in &self.workers {
            let mut backlog = Backlog::new();
            backlog.collect(worker, Instant::now());
            backlog.claim(&self.store, Instant::now()).await;
            events.extend(backlog.take_any());
        }
        events
    }

    async fn count(&self, kind: EventKind) -> u64 {
        let events = self.events().await.into_iter();
        events.filter(|e| e.kind == kind).map(|e| e.count).sum()
    }
}

impl MarkStore for MemoryStore {
    async fn charge_alone(&self, charge: Charge) -> Option<Outcome> {
        self.settle(&[charge], Access::Write).pop()
    }
}

fn costing(key: &str, cost: u64) -> Descriptor {
    Descriptor {
        entries: vec![Entry::new(key, "ann")],
        cost: Some(cost),
        ..Descriptor::default()
    }
}

#[test]
fn a_million_denials_make_a_handful_of_events_with_the_right_count() {
    let fleet = Fleet::new("{name: r, match: [user], rate: 1, period: 1h}");
    let denial = fleet.decide(costing("user", 2));
    let (mut backlog, mut events, start) = (Backlog::new(), Vec::new(), Instant::now());
    for second in 0..20 {
        (0..50_000).for_each(|_| fleet.observe(0, &denial));
        let now = start + Duration::from_secs(second);
        backlog.collect(&fleet.workers[0], now);
        events.extend(backlog.take_due(now));
    }
    events.extend(backlog.take_any());
    let counts: Vec<_> = events.iter().map(|event| event.count).collect();
    assert_eq!(counts, [50_000, 250_000, 500_000, 200_000]);
    assert_eq!(backlog.dropped, 0);
}

#[test]
fn a_flood_over_a_million_buckets_is_bounded_and_counted_and_spares_other_rules() {
    let fleet = Fleet::new(
        "{name: flooded, match: [user], rate: 1, period: 1h}, {name: quiet, match: [shop], rate: 0}",
    );
    let (mut denial, mut backlog) = (fleet.decide(costing("user", 2)), Backlog::new());
    // The sink takes nothing meanwhile.
    for bucket in 1..=1_000_000 {
        denial.1.verdicts[0].bucket = Some(BucketId(bucket));
        fleet.observe(0, &denial);
        if bucket % 50_000 == 0 {
            if bucket == 1_000_000 {
                fleet.call(0, costing("shop", 1));
            }
            backlog.collect(&fleet.workers[0], Instant::now());
        }
    }
    let batches = std::iter::from_fn(|| Some(backlog.take_any()).filter(|b| !b.is_empty()));
    let events: Vec<_> = batches.flatten().collect();
    assert_eq!(events.len(), 16_384 + 1);
    assert_eq!(backlog.dropped, 1_000_000 - 16_384);
    assert!(events.iter().any(|event| event.rule == "quiet"));
}

#[tokio::test]
async fn large_calls_fill_the_room_sooner() {
    let fleet = Fleet::new("{name: r, match: [user], rate: 0}");
    for user in 0..200 {
        let mut entries = vec![Entry::new("padding", [0; 300]); 63];
        entries.push(Entry::new("user", user.to_string()));
        fleet.call(
            0,
            Descriptor {
                entries,
                ..Descriptor::default()
            },
        );
    }
    let events = fleet.events().await;
    let bytes: usize = events
        .iter()
        .flat_map(|e| &e.entries)
        .map(String::len)
        .sum();
    assert!((1 << 20..3 << 20).contains(&bytes), "{bytes}");
    assert!(events.len() < 100);
}

#[tokio::test]
async fn near_limit_comes_once_a_window_however_often_the_line_is_crossed() {
    for algorithm in ["fixed_window", "sliding_window"] {
        let fleet = Fleet::new(&format!(
            "{{name: r, match: [user], rate: 100, period: 1h, algorithm: {algorithm}}}"
        ));
        for _window in 0..2 {
            fleet.call(0, costing("user", 80));
            assert_eq!(fleet.count(EventKind::NearLimit).await, 0);
            fleet.call(1, costing("user", 1));
            let [event] = &fleet.events().await[..] else {
                panic!()
            };
            assert_eq!((event.used, event.capacity), (Some(81), Some(100)));

            fleet.wait(HOUR - Duration::from_secs(1));
            fleet.call(
                1,
                Descriptor {
                    refund: true,
                    ..costing("user", 10)
                },
            );
            fleet.call(0, costing("user", 10));
            fleet.call(1, costing("user", 1));
            assert_eq!(fleet.count(EventKind::NearLimit).await, 0);
            fleet.call(
                1,
                Descriptor {
                    refund: true,
                    ..costing("user", 100)
                },
            );
            fleet.wait(Duration::from_secs(1));
        }
    }
}

#[tokio::test]
async fn a_crossing_that_no_call_saw_is_reported_by_the_next() {
    let fleet =
        Fleet::new("{name: r, match: [user], rate: 100, period: 1h, algorithm: fixed_window}");
    fleet.decide(costing("user", 90));
    fleet.call(0, costing("user", 1));
    fleet.call(1, costing("user", 1));
    assert_eq!(fleet.count(EventKind::NearLimit).await, 1);
}

#[tokio::test]
async fn a_token_bucket_that_hovers_at_the_line_is_reported_once_a_period() {
    let fleet = Fleet::new("{name: r, match: [user], rate: 60, period: 1h}");
    fleet.call(0, costing("user", 48));
    let mut minutes = Vec::new();
    for minute in 0..100 {
        fleet.call(minute % 2, costing("user", 1));
        if fleet.count(EventKind::NearLimit).await > 0 {
            minutes.push(minute);
        }
        fleet.wait(Duration::from_mins(1));
    }
    assert_eq!(minutes, [0, 60]);
}

#[tokio::test]
async fn a_settlement_can_cross_the_line_but_a_shadow_rule_warns_nobody() {
    let fleet = Fleet::new(
        "{name: r, match: [user], rate: 100, period: 1h}, \
         {name: tried, match: [user], rate: 11, period: 1h, mode: shadow}",
    );
    let hold = Some(Hold::new(b"h"));
    fleet.call(
        0,
        Descriptor {
            hold,
            ..costing("user", 10)
        },
    );
    assert!(fleet.events().await.is_empty());
    fleet.call(
        1,
        Descriptor {
            hold,
            settles: true,
            ..costing("user", 500)
        },
    );
    let [event] = &fleet.events().await[..] else {
        panic!()
    };
    assert_eq!((event.kind, &*event.rule), (EventKind::NearLimit, "r"));
}
