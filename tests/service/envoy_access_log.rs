//! The rules that deny, in the access log of real Envoy, set up as `docs/envoy.md` says.

use crate::manual::{page, yaml_blocks};
use crate::support::{Envoy, Rategate, free_port, get, request, start_app};

const RULES: &str = "
domain: edge
rules:
  - {name: pages, match: [method], rate: 2, period: 1d}
  - {name: stricter, match: [method], rate: 1, period: 1d, mode: shadow}";

#[tokio::test]
async fn the_access_log_names_the_rule_that_denied_and_the_one_that_would_have() {
    let server = Rategate::builder().rules(RULES).start().await;
    let (port, app, manual) = (free_port(), start_app().await, page("envoy.md"));
    let access_log = yaml_blocks(&manual).find(|block| block.contains("access_log:"));
    let access_log = access_log.unwrap().trim().replace('\n', "\n          ");
    let edits: [(&str, &str); _] = [
        (
            "port_value: 8081",
            &format!("port_value: {}", server.grpc_port()),
        ),
        ("port_value: 8000", &format!("port_value: {app}")),
        (
            r#""::", ipv4_compat: true, port_value: 10000"#,
            &format!("127.0.0.1, port_value: {port}"),
        ),
        ("timeout: 0.02s", "timeout: 20s"),
        ("access_log:", &access_log),
    ];
    let envoy = Envoy::start_edited("deploy/envoy/envoy.yaml", &edits).await;
    for path in ["first", "second", "third"] {
        get(&format!("http://127.0.0.1:{port}/{path}"))
            .await
            .unwrap();
    }
    for line in [
        "GET /first 200 rule=- shadow_rule=-\n",
        "GET /second 200 rule=- shadow_rule=stricter\n",
        "GET /third 429 rule=pages shadow_rule=stricter\n",
    ] {
        envoy.process.wait_for_log(line).await;
    }
}

#[tokio::test]
async fn a_plain_pass_has_no_metadata_and_in_shadow_mode_no_rule_denies() {
    let settings = Rategate::builder().rules(RULES);
    let server = settings.args(["--envoy-shadow-mode"]).start().await;
    for named in [None, Some("stricter"), Some("pages")] {
        let answer = server.grpc.envoy(request("edge", &["method=GET"])).await;
        let fields = answer.unwrap().dynamic_metadata.map(|all| all.fields);
        let expected = named.map(|rule| [("shadow_rule".into(), rule.to_owned().into())].into());
        assert_eq!(fields, expected);
    }
}
