//! Functions and placeholders in `per`.

use super::*;

/// Values of `k` share a bucket if they are in one group, and only then.
#[track_caller]
fn assert_groups(per: &str, groups: &[&[&str]]) {
    let set = valid(json!([{"name": "r", "match": [], "per": [per], "rate": 1}]));
    let bucket_of = |value: &str| bucket(&set, "r", &format!("k={value}"));
    for group in groups {
        for value in *group {
            assert_eq!(bucket_of(value), bucket_of(group[0]), "{value}");
        }
    }
    let distinct = foldhash::HashSet::from_iter(groups.iter().map(|group| bucket_of(group[0])));
    assert_eq!(distinct.len(), groups.len());
}

#[test]
fn network_has_a_bucket_for_each_ipv4_address_and_ipv6_64() {
    let forty = Vec::from_iter((0..40).map(|n| format!("2001:db8:0:1:{n:x}::{n}")));
    let mut one_64 = Vec::from_iter(forty.iter().map(String::as_str));
    one_64.extend([
        "2001:DB8:0:1::/64",
        "[2001:db8:0:1::1]",
        "[2001:0db8:0:1::1]:443",
    ]);
    assert_groups(
        "network(k)",
        &[
            &[
                "192.0.2.4",
                "::ffff:192.0.2.4",
                "::ffff:c000:204",
                "192.0.2.4/32",
                "192.0.2.4:8080",
                "[::ffff:192.0.2.4]:1",
                "::ffff:192.0.2.4:1",
                "::ffff:c000:204/128",
                " 192.0.2.4 ",
            ],
            &["192.0.2.5"],
            &["192.0.2.0/24", "192.0.2.9/24"],
            &one_64,
            &["2001:db8:0:2::1"],
            &[
                "fe80::1",
                "fe80::2%eth0",
                "[fe80::3%25eth1]:80",
                "fe80::4%eth0.7",
            ],
            &[
                "",
                "unknown",
                "192.0.2",
                "192.0.2.004",
                "192.0.2.4:x",
                "[192.0.2.4",
                "(no address)",
            ],
        ],
    );
}

#[test]
fn network_takes_other_lengths() {
    let v4: [&[&str]; 2] = [
        &["10.0.0.1", "::ffff:10.0.0.9", "10.0.0.0/25"],
        &["10.0.1.1"],
    ];
    let v6: [&[&str]; 2] = [&["2001:db8:1:1::", "2001:db8:1:2::"], &["2001:db8:2::"]];
    assert_groups("network(k, 24)", &v4);
    assert_groups("network(k, 48)", &v6);
    assert_groups("Network( k,/24,/48 )", &[v4, v6].concat());
}

#[test]
fn lower_has_a_bucket_for_each_value_whatever_its_case_and_outer_spaces() {
    assert_groups(
        "lower(k)",
        &[
            &[
                "ann@x.test",
                "Ann@x.test",
                " ANN@X.TEST\t",
                "\u{a0}ann@x.te\u{17f}t",
            ],
            &["an n@x.test"],
            &["ÉVA", "éva"],
            &["eva"],
            &["ΟΔΟΣ", "οδος", "οδοσ"],
            &["straße", "STRASSE", "STRAẞE"],
        ],
    );
    let lower = PerKey::parse("lower(k)", []).unwrap();
    assert_eq!(lower.value_of(b" Ann\xff"), lower.value_of(b"ann\xfe"));
}

#[test]
fn the_default_per_leaves_out_negated_and_template_keys() {
    let terms = [
        "key",
        "path like /u/{id}",
        "role != staff",
        "plan in [a, b]",
    ];
    let set = valid(json!([{"name": "r", "match": terms, "rate": 1}]));
    let names = rule(&set, "r").per().unwrap().iter().map(PerKey::name);
    assert!(names.eq(["key", "plan"]));
}

