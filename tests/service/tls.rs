//! TLS on the decision ports.

use std::fs;

use crate::support::{Identity, Pki, Rategate, eventually, http, rategate, run};

async fn check(server: &Rategate, ca: &str, client: Option<&Identity>) -> i32 {
    let mut command = rategate(&[
        "check",
        "orders",
        "ann",
        "--addr",
        &server.grpc_addr,
        "--tls-ca",
        ca,
    ]);
    command.args(
        client
            .iter()
            .flat_map(|client| ["--tls-cert", &client.cert, "--tls-key", &client.key]),
    );
    run(command).await.code
}

#[tokio::test]
async fn mutual_tls_admits_only_the_named_clients_of_its_ca() {
    let (pki, stranger) = (Pki::new(), Pki::new());
    let (identity, envoy) = (pki.issue("rategate"), pki.issue("envoy"));
    let settings =
        Rategate::builder().args(["--tls-cert", &identity.cert, "--tls-key", &identity.key]);
    let server = settings
        .args(["--tls-client-ca", &pki.ca, "--tls-client-name", "envoy"])
        .start()
        .await;
    assert_eq!(check(&server, &pki.ca, Some(&envoy)).await, 0);
    for client in [
        None,
        Some(&pki.issue("other")),
        Some(&stranger.issue("envoy")),
    ] {
        assert_eq!(check(&server, &pki.ca, client).await, 2);
    }
    assert!(
        server
            .grpc
            .send(crate::support::call("orders", "ann"))
            .await
            .is_err()
    );

    let ca = || [reqwest::Certificate::from_pem(&fs::read(&pki.ca).unwrap()).unwrap()];
    let post = async |client: reqwest::ClientBuilder| {
        let request = client
            .tls_certs_only(ca())
            .build()
            .unwrap()
            .post(format!("https://{}/v1/check", server.http_addr));
        request
            .body(r#"{"route": "orders", "key": "ann"}"#)
            .send()
            .await
    };
    let pem = [&envoy.cert, &envoy.key]
        .map(|path| fs::read(path).unwrap())
        .concat();
    assert_eq!(
        post(http().identity(reqwest::Identity::from_pem(&pem).unwrap()))
            .await
            .unwrap()
            .status(),
        200
    );
    assert!(post(http()).await.is_err());
}

#[tokio::test]
async fn a_renewed_certificate_is_taken_up_and_a_broken_one_is_not() {
    let (old, new) = (Pki::new(), Pki::new());
    let (served, renewed) = (old.issue("rategate"), new.issue("rategate"));
    let server = Rategate::builder()
        .args(["--tls-cert", &served.cert, "--tls-key", &served.key])
        .start()
        .await;
    fs::copy(&renewed.cert, &served.cert).unwrap();
    server
        .process
        .wait_for_log("the previous certificate stays in use")
        .await;
    assert_eq!(check(&server, &old.ca, None).await, 0);
    fs::copy(&renewed.key, &served.key).unwrap();
    eventually("the new one serves", async || {
        check(&server, &new.ca, None).await == 0
    })
    .await;
    assert!(!server.process.log().contains("PRIVATE"));
}
