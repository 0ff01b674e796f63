//! Decisions over HTTP: `POST /v1/check`, `/v1/settle` and `/v1/usage` by route and key, and
//! `POST /json` by descriptors.

use std::sync::{Arc, LazyLock};

use axum::extract::{Request, State};
use axum::http::{HeaderName, HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::{any, post};
use axum::{Json, Router};
use prost_reflect::{DescriptorPool, DynamicMessage, MessageDescriptor};
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use tonic::Status;

use super::body::{self, MAX_MESSAGE_BYTES, SMALL_MESSAGE_BYTES};
use super::json::{Answer, Question, Settled, Usage, malformed};
use super::service::{Api, Envelope};
use crate::engine::BadCall;
use crate::net::Account;
use crate::proto::envoy::RateLimitRequest;
use crate::proto::envoy::rate_limit_response::Code;
use crate::proto::v1::Reason;

pub fn router(api: Arc<Api>) -> Router {
    Router::new()
        .route("/v1/check", post(check))
        .route("/v1/settle", post(settle))
        .route("/v1/usage", post(usage))
        .route("/json", any(descriptors))
        .with_state(api)
}

async fn read<T>(
    api: &Api,
    operation: &'static str,
    request: Request,
    parse: fn(&[u8]) -> Result<T, Status>,
) -> Result<(T, Envelope), Status> {
    let account = request.extensions().get::<Account>();
    let account = account.ok_or_else(|| Status::internal("the connection has no account"))?;
    let mut envelope = api.envelope(operation, &request, account.share());
    let check = |bytes: &[u8]| match bytes.len() {
        ..=MAX_MESSAGE_BYTES => Ok(()),
        _ => Err(Status::out_of_range(format!(
            "a body may be {MAX_MESSAGE_BYTES} bytes at most"
        ))),
    };
    let body = body::read(request.into_body(), &mut envelope.share, check).await;
    match body.and_then(|body| parse(&body)) {
        Ok(message) => Ok((message, envelope)),
        Err(status) => Err(api.refuse(status)),
    }
}

async fn check(State(api): State<Arc<Api>>, request: Request) -> Result<Response, Failure> {
    let parse = |body: &[u8]| Question::read(body).and_then(Question::into_check);
    let (request, envelope) = read(&api, "POST /v1/check", request, parse).await?;
    let response = api.answer_backend(request, envelope).await?;
    let status = match response.reason() {
        _ if response.allowed => StatusCode::OK,
        Reason::EmptyKey => StatusCode::FORBIDDEN,
        _ => StatusCode::TOO_MANY_REQUESTS,
    };
    Ok(reply(status, &response.headers, Answer::from(&response)))
}

async fn settle(State(api): State<Arc<Api>>, request: Request) -> Result<Response, Failure> {
    let parse = |body: &[u8]| Question::read(body).and_then(Question::into_settlement);
    let (request, envelope) = read(&api, "POST /v1/settle", request, parse).await?;
    let response = api.answer_settle(request, envelope).await?;
    Ok(Json(Settled::from(response)).into_response())
}

async fn usage(State(api): State<Arc<Api>>, request: Request) -> Result<Response, Failure> {
    let parse = |body: &[u8]| Question::read(body).map(Question::into_usage);
    let (request, envelope) = read(&api, "POST /v1/usage", request, parse).await?;
    let response = api.answer_usage(request, envelope).await?;
    Ok(Json(Usage::from(response)).into_response())
}

/// Envoy's messages in proto3 JSON.
async fn descriptors(State(api): State<Arc<Api>>, request: Request) -> Result<Response, Failure> {
    let (request, envelope) = read(&api, "POST /json", request, parse_descriptors).await?;
    let response = api.answer_envoy(request, envelope).await?;

    let mut body = DynamicMessage::new(message("RateLimitResponse"));
    body.transcode_from(&response)
        .map_err(|e| Status::internal(e.to_string()))?;
    let status = match response.overall_code() {
        Code::OverLimit => StatusCode::TOO_MANY_REQUESTS,
        Code::Ok | Code::Unknown => StatusCode::OK,
    };
    let headers = response.response_headers_to_add.iter();
    Ok(reply(status, headers.map(|h| (&h.key, &h.value)), body))
}

fn parse_descriptors(body: &[u8]) -> Result<RateLimitRequest, Status> {
    if body.len() > SMALL_MESSAGE_BYTES {
        count_items(body)?;
    }
    let mut json = serde_json::Deserializer::from_slice(body);
    let request = DynamicMessage::deserialize(message("RateLimitRequest"), &mut json);
    let request = request.and_then(|request| json.end().map(|()| request));
    request
        .map_err(malformed)?
        .transcode_to()
        .map_err(malformed)
}

/// Counts the descriptors and entries without storing them, so that a request with too many is
/// refused cheaply. What cannot be counted, such as a list that is given twice, is refused too:
/// the real reader would store all that comes before the fault.
fn count_items(body: &[u8]) -> Result<(), Status> {
    #[derive(Deserialize)]
    struct Call<Descriptor> {
        descriptors: Vec<Descriptor>,
    }
    #[derive(Deserialize)]
    struct Entries {
        entries: Option<Vec<IgnoredAny>>,
    }
    let call: Call<IgnoredAny> = serde_json::from_slice(body).map_err(malformed)?;
    BadCall::check_descriptors(call.descriptors.len())?;
    let call: Call<Entries> = serde_json::from_slice(body).map_err(malformed)?;
    let descriptors = call.descriptors.iter();
    Ok(BadCall::check_entries(
        descriptors.map(|d| d.entries.as_ref().map_or(0, Vec::len)),
    )?)
}

fn message(name: &str) -> MessageDescriptor {
    const BUILT_IN: &str = "the descriptors are built with the program";
    static POOL: LazyLock<DescriptorPool> =
        LazyLock::new(|| DescriptorPool::decode(crate::proto::DESCRIPTORS).expect(BUILT_IN));
    let message = POOL.get_message_by_name(&format!("envoy.service.ratelimit.v3.{name}"));
    message.expect(BUILT_IN)
}

fn reply<'a>(
    status: StatusCode,
    headers: impl IntoIterator<Item = (&'a String, &'a String)>,
    body: impl Serialize,
) -> Response {
    let mut response = (status, Json(body)).into_response();
    for (name, value) in headers {
        if let (Ok(name), Ok(value)) = (HeaderName::try_from(name), HeaderValue::try_from(value)) {
            response.headers_mut().insert(name, value);
        }
    }
    response
}

struct Failure(Status);

impl From<Status> for Failure {
    fn from(status: Status) -> Self {
        Self(status)
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let status = match self.0.code() {
            tonic::Code::InvalidArgument => StatusCode::BAD_REQUEST,
            tonic::Code::OutOfRange => StatusCode::PAYLOAD_TOO_LARGE,
            tonic::Code::DeadlineExceeded => StatusCode::REQUEST_TIMEOUT,
            tonic::Code::Unavailable | tonic::Code::ResourceExhausted => {
                StatusCode::SERVICE_UNAVAILABLE
            }
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        (status, Json(serde_json::json!({"error": self.0.message()}))).into_response()
    }
}
