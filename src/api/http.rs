//! Decisions over HTTP: `POST /v1/check`, `/v1/settle` and `/v1/usage` by route and key,
//! `POST /json` by descriptors, and `/v1/auth` for proxies.

use std::convert::Infallible;
use std::sync::{Arc, LazyLock};

use axum::body::Body;
use axum::response::{IntoResponse, Response};
use axum::{Json, Router};
use futures_util::FutureExt;
use hyper::body::Incoming;
use hyper::{Method, StatusCode, header};
use prost_reflect::{DescriptorPool, DynamicMessage, MessageDescriptor};
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use tonic::Status;
use tonic::codegen::BoxFuture;

use super::auth::for_nginx;
use super::body::{self, MAX_MESSAGE_BYTES, SMALL_MESSAGE_BYTES};
use super::json::{Answer, Question, Settled, Usage, malformed};
use super::service::{Api, Envelope};
use crate::engine::{BadCall, Call, Decision, Descriptor};
use crate::net::{Handler, Share};
use crate::proto::envoy::RateLimitRequest;
use crate::proto::envoy::rate_limit_response::Code;
use crate::proto::v1::Reason;

type Request = hyper::Request<Incoming>;
type Reply = BoxFuture<Response, Infallible>;

/// It picks the decisions' routes itself, which spares each call a router's cloning and boxing.
#[derive(Clone)]
pub struct Http {
    /// `None` if the port serves only `others`.
    api: Option<Arc<Api>>,
    others: Router,
}

impl Http {
    pub fn new(api: Option<Arc<Api>>, others: Router) -> Self {
        Self { api, others }
    }
}

impl Handler for Http {
    type Reply = Reply;
    type Body = Body;

    fn handle(&self, request: Request, share: &mut Share) -> Reply {
        let Some(api) = self.api.clone() else {
            return self.others.handle(request, share);
        };
        let (is_post, own) = (request.method() == Method::POST, share.sibling());
        let same = |response| response;
        match request.uri().path() {
            "/v1/auth" => boxed(auth(api, request, own), same),
            "/v1/auth/nginx" => boxed(auth(api, request, own), for_nginx),
            "/v1/check" | "/v1/settle" | "/v1/usage" if !is_post => {
                let refusal = (StatusCode::METHOD_NOT_ALLOWED, [(header::ALLOW, "POST")]);
                Box::pin(std::future::ready(Ok(refusal.into_response())))
            }
            "/v1/check" => boxed(check(api, request, own), same),
            "/v1/settle" => boxed(settle(api, request, own), same),
            "/v1/usage" => boxed(usage(api, request, own), same),
            "/json" => boxed(descriptors(api, request, own), same),
            _ => self.others.handle(request, share),
        }
    }
}

fn boxed(
    answer: impl Future<Output = Result<Response, Status>> + Send + 'static,
    finish: fn(Response) -> Response,
) -> Reply {
    Box::pin(answer.map(move |answer| Ok(finish(answer.unwrap_or_else(failure)))))
}

/// The proxy hands a refusal's body to its client.
async fn auth(api: Arc<Api>, request: Request, share: Share) -> Result<Response, Status> {
    let mut envelope = api.envelope("/v1/auth", &request, share);
    // That header would be the client's, and a timeout of nothing would bring on the failure policy.
    envelope.timeout = None;
    let mut headers = request.into_parts().0.headers;
    let entries = api.auth.entries(&headers);
    let entries =
        entries.map_err(|error| api.refuse(Status::invalid_argument(error.to_string())))?;
    let descriptor = Descriptor {
        entries,
        ..Descriptor::default()
    };
    let call = Call::new(api.auth.domain.clone(), vec![descriptor]);
    let reply = |_: &Call, decision: &Decision| {
        let (status, body) = match decision.allowed {
            true => (StatusCode::OK, Body::empty()),
            false => (StatusCode::TOO_MANY_REQUESTS, "Too Many Requests\n".into()),
        };
        // The request's map has room already.
        headers.clear();
        api.backend_headers.write(decision, |name, value| {
            api.header_writer.put(&mut headers, name, &value)
        });
        let mut response = Response::new(body);
        (*response.status_mut(), *response.headers_mut()) = (status, headers);
        response
    };
    api.answer(call, envelope, reply).await
}

