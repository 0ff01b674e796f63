//! The gRPC port's services: both decision APIs, health and reflection.

mod decoder;
mod framing;

use std::convert::Infallible;
use std::sync::Arc;

use futures_util::stream;
use hyper::body::Incoming;
use prost::Message;
use tonic::body::Body;
use tonic::codec::EncodeBody;
use tonic::codegen::{BoxFuture, Service, http};
use tonic::metadata::GRPC_CONTENT_TYPE;
use tonic::service::Routes;
use tonic::{Status, Streaming};
use tonic_health::pb::health_server::HealthServer;
use tonic_health::server::{HealthReporter, HealthService};
use tonic_prost::ProstEncoder;

use self::decoder::{Decoder, Request, buffers, not_one_message};
use self::framing::Encoding;
use super::body::{MAX_MESSAGE_BYTES, Metered, SMALL_MESSAGE_BYTES};
use super::service::{Api, Envelope};
use crate::proto::envoy::rate_limit_service_server::SERVICE_NAME as ENVOY;
use crate::proto::v1::rate_limiter_server::SERVICE_NAME as BACKEND;

const ENVOY_METHOD: &str = "envoy.service.ratelimit.v3.RateLimitService/ShouldRateLimit";
const BACKEND_METHOD: &str = "rategate.v1.RateLimiter/ShouldRateLimit";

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

    /// One message in and one out, with tonic's framing. Its generated server would do the same,
    /// but in two nested futures that keep the request's headers while the call waits for Redis.
    fn unary<In, Out, Answer>(
        &self,
        method: &'static str,
        request: http::Request<Incoming>,
        answer: impl FnOnce(Arc<Api>, In, Envelope) -> Answer + Send + 'static,
    ) -> Reply
    where
        In: Request,
        Out: Message + Default + 'static,
        Answer: Future<Output = Result<Out, Status>> + Send,
    {
        let api = self.api.clone();
        let envelope = api.envelope(method, request.headers());
        let encoding = Encoding::of(request.headers());
        let body = api.budget.meter(request.into_body());
        Box::pin(async move {
            let answered = match read::<In>(body, encoding).await {
                Ok(message) => answer(api, message, envelope),
                Err(status) => return Ok(api.refuse(status).into_http()),
            };
            Ok(answered.await.map_or_else(Status::into_http, write))
        })
    }
}

impl hyper::service::Service<http::Request<Incoming>> for Grpc {
    type Response = http::Response<Body>;
    type Error = Infallible;
    type Future = Reply;

    fn call(&self, request: http::Request<Incoming>) -> Reply {
        match request.uri().path().strip_prefix('/') {
            Some(ENVOY_METHOD) => self.unary(ENVOY_METHOD, request, Api::answer_envoy),
            Some(BACKEND_METHOD) => self.unary(BACKEND_METHOD, request, Api::answer_backend),
            _ => Box::pin(self.others.clone().call(request)),
        }
    }
}

async fn read<In: Request>(
    body: Metered<Incoming>,
    encoding: Option<Encoding>,
) -> Result<In, Status> {
    if let Some(encoding) = encoding {
        // Boxed, so that the future of a plain call is no larger for it.
        return Box::pin(framing::read(body, encoding)).await;
    }
    let decoder = Decoder::<In>::default();
    let mut messages = Streaming::new_request(decoder, body, None, Some(MAX_MESSAGE_BYTES));
    // Answering before the request has ended would reset its stream.
    match (messages.message().await?, messages.message().await?) {
        (Some(message), None) => Ok(message),
        _ => Err(not_one_message()),
    }
}

fn write<Out: Message + Default + 'static>(message: Out) -> http::Response<Body> {
    let (encoder, messages) = (ProstEncoder::new(buffers()), stream::iter([Ok(message)]));
    let body = EncodeBody::new_server(encoder, messages, None, Default::default(), None);
    let mut response = http::Response::new(Body::new(body));
    response
        .headers_mut()
        .insert(http::header::CONTENT_TYPE, GRPC_CONTENT_TYPE);
    response
}
