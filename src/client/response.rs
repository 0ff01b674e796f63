//! What the layer sends: its refusals, in HTTP or gRPC, and a body that keeps a hold until it ends.

use std::collections::BTreeMap;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use hyper::body::{Body, Bytes, Frame, SizeHint};
use hyper::header::{CONTENT_TYPE, HeaderName, HeaderValue};
use hyper::{HeaderMap, Response, StatusCode};
use tonic::metadata::GRPC_CONTENT_TYPE;
use tonic::{Code, Status};

use super::hold::Hold;

/// Why a request does not reach its handler.
pub(super) enum Refusal {
    Limited,
    EmptyKey,
    Invalid(String),
    Unavailable,
}

impl Refusal {
    /// A gRPC client reads only `grpc-status`, and would take a 429 for `UNAVAILABLE`.
    pub(super) fn into_response<B>(self, request: &HeaderMap) -> Response<ResponseBody<B>> {
        let (status, code, message) = match &self {
            Self::Limited => (
                StatusCode::TOO_MANY_REQUESTS,
                Code::ResourceExhausted,
                "too many requests",
            ),
            Self::EmptyKey => (
                StatusCode::FORBIDDEN,
                Code::PermissionDenied,
                "the request has no key",
            ),
            Self::Invalid(why) => (StatusCode::BAD_REQUEST, Code::InvalidArgument, why.as_str()),
            Self::Unavailable => (
                StatusCode::SERVICE_UNAVAILABLE,
                Code::Unavailable,
                "the rate limiter is unavailable",
            ),
        };
        let is_grpc =
            |kind: &HeaderValue| kind.as_bytes().starts_with(GRPC_CONTENT_TYPE.as_bytes());
        if request.get(CONTENT_TYPE).is_some_and(is_grpc) {
            let response = Status::new(code, message).into_http();
            return response.map(|()| ResponseBody(Kind::Text(None)));
        }
        let text = Bytes::from(format!("{message}\n"));
        let mut response = Response::new(ResponseBody(Kind::Text(Some(text))));
        *response.status_mut() = status;
        let plain = HeaderValue::from_static("text/plain; charset=utf-8");
        response.headers_mut().insert(CONTENT_TYPE, plain);
        response
    }
}

/// Headers that the response has already stay, so that an inner layer's denial keeps its own.
pub(super) fn copy_headers(answer: BTreeMap<String, String>, response: &mut HeaderMap) {
    for (name, value) in answer {
        if let (Ok(name), Ok(value)) = (HeaderName::try_from(name), HeaderValue::try_from(value)) {
            response.entry(name).or_insert(value);
        }
    }
}

/// The body of a response that has passed through the layer.
pub struct ResponseBody<B>(Kind<B>);

enum Kind<B> {
    /// The body is dropped first, so costs that it reports as it is dropped still count.
    Handler {
        body: B,
        _hold: Option<Box<Hold>>,
    },
    Text(Option<Bytes>),
}

impl<B> ResponseBody<B> {
    pub(super) fn new(body: B, hold: Option<Box<Hold>>) -> Self {
        Self(Kind::Handler { body, _hold: hold })
    }
}

impl<B: Body<Data = Bytes> + Unpin> Body for ResponseBody<B> {
    type Data = Bytes;
    type Error = B::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, B::Error>>> {
        Poll::Ready(match &mut self.0 {
            Kind::Text(text) => text.take().map(|text| Ok(Frame::data(text))),
            Kind::Handler { body, .. } => {
                let frame = ready!(Pin::new(body).poll_frame(context));
                if frame.is_none() {
                    self.0 = Kind::Text(None);
                }
                frame
            }
        })
    }

    fn is_end_stream(&self) -> bool {
        match &self.0 {
            Kind::Handler { body, .. } => body.is_end_stream(),
            Kind::Text(text) => text.is_none(),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match &self.0 {
            Kind::Handler { body, .. } => body.size_hint(),
            Kind::Text(text) => SizeHint::with_exact(text.as_ref().map_or(0, Bytes::len) as u64),
        }
    }
}
