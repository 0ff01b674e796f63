//! A connection's stream as hyper sees it: a turn's calls at a time, without those that were shed.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::task::{Context, Poll, Waker, ready};

use bytes::BytesMut;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_util::io::poll_read_buf;

use super::backlog::Backlog;
use super::shedder::Shedder;
use super::turns::{Place, Turns};

/// The room that each read is given, at least.
const READ_BYTES: usize = 16 * 1024;

pub(super) struct Intake<S> {
    stream: S,
    place: Arc<Place>,
    /// `place`, for the stream to wake when it has bytes.
    ask_for_turn: Waker,
    shedder: Shedder,
    backlog: Backlog,
    has_ended: bool,
    /// The latest turn's bytes, of which hyper has taken `taken`.
    passed: Vec<u8>,
    taken: usize,
    /// The microseconds that the latest turn's calls had waited. hyper starts them before the next turn.
    waited: Arc<AtomicU64>,
    /// Refusals, and what hyper has written behind them.
    unsent: Vec<u8>,
    /// hyper's output so far is whole frames, so ours can follow it.
    is_between_frames: bool,
    /// The latest turn passed calls, so hyper will soon write.
    expects_answers: bool,
    /// hyper has written what the client has yet to take.
    is_unflushed: bool,
    stalled_reader: Option<Waker>,
}

impl<S: AsyncRead + AsyncWrite + Unpin> Intake<S> {
    pub fn new(stream: S, turns: Turns, waited: Arc<AtomicU64>) -> Self {
        let place = turns.join();
        Self {
            stream,
            ask_for_turn: place.clone().into(),
            place,
            shedder: Shedder::default(),
            backlog: Backlog::default(),
            has_ended: false,
            passed: Vec::new(),
            taken: 0,
            waited,
            unsent: Vec::new(),
            is_between_frames: false,
            expects_answers: false,
            is_unflushed: false,
            stalled_reader: None,
        }
    }

    /// Reads what has arrived, and says whether there may be more.
    fn read_more(&mut self) -> io::Result<bool> {
        let (bytes, context) = (
            &mut self.backlog.bytes,
            &mut Context::from_waker(&self.ask_for_turn),
        );
        // Lets go of what a flood has made the buffer grow to.
        if bytes.is_empty() && bytes.try_reclaim(4 * READ_BYTES) {
            *bytes = BytesMut::new();
        }
        while !self.has_ended && bytes.len() < self.shedder.read_ahead() {
            if bytes.capacity() - bytes.len() < READ_BYTES / 2 || bytes.is_empty() {
                bytes.reserve(READ_BYTES);
            }
            match poll_read_buf(Pin::new(&mut self.stream), context, bytes)? {
                Poll::Ready(count) => self.has_ended = count == 0,
                Poll::Pending => return Ok(false),
            }
        }
        Ok(!self.has_ended)
    }

    /// Fills `passed`, unless the stream has ended.
    fn poll_turn(&mut self, context: &mut Context) -> Poll<io::Result<()>> {
        while self.passed.is_empty()
            && (!self.has_ended || self.shedder.can_go_on(&self.backlog.bytes))
        {
            // A client that does not read may send no more, or h2 would queue a reset for each of its
            // bad streams without end. hyper flushes whenever it finds nothing to read, which wakes us.
            if self.is_unflushed || self.shedder.holds_much() {
                self.expects_answers = false;
                self.stalled_reader = Some(context.waker().clone());
                return Poll::Pending;
            }
            let (asked_at, allowance) = ready!(self.place.poll_turn(context));
            let before = self.backlog.bytes.len();
            let has_unread = self.read_more()?;
            let now = self.place.now();
            if let length @ 1.. = self.backlog.bytes.len() - before {
                self.backlog.arrived(length, asked_at, now);
            }
            let turn = self
                .shedder
                .take_turn(&mut self.backlog, &mut self.passed, allowance, now);
            let has_more = has_unread || self.shedder.can_go_on(&self.backlog.bytes);
            self.place.end_turn(turn.passed, has_more);
            self.waited.store(turn.waited, Relaxed);
            self.expects_answers = turn.passed > 0;
            if turn.shed > 0 {
                metrics::counter!("rategate_overload_total", "bound" => "deadline")
                    .increment(turn.shed);
            }
        }
        Poll::Ready(Ok(()))
    }

    fn poll_send(&mut self, context: &mut Context) -> Poll<io::Result<()>> {
        while !self.unsent.is_empty() {
            match ready!(Pin::new(&mut self.stream).poll_write(context, &self.unsent))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                count => drop(self.unsent.drain(..count)),
            }
        }
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> AsyncRead for Intake<S> {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        if this.taken == this.passed.len() {
            this.passed.clear();
            this.taken = 0;
            // Such a connection has one call at a time, and so takes turns by itself.
            if this.shedder.is_http1() && this.backlog.bytes.is_empty() {
                this.backlog.bytes = BytesMut::new();
                return Pin::new(&mut this.stream).poll_read(context, buffer);
            }
            ready!(this.poll_turn(context))?;
        }
        let count = buffer.remaining().min(this.passed.len() - this.taken);
        buffer.put_slice(&this.passed[this.taken..][..count]);
        this.taken += count;
        Poll::Ready(Ok(()))
    }
}

