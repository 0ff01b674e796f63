//! What one call may cost, as its caller and an operator see it.

use rategate::proto::envoy::rate_limit_response::Code;

use crate::support::{Rategate, request};

async fn assert_denied_and_counted(rules: &str, descriptors: &[&str], bound: &str, rule: &str) {
    let server = Rategate::builder().rules(rules).start().await;
    let response = server
        .grpc
        .envoy(request("default", descriptors))
        .await
        .unwrap();
    assert_eq!(response.overall_code(), Code::OverLimit);
    assert_eq!(response.statuses.len(), descriptors.len());
    for status in &response.statuses {
        assert_eq!(status.code(), Code::OverLimit);
        assert_eq!(status.current_limit.as_ref().unwrap().name, rule);
    }
    let metrics = server.metrics().await;
    assert_eq!(
        metrics.sum("rategate_overload_total", &[("bound", bound)]),
        1.0
    );
    assert!(server.grpc.allows("default", &["key=a"]).await);
}

#[tokio::test]
async fn a_call_with_too_many_charges_is_denied_by_name() {
    let rules = (0..10).map(|n| format!("\n- {{name: r{n}, match: [key], rate: 1}}"));
    let rules = format!("rules:{}", String::from_iter(rules));
    let callers = Vec::from_iter((0..1024).map(|n| format!("key={n}")));
    let callers = Vec::from_iter(callers.iter().map(String::as_str));
    assert_denied_and_counted(&rules, &callers, "charges", "(too-many-charges)").await;
}

#[tokio::test]
async fn a_value_that_is_too_much_for_a_trees_wildcards_is_denied_by_name() {
    let limit = "rate_limit: {unit: hour, requests_per_unit: 1}";
    let nodes = (0..400).map(|n| format!("\n- {{key: key, value: '*<{n}>*end*', {limit}}}"));
    let tree = format!("domain: default\ndescriptors:{}", String::from_iter(nodes));
    let starts = String::from_iter((0..400).map(|n| format!("<{n}>")));
    let value = format!("key={starts}{}", "a".repeat(60_000));
    assert_denied_and_counted(&tree, &[&value], "matching", "(too-much-matching)").await;
}
