//! Envoy's `ShouldRateLimit`, called directly.

use prost::Message;
use rategate::proto::envoy::rate_limit_descriptor::RateLimitOverride;
use rategate::proto::envoy::rate_limit_response::Code;
use rategate::proto::envoy::{RateLimitRequest, RateLimitResponse, Unit};
use tonic::client::Grpc as RawClient;
use tonic_prost::ProstCodec;

use crate::support::{Rategate, Redis, request, request_costing};

const RULES: &str = "
domain: shop
rules:
  - {name: hourly, match: [user], rate: 10, period: 1h}
  - {name: export, match: [export], rate: 1, period: 10m}
  - {name: tokens, match: [model], rate: 100, period: 1d, overdraft: true}
  - {name: bytes, match: [upload], rate: 1000000000000, period: 1d}
  - {name: address, match: [remote_address], rate: 1, period: 1h}
  - {name: office, match: [remote_address in 10.8.0.0/16], unlimited: true}
";

async fn start(args: &[&str]) -> (Rategate, Redis) {
    let redis = Redis::start().await;
    let settings = Rategate::builder().rules(RULES).redis(&redis).args(args);
    (settings.start().await, redis)
}

/// Each descriptor's code, rule and remaining.
fn outline(response: &RateLimitResponse) -> Vec<(Code, &str, u32)> {
    let statuses = response.statuses.iter().map(|status| {
        let rule = status
            .current_limit
            .as_ref()
            .map_or("", |limit| &limit.name);
        (status.code(), rule, status.limit_remaining)
    });
    statuses.collect()
}

#[tokio::test]
async fn each_descriptor_gets_a_status_in_order_and_a_denial_charges_none() {
    let (server, _redis) = start(&[]).await;
    let call = request("shop", &["user=ann", "colour=red", "export=ann"]);
    let first = server.grpc.envoy(call.clone()).await.unwrap();
    assert_eq!(first.overall_code(), Code::Ok);
    assert_eq!(
        outline(&first),
        [
            (Code::Ok, "hourly", 9),
            (Code::Ok, "", 0),
            (Code::Ok, "export", 0)
        ]
    );
    let limit = first.statuses[0].current_limit.as_ref().unwrap();
    assert_eq!((limit.requests_per_unit, limit.unit()), (10, Unit::Hour));
    assert!(
        first.response_headers_to_add.is_empty(),
        "Envoy writes its own"
    );

    let second = server.grpc.envoy(call).await.unwrap();
    assert_eq!(second.overall_code(), Code::OverLimit);
    assert_eq!(outline(&second)[2], (Code::OverLimit, "export", 0));
    let wait = second.statuses[2].duration_until_reset.unwrap();
    assert!(
        (540..=600).contains(&wait.seconds) && wait.nanos == 0,
        "{wait}"
    );
    let look = server
        .grpc
        .envoy(request_costing("shop", "user=ann", 0))
        .await
        .unwrap();
    assert_eq!(outline(&look), [(Code::Ok, "hourly", 9)]);
}

#[tokio::test]
async fn what_no_rule_matches_is_allowed_without_the_default_limit() {
    let (server, redis) = start(&["--default-limit", "1/1h"]).await;
    for _ in 0..2 {
        assert!(server.grpc.allows("unknown", &["user=ann"]).await);
        assert!(
            server
                .grpc
                .allows("default", &["route=orders,key=ann"])
                .await
        );
    }
    assert_eq!(
        server.metrics().await.value("rategate_unmatched_total"),
        4.0
    );
    assert!(redis.keys().is_empty());
}

#[tokio::test]
async fn a_descriptors_cost_outranks_the_requests_and_a_negative_one_refunds() {
    let (server, _redis) = start(&[]).await;
    let remaining = async |call| outline(&server.grpc.envoy(call).await.unwrap())[0].2;
    let three = |call| RateLimitRequest {
        hits_addend: 3,
        ..call
    };
    assert_eq!(remaining(three(request("shop", &["user=ann"]))).await, 7);
    assert_eq!(
        remaining(three(request_costing("shop", "user=ann", 5))).await,
        2
    );
    assert_eq!(
        remaining(three(request_costing("shop", "user=ann", 0))).await,
        2
    );

    let mut refund = request_costing("shop", "user=ann", 4);
    refund.descriptors[0].is_negative_hits = true;
    assert_eq!(remaining(refund).await, 6);
}

#[tokio::test]
async fn an_overdraft_records_a_cost_that_does_not_fit() {
    let (server, _redis) = start(&[]).await;
    for (cost, code) in [(0, Code::Ok), (250, Code::OverLimit), (0, Code::OverLimit)] {
        let response = server
            .grpc
            .envoy(request_costing("shop", "model=large", cost))
            .await
            .unwrap();
        assert_eq!(response.overall_code(), code, "cost {cost}");
    }
}

