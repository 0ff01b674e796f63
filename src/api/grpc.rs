//! The gRPC port's services: both decision APIs, health and reflection.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use hyper::body::Incoming;
use tonic::codegen::{BoxFuture, Service, http};
use tonic::server::NamedService;
use tonic::service::Routes;
use tonic::{Request, Response, Status};
use tonic_health::pb::health_server::HealthServer;
use tonic_health::server::{HealthReporter, HealthService};

use super::{Api, Budget, MAX_MESSAGE_BYTES};
use crate::proto::envoy::rate_limit_service_server::{RateLimitService, RateLimitServiceServer};
use crate::proto::envoy::{RateLimitRequest, RateLimitResponse};
use crate::proto::v1::rate_limiter_server::{RateLimiter, RateLimiterServer};
use crate::proto::v1::{ShouldRateLimitRequest, ShouldRateLimitResponse};

const ENVOY: &str = <RateLimitServiceServer<Api>>::NAME;
const BACKEND: &str = <RateLimiterServer<Api>>::NAME;

/// The names that gRPC health answers for. The empty one is the whole server.
pub const HEALTH_NAMES: [&str; 4] = ["", ENVOY, BACKEND, "ratelimit"];

#[derive(Clone)]
pub struct Grpc {
    envoy: RateLimitServiceServer<Api>,
    backend: RateLimiterServer<Api>,
    others: Routes,
    budget: Budget,
}

impl Grpc {
    pub fn new(api: Arc<Api>, health: HealthReporter) -> Self {
        let reflection = || {
            tonic_reflection::server::Builder::configure()
                .register_encoded_file_descriptor_set(crate::proto::DESCRIPTORS)
                .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
        };
        let valid = "the descriptors are built with the program";
        let health = HealthServer::new(HealthService::from_health_reporter(health));
        Self {
            budget: api.budget.clone(),
            envoy: RateLimitServiceServer::from_arc(api.clone())
                .max_decoding_message_size(MAX_MESSAGE_BYTES),
            backend: RateLimiterServer::from_arc(api).max_decoding_message_size(MAX_MESSAGE_BYTES),
            others: Routes::new(health)
                .add_service(reflection().build_v1().expect(valid))
                .add_service(reflection().build_v1alpha().expect(valid)),
        }
    }
}

impl hyper::service::Service<http::Request<Incoming>> for Grpc {
    type Response = http::Response<tonic::body::Body>;
    type Error = Infallible;
    type Future = BoxFuture<Self::Response, Infallible>;

    /// Decisions go straight to their service, past the general router.
    fn call(&self, request: http::Request<Incoming>) -> Self::Future {
        let path = request.uri().path().get(1..).unwrap_or_default();
        let meter = |body| self.budget.meter(body);
        if path.starts_with(ENVOY) {
            self.envoy.clone().call(request.map(meter))
        } else if path.starts_with(BACKEND) {
            self.backend.clone().call(request.map(meter))
        } else {
            Box::pin(self.others.clone().call(request))
        }
    }
}

#[tonic::async_trait]
impl RateLimitService for Api {
    async fn should_rate_limit(
        &self,
        request: Request<RateLimitRequest>,
    ) -> Result<Response<RateLimitResponse>, Status> {
        let operation = "envoy.service.ratelimit.v3.RateLimitService/ShouldRateLimit";
        let envelope = self.envelope(operation, request.metadata().as_ref());
        let response = self.answer_envoy(request.into_inner(), envelope).await;
        response.map(Response::new)
    }
}

#[tonic::async_trait]
impl RateLimiter for Api {
    async fn should_rate_limit(
        &self,
        request: Request<ShouldRateLimitRequest>,
    ) -> Result<Response<ShouldRateLimitResponse>, Status> {
        let operation = "rategate.v1.RateLimiter/ShouldRateLimit";
        let envelope = self.envelope(operation, request.metadata().as_ref());
        let response = self.answer_backend(request.into_inner(), envelope).await;
        response.map(Response::new)
    }
}

/// tonic keeps its own reading of `grpc-timeout` private.
pub(super) fn timeout(headers: &http::HeaderMap) -> Option<Duration> {
    let text = headers.get("grpc-timeout")?.to_str().ok()?;
    let (count, unit) = text.split_at_checked(text.len().checked_sub(1)?)?;
    let count = u64::from(count.parse::<u32>().ok()?);
    Some(match unit {
        "H" => Duration::from_secs(count * 3_600),
        "M" => Duration::from_secs(count * 60),
        "S" => Duration::from_secs(count),
        "m" => Duration::from_millis(count),
        "u" => Duration::from_micros(count),
        "n" => Duration::from_nanos(count),
        _ => return None,
    })
}
