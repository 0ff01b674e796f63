//! The gRPC port's services: both decision APIs, health and reflection.

mod decoder;
mod framing;

use std::convert::Infallible;
use std::sync::Arc;

use hyper::body::Incoming;
use prost::Message;
use tonic::Status;
use tonic::body::Body;
use tonic::codegen::{BoxFuture, Service, http};
use tonic::service::Routes;
use tonic_health::pb::health_server::HealthServer;
use tonic_health::server::{HealthReporter, HealthService};

use self::decoder::Request;
use self::framing::Encoding;
use super::body::{SMALL_MESSAGE_BYTES, read_ahead};
use super::service::{Api, Envelope};
use crate::net::{Handler, Share};
use crate::proto::envoy::rate_limit_service_server::SERVICE_NAME as ENVOY;
use crate::proto::v1::rate_limiter_server::SERVICE_NAME as BACKEND;

const ENVOY_METHOD: &str = "envoy.service.ratelimit.v3.RateLimitService/ShouldRateLimit";
const BACKEND_METHOD: &str = "rategate.v1.RateLimiter/ShouldRateLimit";
const SETTLE_METHOD: &str = "rategate.v1.RateLimiter/Settle";
const USAGE_METHOD: &str = "rategate.v1.RateLimiter/GetUsage";
/// What a call to health or reflection takes up: tonic's buffers, and the one that its headers are in.
const OTHER_CALL_BYTES: usize = 48 * 1024;

/// The names that gRPC health answers for. The empty one is the whole server.
pub const HEALTH_NAMES: [&str; 4] = ["", ENVOY, BACKEND, "ratelimit"];

type Reply = BoxFuture<http::Response<Body>, Infallible>;

#[derive(Clone)]
pub struct Grpc {
    api: Arc<Api>,
    others: Routes,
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
        let (v1, v1alpha) = (reflection().build_v1(), reflection().build_v1alpha());
        let others = Routes::new(health.max_decoding_message_size(SMALL_MESSAGE_BYTES))
            .add_service(
                v1.expect(valid)
                    .max_decoding_message_size(SMALL_MESSAGE_BYTES),
            )
            .add_service(
                v1alpha
                    .expect(valid)
                    .max_decoding_message_size(SMALL_MESSAGE_BYTES),
            );
        Self { api, others }
    }

    /// One message in and one out. tonic's generated server would do the same,
    /// but in two nested futures that keep the request's headers while the call waits for Redis.
    fn unary<In, Out, Answer>(
        &self,
        method: &'static str,
        request: http::Request<Incoming>,
        share: Share,
        answer: impl FnOnce(Arc<Api>, In, Envelope) -> Answer + Send + 'static,
    ) -> Reply
    where
        In: Request,
        Out: Message,
        Answer: Future<Output = Result<Out, Status>> + Send,
    {
        let api = self.api.clone();
        let mut envelope = api.envelope(method, &request, share);
        let encoding = Encoding::of(request.headers());
        let body = request.into_body();
        Box::pin(async move {
            let answered = match framing::read(body, encoding, &mut envelope.share).await {
                Ok(message) => answer(api, message, envelope),
                Err(status) => return Ok(api.refuse(status).into_http()),
            };
            Ok(answered
                .await
                .map_or_else(Status::into_http, |message| framing::write(&message)))
        })
    }
}

impl Handler for Grpc {
    type Reply = Reply;
    type Body = Body;

    fn handle(&self, request: http::Request<Incoming>, share: &mut Share) -> Reply {
        let for_message = share.sibling();
        match request.uri().path().strip_prefix('/') {
            Some(ENVOY_METHOD) => self.unary(ENVOY_METHOD, request, for_message, Api::answer_envoy),
            Some(BACKEND_METHOD) => {
                self.unary(BACKEND_METHOD, request, for_message, Api::answer_backend)
            }
            Some(SETTLE_METHOD) => {
                self.unary(SETTLE_METHOD, request, for_message, Api::answer_settle)
            }
            Some(USAGE_METHOD) => self.unary(USAGE_METHOD, request, for_message, Api::answer_usage),
            _ => match share.grow(OTHER_CALL_BYTES) {
                Ok(()) => {
                    let request = request.map(|body| read_ahead(body, for_message));
                    Box::pin(self.others.clone().call(request))
                }
                Err(error) => Box::pin(std::future::ready(Ok(Status::from(error).into_http()))),
            },
        }
    }
}
