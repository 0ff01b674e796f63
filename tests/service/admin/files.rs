//! The commands that need no server.

use tempfile::TempDir;

use super::assert_has;
use crate::support::{Output, Rategate, rategate, request, run};

async fn on_file(yaml: &str, args: &[&str]) -> Output {
    let dir = TempDir::new().unwrap();
    std::fs::write(dir.path().join("r.yaml"), yaml).unwrap();
    let mut command = rategate(&[&["rules"], args, &["r.yaml"]].concat());
    command.current_dir(&dir);
    run(command).await
}

#[tokio::test]
async fn validate_exits_1_with_the_file_and_line_of_each_error() {
    for (yaml, said) in [
        (
            "rules:\n- {name: a, match: [k], rte: 1}",
            &["r.yaml:2: ", "`rate`"][..],
        ),
        (
            "rules:\n- {name: a, match: ['k~('], rate: 1}\n- {name: b, match: [k]}",
            &["r.yaml:2: ", "r.yaml:3: "],
        ),
        (
            "domain: d\ndescriptors:\n- key: k\n  rate_limit: {unit: eon}",
            &["r.yaml:3: ", "eon"],
        ),
    ] {
        let output = on_file(yaml, &["validate"]).await;
        assert_eq!(output.code, 1);
        assert_has(&output.stderr, said);
    }
}

