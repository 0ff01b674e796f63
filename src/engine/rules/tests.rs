mod overrides;
mod per;
mod reloading;
mod terms;

use std::sync::Arc;

use jiff::Timestamp;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use super::*;
use crate::engine::bucket::BucketId;

fn definitions(rules: Value) -> Vec<Arc<Definition>> {
    let specs: Vec<RuleSpec> = serde_json::from_value(rules).unwrap();
    let origin = || Origin::Postgres;
    let define = |spec| {
        Arc::new(Definition {
            spec,
            origin: origin(),
        })
    };
    specs.into_iter().map(define).collect()
}

fn reload(rules: Value, previous: Option<&RuleSet>) -> RuleSet {
    RuleSet::new(&definitions(rules), previous, Timestamp::UNIX_EPOCH)
}

fn valid(rules: Value) -> RuleSet {
    let set = reload(rules, None);
    assert!(set.rejected().is_empty(), "{:?}", set.rejected());
    set
}

fn entries(text: &str) -> Vec<Entry> {
    let pairs = text.split(',').filter_map(|pair| pair.split_once('='));
    pairs.map(|(key, value)| Entry::new(key, value)).collect()
}

fn applying(set: &RuleSet, descriptor: &str) -> String {
    let rules = set.applying(DEFAULT_DOMAIN, &entries(descriptor));
    let mut names: Vec<_> = rules
        .iter()
        .map(|found| found.rule.id.name.as_str())
        .collect();
    names.sort_unstable();
    names.join(" ")
}

fn rule<'a>(set: &'a RuleSet, name: &str) -> &'a Rule {
    set.active().iter().find(|r| r.id.name == name).unwrap()
}

fn bucket(set: &RuleSet, name: &str, descriptor: &str) -> BucketId {
    let rule = rule(set, name);
    let Effect::Limit(limit) = rule.effect else {
        panic!("{name} has no buckets");
    };
    rule.bucket(DEFAULT_DOMAIN, &limit, &entries(descriptor))
}

fn holds(term: &str, value: impl AsRef<[u8]>) -> bool {
    let term: Term = term.parse().unwrap();
    term.holds(&[Entry::new("k", value.as_ref())])
}

fn shop() -> RuleSet {
    valid(json!([
        {"name": "orders", "match": ["route=orders", "key"], "rate": 100, "burst": 200},
        {"name": "orders-all", "match": ["route=orders"], "rate": 20000},
        {"name": "daily", "match": ["key"], "rate": 50000, "period": "1d",
         "algorithm": "fixed_window", "cost": 2, "overdraft": true, "on_failure": "deny"},
        {"name": "daily-pro", "overrides": "daily", "match": ["plan=pro"], "rate": 1000000},
        {"name": "acme", "overrides": "orders", "match": ["key=acme"], "rate": 5000},
        {"name": "trial", "overrides": "orders", "match": ["key=zed"], "rate": 1, "mode": "shadow"},
        {"name": "vip", "overrides": "daily", "match": ["key=vip"], "unlimited": true},
        {"name": "office", "match": ["ip in 10.8.0.0/16"], "unlimited": true},
        {"name": "banned", "match": ["key=eve"], "rate": 0},
        {"name": "retired", "match": ["key"], "rate": 1, "mode": "off"},
    ]))
}

#[test]
fn every_rule_that_matches_applies_whatever_else_the_descriptor_holds() {
    let set = shop();
    assert_eq!(
        applying(&set, "x=1,key=bob,route=orders"),
        "daily orders orders-all"
    );
    assert_eq!(applying(&set, "route=orders"), "orders-all");
    assert_eq!(applying(&set, "route=other"), "");
    assert!(set.applying("elsewhere", &entries("key=bob")).is_empty());
}

#[test]
fn an_override_takes_the_place_of_its_root_where_both_match() {
    let set = shop();
    assert_eq!(
        applying(&set, "route=orders,key=acme"),
        "acme daily orders-all"
    );
    assert_eq!(applying(&set, "route=other,key=acme,plan=pro"), "daily-pro");
    assert_eq!(applying(&set, "plan=pro"), "");
}

#[test]
fn an_override_inherits_from_its_root_and_shares_its_buckets() {
    let set = shop();
    let pro = rule(&set, "daily-pro");
    let Effect::Limit(limit) = pro.effect else {
        panic!()
    };
    assert_eq!(limit.period().to_string(), "1d");
    assert_eq!((pro.cost, limit.overdraft()), (2, true));
    assert_eq!(pro.on_failure, Some(FailurePolicy::Deny));
    assert_eq!(
        bucket(&set, "daily-pro", "key=a,plan=pro"),
        bucket(&set, "daily", "key=a")
    );
}

