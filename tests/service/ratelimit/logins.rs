//! The URLs and logins that that service's Redis client takes.

use std::fs;

use super::{Setup, setup};
use crate::support::{Pki, Redis, eventually, free_port, replace_file, request};

const ONE: &str = " [{key: k, rate_limit: {unit: year, requests_per_unit: 1}}]";

async fn limits(setup: Setup) {
    let server = setup.start().await;
    assert!(server.allows(&["k=a"]).await && !server.allows(&["k=a"]).await);
}

/// Only `ann` and `open` may run scripts.
async fn guarded_redis() -> Redis {
    let redis = Redis::start().await;
    redis.query::<()>(&["ACL", "SETUSER", "ann", "on", ">p@ss,1", "~*", "+@all"]);
    redis.query::<()>(&["ACL", "SETUSER", "open", "on", "nopass", "~*", "+@all"]);
    redis.query::<()>(&["ACL", "SETUSER", "default", "-@scripting"]);
    redis
}

#[tokio::test]
async fn a_url_may_hold_the_login_and_the_database() {
    let redis = guarded_redis().await;
    for (database, variables) in [
        (1, "redis://ann:p%40ss,1@ADDR/1"),
        (2, "redis://ADDR?db=2&username=ann&password=p%40ss,1"),
        (3, "redis://ann@ADDR/3?db=9&password=p%40ss,1"),
        (4, "redis://bob:wrong@ADDR/4 REDIS_AUTH=ann:p@ss,1"),
        (5, "redis://ann:wrong@ADDR/5 REDIS_AUTH=:p@ss,1"),
        (6, "redis://open@ADDR/6"),
        (0, ":PORT REDIS_AUTH=ann:p@ss,1"),
    ] {
        let variables = variables.replace("ADDR", &redis.addr());
        let variables = variables.replace("PORT", &redis.port.to_string());
        limits(setup(ONE).await.with(&format!("REDIS_URL={variables}"))).await;
        let url = format!("{}/{database}", redis.url());
        assert_eq!(Redis::keys_at(&url).len(), 1, "{variables}");
    }
}

#[tokio::test]
async fn nodes_and_sentinels_may_be_urls_too() {
    let nodes = Redis::start_cluster(2, &[]).await;
    let (first, second) = (nodes[0].url(), nodes[1].url());
    let cluster = format!("REDIS_TYPE=cluster REDIS_URL={first},{second},");
    limits(setup(ONE).await.with(&cluster)).await;

    let primary = Redis::start().await;
    let sentinel = primary.start_sentinel().await;
    sentinel.query::<()>(&["ACL", "SETUSER", "default", "resetpass", ">a&b"]);
    let addr = sentinel.addr();
    let sentinels = format!("REDIS_TYPE=sentinel REDIS_URL=main,redis://:a%26b@{addr}");
    limits(setup(ONE).await.with(&sentinels)).await;
    assert_eq!(primary.keys().len(), 1);
}

#[tokio::test]
async fn a_sockets_path_is_not_read_as_a_url() {
    let setup = setup(ONE).await;
    let socket = setup.root.path().join("a#1?%41.sock").display().to_string();
    let redis = Redis::start_with(&["--unixsocket", &socket]).await;
    redis.query::<()>(&["ACL", "SETUSER", "open", "on", "nopass", "~*", "+@all"]);
    redis.query::<()>(&["ACL", "SETUSER", "default", "-@scripting"]);
    let setup = setup.with("REDIS_AUTH=open:");
    limits(setup.with(&format!("REDIS_SOCKET_TYPE=unix REDIS_URL={socket}"))).await;
}

#[tokio::test]
async fn the_login_may_be_in_a_file() {
    let redis = guarded_redis().await;
    let with_file = async |database: u8, user: &str, content: &str| {
        let setup = setup(ONE).await;
        let file = setup.root.path().join("login");
        fs::write(&file, content).unwrap();
        let (file, addr) = (file.display(), redis.addr());
        setup.with(&format!(
            "REDIS_AUTH_FILE={file} REDIS_URL=redis://{user}{addr}/{database}"
        ))
    };
    limits(with_file(1, "", " ann:p@ss,1\n").await).await;
    limits(with_file(2, "ann@", "p@ss,1\n").await).await;
    for (setup, cause) in [
        (with_file(3, "", "\n").await, "is empty"),
        (with_file(3, "", "a").await.with("REDIS_AUTH=a"), "not both"),
        (setup(ONE).await.with("REDIS_AWS_IAM_AUTH=true"), "AWS_IAM"),
    ] {
        let log = setup.fails_to_start().await;
        assert!(log.contains(cause), "{log}");
    }
}

#[tokio::test]
async fn a_password_alone_in_a_file_may_be_rotated() {
    let redis = Redis::start_with(&["--requirepass", "old"]).await;
    let setup = setup(ONE).await;
    let file = setup.root.path().join("login");
    replace_file(&file, "old\n");
    let variables = format!(
        "REDIS_AUTH_FILE={} REDIS_URL={}",
        file.display(),
        redis.addr()
    );
    let server = setup.with(&variables).start().await;

    replace_file(&file, "new\n");
    let as_admin = |password: &str, command: &[&str]| {
        Redis::query_at::<()>(&format!("redis://:{password}@{}", redis.addr()), command).unwrap()
    };
    as_admin("old", &["CONFIG", "SET", "requirepass", "new"]);
    as_admin("new", &["CLIENT", "KILL", "TYPE", "normal"]);
    let answers = async || server.grpc.envoy(request("d", &["k=a"])).await.is_ok();
    eventually("it logs in again", answers).await;
}

#[tokio::test]
async fn tls_trusts_the_system_too_and_the_name_can_be_waived() {
    let (pki, other, port) = (Pki::new(), Pki::new(), free_port());
    let (identity, port) = (pki.issue("redis"), port.to_string());
    let _redis = Redis::start_with(&[
        "--bind",
        "127.0.0.1",
        "127.0.0.2",
        "--tls-port",
        &port,
        "--tls-cert-file",
        &identity.cert,
        "--tls-key-file",
        &identity.key,
        "--tls-auth-clients",
        "no",
    ])
    .await;
    let at = async |host: &str, ca: &str| {
        let variables = format!("REDIS_TLS=true REDIS_TLS_CACERT={ca} REDIS_URL={host}:{port}");
        let prefix = format!("CACHE_KEY_PREFIX={host}");
        setup(ONE).await.with(&variables).with(&prefix)
    };
    let system = format!("SSL_CERT_FILE={}", pki.ca);
    limits(at("127.0.0.1", &other.ca).await.with(&system)).await;

    // The certificate does not have this address.
    let waived = "REDIS_TLS_SKIP_HOSTNAME_VERIFICATION=true";
    limits(at("127.0.0.2", &pki.ca).await.with(waived)).await;
    for refused in [
        at("127.0.0.2", &pki.ca).await,
        at("127.0.0.2", &other.ca).await.with(waived),
    ] {
        let log = refused.fails_to_start().await;
        assert!(log.contains("TLS to Redis fails"), "{log}");
    }
}
