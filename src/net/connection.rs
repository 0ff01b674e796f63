//! The life of a connection on any port: its cap, TLS, HTTP limits, retirement and shutdown.

use std::error::Error;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use hyper::body::{Body, Incoming};
use hyper::service::Service;
use hyper::{Request, Response};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::budget::{Budget, OverBudget};
use super::intake::Intake;
use super::listener::{Accepted, Listener};
use super::metered::{Handler, Metered};
use super::tls::Tls;
use super::turns::Turns;
use super::write_timeout::WriteTimeout;

/// As many as Envoy puts on one connection.
const MAX_STREAMS: u32 = 1024;
/// Envoy resets each call that times out. At h2's default of 20, a short stall of this process
/// would look like an attack and cost Envoy its connection.
const MAX_PENDING_RESETS: usize = 16 * MAX_STREAMS as usize;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// How long an HTTP/1.1 connection may wait for its next request. Clients drop idle connections
/// sooner than this, so we never close one just as its client sends.
const IDLE_TIMEOUT: Duration = Duration::from_secs(120);
const MAX_HTTP1_BUFFER: usize = 64 * 1024;
/// How long the calls in flight may take once their connection has been asked to close.
const CLOSING_GRACE: Duration = Duration::from_secs(10);
/// For the metrics port and the admin port, where one answer may list every rule.
const OPERATOR_BUDGET_BYTES: usize = 512 * 1024 * 1024;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Protocol {
    Http2,
    Any,
}

/// A set of connections under one cap, which close together.
#[derive(Clone)]
pub struct Connections {
    slots: Arc<Semaphore>,
    cap: u32,
    max_age: Duration,
    closing: CancellationToken,
}

/// A connection that has a slot and is yet to be served.
pub struct Connection {
    socket: Accepted,
    tls: Option<Tls>,
    max_age: Duration,
    closing: CancellationToken,
    _slot: OwnedSemaphorePermit,
}

impl Connections {
    pub fn new(cap: u32, max_age: Duration) -> Self {
        Self {
            slots: Semaphore::new(cap as usize).into(),
            cap,
            max_age,
            closing: CancellationToken::new(),
        }
    }

    /// Accepts in the background, and hands each connection to `serve`, until [`Self::close`].
    pub fn accept(
        &self,
        listener: Listener,
        tls: Option<Tls>,
        mut serve: impl FnMut(Connection) + Send + 'static,
    ) {
        let this = self.clone();
        tokio::spawn(async move {
            while let Some(socket) = this.closing.run_until_cancelled(listener.accept()).await {
                let Ok(slot) = this.slots.clone().try_acquire_owned() else {
                    metrics::counter!("rategate_overload_total", "bound" => "connections")
                        .increment(1);
                    continue;
                };
                // Each connection retires up to a tenth early, so that those made together do not
                // end together.
                let jitter = fastrand::u32(..100);
                serve(Connection {
                    socket,
                    tls: tls.clone(),
                    max_age: this.max_age - this.max_age / 1000 * jitter,
                    closing: this.closing.child_token(),
                    _slot: slot,
                });
            }
        });
    }

    /// Serves `router` on the current thread.
    pub fn serve_here(&self, listener: Listener, router: axum::Router, tls: Option<Tls>) {
        let (budget, turns) = (Budget::new(OPERATOR_BUDGET_BYTES), Turns::start());
        self.accept(listener, tls, move |connection| {
            tokio::spawn(connection.serve(
                router.clone(),
                Protocol::Any,
                budget.clone(),
                turns.clone(),
            ));
        });
    }

    pub fn open(&self) -> usize {
        self.cap as usize - self.slots.available_permits()
    }

    /// Stops accepting, and waits for the calls in flight.
    pub async fn close(&self) {
        self.closing.cancel();
        let _ = self.slots.acquire_many(self.cap).await;
    }
}

/// What hyper needs of a service.
pub trait HttpService:
    Service<
        Request<Incoming>,
        Response = Response<Self::Body>,
        Future: Send + 'static,
        Error: Error + Send + Sync + 'static,
    > + Send
{
    type Body: Body<Data: Send, Error: Error + Send + Sync + 'static> + Send + 'static;
}

impl<S, B> HttpService for S
where
    S: Service<Request<Incoming>, Response = Response<B>> + Send,
    S::Future: Send + 'static,
    S::Error: Error + Send + Sync + 'static,
    B: Body<Data: Send, Error: Error + Send + Sync + 'static> + Send + 'static,
{
    type Body = B;
}

type Served = Result<(), Box<dyn Error + Send + Sync>>;

impl Connection {
    pub async fn serve(
        self,
        handler: impl Handler,
        protocol: Protocol,
        budget: Budget,
        turns: Turns,
    ) {
        let (account, evicted) = budget.open();
        let closing = self.closing.clone();
        let retire = async {
            closing.run_until_cancelled(sleep(self.max_age)).await;
        };
        let served = async {
            let stream = WriteTimeout::new(self.socket.register()?, account.clone());
            let waited = Arc::<AtomicU64>::default();
            let service = Metered {
                handler,
                account,
                waited: waited.clone(),
            };
            let Some(tls) = &self.tls else {
                return serve_http(
                    Intake::new(stream, turns, waited),
                    service,
                    protocol,
                    retire,
                )
                .await;
            };
            let stream = timeout(HANDSHAKE_TIMEOUT, tls.accept(stream)).await??;
            serve_http(
                Intake::new(stream, turns, waited),
                service,
                protocol,
                retire,
            )
            .await
        };
        let served = tokio::select! {
            biased;
            _ = seldom(evicted) => Err(OverBudget.into()),
            served = served => served,
        };
        if let Err(error) = served {
            tracing::debug!(%error, "a connection ended badly");
        }
        drop(self._slot);
    }
}

/// Polls `event` only when it has been woken. A connection's task wakes for every call, and each
/// poll of a timer or a channel would fetch memory that has left the cache since the last one.
async fn seldom<F: Future>(event: F) -> Option<F::Output> {
    FuturesUnordered::from_iter([event]).next().await
}

async fn serve_http(
    stream: impl AsyncRead + AsyncWrite + Unpin + 'static,
    service: impl HttpService,
    protocol: Protocol,
    retire: impl Future<Output = ()>,
) -> Served {
    let mut http = auto::Builder::new(TokioExecutor::new());
    http.http1()
        .timer(TokioTimer::new())
        .header_read_timeout(IDLE_TIMEOUT)
        .max_buf_size(MAX_HTTP1_BUFFER);
    http.http2()
        .max_concurrent_streams(MAX_STREAMS)
        .max_pending_accept_reset_streams(MAX_PENDING_RESETS)
        .max_local_error_reset_streams(None);
    if protocol == Protocol::Http2 {
        // No gRPC client reads the date.
        http.http2().auto_date_header(false);
        http = http.http2_only();
    }
    let mut connection = pin!(http.serve_connection(TokioIo::new(stream), service));
    tokio::select! {
        biased;
        served = connection.as_mut() => return served,
        _ = seldom(retire) => connection.as_mut().graceful_shutdown(),
    }
    timeout(CLOSING_GRACE, connection).await?
}
