//! What one call may cost.

use super::*;

fn rules(count: usize, fields: impl Fn(usize) -> String) -> String {
    (0..count)
        .map(|n| format!("\n- {{name: r{n}, {}}}", fields(n)))
        .collect()
}

fn callers(count: usize) -> Vec<Descriptor> {
    (0..count)
        .map(|n| descriptor(&format!("key={n}")))
        .collect()
}

async fn rule_that_denies(fixture: &Fixture, descriptors: Vec<Descriptor>) -> Option<String> {
    let decision = fixture.try_decide(descriptors).await.unwrap();
    (!decision.allowed).then(|| tightest_rule(&decision).to_owned())
}

#[tokio::test]
async fn a_call_with_too_many_buckets_is_denied_and_charges_none() {
    let eight = Fixture::new(&rules(8, |_| "match: [key], rate: 1".into()));
    let decision = eight.try_decide(callers(513)).await.unwrap();
    assert_eq!(tightest_rule(&decision), "(too-many-charges)");
    assert!((0..513).all(|at| !decision.tightest_of(at).unwrap().passes()));
    assert_eq!(rule_that_denies(&eight, callers(512)).await, None);
}

#[tokio::test]
async fn a_bucket_that_descriptors_share_counts_once_towards_the_bound() {
    let shared = Fixture::new(&rules(10, |_| "match: [key], per: [], rate: 1".into()));
    assert_eq!(rule_that_denies(&shared, callers(1024)).await, None);
}

#[tokio::test]
async fn every_kind_of_matching_work_is_bounded() {
    let long = |count| vec![descriptor(&format!("key={}", "ab".repeat(30_000))); count];
    let repeated = descriptor(&format!("key=abc,key={}", "ab".repeat(30_000)));
    let overrides = rules(2000, |_| "overrides: root, match: [], rate: 1".into());
    let cases = [
        (
            rules(2000, |_| "match: [key], rate: 1".into()),
            callers(1024),
        ),
        (
            overrides + "\n- {name: root, match: [key], rate: 1}",
            callers(1024),
        ),
        (rules(100, |_| "match: [key], rate: 1".into()), long(8)),
        (
            rules(100, |n| {
                format!("match: ['key~.*[ax].{{{n}}}[cd]'], rate: 1")
            }),
            long(1),
        ),
        (
            rules(50, |_| "match: ['key~.*a.{0,200}c'], rate: 1".into()),
            vec![repeated],
        ),
    ];
    for (yaml, descriptors) in cases {
        // An exemption that matches part of the call earns it nothing.
        let fixture = Fixture::new(&(yaml + "\n- {name: vip, match: [vip], unlimited: true}"));
        let descriptors = [descriptor("vip=1")]
            .into_iter()
            .chain(descriptors)
            .take(1024);
        let rule = rule_that_denies(&fixture, descriptors.collect()).await;
        assert_eq!(rule.as_deref(), Some("(too-much-matching)"));
    }
}

#[tokio::test]
async fn a_long_value_meets_the_limit_that_its_end_matches() {
    let words = Fixture::new(&rules(100, |n| {
        format!("match: ['path=*word{n}x*'], per: [], rate: 1")
    }));
    let path = |length| vec![descriptor(&format!("path={}word7x", "/".repeat(length)))];
    assert_eq!(rule_that_denies(&words, path(60_000)).await, None);
    assert_eq!(
        rule_that_denies(&words, path(4_000_000)).await.unwrap(),
        "r7"
    );
}
