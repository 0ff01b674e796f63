//! Negations, lists and templates.

use super::*;

fn steps(set: &RuleSet, descriptor: &str) -> usize {
    WorkBudget::steps_of(|budget| set.applying_within(DEFAULT_DOMAIN, &entries(descriptor), budget))
}

fn many(count: usize, terms: impl Fn(usize) -> Value) -> RuleSet {
    let rule = |n| json!({"name": format!("r{n}"), "match": terms(n), "rate": 1});
    valid((0..count).map(rule).collect())
}

#[test]
fn a_negation_holds_where_the_plain_form_does_not() {
    for (plain, negated) in [
        ("k", "!k"),
        ("k=a", "k != a"),
        ("k=a*", "k!=a*"),
        ("k~a+", "k !~ a+"),
        ("k in 10.0.0.0/8", "k not in 10.0.0.0/8"),
        ("k in [a, 10.0.0.0/8]", "k NOT IN [a, 10.0.0.0/8]"),
        ("k like /a/{id}", "k not like /a/{id}"),
    ] {
        let set = many(2, |n| json!([if n == 0 { plain } else { negated }]));
        assert_eq!(applying(&set, "other=a"), "r1", "{negated}");
        assert_eq!(
            applying(&set, "k=z,k=a,k=/a/1,k=10.1.1.1"),
            "r0",
            "{negated}"
        );
        for descriptor in ["k=a", "k=", "k=z", "k=10.1.1.1", "k=/a/1"] {
            assert_eq!(
                applying(&set, descriptor).len(),
                2,
                "{negated} {descriptor}"
            );
        }
    }
}

#[test]
fn a_list_takes_values_wildcards_and_ranges() {
    let term = "k in [a,b c , /x/*, 10.0.0.0/8, 192.0.2.4, 192.0.2.5:80]";
    for inside in [
        "a",
        "b c",
        "/x/1",
        "10.2.3.4",
        "::ffff:192.0.2.4",
        "192.0.2.5:80",
    ] {
        assert!(holds(term, inside), "{inside}");
    }
    for outside in ["A", "b", "", "a,b c", "11.0.0.1", "192.0.2.5:81"] {
        assert!(!holds(term, outside), "{outside}");
    }
}

#[test]
fn no_other_spelling_of_a_path_dodges_a_template() {
    let set = valid(json!([
        {"name": "r", "match": ["path like /users/{id}/orders"], "per": ["id"], "rate": 1},
    ]));
    for path in [
        "/users/42/orders/",
        "//users//42/orders",
        "/users/42/orders?next=/a/b",
        "/users/42/orders#top",
        "/%75sers/4%32/orders",
        "/users;v=1/42;x/orders",
        "/users/./7/../42/orders/x/%2e%2e",
        "/../users/42/orders",
    ] {
        let path = format!("path={path}");
        assert_eq!(applying(&set, &path), "r", "{path}");
        assert_eq!(
            bucket(&set, "r", &path),
            bucket(&set, "r", "path=/users/42/orders")
        );
    }
    for path in [
        "/users//orders",
        "/users/4/2/orders",
        "/v1/users/4/orders",
        "/users/4/orders/1",
        "",
    ] {
        assert_eq!(applying(&set, &format!("path={path}")), "", "{path}");
    }
    assert!(holds("k like /", "/?a") && holds("k like /café/{a}", b"/caf%C3%A9/\xff"));
}

#[test]
fn keys_that_only_look_like_the_newer_terms_keep_their_meaning() {
    for (text, key) in [
        ("a like b=c", "a like b"),
        ("!a=c", "!a"),
        ("a not=c", "a not"),
    ] {
        assert_eq!(text.parse(), Ok(Term::exact(key, "c")));
    }
    assert!(holds("k=a like /b", "a like /b") && holds("k=!a", "!a"));
    assert!(holds("k=/users/{id}", "/users/{id}") && !holds("k=/users/{id}", "/users/1"));
}

