//! The tower layer: asks about each request, and then refuses it or calls the handler.

use std::collections::BTreeMap;
use std::mem;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use hyper::http::request::Parts;
use hyper::{Request, Response};
use prost::Message;
use tonic::codegen::{BoxFuture, Service};
use tonic::{Code, Status};
use tower_layer::Layer;

use super::call::Call;
use super::hold::{Costs, Hold, OnError};
use super::response::{Refusal, ResponseBody, copy_headers};
use super::rpc::Client;
use crate::proto::v1::Reason;

/// The service takes far more. But a huge key could make its call miss the deadline, or be shed for
/// its size, and so pass for an outage.
const MAX_CALL_BYTES: usize = 64 * 1024;

/// What becomes of a request when rategate gives no answer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum WhenUnavailable {
    /// It goes ahead, with no limit.
    #[default]
    Allow,
    /// It gets 503, or `UNAVAILABLE` in gRPC.
    Deny,
}

type CallFor = Arc<dyn Fn(&Parts) -> Option<Call> + Send + Sync>;

/// Limits the requests to an axum or tonic server.
///
/// A denied request gets 429, or `RESOURCE_EXHAUSTED` in gRPC. If an allowed one has a hold, that is
/// settled when its response ends or is dropped, with what the handler has put in its [`Costs`].
/// A hold is not renewed, so a response that outlasts a concurrency rule's `period` loses its slot.
#[derive(Clone)]
pub struct RateLimitLayer {
    client: Client,
    call_for: CallFor,
    when_unavailable: WhenUnavailable,
    on_error: OnError,
}

impl RateLimitLayer {
    /// `call_for` gives the [`Call`] for a request. It may give an `Option`, where `None` lets the
    /// request through unasked. Costs that the call has by unit are estimates, and get a hold.
    pub fn new<C: Into<Option<Call>>>(
        client: Client,
        call_for: impl Fn(&Parts) -> C + Send + Sync + 'static,
    ) -> Self {
        Self {
            client,
            call_for: Arc::new(move |request| call_for(request).into()),
            when_unavailable: WhenUnavailable::default(),
            on_error: Arc::new(|status| tracing::warn!(%status, "a call to rategate failed")),
        }
    }

    /// Chooses what becomes of a request when rategate gives no answer. By default it is allowed.
    #[must_use]
    pub fn when_unavailable(mut self, choice: WhenUnavailable) -> Self {
        self.when_unavailable = choice;
        self
    }

    /// Is told of each check or settlement that fails, in place of the default warning to `tracing`.
    #[must_use]
    pub fn on_error(mut self, report: impl Fn(&Status) + Send + Sync + 'static) -> Self {
        self.on_error = Arc::new(report);
        self
    }

    async fn admit(self: Arc<Self>, mut call: Call) -> Admission {
        if call.hold.is_empty() && !call.costs.is_empty() {
            call = call.with_new_hold();
        }
        let answer = match call.encoded_len() {
            ..=MAX_CALL_BYTES => self.client.check(&call).await,
            _ => Err(Status::out_of_range(format!(
                "the route, key and attributes may have {MAX_CALL_BYTES} bytes at most"
            ))),
        };
        let answer = match answer {
            Ok(answer) => answer,
            Err(status) => return self.without_answer(call, &status),
        };
        if !answer.allowed {
            let refusal = match answer.reason() {
                Reason::EmptyKey => Refusal::EmptyKey,
                _ => Refusal::Limited,
            };
            return Admission {
                headers: answer.headers,
                ..Admission::refused(refusal)
            };
        }
        if !answer.hold.is_empty() {
            call.hold = answer.hold;
        }
        Admission {
            refusal: None,
            headers: answer.headers,
            hold: Hold::of(call, &self.client, &self.on_error),
            wait: answer.wait.and_then(|wait| wait.try_into().ok()),
        }
    }

    fn without_answer(&self, call: Call, status: &Status) -> Admission {
        (self.on_error)(status);
        // A client must not escape its limit by sending what the service refuses.
        if matches!(status.code(), Code::InvalidArgument | Code::OutOfRange) {
            return Admission::refused(Refusal::Invalid(status.message().to_owned()));
        }
        let denies = self.when_unavailable == WhenUnavailable::Deny;
        Admission {
            refusal: denies.then_some(Refusal::Unavailable),
            // The call may have been charged, and only its answer lost.
            hold: Hold::of(call, &self.client, &self.on_error),
            ..Admission::default()
        }
    }
}

/// What to do with one request. The default is to let it through as it is.
#[derive(Default)]
struct Admission {
    refusal: Option<Refusal>,
    headers: BTreeMap<String, String>,
    hold: Option<Box<Hold>>,
    /// For a call with `max_wait`: the time until its turn.
    wait: Option<Duration>,
}

impl Admission {
    fn refused(refusal: Refusal) -> Self {
        Self {
            refusal: Some(refusal),
            ..Self::default()
        }
    }
}

impl<S> Layer<S> for RateLimitLayer {
    type Service = RateLimit<S>;

    fn layer(&self, inner: S) -> RateLimit<S> {
        RateLimit {
            inner,
            layer: Arc::new(self.clone()),
        }
    }
}

/// A service behind a [`RateLimitLayer`].
#[derive(Clone)]
pub struct RateLimit<S> {
    inner: S,
    layer: Arc<RateLimitLayer>,
}

impl<S, In, Out> Service<Request<In>> for RateLimit<S>
where
    S: Service<Request<In>, Response = Response<Out>, Future: Send> + Clone + Send + 'static,
    In: Send + 'static,
{
    type Response = Response<ResponseBody<Out>>;
    type Error = S::Error;
    type Future = BoxFuture<Self::Response, S::Error>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(context)
    }

    fn call(&mut self, request: Request<In>) -> Self::Future {
        // The service that `poll_ready` made ready is the one to call. Its clone may not be ready.
        let clone = self.inner.clone();
        let mut inner = mem::replace(&mut self.inner, clone);
        let layer = self.layer.clone();
        Box::pin(async move {
            let (mut head, body) = request.into_parts();
            let Admission {
                refusal,
                headers,
                mut hold,
                wait,
            } = match (layer.call_for)(&head) {
                // In a task of its own, so that if the client leaves now, the answer is still read
                // and any hold that it brings is settled.
                Some(call) => tokio::spawn(layer.admit(call))
                    .await
                    .unwrap_or_else(|_| Admission::refused(Refusal::Unavailable)),
                None => Admission::default(),
            };
            let mut response = match refusal {
                Some(refusal) => refusal.into_response(&head.headers),
                None => {
                    if let Some(wait) = wait {
                        tokio::time::sleep(wait).await;
                    }
                    // Layers within layers share one, so that a handler reports to them all.
                    let costs = head.extensions.get_or_insert_default::<Costs>();
                    if let Some(hold) = &mut hold {
                        hold.start(costs);
                    }
                    let response = inner.call(Request::from_parts(head, body)).await?;
                    response.map(|body| ResponseBody::new(body, hold))
                }
            };
            copy_headers(headers, response.headers_mut());
            Ok(response)
        })
    }
}
