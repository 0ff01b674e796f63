//! What every decision API does around the limiter: the deadline, the span, and errors.

use std::time::Duration;

use hyper::HeaderMap;
use tonic::Status;

use super::headers::Headers;
use super::trace::{self, Span, Tracer};
use crate::engine::{BadCall, Call, Decision};
use crate::limiter::{Limiter, Unavailable};
use crate::net::{OverBudget, Share};

/// What a descriptor takes up besides its entries, with the verdict and the charge of one rule.
const DESCRIPTOR_BYTES: usize = 384;

/// One per worker, behind gRPC and HTTP alike.
pub struct Api {
    pub limiter: Limiter,
    pub backend_headers: Headers,
    pub envoy: EnvoyOptions,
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
}

/// What a call's HTTP headers say, and the memory that its message holds.
pub(super) struct Envelope {
    pub share: Share,
    timeout: Option<Duration>,
    span: Option<Span>,
}

impl Api {
    pub(super) fn envelope(
        &self,
        operation: &'static str,
        headers: &HeaderMap,
        share: Share,
    ) -> Envelope {
        Envelope {
            share,
            timeout: timeout(headers),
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
        Envelope {
            mut share,
            timeout,
            mut span,
        }: Envelope,
        reply: impl FnOnce(&Call, &Decision) -> T,
    ) -> Result<T, Status> {
        let refuse = |status, span: &mut Option<Span>| trace::failed(span, self.refuse(status));
        let call = call.map_err(|error| refuse(error.into(), &mut span))?;
        let rules = self
            .limiter
            .rules()
            .map_err(|error| refuse(error.into(), &mut span))?;
        share
            .grow(call.size() + call.descriptors().len() * DESCRIPTOR_BYTES)
            .map_err(|error| refuse(error.into(), &mut span))?;
        let decision = self.limiter.decide(&rules, &call, timeout).await;
        let decision = decision.map_err(|error| trace::failed(&mut span, error.into()))?;
        if let Some(span) = &mut span {
            span.decided(&decision);
        }
        Ok(reply(&call, &decision))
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

/// tonic keeps its own reading of `grpc-timeout` private.
fn timeout(headers: &HeaderMap) -> Option<Duration> {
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
