//! What every decision API does around the limiter: the deadline, the span, and errors.

use std::sync::Arc;

use hyper::Request;
use hyper::header::HeaderName;
use tonic::Status;

use super::auth::AuthOptions;
use super::headers::{HeaderWriter, Headers};
use super::trace::{self, Span, Tracer};
use crate::engine::{BadCall, Call, Decision};
use crate::limiter::{Limiter, Snapshot, Timeout, Unavailable};
use crate::net::{OverBudget, Share, Waited, grpc_timeout};

static GRPC_TIMEOUT: HeaderName = HeaderName::from_static("grpc-timeout");
/// What a descriptor takes up besides its entries, with the verdict and the charge of one rule.
const DESCRIPTOR_BYTES: usize = 384;

/// One per worker, behind gRPC and HTTP alike.
pub struct Api {
    pub limiter: Limiter,
    pub backend_headers: Headers,
    pub header_writer: HeaderWriter,
    pub envoy: EnvoyOptions,
    pub auth: AuthOptions,
    pub tracer: Option<Tracer>,
}

pub struct EnvoyOptions {
    pub headers: Headers,
    /// For the request that Envoy passes on.
    pub request_headers: Option<Headers>,
    /// Also tell the limit and what is left for each unit of time.
    pub unit_headers: bool,
    /// Allow every call, whatever its statuses say.
    pub shadow_mode: bool,
    /// Echo the call, and the metadata of the limits that it passed.
    pub metadata: bool,
    /// Name the rule that denied, and the shadow rule that would have, in the dynamic metadata.
    pub names_rules: bool,
}

/// What a call's HTTP headers say, and the memory that its message holds.
pub(super) struct Envelope {
    pub share: Share,
    pub timeout: Option<Timeout>,
    span: Option<Span>,
}

impl Api {
    pub(super) fn envelope<B>(
        &self,
        operation: &'static str,
        request: &Request<B>,
        share: Share,
    ) -> Envelope {
        let headers = request.headers();
        let timeout = headers
            .get(&GRPC_TIMEOUT)
            .and_then(|value| grpc_timeout(value.as_bytes()));
        let Waited(waited) = request.extensions().get().copied().unwrap_or_default();
        Envelope {
            share,
            timeout: timeout.map(|total| Timeout { total, waited }),
            span: self
                .tracer
                .as_ref()
                .map(|tracer| tracer.start(operation, headers)),
        }
    }

    /// Counts a call that gets no decision.
    pub(super) fn refuse(&self, status: Status) -> Status {
        self.limiter.count_refusal();
        status
    }

    /// Decides a call, and has `reply` put the decision in the caller's format.
    pub(super) async fn answer<T>(
        &self,
        call: Result<Call, BadCall>,
        mut envelope: Envelope,
        reply: impl FnOnce(&Call, &Decision) -> T,
    ) -> Result<T, Status> {
        let (call, rules) = self.accept(call, &mut envelope)?;
        let decision = self.limiter.decide(&rules, &call, envelope.timeout).await;
        let decision = decision.map_err(|error| trace::failed(&mut envelope.span, error.into()))?;
        if let Some(span) = &mut envelope.span {
            span.decided(&decision);
        }
        Ok(reply(&call, &decision))
    }

    /// The same for a call that only reads its buckets. It fails without Redis, since this
    /// replica's own counts would tell a customer that they had used nothing.
    pub(super) async fn look<T>(
        &self,
        call: Result<Call, BadCall>,
        mut envelope: Envelope,
        reply: impl FnOnce(&Decision) -> T,
    ) -> Result<T, Status> {
        let (call, rules) = self.accept(call, &mut envelope)?;
        match self.limiter.dry_run(&rules, &call).await {
            Ok(decision) if !decision.degraded => Ok(reply(&decision)),
            _ => Err(trace::failed(&mut envelope.span, Unavailable::Redis.into())),
        }
    }

    /// Gives a call its rules, its callers' entries and its memory, or refuses it.
    #[inline]
    fn accept(
        &self,
        call: Result<Call, BadCall>,
        Envelope { share, span, .. }: &mut Envelope,
    ) -> Result<(Call, Arc<Snapshot>), Status> {
        let mut refuse = |status| trace::failed(span, self.refuse(status));
        let mut call = call.map_err(|error| refuse(error.into()))?;
        let rules = self.limiter.rules().map_err(|error| refuse(error.into()))?;
        self.limiter.look_up(&mut call);
        share
            .grow(call.size() + call.descriptors().len() * DESCRIPTOR_BYTES)
            .map_err(|error| refuse(error.into()))?;
        Ok((call, rules))
    }
}

// No error is ever UNKNOWN, since on that Envoy lets a request pass whatever its failure mode.
impl From<BadCall> for Status {
    fn from(error: BadCall) -> Self {
        Self::invalid_argument(error.to_string())
    }
}

impl From<Unavailable> for Status {
    fn from(error: Unavailable) -> Self {
        Self::unavailable(error.to_string())
    }
}

impl From<OverBudget> for Status {
    fn from(error: OverBudget) -> Self {
        Self::resource_exhausted(error.to_string())
    }
}
