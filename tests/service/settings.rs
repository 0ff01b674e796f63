//! Flags and variables.

use std::net::TcpListener;

use tempfile::TempDir;

use crate::support::{Rategate, Redis, rategate, run};

#[tokio::test]
async fn a_bad_setting_stops_the_start_and_is_named() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let taken = taken.local_addr().unwrap().to_string();
    for (flag, value, said) in [
        ("--default-limit", "many", "--default-limit"),
        ("--default-limit", "5/1s,brust=9", "--default-limit"),
        ("--on-empty-key", "ignore", "deny, allow"),
        ("--on-redis-failure", "retry", "local, allow, deny"),
        ("--redis-timeout", "250", "a number and a unit"),
        ("--refresh-interval", "0s", "--refresh-interval"),
        ("--workers", "0", "--workers"),
        ("--grpc-addr", "nowhere", "--grpc-addr"),
        ("--grpc-addr", &taken, &taken),
        ("--metrics-addr", &taken, "--metrics-addr"),
        ("--redis-url", "memcached://127.0.0.1", "--redis-url"),
        ("--database-url", "mysql://127.0.0.1", "--database-url"),
        ("--rules", "/no/such/rules.yaml", "/no/such/rules.yaml"),
        ("--remaining-header", "two words", "--remaining-header"),
        ("--redis-ulr", "x", "--redis-url"),
    ] {
        let log = Rategate::builder()
            .args([flag, value])
            .fails_to_start()
            .await;
        assert!(log.contains(said), "{flag} {value}: {log}");
    }
}

#[tokio::test]
async fn a_redis_that_refuses_us_stops_the_start_and_says_why() {
    let locked = Redis::start_with(&["--requirepass", "right"]).await;
    let url = format!("redis://:wrong@{}", locked.addr());
    let log = Rategate::builder()
        .redis(&locked)
        .args(["--redis-url", &url])
        .fails_to_start()
        .await;
    assert!(log.to_lowercase().contains("password"), "{log}");

    let unscripted = Redis::start().await;
    unscripted.query::<()>(&["ACL", "SETUSER", "default", "-@scripting"]);
    let log = Rategate::builder()
        .redis(&unscripted)
        .fails_to_start()
        .await;
    assert!(log.to_lowercase().contains("script"), "{log}");
}

#[tokio::test]
async fn every_flag_has_its_variable_and_outranks_it() {
    let help = run(rategate(&["serve", "--help"])).await.stdout;
    let flags = help
        .lines()
        .filter_map(|line| line.strip_prefix("      --")?.split(' ').next());
    let flags: Vec<_> = flags.collect();
    assert!(flags.contains(&"redis-url"), "{help}");
    for flag in flags {
        let variable = format!("RATEGATE_{}", flag.to_uppercase().replace('-', "_"));
        assert!(help.contains(&variable), "--{flag} has no {variable}");
    }

    let settings = Rategate::builder().env("RATEGATE_DEFAULT_LIMIT", "3/1s");
    assert_eq!(settings.start().await.grpc.look("a", "b").await.limit, 3);
    let server = settings
        .args(["serve", "--default-limit", "4/1s"])
        .start()
        .await;
    assert_eq!(server.grpc.look("a", "b").await.limit, 4);
}

#[tokio::test]
async fn a_sidecar_can_use_a_unix_socket_also_after_a_crash() {
    let dir = TempDir::new().unwrap();
    let addr = format!("unix:{}", dir.path().join("rategate.sock").display());
    let mut server = Rategate::builder()
        .args(["--grpc-addr", &addr])
        .start()
        .await;
    for _ in 0..2 {
        let output = run(rategate(&["check", "orders", "ann", "--addr", &addr])).await;
        assert_eq!(output.code, 0, "{output:?}");
        server.restart().await;
    }
}

#[tokio::test]
async fn a_misspelt_variable_stops_the_start_but_those_of_kubernetes_do_not() {
    let log = Rategate::builder()
        .env("RATEGATE_REDIS_ULR", "redis://127.0.0.1")
        .fails_to_start()
        .await;
    assert!(log.contains("did you mean RATEGATE_REDIS_URL?"), "{log}");
    let service_link = Rategate::builder().env("RATEGATE_REDIS_PORT", "tcp://10.0.0.1:6379");
    service_link.env("RATEGATE_AUTHOR", "ann").start().await;
}
