//! The three calls of `rategate.v1`, each under a deadline.

use std::error::Error;
use std::iter;
use std::time::Duration;

use tokio::time::{Instant, timeout_at};
use tonic::codegen::StdError;
use tonic::transport::{Channel, Endpoint};
use tonic::{Request, Response, Status, TimeoutExpired};

use super::call::Call;
use crate::proto::v1::rate_limiter_client::RateLimiterClient;
use crate::proto::v1::{
    GetUsageRequest, GetUsageResponse, SettleRequest, SettleResponse, ShouldRateLimitResponse,
};

const DEFAULT_DEADLINE: Duration = Duration::from_millis(100);
/// tonic panics on a timeout that does not fit its header.
const LONGEST_DEADLINE: Duration = Duration::from_hours(1);
/// How long connecting, silence, and the answer to a ping may each take. Without these limits, a
/// connection to a host that has vanished would be used until TCP gave up, many minutes later.
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(2);

/// A client of rategate. Clones share one connection.
#[derive(Clone, Debug)]
pub struct Client {
    grpc: RateLimiterClient<Channel>,
    pub(super) deadline: Duration,
}

impl Client {
    /// Takes a URL such as `http://127.0.0.1:8081`, or a tonic [`Endpoint`] with TLS settings.
    /// It connects on the first call, and again whenever the connection is lost.
    ///
    /// # Panics
    ///
    /// Outside a tokio runtime.
    pub fn new(address: impl TryInto<Endpoint, Error: Into<StdError>>) -> Result<Self, Status> {
        let invalid = |why: &str| {
            Status::invalid_argument(format!(
                "rategate's address must be a URL such as http://127.0.0.1:8081: {why}"
            ))
        };
        let endpoint = Endpoint::new(address).map_err(|error| invalid(&error.to_string()))?;
        // tonic would accept it now, and fail every call.
        if !matches!(endpoint.uri().scheme_str(), Some("http" | "https")) {
            return Err(invalid("it starts with neither http:// nor https://"));
        }
        let channel = endpoint
            .connect_timeout(CONNECTION_TIMEOUT)
            .http2_keep_alive_interval(CONNECTION_TIMEOUT)
            .keep_alive_timeout(CONNECTION_TIMEOUT)
            .keep_alive_while_idle(true)
            .connect_lazy();
        Ok(Self {
            grpc: RateLimiterClient::new(channel),
            deadline: DEFAULT_DEADLINE,
        })
    }

    /// How long each call may take, connecting included, before it fails with `DEADLINE_EXCEEDED`.
    /// It is 100 ms by default, and an hour at most.
    #[must_use]
    pub fn with_deadline(mut self, deadline: Duration) -> Self {
        self.deadline = deadline.min(LONGEST_DEADLINE);
        self
    }

    /// Charges every rule that matches the call, or none. A denial is an answer, not an error.
    pub async fn check(&self, call: &Call) -> Result<ShouldRateLimitResponse, Status> {
        self.send(
            || call.clone(),
            |mut grpc, request| async move { grpc.should_rate_limit(request).await },
        )
        .await
    }

    /// Ends the call's hold and frees its slots. Its costs are now taken as the true ones.
    pub async fn settle(&self, call: &Call) -> Result<SettleResponse, Status> {
        let message = || SettleRequest {
            route: call.route.clone(),
            key: call.key.clone(),
            cost: call.cost,
            domain: call.domain.clone(),
            attributes: call.attributes.clone(),
            costs: call.costs.clone(),
            hold: call.hold.clone(),
        };
        self.send(message, |mut grpc, request| async move {
            grpc.settle(request).await
        })
        .await
    }

    /// How much is used of each limit that would decide the call. It charges nothing.
    pub async fn usage(&self, call: &Call) -> Result<GetUsageResponse, Status> {
        let message = || GetUsageRequest {
            route: call.route.clone(),
            key: call.key.clone(),
            domain: call.domain.clone(),
            attributes: call.attributes.clone(),
        };
        self.send(message, |mut grpc, request| async move {
            grpc.get_usage(request).await
        })
        .await
    }

    async fn send<In, Out, Reply>(
        &self,
        message: impl Fn() -> In,
        method: impl Fn(RateLimiterClient<Channel>, Request<In>) -> Reply,
    ) -> Result<Out, Status>
    where
        Reply: Future<Output = Result<Response<Out>, Status>>,
    {
        let end = Instant::now() + self.deadline;
        let attempt = || {
            let mut request = Request::new(message());
            // With this the service stops waiting for Redis in time to answer. tonic's own timer
            // for it starts only once there is a connection.
            request.set_timeout(end - Instant::now());
            method(self.grpc.clone(), request)
        };
        let attempts = async {
            match attempt().await {
                Err(status) if was_not_sent(&status) => attempt().await,
                result => result,
            }
        };
        match timeout_at(end, attempts).await {
            Ok(Ok(response)) => Ok(response.into_inner()),
            Ok(Err(status)) if !causes(&status).any(<dyn Error>::is::<TimeoutExpired>) => {
                Err(status)
            }
            _ => Err(Status::deadline_exceeded(format!(
                "rategate gave no answer within {:?}",
                self.deadline
            ))),
        }
    }
}

/// hyper cancels a call that was still queued when its connection closed, as when the service
/// retires one. No other failure is safe to repeat, since the call may have been charged.
fn was_not_sent(status: &Status) -> bool {
    causes(status)
        .filter_map(<dyn Error>::downcast_ref)
        .any(hyper::Error::is_canceled)
}

fn causes(status: &Status) -> impl Iterator<Item = &(dyn Error + 'static)> {
    iter::successors(status.source(), |&error| error.source())
}
