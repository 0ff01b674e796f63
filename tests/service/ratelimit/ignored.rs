//! What that service takes and we do not honour, which is never passed over in silence.

use futures_util::future::join_all;

use super::setup;
use crate::support::{eventually, without_settings};

const ONE: &str = " [{key: k, rate_limit: {unit: year, requests_per_unit: 1}}]";

#[tokio::test]
async fn an_ignored_variable_is_named_at_any_log_level() {
    let variables = "STATSD_PORT=9125 XDS_CLIENT_BACKOFF_JITTER=false \
        GRPC_MAX_CONNECTION_AGE_GRACE=0 REDIS_AWS_IAM_REGION=north";
    let quiet = "LOG_LEVEL=error USE_PROMETHEUS=false PROMETHEUS_ADDR=unused USE_STATSD=";
    let server = setup(ONE).await.with(variables).with(quiet).start().await;
    let log = server.process.log();
    for (name, _) in variables.split(' ').filter_map(|pair| pair.split_once('=')) {
        assert!(log.contains(&format!("{name} is ignored")), "{name}: {log}");
    }
    assert!(log.contains("nothing goes to statsd"), "{log}");
}

#[tokio::test]
async fn the_local_cache_is_honoured_by_remembered_denials() {
    let setup = setup(ONE).await.with("LOCAL_CACHE_SIZE_IN_BYTES=1000000");
    let server = setup.start().await;
    eventually("a flood is denied from memory", async || {
        join_all((0..50).map(|_| server.call(&["k=a"]))).await;
        let by = [("by", "remembered_denial")];
        server
            .metrics()
            .await
            .sum("rategate_local_decisions_total", &by)
            > 0.0
    })
    .await;
    assert!(!server.process.log().contains("is ignored"));
}

#[tokio::test]
async fn arguments_that_are_not_ours_are_ignored_with_a_line() {
    for args in [&["-config", "hunter2"][..], &["--port=1"], &["run"]] {
        let setup = setup(ONE).await;
        let mut command = without_settings(&setup.root.path().join("ratelimit"));
        command.args(args).envs(&setup.variables);
        let mut server = setup.spawn_as(command);
        server.wait_until_open().await;
        assert_eq!(server.limit("k=a").await, Some(1));
        let log = server.process.log();
        assert!(
            log.contains("arguments are ignored") && !log.contains("hunter2"),
            "{log}"
        );
    }

    let setup = setup(ONE).await;
    let mut command = without_settings(&setup.root.path().join("ratelimit"));
    command
        .args(["--workers=1", "--wrokers=2"])
        .envs(&setup.variables);
    let exit = setup.spawn_as(command).process.wait_for_exit().await;
    assert_eq!(exit.code(), Some(2));
}