#[tokio::test]
async fn validate_warns_of_rules_that_can_never_match_or_never_bind() {
    let base = "rules:\n- {name: base, match: [route=orders, key], rate: 100}\n- {name: odd, ";
    for (fields, warning) in [
        (
            "match: [route=orders, key=acme], rate: 500",
            Some("add `overrides: base`"),
        ),
        (
            "match: [route=orders, key, plan=pro], rate: 9000, period: 1m, algorithm: fixed_window",
            Some("never binds"),
        ),
        ("match: [route=a key], rate: 1", Some("one term")),
        ("match: [k==b], rate: 1", Some("one `=`")),
        ("match: [k=\"c\"], rate: 1", Some("quotes")),
        ("match: ['route:f'], rate: 1", Some("key=value")),
        ("match: [ip=10.0.0.0/8], rate: 1", Some("`in`")),
        (
            "match: [user], per: [usre], rate: 1",
            Some("did you mean \"user\""),
        ),
        (
            "match: [':path=/a b', masked_remote_address=10.0.0.0/24], per: [user], rate: 1",
            None,
        ),
        (
            "match: [address], per: [address/64], rate: 1",
            Some("network(key, 24, 64)"),
        ),
        (
            "match: [k], per: ['key, route'], rate: 1",
            Some("an item of its own"),
        ),
        (
            "match: [k], per: [key route], rate: 1",
            Some("an item of its own"),
        ),
        (
            "match: [k], per: [key+route], rate: 1",
            Some("an item of its own"),
        ),
        (
            "match: [a, b], per: [a/b], rate: 1",
            Some("an item of its own"),
        ),
        ("match: [k], per: [lower(k), network(ip)], rate: 1", None),
        (
            "match: [user], per: [lower(usre)], rate: 1",
            Some("did you mean \"user\""),
        ),
        (
            "match: ['path like /{user}'], per: [usre], rate: 1",
            Some("did you mean \"user\""),
        ),
        (
            "match: [ip], per: [network(ip/24)], rate: 1",
            Some("network(key, 24, 64)"),
        ),
        ("match: [k], per: ['[key]'], rate: 1", Some("bracket")),
        ("match: [k], per: ['*'], rate: 1", Some("no wildcards")),
        (
            "match: [k], per: ['header:user'], rate: 1",
            Some("key alone"),
        ),
        ("match: ['!internal', ip not in 10.0.0.0/8], rate: 1", None),
        ("match: [not plan=free], rate: 1", Some("to negate")),
        ("match: ['!plan=free'], rate: 1", Some("to negate")),
        ("match: ['plan=!free'], rate: 1", Some("to negate")),
        ("match: [k!==b], rate: 1", Some("may always match")),
        ("match: ['plan=[a, b]'], rate: 1", Some("write `in`")),
        ("match: [k, '!k'], rate: 1", Some("never matches")),
        (
            "match: ['k in [a, b]', k=c], rate: 1",
            Some("never matches"),
        ),
        (
            "match: [plan != free], unlimited: true",
            Some("leaves out the entry"),
        ),
        ("match: [plan, plan != free], unlimited: true", None),
        (
            "match: [method=POST,PUT], rate: 1",
            Some("method in [POST, PUT]"),
        ),
        (
            "match: [plan != free,trial], rate: 1",
            Some("plan not in [free, trial]"),
        ),
        ("match: [country=DE,FR], rate: 1", Some("a term of its own")),
        ("match: [path=/a,/b], rate: 1", Some("a term of its own")),
        ("match: [method=POST|PUT], rate: 1", Some("several values")),
        (
            "match: ['method in [POST PUT]'], rate: 1",
            Some("several values"),
        ),
        (
            "match: ['plan in [free trial]'], rate: 1",
            Some("several values"),
        ),
        (
            "match: ['ip in [1.2.3.4, 1.2.3.400]'], rate: 1",
            Some("no address"),
        ),
        (
            "match: ['ip in [1.2.3.4-1.2.3.9]'], rate: 1",
            Some("no address"),
        ),
        (
            "match: [route=a,key,plan != free,customer,METHOD=GET,PATH], rate: 1",
            None,
        ),
        (
            "match: [user=auth0|12, op=GET /a, version=1.2.3.400, ip=1.2.3.4], rate: 1",
            None,
        ),
        (
            "match: ['city in [New York, Rome]', 'ip in [1.2.3.*, ::1]'], rate: 1",
            None,
        ),
        ("match: [k<5], rate: 1", Some("no comparisons")),
        ("match: [k>=5], rate: 1", Some("no comparisons")),
        ("match: [key route=a], rate: 1", Some("an item of its own")),
        ("match: [lower(k)=a], rate: 1", Some("belong in `per`")),
        (
            "match: [k], rate: 1, algorithm: sliding_window",
            Some("`token_bucket`"),
        ),
        (
            "match: [k], rate: 5, cost: 5, algorithm: sliding_window",
            Some("half"),
        ),
        ("match: [k], rate: 2, algorithm: sliding_window", None),
        ("match: [k], rate: 1, algorithm: fixed_window", None),
        (
            "match: [':path', x-user-id, generic_key, envoy.filters/x, notes], rate: 1",
            None,
        ),
        (
            "match: [k], per: [':path', httproute/default/r/rule/0/match/0/*, ns/policy/rule/0], rate: 1",
            None,
        ),
        ("match: [k=a, k=b], rate: 1", Some("never matches")),
        (
            "match: [route=search], overrides: base, rate: 1",
            Some("never matches"),
        ),
        (
            "match: [ip in 10.0.0.0/8, ip in 11.0.0.0/8], rate: 1",
            Some("never matches"),
        ),
        ("match: [k], rate: 1, cost: 2", Some("never passes")),
        (
            "match: [k], rate: 1, expires_at: 2001-01-01T00:00:00Z",
            Some("has expired"),
        ),
        ("match: [key=acme], overrides: base, rate: 500", None),
        ("match: [route=orders], rate: 500", None),
        ("match: [key], rate: 500", None),
        ("match: [route=orders, key], rate: 5000, period: 1d", None),
    ] {
        let yaml = format!("{base}{fields}}}");
        let (output, strict) = (
            on_file(&yaml, &["validate"]).await,
            on_file(&yaml, &["validate", "--strict"]).await,
        );
        assert_eq!(
            (output.code, strict.code),
            (0, warning.is_some().into()),
            "{fields}: {output:?}"
        );
        warning.inspect(|warning| assert_has(&output.stderr, &["r.yaml:3: rule \"odd\"", warning]));
    }
}