#[test]
fn a_shadow_override_displaces_nothing_and_inherits_from_the_bucket_that_it_would_use() {
    let (set, zed) = (shop(), "route=orders,key=zed");
    assert_eq!(applying(&set, zed), "daily orders orders-all trial");
    let trial = Applying::alone(rule(&set, "trial"));
    let Effect::Limit(limit) = trial.rule.effect else {
        panic!()
    };
    let (own, inherited) = trial.buckets(DEFAULT_DOMAIN, &limit, &entries(zed));
    let enforced = bucket(&set, "orders", zed);
    assert_eq!(inherited, Some(enforced));
    assert!(own != enforced && own.partition() == enforced.partition());
}

#[test]
fn unlimited_lifts_the_rule_that_it_overrides_or_else_all_but_blocks() {
    let set = shop();
    assert_eq!(
        applying(&set, "route=orders,key=vip"),
        "orders orders-all vip"
    );
    assert_eq!(applying(&set, "route=orders,key=bob,ip=10.8.3.3"), "office");
    assert_eq!(applying(&set, "key=eve,ip=10.8.3.3"), "banned office");
    assert_eq!(applying(&set, "key=bob,ip=10.9.0.1"), "daily");
}

#[test]
fn overrides_rank_by_depth_then_exact_terms_then_narrowness_then_name() {
    let mut ranked = vec![
        json!({"name": "deep", "overrides": "wide-b", "match": [], "rate": 1}),
        json!({"name": "two", "overrides": "root", "match": ["a=1", "b=2"], "rate": 1}),
        json!({"name": "one", "overrides": "root", "match": ["a=1", "ip in 10.0.0.0/8"], "rate": 1}),
        json!({"name": "xnarrow", "overrides": "root", "match": ["ip in 10.1.0.0/16"], "rate": 1}),
        json!({"name": "wide-a", "overrides": "root", "match": ["ip in 10.0.0.0/8"], "rate": 1}),
        json!({"name": "wide-b", "overrides": "root", "match": ["ip in 10.0.0.0/8"], "rate": 1}),
        json!({"name": "root", "match": ["a"], "rate": 1}),
    ];
    while !ranked.is_empty() {
        let set = valid(ranked.iter().rev().cloned().collect());
        assert_eq!(
            applying(&set, "a=1,b=2,ip=10.1.2.3"),
            ranked.remove(0)["name"]
        );
    }
}

#[test]
fn buckets_never_meet() {
    let set = valid(json!([
        {"name": "a", "match": ["route", "key"], "rate": 1},
        {"name": "b", "match": ["route", "key"], "rate": 1},
        {"name": "c", "match": [], "per": ["key"], "rate": 1},
    ]));
    let buckets = [
        bucket(&set, "a", "route=a.b,key=c"),
        bucket(&set, "a", "route=a,key=b.c"),
        bucket(&set, "a", "route=ab,key="),
        bucket(&set, "a", "route=,key=ab"),
        bucket(&set, "b", "route=a,key=b.c"),
        bucket(&set, "c", "key="),
        bucket(&set, "c", "other=1"),
    ];
    assert_eq!(foldhash::HashSet::from_iter(buckets).len(), buckets.len());
}

#[test]
fn entries_outside_per_do_not_split_a_bucket() {
    let set = valid(json!([
        {"name": "all", "match": ["key"], "per": [], "rate": 1},
        {"name": "tagged", "match": ["tag=a"], "rate": 1},
    ]));
    assert_eq!(bucket(&set, "all", "key=a"), bucket(&set, "all", "key=b"));
    assert_eq!(
        bucket(&set, "tagged", "tag=a"),
        bucket(&set, "tagged", "tag=z,x=1,tag=a")
    );
}

#[test]
fn an_edit_keeps_the_buckets_unless_it_changes_what_they_mean() {
    let with = |edit: Value| {
        let mut rule = json!({"name": "r", "match": ["key"], "rate": 1});
        rule.as_object_mut()
            .unwrap()
            .extend(edit.as_object().unwrap().clone());
        bucket(&valid(json!([rule])), "r", "key=a")
    };
    let window = |period| with(json!({"algorithm": "fixed_window", "period": period}));
    assert_eq!(
        with(json!({})),
        with(json!({"rate": 9, "burst": 90, "period": "1h"}))
    );
    assert_ne!(with(json!({})), window("1s"));
    assert_ne!(window("30d"), window("1 month"));
    // Stored buckets are found by this digest.
    assert_eq!(
        with(json!({})),
        BucketId(0x17277655e1d2ccb735453ae4eb954952)
    );
}

#[test]
fn terms_mean_what_they_say() {
    assert!(holds(" k = a b ", "a b") && holds("k=a=b~c in d", "a=b~c in d") && holds("k=", ""));
    assert!(holds("k=/api/*/x", "/api/1/2/x") && !holds("k=/api/*/x", "/api/1/xy"));
    assert!(holds("k=a.*", b"a.\xff\n") && !holds("k=a.*", "ab"));
    assert!(holds(r"k=a\*", "a*") && !holds(r"k=a\*", "ab") && holds(r"k=\**", "*x"));
    assert!(holds("k~a|b+", "bb") && !holds("k~a|b+", "ab") && holds("k~.", b"\xff"));
    assert!(holds("k~(?i)café", "CAFé") && !holds("k~a", "a\n"));
    for inside in [
        "10.8.3.3",
        "10.8.3.0/24",
        "::ffff:10.8.3.3",
        "::ffff:a08:300/120",
    ] {
        assert!(holds("k IN 10.8.0.0/16", inside), "{inside}");
    }
    for outside in ["10.9.0.1", "10.0.0.0/8", "10.8.3", "::a08:303", ""] {
        assert!(!holds("k in 10.8.0.0/16", outside), "{outside}");
    }
    assert!(holds("k in 2001:db8::/32", "2001:db8:1::/64") && holds("k in 1.2.3.4", "1.2.3.4"));
}

