//! A client of both gRPC APIs, and short ways to write their requests.

use rategate::proto::envoy::rate_limit_descriptor::Entry;
use rategate::proto::envoy::rate_limit_response::Code;
use rategate::proto::envoy::rate_limit_service_client::RateLimitServiceClient;
use rategate::proto::envoy::{RateLimitDescriptor, RateLimitRequest, RateLimitResponse};
use rategate::proto::v1::rate_limiter_client::RateLimiterClient;
use rategate::proto::v1::{ShouldRateLimitRequest, ShouldRateLimitResponse};
use tonic::transport::{Channel, Endpoint};
use tonic::{IntoRequest, Response, Status};

use super::{PATIENCE, eventually};

/// Clones share one connection.
#[derive(Clone)]
pub struct Grpc(pub Channel);

impl Grpc {
    /// Connects to `HOST:PORT` on first use, and again whenever the connection is lost.
    pub fn new(addr: &str) -> Self {
        let endpoint = Endpoint::from_shared(format!("http://{addr}")).unwrap();
        Self(endpoint.timeout(PATIENCE).connect_lazy())
    }

    /// A plain route/key call, which must be answered.
    pub async fn check(&self, route: &str, key: &str) -> ShouldRateLimitResponse {
        self.send(call(route, key)).await.unwrap()
    }

    /// A route/key call that charges nothing.
    pub async fn look(&self, route: &str, key: &str) -> ShouldRateLimitResponse {
        self.charge(route, key, 0).await
    }

    pub async fn charge(&self, route: &str, key: &str, cost: u64) -> ShouldRateLimitResponse {
        let cost = Some(cost);
        self.send(ShouldRateLimitRequest {
            cost,
            ..call(route, key)
        })
        .await
        .unwrap()
    }

    /// How many of `tries` plain calls, one after another, are allowed.
    pub async fn admitted(&self, route: &str, key: &str, tries: usize) -> usize {
        let mut admitted = 0;
        for _ in 0..tries {
            admitted += usize::from(self.check(route, key).await.allowed);
        }
        admitted
    }

    /// Polls until the tightest rule for `route` has the name `rule` and the capacity `limit`.
    pub async fn wait_for_rule(&self, route: &str, rule: &str, limit: u64) {
        eventually(
            &format!("{route} is under {rule}, of {limit}"),
            async || {
                let answer = self.look(route, "nobody").await;
                answer.rule == rule && answer.limit == limit
            },
        )
        .await;
    }

    /// Any route/key call. A `tonic::Request` can carry a deadline.
    pub async fn send(
        &self,
        call: impl IntoRequest<ShouldRateLimitRequest>,
    ) -> Result<ShouldRateLimitResponse, Status> {
        let mut client = RateLimiterClient::new(self.0.clone());
        let response = client.should_rate_limit(call).await;
        response.map(Response::into_inner)
    }

    /// Any call of Envoy's API.
    pub async fn envoy(
        &self,
        request: impl IntoRequest<RateLimitRequest>,
    ) -> Result<RateLimitResponse, Status> {
        let mut client = RateLimitServiceClient::new(self.0.clone());
        let response = client.should_rate_limit(request).await;
        response.map(Response::into_inner)
    }

    /// Whether Envoy's API allows [`request`]`(domain, descriptors)`.
    pub async fn allows(&self, domain: &str, descriptors: &[&str]) -> bool {
        let response = self.envoy(request(domain, descriptors)).await.unwrap();
        assert_ne!(response.overall_code(), Code::Unknown);
        response.overall_code() == Code::Ok
    }
}

/// A route/key call to build on: `ShouldRateLimitRequest { cost: Some(5), ..call("a", "b") }`.
pub fn call(route: &str, key: &str) -> ShouldRateLimitRequest {
    ShouldRateLimitRequest {
        route: route.into(),
        key: key.into(),
        ..Default::default()
    }
}

/// An Envoy request: `request("shop", &["route=orders,user=ann", "route=orders"])`.
pub fn request(domain: &str, descriptors: &[&str]) -> RateLimitRequest {
    RateLimitRequest {
        domain: domain.into(),
        descriptors: descriptors.iter().copied().map(descriptor).collect(),
        ..Default::default()
    }
}

/// An Envoy request whose one descriptor states its cost.
pub fn request_costing(domain: &str, descriptor: &str, cost: u64) -> RateLimitRequest {
    let mut request = request(domain, &[descriptor]);
    request.descriptors[0].hits_addend = Some(cost);
    request
}

/// A descriptor from `key=value,key=value`.
pub fn descriptor(entries: &str) -> RateLimitDescriptor {
    let entries = entries.split(',').map(|entry| {
        let (key, value) = entry.split_once('=').expect("an entry is key=value");
        Entry {
            key: key.into(),
            value: value.into(),
        }
    });
    RateLimitDescriptor {
        entries: entries.collect(),
        ..Default::default()
    }
}
