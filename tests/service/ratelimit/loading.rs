//! Reading that service's files.

use std::fs;

use super::{Setup, setup, start};
use crate::support::{Rategate, eventually, replace_file};

const LIMIT: &str = "rate_limit: {unit: year, requests_per_unit: 1}";

#[tokio::test]
async fn scalars_keep_their_text_and_anchors_work() {
    let server = start(
        "
- &base {key: k, value: 007, rate_limit: {unit: YeAr, requests_per_unit: 1}, shadow_mode: no}
- {<<: *base, value: True}
- {<<: *base, value: 2024-01-01}
- {<<: *base, value: 1.50}
- {<<: *base, key: blank, value: ~, descriptors: ~, shadow_mode: on}
- {<<: *base, key: empty, value: ''}",
    )
    .await;
    for descriptor in [
        "k=007",
        "k=True",
        "k=2024-01-01",
        "k=1.50",
        "blank=any",
        "empty=any",
    ] {
        assert_eq!(server.limit(descriptor).await, Some(1), "{descriptor}");
    }
    assert_eq!(server.limit("k=7").await, None);
    assert!(server.allows(&["blank=any"]).await && !server.allows(&["k=007"]).await);
}

#[tokio::test]
async fn what_that_service_refuses_or_ignores_is_refused_with_its_line() {
    let with_limit = |fields| format!("{{key: a, rate_limit: {{{fields}}}}}");
    for (node, cause) in [
        ("{value: v}".into(), "empty `key`"),
        ("{key: first}".into(), "duplicate descriptor \"first\""),
        (
            "{key: a, descriptors: [{key: b, value: c}, {key: b_c}]}".into(),
            "duplicate descriptor \"a.b_c\"",
        ),
        (
            "{key: a, value: b, share_threshold: true}".into(),
            "`share_threshold` needs",
        ),
        (
            "{key: a, ratelimit: {}}".into(),
            "did you mean `rate_limit`",
        ),
        (
            "{key: a, unit: day}".into(),
            "belongs directly under `rate_limit`",
        ),
        ("plain".into(), "expected fields"),
        (
            with_limit("unit: fortnight"),
            "invalid `unit` \"fortnight\"",
        ),
        (with_limit("requests_per_unit: 1"), "invalid `unit` \"\""),
        (
            with_limit("unit: day, unlimited: true"),
            "cannot have a `unit`",
        ),
        (
            with_limit("unit: day, requests_per_unit: -1"),
            "0 to 4294967295",
        ),
        (
            with_limit("unit: day, requests_per_unit: 4294967296"),
            "0 to 4294967295",
        ),
        (
            with_limit("unit: day, replaces: [{name: ''}]"),
            "needs a `name`",
        ),
        (
            with_limit("unit: day, name: n, replaces: [{name: n}]"),
            "own name",
        ),
        (
            with_limit("unit: day, shadow_mode: true"),
            "belongs beside `key`",
        ),
    ] {
        let yaml = format!("domain: d\ndescriptors:\n- key: first\n- {node}\n");
        let log = Rategate::builder().rules(&yaml).fails_to_start().await;
        assert!(
            log.contains("rules.yaml:4: ") && log.contains(cause),
            "{node}: {log}"
        );
    }
    let log = Rategate::builder()
        .rules("descriptors: []")
        .fails_to_start()
        .await;
    assert!(log.contains("`domain` must not be empty"), "{log}");
    let deep = format!(
        "domain: d\ndescriptors: {}",
        "[{key: k, descriptors: ".repeat(10_000)
    );
    assert!(
        Rategate::builder()
            .rules(&deep)
            .fails_to_start()
            .await
            .contains("rules.yaml")
    );
}

#[tokio::test]
async fn every_file_loads_whatever_its_name_and_domains_merge_only_on_request() {
    let two_files = async |second_key| {
        let setup = setup(&format!(" [{{key: a, {LIMIT}}}]")).await;
        fs::create_dir(setup.folder().join("below")).unwrap();
        fs::write(
            setup.folder().join("below/more"),
            format!("domain: d\ndescriptors: [{{key: {second_key}, {LIMIT}}}]"),
        )
        .unwrap();
        fs::write(setup.folder().join("bare.txt"), "domain: bare").unwrap();
        setup
    };
    assert!(
        two_files("b")
            .await
            .fails_to_start()
            .await
            .contains("duplicate domain")
    );
    let merging = |setup: Setup| setup.with("MERGE_DOMAIN_CONFIG=true");
    assert!(
        merging(two_files("a").await)
            .fails_to_start()
            .await
            .contains("duplicate descriptor")
    );
    let server = merging(two_files("b").await).start().await;
    assert_eq!(
        [server.limit("a=1").await, server.limit("b=1").await],
        [Some(1); 2]
    );
}

#[tokio::test]
async fn a_bad_domain_keeps_its_last_good_limits_and_stops_no_other() {
    let file = |domain, unit, count| {
        format!(
            "domain: {domain}\ndescriptors: [{{key: k, rate_limit: {{unit: {unit}, requests_per_unit: {count}}}}}]"
        )
    };
    let server = Setup::new(&file("red", "day", 1)).await.start().await;
    replace_file(
        &server.setup.folder().join("config.yaml"),
        file("red", "never", 2),
    );
    replace_file(
        &server.setup.folder().join("blue.yaml"),
        file("blue", "day", 3),
    );
    let listed = async || server.get("DEBUG_PORT", "/rlconfig").await.1;
    eventually("blue loads", async || {
        listed()
            .await
            .contains("blue.k: unit=DAY requests_per_unit=3,")
    })
    .await;
    assert!(
        listed().await.contains(
            "red.k: unit=DAY requests_per_unit=1, shadow_mode: false, quota_mode: false\n"
        )
    );
    let metrics = server.metrics().await;
    assert_eq!(metrics.value("rategate_rules_rejected"), 1.0);
    assert!(metrics.value("ratelimit_service_config_load_error") >= 1.0);

    replace_file(&server.setup.folder().join("blue.yaml"), file("", "day", 4));
    server
        .process
        .wait_for_log("`domain` must not be empty")
        .await;
    let counted = async || server.metrics().await.value("rategate_rules_rejected") == 2.0;
    eventually("it is counted", counted).await;
    assert!(
        listed()
            .await
            .contains("blue.k: unit=DAY requests_per_unit=3,")
    );
}
