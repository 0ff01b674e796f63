//! Seeded random families of overrides, under calls, refunds and edits, on both stores. Whatever
//! other rules exist, the calls that a rule decided must keep to that rule's own limit.
//!
//! The checks know nothing of buckets: they see only which rule decided each caller's calls.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use fastrand::Rng;
use rategate::engine::bucket::{Algorithm, Limit, Micros, Outcome, Role};
use rategate::engine::rules::{Definition, Effect, Mode, Origin, RuleSet, RuleSpec};
use rategate::engine::{Call, Descriptor};
use rategate::limiter::Limiter;
use rategate::source::LoadedRules;

use crate::in_process::{call, descriptor, limiter, valid};
use crate::support::Redis;

/// 2060-01-01. The test moves the clock, and drops each key at the expiry that Redis has for it.
const START: Micros = 2_840_140_800_000_000;
const ALGORITHMS: [Algorithm; 4] = [
    Algorithm::TokenBucket,
    Algorithm::TokenBucket,
    Algorithm::FixedWindow,
    Algorithm::SlidingWindow,
];
const TERMS: [&str; 6] = [
    "key=a",
    "key=b",
    "plan=pro",
    "plan=team",
    "route=health",
    "method=POST",
];
/// No override matches this caller.
const BYSTANDER: &str = "key=bystander";

fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

fn any_limit(rng: &mut Rng, rule: RuleSpec) -> RuleSpec {
    let algorithm = pick(rng, &ALGORITHMS);
    RuleSpec {
        algorithm: Some(algorithm),
        rate: Some(pick(rng, &[2, 5, 10, 1000])),
        burst: (algorithm == Algorithm::TokenBucket).then(|| pick(rng, &[3, 10, 50])),
        period: pick(rng, &["1s", "1s", "10s"]).parse().ok(),
        ..rule
    }
}

fn any_override(rng: &mut Rng, rules: &[RuleSpec], name: String) -> RuleSpec {
    let enforced: Vec<_> = rules
        .iter()
        .filter(|rule| rule.mode == Mode::Enforce)
        .collect();
    let parent = pick(rng, &enforced);
    let rule = RuleSpec {
        name,
        overrides: Some(parent.name.clone()),
        terms: (0..rng.u8(1..=2))
            .map(|_| pick(rng, &TERMS).to_owned())
            .collect(),
        mode: pick(
            rng,
            &[Mode::Enforce, Mode::Enforce, Mode::Enforce, Mode::Shadow],
        ),
        ..RuleSpec::default()
    };
    match rng.u8(..6) {
        0 => RuleSpec {
            cost: Some(rng.u64(2..=3)),
            ..rule
        },
        1 | 2 => any_limit(rng, rule),
        // It inherits the algorithm and the period.
        _ => RuleSpec {
            rate: Some(pick(rng, &[1, 20, 5000])),
            ..rule
        },
    }
}

fn edit(rng: &mut Rng, rules: &mut Vec<RuleSpec>, step: usize) {
    let at = rng.usize(..rules.len());
    let is_overridden = rules
        .iter()
        .any(|rule| rule.overrides.as_ref() == Some(&rules[at].name));
    match rng.u8(..3) {
        0 if rules[at].overrides.is_some() && !is_overridden => drop(rules.remove(at)),
        1 if rules[at].rate.is_some() => rules[at] = any_limit(rng, rules[at].clone()),
        _ => rules.push(any_override(rng, rules, format!("added-{step}"))),
    }
}

fn compiled(rules: &[RuleSpec], keep: fn(&RuleSpec) -> bool) -> RuleSet {
    let define = |spec: &RuleSpec| {
        Arc::new(Definition {
            spec: spec.clone(),
            origin: Origin::Postgres,
        })
    };
    valid(&LoadedRules {
        definitions: rules.iter().filter(|rule| keep(rule)).map(define).collect(),
        ..LoadedRules::default()
    })
}

/// One enforcing rule's part in a decision.
#[derive(Debug, PartialEq)]
struct Decided {
    rule: String,
    limit: Limit,
    cost: u64,
    outcome: Outcome,
}

async fn decide(
    limiter: &Limiter,
    rules: &RuleSet,
    call: &Call,
) -> (bool, Vec<Decided>, Vec<Decided>) {
    let decision = limiter.decide(rules, call, None).await.unwrap();
    let of_role = |role| {
        let verdicts = decision
            .verdicts
            .iter()
            .filter(|verdict| verdict.role == role);
        Vec::from_iter(verdicts.map(|verdict| Decided {
            rule: verdict.rule.id.name.clone(),
            limit: match verdict.effect {
                Effect::Limit(limit) => limit,
                other => panic!("{other:?}"),
            },
            cost: verdict.cost,
            outcome: *verdict.outcome().unwrap(),
        }))
    };
    (
        decision.allowed,
        of_role(Role::Enforce),
        of_role(Role::Shadow),
    )
}