#[test]
fn an_expired_rule_is_as_if_off_and_so_are_its_overrides() {
    let end: Timestamp = "2030-01-01T00:00:00Z".parse().unwrap();
    let rules = definitions(json!([
        {"name": "root", "match": ["k"], "rate": 1, "expires_at": end},
        {"name": "child", "overrides": "root", "match": [], "rate": 2},
    ]));
    let before = RuleSet::new(&rules, None, Timestamp::UNIX_EPOCH);
    assert_eq!(
        (before.active().len(), before.next_expiry()),
        (2, Some(end))
    );
    let after = RuleSet::new(&rules, Some(&before), end);
    assert_eq!((after.active().len(), after.next_expiry()), (0, None));
    assert!(after.rejected().is_empty());
}

#[test]
fn a_rule_is_compared_with_few_of_thousands_that_have_its_terms() {
    let root = |n| json!({"name": format!("r{n}"), "match": ["key"], "rate": 5000 - n});
    let child = |n| json!({"name": format!("o{n:04}"), "overrides": "r9", "match": [], "rate": 1});
    let set = valid((0..2000).map(root).chain((0..2000).map(child)).collect());
    let compared = set.tightest_overlapping(rule(&set, "r0"));
    assert!(compared.len() < 100 && compared.iter().any(|rule| rule.id.name == "r1999"));
    let last = rule(&set, "o1999");
    assert!(set.highest_overlapping(last).len() < 100);
    assert_eq!(set.displaced_by(last).unwrap().id.name, "o0000");
}

fn any_term() -> impl Strategy<Value = String> {
    prop_oneof![
        "[abc]",
        "[abc]=[xy]{0,2}",
        "[abc]=[xy*]{1,4}",
        "a=[xy]?\\*[xy]{1,2}\\*?",
        "a~(\\.\\*)?(x|yx|\\(xy\\|y\\)|\\(\\?i:X\\)){1,2}\\.?",
        "[abc]~(x|y\\+|\\.\\*|\\[xy\\]){1,3}",
        "[abc] in 10\\.[01]\\.[01]\\.0/(8|16|24)",
        "[abc] in 2001:[01]::/(16|32)",
        "![abc]",
        "[abc] != [xy*]{0,2}",
        "[abc] !~ (x|y\\+){1,2}",
        "[abc] not in 10\\.[01]\\.0\\.0/(8|16)",
        "[abc] (not )?in \\[(([xy]{1,2}|x\\*|10\\.[01]\\.0\\.0/16), ){0,3}[xy]\\]",
        "[abc] (not )?like /((x|y|\\{p\\})/)?(x|y|\\{q\\})?",
    ]
}

fn any_entry() -> impl Strategy<Value = Entry> {
    let value = prop_oneof![
        "[xy]{0,3}",
        "(::ffff:)?10\\.[01]\\.[01]\\.1",
        "2001:[01]::1",
        "(/(x|y|%78|\\.\\.)?){1,3}(\\?/x)?",
    ];
    ("[abcd]", value).prop_map(|(key, value)| Entry::new(key, value))
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 100,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn the_index_agrees_with_a_plain_scan(
        rules in prop::collection::vec(prop::collection::vec(any_term(), 0..4), 1..30),
        descriptors in prop::collection::vec(prop::collection::vec(any_entry(), 0..6), 20),
    ) {
        let spec = |(n, terms)| json!({"name": format!("r{n}"), "match": terms, "rate": 1});
        let set = valid(rules.into_iter().enumerate().map(spec).collect());
        for entries in descriptors {
            let scanned = set.active().iter().filter(|r| r.terms().all(|t| t.holds(&entries)));
            let indexed = set.matching(DEFAULT_DOMAIN, &entries);
            prop_assert!(scanned.map(|r| &r.id).eq(indexed.iter().map(|r| &r.id)));
        }
    }

    #[test]
    fn any_text_is_a_term_that_reads_back_or_an_error(
        texts in prop::collection::vec("!?k?( not)?( like /| in \\[)?([!%=~*\\\\()\\[\\]{}|?+.:/^$ ,é0-9a]| in |\\PC){0,12}", 50),
    ) {
        for term in texts.iter().filter_map(|text| text.parse::<Term>().ok()) {
            let entries = [Entry::new(term.key(), "a")];
            if let Ok(again) = term.to_string().parse::<Term>() {
                prop_assert_eq!(again.holds(&entries), term.holds(&entries));
            }
        }
    }
}