#[test]
fn a_placeholder_counts_its_own_segment_alone() {
    let with = |per: &str, descriptor: &str| {
        let terms = ["path like /{shop}/users/{id}"];
        let set = valid(json!([{"name": "r", "match": terms, "per": [per], "rate": 1}]));
        bucket(&set, "r", descriptor)
    };
    let ann = with("id", "path=/a/users/ann");
    assert_eq!(ann, with("{id}", "path=/b/users/ann,id=1,path=/other"));
    assert_ne!(ann, with("id", "path=/a/users/Ann"));
    assert_eq!(
        with("lower(id)", "path=/a/users/ann"),
        with("lower({id})", "path=/a/users/Ann")
    );
}

#[test]
fn stored_buckets_keep_their_names() {
    let set = valid(json!([{
        "name": "r", "match": ["path like /{id}"], "per": ["id", "lower(key)", "network(ip)"], "rate": 1,
    }]));
    let found = bucket(&set, "r", "path=/1,key=Ann,ip=2001:db8::1");
    assert_eq!(found, BucketId(0x09a50d99f45872e595a0d47ccd9d0a68));
}

fn with_override(per: &str, term: &str) -> RuleSet {
    valid(json!([
        {"name": "root", "match": ["k", "path like /{shop}/{id}"], "per": [per], "rate": 1},
        {"name": "child", "overrides": "root", "match": [term], "rate": 2},
    ]))
}

#[test]
fn an_override_shares_token_buckets_only_if_it_takes_every_spelling() {
    for (per, term, shares) in [
        ("k", "k != Ann", true),
        ("k", "k in [Ann, 10.0.0.1]", true),
        ("path", "path != /b/1", false),
        ("lower(k)", "k=10.0.0.1", false),
        ("network(k)", "k=10.0.0.1", false),
        ("network(k)", "k in 10.0.0.1", true),
        ("network(k)", "k not in [11.0.0.0/8, 2001:db8::/64]", true),
        ("network(k)", "k in [10.0.0.1, 2001:db8::1]", false),
        ("network(k, 24)", "k in 10.0.0.1", false),
        ("id", "path like /{any}/1", true),
        ("id", "path like /a/1", false),
        ("id", "path=/a/1", false),
        ("lower(id)", "path like /{any}/1", false),
    ] {
        let (set, call) = (with_override(per, term), "k=10.0.0.1,path=/a/1");
        assert_eq!(applying(&set, call), "child");
        let is_shared = bucket(&set, "child", call) == bucket(&set, "root", call);
        assert_eq!(is_shared, shares, "{per}: {term}");
    }
}

#[test]
fn a_callers_term_takes_the_other_spellings_and_no_other_caller() {
    for (per, caller, same, other) in [
        ("lower(k)", "k=A.n*", "k= a.N* ", "k=axn"),
        ("lower(k)", "k=Éva", "k=éVA", "k=eva"),
        (
            "network(k)",
            "k=[2001:db8::1]:80",
            "k=2001:db8::2",
            "k=2001:db8:1::1",
        ),
        ("id", "path=/a/x%2Fy*", "path=/b/x%2fy%2A/", "path=/a/x"),
    ] {
        let (set, call) = (with_override(per, "k"), entries(caller));
        let value = rule(&set, "root").per_values(&call).next().unwrap();
        let term: Term = value.term(&call).unwrap().to_string().parse().unwrap();
        let holds = [caller, same, other].map(|call| term.holds(&entries(call)));
        assert_eq!(holds, [true, true, false], "{term}");
    }
}

#[test]
fn a_root_cannot_drop_a_placeholder_that_its_override_counts_by() {
    let rules = |template: &str| {
        json!([
            {"name": "root", "match": [format!("path like {template}")], "rate": 1},
            {"name": "child", "overrides": "root", "match": ["k"], "per": ["{id}"], "rate": 2},
        ])
    };
    let edited = reload(rules("/u/{user}"), Some(&valid(rules("/u/{id}"))));
    assert!(matches!(
        edited.rejected()[0].error,
        RuleError::BreaksOverride(..)
    ));
    assert_ne!(
        bucket(&edited, "child", "k=1,path=/u/1"),
        bucket(&edited, "child", "k=1,path=/u/2")
    );
}
