//! `rategate check`.

use serde_json::Value;

use crate::support::{Output, Rategate, free_port, rategate, run};

const RULES: &str = "
rules:
  - {name: orders, match: [route=orders, key], rate: 2, period: 1h}
  - {name: pro, overrides: orders, match: [plan=pro], rate: 50}
";

async fn check(addr: &str, args: &[&str]) -> Output {
    run(rategate(&[&["check", "--addr", addr], args].concat())).await
}

#[tokio::test]
async fn it_exits_0_when_allowed_and_1_when_denied() {
    let server = Rategate::builder().rules(RULES).start().await;
    for (code, words) in [
        (0, "allowed: 1 of 2"),
        (0, "allowed: 0 of 2"),
        (1, "retry in"),
    ] {
        let output = check(&server.grpc_addr, &["orders", "ann"]).await;
        assert_eq!((output.code, output.stderr.as_str()), (code, ""));
        assert!(output.stdout.contains(words), "{output:?}");
    }
}

#[tokio::test]
async fn it_passes_on_cost_and_attributes_and_can_print_json() {
    let server = Rategate::builder().rules(RULES).start().await;
    let args = [
        "orders", "ann", "--attr", "plan=pro", "--cost", "30", "--json",
    ];
    for (code, reason) in [(0, "within_limit"), (1, "over_limit")] {
        let output = check(&server.grpc_addr, &args).await;
        let answer: Value = serde_json::from_str(&output.stdout).unwrap();
        assert_eq!(output.code, code);
        assert_eq!(answer["allowed"], code == 0);
        assert_eq!(answer["reason"], reason);
        assert_eq!(answer["rule"], "pro");
        assert_eq!(answer["remaining"], 20);
        assert_eq!(answer["retry_after"].is_number(), code == 1);
    }
}

#[tokio::test]
async fn it_exits_2_and_gives_the_cause_on_an_error() {
    let server = Rategate::builder().start().await;
    let nobody = format!("127.0.0.1:{}", free_port());
    for (addr, args, cause) in [
        (&nobody, &["orders", "ann"][..], nobody.as_str()),
        (&server.grpc_addr, &["", "ann"], "`route`"),
        (&server.grpc_addr, &["orders"], "<KEY>"),
        (&server.grpc_addr, &["route=a", "key=b"], "as they are"),
        (
            &server.http_addr,
            &["orders", "ann"],
            "not rategate's gRPC port",
        ),
        (
            &server.grpc_addr,
            &["orders", "ann", "--attr", "pro"],
            "KEY=VALUE",
        ),
    ] {
        let output = check(addr, args).await;
        assert_eq!((output.code, output.stdout.as_str()), (2, ""));
        assert!(output.stderr.contains(cause), "{output:?}");
    }
}