#[test]
fn the_work_does_not_grow_with_rules_that_do_not_match() {
    type TermsOfNth = fn(usize) -> Value;
    let cases: [(TermsOfNth, &str, &str); 5] = [
        (
            |n| json!(["key", format!("key != {n}"), "path != /health"]),
            "key=a,path=/health",
            "",
        ),
        (|n| json!([format!("key != {n}"), "!staff"]), "staff=1", ""),
        (
            |n| json!(["user", format!("key in [a{n}, b{n}]")]),
            "user=u,key=b3",
            "r3",
        ),
        (
            |n| json!([format!("route in [all, x{n}]"), format!("key={n}")]),
            "route=all,key=3",
            "r3",
        ),
        (
            |n| json!([format!("path like /{{a}}/s{n}/{{b}}")]),
            "path=/1/s3/2",
            "r3",
        ),
    ];
    for (terms, descriptor, matching) in cases {
        let (few, lots) = (many(10, terms), many(2_000, terms));
        assert_eq!(applying(&lots, descriptor), matching);
        assert_eq!(
            steps(&lots, descriptor),
            steps(&few, descriptor),
            "{descriptor}"
        );
    }
}

#[test]
fn the_work_does_not_grow_with_a_list() {
    for operator in ["in", "not in"] {
        let [short, long] = [2, 800].map(|length| {
            let items = Vec::from_iter((0..length).map(|n| n.to_string())).join(",");
            many(1, |_| json!([format!("key {operator} [{items}]")]))
        });
        for descriptor in ["key=1", "key=other"] {
            assert_eq!(steps(&long, descriptor), steps(&short, descriptor));
        }
    }
}

#[test]
fn negations_that_are_tested_and_long_paths_are_paid_for() {
    let set = many(10_000, |n| json!(["key", format!("key != {n}")]));
    assert_eq!(set.matching(DEFAULT_DOMAIN, &entries("key=7")).len(), 9_999);
    assert!(steps(&set, "key=7") > 50 * 10_000);
    let set = many(1, |_| json!(["path like /a"]));
    assert!(steps(&set, &format!("path={}", "/.".repeat(10_000))) > 100_000);
}

fn overrides(terms: &[&str]) -> RuleSet {
    let child = |(n, term)| json!({"name": format!("o{n}"), "overrides": "root", "match": [term], "rate": 2 + n});
    let root = json!({"name": "root", "match": [], "rate": 1});
    valid(terms.iter().enumerate().map(child).chain([root]).collect())
}

#[test]
fn the_narrower_of_two_overrides_wins() {
    let widest_first = [
        "k",
        "k != z",
        "k like /{a}/{b}",
        "k like /a/{b}",
        "k in [/a/b, c, d]",
        "k in [/a/b, c]",
        "k=/a/b",
    ];
    for last in 0..widest_first.len() {
        let set = overrides(&widest_first[..=last]);
        assert_eq!(applying(&set, "k=/a/b"), format!("o{last}"));
    }
}

#[test]
fn overrides_tie_where_their_terms_overlap() {
    let (never, tie) = (Some("can never take effect"), Some("name sorts first"));
    for (terms, reported) in [
        (["k in [a, b]", "k in [b, c]"], tie),
        (["k in [a, b]", "k in [c, d]"], None),
        (["k in [a, b]", "k in [b, a]"], never),
        (["k != a", "k != b"], tie),
        (["k != a", "!k"], never),
        (["k != a", "k not in [a, b]"], never),
        (["k != a", "k=a"], None),
        (["k like /a/{x}", "k like /{y}/b"], tie),
        (["k like /a/{x}", "k like /b/{x}"], None),
        (["k like /a/{x}", "k like /a/{y}"], never),
    ] {
        let set = overrides(&terms);
        let second = rule(&set, "o1");
        match (set.never_wins(second).or_else(|| set.tie(second)), reported) {
            (Some(warning), Some(text)) => assert!(warning.contains(text), "{terms:?}: {warning}"),
            (warning, text) => assert_eq!(warning.as_deref(), text, "{terms:?}"),
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 50,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn what_a_term_implies_is_true_and_its_text_reads_back(
        texts in prop::collection::vec(any_term(), 20),
        entries in prop::collection::vec(any_entry(), 30),
    ) {
        let terms: Vec<Term> = texts.iter().map(|text| text.parse().unwrap()).collect();
        for a in &terms {
            prop_assert_eq!(&a.to_string().parse::<Term>().unwrap(), a);
            prop_assert!(a.holds(a.example().as_slice()));
            for b in terms.iter().filter(|b| a.implies(b)) {
                prop_assert!(entries.chunks(1).all(|one| !a.holds(one) || b.holds(one)), "{a}, {b}");
            }
        }
    }
}
