//! Keeps a call on its connection's account, from its headers until its answer has left.

use std::convert::Infallible;
use std::error::Error;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use hyper::body::{Body, Buf, Bytes, Frame, Incoming, SizeHint};
use hyper::service::Service;
use hyper::{Request, Response};
use hyper_util::service::{TowerToHyperService, TowerToHyperServiceFuture};

use super::budget::{Account, Share};
use super::deadline::Waited;

/// What a call with the usual headers takes up besides its message: its stream and its task.
const CALL_BYTES: usize = 2560;
/// A header's place in the map. One byte on the wire can stand for a whole header.
const HEADER_BYTES: usize = 128;
/// The stream and the frames that h2 keeps for an answer until the client's window lets it out.
const ANSWER_BYTES: usize = 2560;
/// HTTP/1.1 copies what it is given into a buffer that never shrinks, so it is given this at most.
const PIECE_BYTES: usize = 16 * 1024;

/// Answers a call, and may add to the share that the call holds until its answer ends.
pub trait Handler: Send + 'static {
    type Reply: Future<Output = Result<Response<Self::Body>, Infallible>> + Unpin + Send + 'static;
    type Body: Body<Data = Bytes, Error: Error + Send + Sync + 'static> + Unpin + Send + 'static;

    fn handle(&self, request: Request<Incoming>, share: &mut Share) -> Self::Reply;
}

impl Handler for axum::Router {
    type Reply = Pin<Box<TowerToHyperServiceFuture<Self, Request<Incoming>>>>;
    type Body = axum::body::Body;

    fn handle(&self, request: Request<Incoming>, _: &mut Share) -> Self::Reply {
        Box::pin(TowerToHyperService::new(self.clone()).call(request))
    }
}

pub(super) struct Metered<H> {
    pub handler: H,
    pub account: Account,
    /// In microseconds, as the connection's intake sets it.
    pub waited: Arc<AtomicU64>,
}

impl<H: Handler> Service<Request<Incoming>> for Metered<H> {
    type Response = Response<MeteredAnswer<H::Body>>;
    type Error = Infallible;
    type Future = MeteredReply<H::Reply>;

    fn call(&self, mut request: Request<Incoming>) -> Self::Future {
        if let micros @ 1.. = self.waited.load(Relaxed) {
            request
                .extensions_mut()
                .insert(Waited(Duration::from_micros(micros)));
        }
        let headers = request.headers().iter();
        let headers = headers.map(|(name, value)| HEADER_BYTES + name.as_str().len() + value.len());
        let target = request.uri().path_and_query();
        let head = headers.sum::<usize>() + target.map_or(0, |target| target.as_str().len());
        let mut call = self.account.share().holding(head.max(CALL_BYTES));
        MeteredReply {
            reply: self.handler.handle(request, &mut call),
            call: Some(call),
        }
    }
}

pub(super) struct MeteredReply<R> {
    reply: R,
    call: Option<Share>,
}

impl<B, R: Future<Output = Result<Response<B>, Infallible>> + Unpin> Future for MeteredReply<R> {
    type Output = Result<Response<MeteredAnswer<B>>, Infallible>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Self::Output> {
        let Ok(response) = ready!(Pin::new(&mut self.reply).poll(context));
        let call = self
            .call
            .take()
            .expect("a future is not polled after its end");
        Poll::Ready(Ok(response.map(|body| MeteredAnswer {
            body,
            call,
            rest: None,
        })))
    }
}

/// The body of an answer. hyper drops it once h2 has queued its data, which may be long before the
/// client takes that, so the data carries a share of its own.
pub(super) struct MeteredAnswer<B> {
    body: B,
    call: Share,
    rest: Option<Piece>,
}

pub(super) struct Piece {
    bytes: Bytes,
    /// The pieces of one frame share its memory, so the last one holds the share for all.
    _share: Option<Share>,
}

impl<B: Body<Data = Bytes> + Unpin> Body for MeteredAnswer<B> {
    type Data = Piece;
    type Error = B::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<Result<Frame<Piece>, B::Error>>> {
        let mut frame = match self.rest.take() {
            Some(rest) => Frame::data(rest),
            None => match ready!(Pin::new(&mut self.body).poll_frame(context)?) {
                Some(frame) => frame.map_data(|bytes| Piece {
                    _share: Some(self.call.sibling().holding(ANSWER_BYTES + bytes.len())),
                    bytes,
                }),
                None => return Poll::Ready(None),
            },
        };
        if let Some(piece) = frame.data_mut()
            && piece.bytes.len() > PIECE_BYTES
        {
            let first = Piece {
                bytes: piece.bytes.split_to(PIECE_BYTES),
                _share: None,
            };
            self.rest = Some(std::mem::replace(piece, first));
        }
        Poll::Ready(Some(Ok(frame)))
    }

    fn is_end_stream(&self) -> bool {
        self.rest.is_none() && self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        let rest = self.rest.as_ref().map_or(0, Piece::remaining);
        self.body.size_hint() + SizeHint::with_exact(rest as u64)
    }
}

impl Buf for Piece {
    fn remaining(&self) -> usize {
        self.bytes.len()
    }

    fn chunk(&self) -> &[u8] {
        &self.bytes
    }

    fn advance(&mut self, count: usize) {
        self.bytes.advance(count);
    }
}