#[tokio::test]
async fn numbers_too_large_for_the_protocol_saturate() {
    let (server, _redis) = start(&[]).await;
    let response = server
        .grpc
        .envoy(request("shop", &["upload=a"]))
        .await
        .unwrap();
    assert_eq!(outline(&response), [(Code::Ok, "bytes", u32::MAX)]);
    let limit = response.statuses[0].current_limit.as_ref().unwrap();
    assert_eq!(limit.requests_per_unit, u32::MAX);
}

#[tokio::test]
async fn an_address_range_can_be_exempt() {
    let (server, _redis) = start(&[]).await;
    for (address, allowed) in [
        ("10.8.3.3", true),
        ("10.8.3.3", true),
        ("10.9.0.1", true),
        ("10.9.0.1", false),
    ] {
        let descriptor = format!("remote_address={address}");
        assert_eq!(
            server.grpc.allows("shop", &[&descriptor]).await,
            allowed,
            "{address}"
        );
    }
}

#[tokio::test]
async fn retry_after_is_the_longest_wait_in_either_order() {
    let (server, _redis) = start(&["--envoy-headers", "spring"]).await;
    let (short, long) = ("export=ann", "remote_address=10.9.0.1");
    assert!(server.grpc.allows("shop", &[short, long]).await);
    for descriptors in [[short, long], [long, short]] {
        let response = server
            .grpc
            .envoy(request("shop", &descriptors))
            .await
            .unwrap();
        let headers = response.response_headers_to_add;
        let wait = headers
            .iter()
            .find(|header| header.key == "Retry-After")
            .unwrap();
        assert!(
            (3540..=3600).contains(&wait.value.parse().unwrap()),
            "{wait:?}"
        );
    }
}

#[tokio::test]
async fn a_callers_limit_without_a_unit_leaves_the_rule_in_force() {
    let (server, _redis) = start(&[]).await;
    for (unit, remaining) in [(Unit::Unknown.into(), 9), (99, 8)] {
        let mut call = request("shop", &["user=ann"]);
        call.descriptors[0].limit = Some(RateLimitOverride {
            requests_per_unit: 500,
            unit,
            unit_multiplier: None,
        });
        let response = server.grpc.envoy(call).await.unwrap();
        assert_eq!(outline(&response), [(Code::Ok, "hourly", remaining)]);
    }
}

#[tokio::test]
async fn a_malformed_call_is_told_its_field_and_one_at_the_limits_is_served() {
    let (server, _redis) = start(&[]).await;
    let entries = |count| vec!["user=ann"; count].join(",");
    for (bad, field) in [
        (request("", &["user=ann"]), "`domain`"),
        (request(&"d".repeat(1025), &["user=ann"]), "`domain`"),
        (request("shop", &[]), "`descriptors`"),
        (request("shop", &["user=ann"; 1025]), "`descriptors`"),
        (
            request("shop", &["user=ann", &entries(65)]),
            "`descriptors[1].entries`",
        ),
    ] {
        let status = server.grpc.envoy(bad).await.unwrap_err();
        assert_eq!(status.code(), tonic::Code::InvalidArgument);
        assert!(status.message().contains(field), "{status}");
    }
    let long = |bytes: usize| format!("user={}", "x".repeat(bytes));
    let status = server
        .grpc
        .envoy(request("shop", &[&long(4 << 20)]))
        .await
        .unwrap_err();
    assert!(status.message().contains("4194304"), "{status}");

    assert!(server.grpc.allows("shop", &[&long(4_000_000)]).await);
    assert!(
        server
            .grpc
            .allows("shop", &[entries(64).as_str(); 1024])
            .await
    );
}

#[tokio::test]
async fn bytes_that_are_no_request_get_invalid_argument() {
    /// Its field 1, the domain, is not text.
    #[derive(Message)]
    struct NotARequest {
        #[prost(bytes, tag = "1")]
        domain: Vec<u8>,
    }

    let (server, _redis) = start(&[]).await;
    let mut client = RawClient::new(server.grpc.0.clone());
    client.ready().await.unwrap();
    let path = "/envoy.service.ratelimit.v3.RateLimitService/ShouldRateLimit";
    let call = tonic::Request::new(NotARequest { domain: vec![0xff] });
    let codec = ProstCodec::<_, RateLimitResponse>::default();
    let status = client
        .unary(call, path.parse().unwrap(), codec)
        .await
        .unwrap_err();
    assert!(status.message().contains("domain"), "{status}");
    assert_eq!(status.code(), tonic::Code::InvalidArgument);
    assert!(server.grpc.allows("shop", &["user=ann"]).await);
}