#[tokio::test]
async fn validate_takes_files_together_and_no_folder_without_any() {
    let (dir, empty) = (TempDir::new().unwrap(), TempDir::new().unwrap());
    std::fs::write(
        dir.path().join("base.yaml"),
        "rules: [{name: base, match: [key], rate: 1}]",
    )
    .unwrap();
    let yaml = "rules: [{name: more, overrides: base, match: [key=a], rate: 2}]";
    assert_eq!(
        on_file(yaml, &["validate", dir.path().to_str().unwrap()])
            .await
            .code,
        0
    );
    let output = on_file(yaml, &["validate", empty.path().to_str().unwrap()]).await;
    assert!(
        output.code == 1 && output.stderr.contains("holds no rule files"),
        "{output:?}"
    );
}

#[tokio::test]
async fn converted_rules_give_the_same_limits_and_name_what_differs() {
    let limit = |count| format!("rate_limit: {{unit: year, requests_per_unit: {count}}}");
    let tree = format!(
        "domain: d\ndescriptors:
- {{key: user, {}}}
- {{key: user, value: 'bot *', share_threshold: true, {}}}
- {{key: user, value: bot good, {}}}
- {{key: user, value: staff}}
- {{key: user, value: eve, {}}}
- {{key: shop, value: a, descriptors: [{{key: page, quota_mode: true, {}}}]}}",
        limit(1),
        limit(2),
        limit(3),
        limit(0),
        limit(4)
    );
    let converted = on_file(&tree, &["convert"]).await.stdout;
    assert_has(
        &converted,
        &[
            "whatever the order",
            "# r.yaml:4: Where wildcards overlap",
            "# r.yaml:8: `quota_mode` is dropped",
        ],
    );
    let (theirs, ours) = (
        Rategate::builder().rules(&tree),
        Rategate::builder().rules(&converted),
    );
    let (theirs, ours) = tokio::join!(theirs.start(), ours.start());
    let descriptors = [
        "user=ann",
        "user=bot 1",
        "user=bot 2",
        "user=bot good",
        "user=staff",
        "user=eve",
        "shop=a,page=1",
        "shop=b,page=1",
    ];
    for descriptor in descriptors.repeat(5) {
        let outline = async |server: &Rategate| {
            let status = server
                .grpc
                .envoy(request("d", &[descriptor]))
                .await
                .unwrap()
                .statuses
                .remove(0);
            (
                status.code,
                status
                    .current_limit
                    .map(|limit| (limit.requests_per_unit, status.limit_remaining)),
            )
        };
        assert_eq!(
            outline(&ours).await,
            outline(&theirs).await,
            "{descriptor}\n{converted}"
        );
    }
}

#[tokio::test]
async fn there_are_completions_for_each_shell() {
    for shell in ["bash", "zsh", "fish"] {
        assert_has(
            &run(rategate(&["completions", shell])).await.stdout,
            &["rollback", "expires-in"],
        );
    }
}

#[tokio::test]
async fn convert_names_counters_that_merge_and_quotas_from_the_flag() {
    let limit = "rate_limit: {unit: day, requests_per_unit: 2}";
    let tree = format!(
        "domain: d\ndescriptors:
- {{key: p, value: a*, share_threshold: true, {limit}}}
- {{key: p, {limit}}}"
    );
    let converted = on_file(&tree, &["convert", "--quota-mode"]).await.stdout;
    assert_has(
        &converted,
        &[
            "# r.yaml:3: It shares one counter",
            "# r.yaml:4: `quota_mode` is dropped",
        ],
    );
}

#[tokio::test]
async fn validate_can_read_a_folder_as_the_drop_in_does() {
    let dir = TempDir::new().unwrap();
    let validate = async || {
        on_file(
            "domain: a",
            &["validate", "--as-ratelimit", dir.path().to_str().unwrap()],
        )
        .await
    };
    std::fs::write(dir.path().join("b.conf"), "domain: b").unwrap();
    assert_eq!(validate().await.code, 0);
    std::fs::write(dir.path().join("b.conf"), "domian: b").unwrap();
    assert_has(&validate().await.stderr, &["b.conf:1: "]);
}

#[tokio::test]
async fn the_help_for_serving_has_examples() {
    for command in ["serve", "ratelimit"] {
        assert_has(
            &run(rategate(&[command, "--help"])).await.stdout,
            &["Example"],
        );
    }
}
