//! Invalid rules, and the last good versions that serve in their place.

use super::*;

#[test]
fn a_bad_rule_is_rejected_with_its_cause() {
    for (edit, cause) in [
        (json!({"name": "a\"b"}), "`name` must be"),
        (json!({"domain": ""}), "`domain` must be"),
        (json!({"rate": null}), "`rate` is required"),
        (
            json!({"rate": 1_000_000_000_001_u64}),
            "`rate` may be 10^12",
        ),
        (json!({"unlimited": true}), "cannot have `rate`"),
        (json!({"burst": 11, "period": "1y"}), "ten years"),
        (
            json!({"burst": 5, "algorithm": "fixed_window"}),
            "only to the token_bucket",
        ),
        (json!({"match": ["=x"]}), "no key"),
        (json!({"match": ["route orders"]}), "write `key`"),
        (json!({"match": ["!"]}), "no key"),
        (
            json!({"match": ["k like users"]}),
            "`key like /path/{name}`",
        ),
        (json!({"match": ["k in [a", "b]"]}), "put quotes around"),
        (json!({"match": ["k not in []"]}), "no empty item"),
        (json!({"match": ["k in ['a', 'b']"]}), "no quotes"),
        (
            json!({"match": ["k in [a, 10.0.0.0/33]"]}),
            "no address range",
        ),
        (json!({"match": ["k in 10.0.0.1:80"]}), "address range"),
        (json!({"match": ["k like /u/:id"]}), "one {name}"),
        (json!({"match": ["k like /u/*"]}), "one {name}"),
        (json!({"match": ["k like /u/{id}.json"]}), "one {name}"),
        (json!({"match": ["k like /u?page=1"]}), "one {name}"),
        (json!({"match": ["k like /{id}/{id}"]}), "{id} twice"),
        (json!({"per": ["upper(k)"]}), "no function \"upper\""),
        (json!({"per": ["lower()"]}), "takes entry keys"),
        (json!({"per": ["lower(a, b)"]}), "one key"),
        (json!({"per": ["lower(network(k))"]}), "takes entry keys"),
        (json!({"per": ["network(k", "24)"]}), "put quotes around"),
        (json!({"per": ["network(k, 64, 24)"]}), "prefix lengths"),
        (json!({"per": ["network(k, 129)"]}), "prefix lengths"),
        (json!({"per": ["{id}"]}), "no `like` term"),
        (
            json!({"match": ["k not like /{id}"], "per": ["{id}"]}),
            "no `like` term",
        ),
        (json!({"match": ["k in 10.0.0.0/33"]}), "address range"),
        (json!({"match": ["k~(a"]}), "unclosed group"),
        (
            json!({"match": ["k~((a{99}){99}){99}"]}),
            "repeats too much",
        ),
        (json!({"per": ["k=v"]}), "takes entry keys"),
        (
            json!({"overrides": "nothing"}),
            "no valid rule of that name",
        ),
        (json!({"overrides": "r"}), "circle"),
        (json!({"rate": null, "cost": 5}), "`rate` is required"),
        (
            json!({"overrides": "good", "rate": null, "cost": 5, "period": "1m"}),
            "cannot have `period`",
        ),
    ] {
        let mut rule = json!({"name": "r", "match": ["k"], "rate": 1});
        rule.as_object_mut()
            .unwrap()
            .extend(edit.as_object().unwrap().clone());
        let set = reload(
            json!([rule, {"name": "good", "match": ["k"], "rate": 1}]),
            None,
        );
        let message = set.rejected()[0].to_string();
        assert!(message.contains(cause), "{message}");
        assert_eq!(applying(&set, "k=1"), "good");
    }
}

#[test]
fn the_last_good_version_serves_while_other_edits_apply() {
    let child = json!({"name": "child", "overrides": "root", "match": ["k=c"], "rate": 2});
    let mut set = valid(json!([{"name": "root", "match": ["k"], "rate": 1}, child]));
    for broken in [
        json!({"name": "root", "match": ["k~("], "rate": 1}),
        json!({"name": "root", "match": ["j"], "rate": 1, "overrides": "nothing"}),
    ] {
        let added = json!({"name": "added", "match": ["k"], "rate": 1});
        set = reload(json!([child, broken, added]), Some(&set));
        assert_eq!(set.rejected().len(), 1, "{:?}", set.rejected());
        assert_eq!(applying(&set, "k=x"), "added root");
        assert_eq!(applying(&set, "k=c"), "added child");
    }
}

#[test]
fn a_root_that_would_break_its_override_keeps_its_last_good_version() {
    let burst =
        json!({"name": "vip", "overrides": "root", "match": ["k=v"], "rate": 1, "burst": 2});
    let window = json!({"name": "root", "match": ["k"], "rate": 9, "algorithm": "fixed_window"});
    let mut set = valid(json!([{"name": "root", "match": ["k"], "rate": 1}, burst]));
    for _ in 0..2 {
        set = reload(json!([window, burst]), Some(&set));
        let [rejection] = set.rejected() else {
            panic!("{:?}", set.rejected())
        };
        let message = rejection.to_string();
        assert!(
            message.contains(r#"rule "root": it would make its override "vip" invalid: `burst`"#),
            "{message}"
        );
        assert_eq!(applying(&set, "k=v"), "vip");
        assert_eq!(rule(&set, "root").definition().unwrap().spec.rate, Some(1));
    }

    let mended = reload(json!([window]), Some(&set));
    assert_eq!(
        rule(&mended, "root").definition().unwrap().spec.rate,
        Some(9)
    );
    let deleted = reload(json!([burst]), Some(&set));
    assert_eq!((deleted.active().len(), deleted.rejected().len()), (0, 1));
}

#[test]
fn of_two_rules_with_one_name_the_one_that_was_serving_stays() {
    let serving = definitions(json!([{"name": "r", "match": ["k"], "rate": 1}]));
    let mut newcomer = Definition::clone(&serving[0]);
    let path = std::path::Path::new("new.yaml").into();
    newcomer.origin = Origin::File { path, line: 3 };
    let before = RuleSet::new(&serving, None, Timestamp::UNIX_EPOCH);
    let both = [newcomer.into(), serving[0].clone()];
    let after = RuleSet::new(&both, Some(&before), Timestamp::UNIX_EPOCH);
    assert_eq!(after.accepted(), serving);
    let message = "new.yaml:3: rule \"r\": its name is already used at Postgres";
    assert_eq!(after.rejected()[0].to_string(), message);
}