async fn read<T>(
    api: &Api,
    operation: &'static str,
    request: Request,
    share: Share,
    parse: fn(&[u8]) -> Result<T, Status>,
) -> Result<(T, Envelope), Status> {
    let mut envelope = api.envelope(operation, &request, share);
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

async fn check(api: Arc<Api>, request: Request, share: Share) -> Result<Response, Status> {
    let parse = |body: &[u8]| Question::read(body).and_then(Question::into_check);
    let (request, envelope) = read(&api, "POST /v1/check", request, share, parse).await?;
    let response = api.clone().answer_backend(request, envelope).await?;
    let status = match response.reason() {
        _ if response.allowed => StatusCode::OK,
        Reason::EmptyKey => StatusCode::FORBIDDEN,
        _ => StatusCode::TOO_MANY_REQUESTS,
    };
    reply(&api, status, &response.headers, Answer::from(&response))
}

async fn settle(api: Arc<Api>, request: Request, share: Share) -> Result<Response, Status> {
    let parse = |body: &[u8]| Question::read(body).and_then(Question::into_settlement);
    let (request, envelope) = read(&api, "POST /v1/settle", request, share, parse).await?;
    let response = api.answer_settle(request, envelope).await?;
    Ok(Json(Settled::from(response)).into_response())
}

async fn usage(api: Arc<Api>, request: Request, share: Share) -> Result<Response, Status> {
    let parse = |body: &[u8]| Question::read(body).map(Question::into_usage);
    let (request, envelope) = read(&api, "POST /v1/usage", request, share, parse).await?;
    let response = api.answer_usage(request, envelope).await?;
    Ok(Json(Usage::from(response)).into_response())
}

/// Envoy's messages in proto3 JSON.
async fn descriptors(api: Arc<Api>, request: Request, share: Share) -> Result<Response, Status> {
    let (request, envelope) = read(&api, "POST /json", request, share, parse_descriptors).await?;
    let response = api.clone().answer_envoy(request, envelope).await?;

    let mut body = DynamicMessage::new(message("RateLimitResponse"));
    body.transcode_from(&response)
        .map_err(|e| Status::internal(e.to_string()))?;
    let status = match response.overall_code() {
        Code::OverLimit => StatusCode::TOO_MANY_REQUESTS,
        Code::Ok | Code::Unknown => StatusCode::OK,
    };
    let headers = response.response_headers_to_add.iter();
    reply(&api, status, headers.map(|h| (&h.key, &h.value)), body)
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
    api: &Api,
    status: StatusCode,
    headers: impl IntoIterator<Item = (&'a String, &'a String)>,
    body: impl Serialize,
) -> Result<Response, Status> {
    // axum's `Json` starts with room for a third of the usual answer.
    let mut json = Vec::with_capacity(512);
    serde_json::to_writer(&mut json, &body).map_err(|error| Status::internal(error.to_string()))?;
    let mut response = Response::new(json.into());
    *response.status_mut() = status;
    let map = response.headers_mut();
    map.insert(
        header::CONTENT_TYPE,
        header::HeaderValue::from_static("application/json"),
    );
    for (name, value) in headers {
        api.header_writer.put(map, name, value);
    }
    Ok(response)
}

fn failure(error: Status) -> Response {
    let status = match error.code() {
        tonic::Code::InvalidArgument => StatusCode::BAD_REQUEST,
        tonic::Code::OutOfRange => StatusCode::PAYLOAD_TOO_LARGE,
        tonic::Code::DeadlineExceeded => StatusCode::REQUEST_TIMEOUT,
        tonic::Code::Unavailable | tonic::Code::ResourceExhausted => {
            StatusCode::SERVICE_UNAVAILABLE
        }
        _ => StatusCode::INTERNAL_SERVER_ERROR,
    };
    (status, Json(serde_json::json!({"error": error.message()}))).into_response()
}
