//! Bounds the memory of one worker's calls, however many connections and streams bring them.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use axum::body::Bytes;
use hyper::body::{Body, Frame, SizeHint};
use tokio::time::{Sleep, sleep};
use tonic::Status;

pub const MAX_MESSAGE_BYTES: usize = 4 * 1024 * 1024;
/// Up to this size a message can hold nothing that is costly to decode.
pub(super) const SMALL_MESSAGE_BYTES: usize = 4096;
const MAX_BYTES: usize = 64 * 1024 * 1024;
/// What every call takes up besides its message: its stream's state and its task.
const BYTES_A_CALL: usize = 2048;
/// A body must arrive within this time, or a caller that stops sending would keep its share.
const BODY_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Default)]
pub struct Budget(Arc<InUse>);

#[derive(Default)]
#[repr(align(128))]
struct InUse(AtomicUsize);

/// A share of the budget, until it is dropped.
pub(super) struct Held {
    budget: Budget,
    bytes: usize,
}

impl Budget {
    /// Takes a share, even if that exceeds the budget.
    pub(super) fn hold(&self, bytes: usize) -> Held {
        let mut held = Held {
            budget: self.clone(),
            bytes: 0,
        };
        held.grow(BYTES_A_CALL + bytes);
        held
    }

    /// Reading the body fails once the budget is spent.
    pub(super) fn meter<B>(&self, body: B) -> Metered<B> {
        Metered {
            body,
            held: self.hold(0),
            patience: None,
        }
    }
}

impl Held {
    /// Whether the budget covers it.
    fn grow(&mut self, bytes: usize) -> bool {
        self.bytes += bytes;
        self.budget.0.0.fetch_add(bytes, Ordering::Relaxed) + bytes <= MAX_BYTES
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        self.budget.0.0.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}

pub(super) struct Metered<B> {
    body: B,
    held: Held,
    /// Set only when the body keeps us waiting, which few do.
    patience: Option<Pin<Box<Sleep>>>,
}

impl<B> Metered<B> {
    /// Adds to the body's share, and fails if the budget does not cover that.
    pub(super) fn charge(&mut self, bytes: usize) -> Result<(), Status> {
        if self.held.grow(bytes) {
            return Ok(());
        }
        metrics::counter!("rategate_overload_total", "bound" => "memory").increment(1);
        Err(Status::resource_exhausted(
            "too many bytes of calls are in flight",
        ))
    }
}

impl<B: Body<Data = Bytes, Error: std::fmt::Display> + Unpin> Body for Metered<B> {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        let polled = Pin::new(&mut self.body).poll_frame(context);
        let bytes = match &polled {
            Poll::Ready(Some(Ok(frame))) => frame.data_ref().map_or(0, Bytes::len),
            Poll::Ready(Some(Err(error))) => {
                return failure(Status::invalid_argument(format!(
                    "the body broke off: {error}"
                )));
            }
            Poll::Ready(None) => return Poll::Ready(None),
            Poll::Pending => 0,
        };
        if let Err(status) = self.charge(bytes) {
            return failure(status);
        }
        let Poll::Ready(Some(Ok(frame))) = polled else {
            let patience = self
                .patience
                .get_or_insert_with(|| Box::pin(sleep(BODY_TIMEOUT)));
            ready!(patience.as_mut().poll(context));
            return failure(Status::deadline_exceeded(
                "the body took over 10 s to arrive",
            ));
        };
        Poll::Ready(Some(Ok(frame)))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

fn failure<T>(status: Status) -> Poll<Option<Result<T, Status>>> {
    Poll::Ready(Some(Err(status)))
}