/// What one rule admitted for one caller since the last edit, and what that caller was refunded.
fn assert_within(
    limit: Limit,
    admitted: &[(Micros, u64)],
    refunded: &[(Micros, u64)],
    context: &str,
) {
    let sum = |events: &[(Micros, u64)], from: Micros, to: Micros| -> u64 {
        events
            .iter()
            .filter(|(at, _)| (from..=to).contains(at))
            .map(|(_, cost)| cost)
            .sum()
    };
    let net = |from, to| sum(admitted, from, to).saturating_sub(sum(refunded, from, to));
    let (now, period) = (admitted[admitted.len() - 1].0, limit.period().micros());
    let start = now - now % period;
    match limit.algorithm() {
        Algorithm::Concurrency => unreachable!("no family here has it"),
        Algorithm::TokenBucket => {
            for &(from, _) in admitted {
                let most = limit.capacity() + limit.rate() * (now - from) / period;
                assert!(net(from, now) <= most, "{context}: {admitted:?}");
            }
        }
        Algorithm::FixedWindow => {
            assert!(net(start, now) <= limit.rate(), "{context}: {admitted:?}")
        }
        Algorithm::SlidingWindow => {
            let previous = net(start - period, start - 1).min(limit.rate());
            let estimate = sum(admitted, start, now) + previous * (start + period - now) / period;
            let most = limit.rate() + sum(refunded, start, now);
            assert!(estimate <= most, "{context}: {admitted:?}");
        }
    }
}

#[derive(Default, Debug)]
struct Totals {
    by_overrides: usize,
    denied: usize,
    shadow_denied: usize,
    expired: usize,
}

async fn run(seed: u64, redis: &Redis, totals: &mut Totals) {
    let (rng, now) = (&mut Rng::with_seed(seed), Arc::new(AtomicU64::new(START)));
    let in_redis = limiter(Some(redis), &now);
    let [in_memory, without_shadows, without_overrides] = [(); 3].map(|()| limiter(None, &now));
    let root = |name: &str| RuleSpec {
        name: name.into(),
        terms: vec!["key".into()],
        ..RuleSpec::default()
    };
    let mut rules = vec![any_limit(rng, root("first"))];
    rules.extend(rng.bool().then(|| any_limit(rng, root("second"))));
    for number in 0..rng.u8(1..6) {
        rules.push(any_override(rng, &rules, format!("override-{number}")));
    }

    for step in 0..3 {
        let all = compiled(&rules, |_| true);
        let enforced = compiled(&rules, |rule| rule.mode == Mode::Enforce);
        let roots = compiled(&rules, |rule| rule.overrides.is_none());
        let (mut admitted, mut refunded) =
            (HashMap::<_, Vec<_>>::new(), HashMap::<_, Vec<_>>::new());
        for _ in 0..80 {
            // Redis expires a key at a whole millisecond.
            let pause = 1000 * pick(rng, &[0, 0, 0, 0, 7, 30, 30, 170, 1100]);
            let time = now.fetch_add(pause, Ordering::Relaxed) + pause;
            if pause > 0 {
                totals.expired += redis.expire_as_of(time);
            }
            let key = pick(rng, &["key=a", "key=a", "key=a", "key=b", BYSTANDER]);
            let others = TERMS[2..]
                .iter()
                .filter(|_| key != BYSTANDER && rng.u8(..4) == 0);
            let entries = Vec::from_iter(others.copied().chain([key])).join(",");
            let (cost, refund) = (
                pick(rng, &[None, None, Some(2), Some(0)]),
                rng.u8(..20) == 0,
            );
            let call = call(Descriptor {
                refund,
                ..descriptor(&entries, cost)
            });
            let context = format!("seed {seed}, {entries} at {time}");

            let decided = decide(&in_memory, &all, &call).await;
            assert_eq!(decided, decide(&in_redis, &all, &call).await, "{context}");
            let (allowed, enforcing, shadows) = decided;
            let unshadowed = decide(&without_shadows, &enforced, &call).await;
            assert_eq!(enforcing, unshadowed.1, "{context}");
            if key == BYSTANDER {
                assert_eq!(
                    enforcing,
                    decide(&without_overrides, &roots, &call).await.1,
                    "{context}"
                );
            }

            totals.denied += usize::from(!allowed);
            totals.shadow_denied += shadows
                .iter()
                .filter(|shadow| !shadow.outcome.fits())
                .count();
            if refund {
                let most = enforcing.iter().map(|decided| decided.cost).max().unwrap();
                refunded.entry(key).or_default().push((time, most));
            } else if allowed {
                for Decided {
                    rule, limit, cost, ..
                } in enforcing
                {
                    totals.by_overrides += usize::from(!matches!(&*rule, "first" | "second"));
                    let admitted = admitted.entry((rule.clone(), key)).or_default();
                    admitted.push((time, cost));
                    let refunded = refunded.entry(key).or_default();
                    assert_within(limit, admitted, refunded, &format!("{context}, {rule}"));
                }
            }
        }
        edit(rng, &mut rules, step);
    }
    redis.expire_as_of(now.load(Ordering::Relaxed) + 600_000_000);
    assert!(redis.keys().is_empty(), "seed {seed}");
}

#[tokio::test]
async fn the_calls_that_each_rule_decided_keep_to_its_own_limit() {
    let (redis, mut totals) = (Redis::start().await, Totals::default());
    let seeds = std::env::var("SOAK_ROUNDS").map_or(1, |rounds| rounds.parse().unwrap()) * 60;
    for seed in 0..seeds {
        run(seed, &redis, &mut totals).await;
    }
    let Totals {
        by_overrides,
        denied,
        shadow_denied,
        expired,
    } = totals;
    assert!(
        by_overrides.min(denied).min(shadow_denied).min(expired) > 200,
        "{totals:?}"
    );
}
