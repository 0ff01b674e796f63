//! Ends a connection whose client has stopped reading, and charges it for that meanwhile.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::task::coop::has_budget_remaining;
use tokio::time::{Sleep, sleep};

use super::budget::{Account, Share};

const WRITE_TIMEOUT: Duration = Duration::from_secs(10);
/// An answer with no body can carry no share, and h2 may queue one for each stream.
const BLOCKED_BYTES: usize = 512 * 1024;

pub(super) struct WriteTimeout<S> {
    stream: S,
    account: Account,
    blocked: Option<(Pin<Box<Sleep>>, Share)>,
}

impl<S> WriteTimeout<S> {
    pub fn new(stream: S, account: Account) -> Self {
        Self {
            stream,
            account,
            blocked: None,
        }
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for WriteTimeout<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for WriteTimeout<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let this = &mut *self;
        let written = Pin::new(&mut this.stream).poll_write(context, bytes);
        if written.is_ready() {
            this.blocked = None;
            return written;
        }
        // A task that has used up its turn is told to wait too, and that is not the client's doing.
        if !has_budget_remaining() {
            return Poll::Pending;
        }
        let (timer, _) = this.blocked.get_or_insert_with(|| {
            let timer = Box::pin(sleep(WRITE_TIMEOUT));
            (timer, this.account.share().holding(BLOCKED_BYTES))
        });
        ready!(timer.as_mut().poll(context));
        metrics::counter!("rategate_overload_total", "bound" => "write_timeout").increment(1);
        Poll::Ready(Err(io::ErrorKind::TimedOut.into()))
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt, duplex};
    use tokio::time::Instant;

    use super::*;
    use crate::net::Budget;

    #[tokio::test(start_paused = true)]
    async fn a_slow_reader_is_served_until_it_stops() {
        let (ours, mut theirs) = duplex(1);
        let mut ours = WriteTimeout::new(ours, Budget::new(BLOCKED_BYTES).open().0);
        let (started, pause) = (Instant::now(), WRITE_TIMEOUT / 2);
        let read = async {
            for _ in 0..5 {
                sleep(pause).await;
                theirs.read_u8().await.unwrap();
            }
        };
        let (written, ()) = tokio::join!(ours.write_all(&[0; 10]), read);
        assert_eq!(written.unwrap_err().kind(), io::ErrorKind::TimedOut);
        assert_eq!(started.elapsed(), pause * 5 + WRITE_TIMEOUT);
    }
}