/// It offers no vectored writes. Given those, h2 makes a system call for each answer of 256 bytes
/// or more; without them it gathers answers of up to 1 KB.
impl<S: AsyncRead + AsyncWrite + Unpin> AsyncWrite for Intake<S> {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let this = self.get_mut();
        this.is_unflushed = true;
        ready!(this.poll_send(context))?;
        if std::mem::take(&mut this.is_between_frames) {
            this.shedder.write_refusals(&mut this.unsent);
        }
        if this.unsent.is_empty() {
            return Pin::new(&mut this.stream).poll_write(context, bytes);
        }
        this.unsent.extend(bytes);
        Poll::Ready(Ok(bytes.len()))
    }

    /// h2 flushes only after whole frames.
    fn poll_flush(self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        this.is_between_frames = true;
        ready!(this.poll_send(context))?;
        if !this.expects_answers {
            this.shedder.write_refusals(&mut this.unsent);
            ready!(this.poll_send(context))?;
        }
        ready!(Pin::new(&mut this.stream).poll_flush(context))?;
        this.is_unflushed = false;
        if let Some(reader) = this.stalled_reader.take() {
            reader.wake();
        }
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        ready!(this.poll_send(context))?;
        Pin::new(&mut this.stream).poll_shutdown(context)
    }
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;
    use std::time::Duration;

    use futures_util::future::join_all;
    use hyper::body::Incoming;
    use hyper::{Request, Response, client, server};
    use hyper_util::rt::{TokioExecutor, TokioIo};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_client_that_does_not_read_is_not_read_either() {
        use tokio::io::AsyncWriteExt;

        use crate::net::frame::{END_HEADERS, HEADERS, PREFACE, write_frame};

        let (ours, mut theirs) = tokio::io::duplex(4096);
        let intake = Intake::new(ours, Turns::start(), Arc::default());
        let never = async |_| Ok::<_, Infallible>(Response::new(String::new()));
        let mut server = server::conn::http2::Builder::new(TokioExecutor::new());
        server.max_local_error_reset_streams(None);
        tokio::spawn(
            server.serve_connection(TokioIo::new(intake), hyper::service::service_fn(never)),
        );
        let mut malformed = PREFACE.to_vec();
        for stream in (1..40_000).step_by(2) {
            write_frame(&mut malformed, HEADERS, END_HEADERS, stream, &[0x82, 0x82]);
        }
        let sent = tokio::time::timeout(Duration::from_secs(1), theirs.write_all(&malformed));
        assert!(sent.await.is_err());
    }

    /// h2's own client compresses headers in every way that the scanner has to follow.
    #[tokio::test(start_paused = true)]
    async fn a_real_client_loses_only_its_hurried_calls_and_keeps_its_connection() {
        let (ours, theirs) = tokio::io::duplex(1 << 20);
        let intake = Intake::new(ours, Turns::start(), Arc::default());
        let echo = hyper::service::service_fn(async |request: Request<Incoming>| {
            let mut headers = request.headers().clone();
            headers.remove("content-length");
            axum::body::to_bytes(axum::body::Body::new(request.into_body()), usize::MAX)
                .await
                .unwrap();
            let mut response = Response::new(String::new());
            *response.headers_mut() = headers;
            Ok::<_, Infallible>(response)
        });
        let mut server = server::conn::http2::Builder::new(TokioExecutor::new());
        server.max_concurrent_streams(None);
        tokio::spawn(server.serve_connection(TokioIo::new(intake), echo));
        let handshake = client::conn::http2::handshake(TokioExecutor::new(), TokioIo::new(theirs));
        let (client, connection) = handshake.await.unwrap();
        tokio::spawn(connection);
        // Every round of the scheduler takes this long, as on a worker that has too much to do.
        tokio::spawn(async {
            loop {
                tokio::time::advance(Duration::from_millis(3)).await;
            }
        });

        let call = async |number: usize| {
            let is_patient = number.is_multiple_of(7);
            let unit = if is_patient {
                ["H", "M", "S"][number % 3]
            } else {
                ["u", "n"][number % 2]
            };
            let request = Request::post("http://rategate/")
                .header("grpc-timeout", format!("{}{unit}", 1_000 + number))
                .header("call", number)
                .header("group", number / 50)
                .body("x".repeat(2_000))
                .unwrap();
            let sent = request.headers().clone();
            match client.clone().send_request(request).await {
                Ok(response) => {
                    assert!(
                        sent.iter()
                            .all(|(name, value)| response.headers()[name] == value)
                    );
                    false
                }
                Err(error) => {
                    assert!(
                        !is_patient && format!("{error:?}").contains("REFUSED_STREAM"),
                        "{number}: {error:?}"
                    );
                    true
                }
            }
        };
        let shed = join_all((0..3_000).map(call))
            .await
            .into_iter()
            .filter(|&shed| shed)
            .count();
        // Their messages are more than the window, which must therefore have been given back.
        assert!(shed > 1_000, "{shed}");
    }
}
