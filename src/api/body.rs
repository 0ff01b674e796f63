//! Reads a request's body as soon as it comes, on its connection's account.
//!
//! Data is always copied out of its frame. A frame of one byte may keep a whole read buffer alive,
//! which no account would show.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::task::Poll;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use hyper::body::{Body, Bytes, Incoming};
use tokio::sync::mpsc;
use tokio::time::sleep;
use tonic::Status;

use crate::net::Share;

pub const MAX_MESSAGE_BYTES: usize = 4 * 1024 * 1024;
/// Up to this size a message can hold nothing that is costly to decode.
pub(super) const SMALL_MESSAGE_BYTES: usize = 4096;
/// A body must arrive within this time, or a caller that stops sending would keep its share.
const BODY_TIMEOUT: Duration = Duration::from_secs(10);
/// What a frame's copy takes up besides its data.
const COPY_BYTES: usize = 64;

/// Reads all of a body. `check` sees what has come so far, and may refuse it.
pub(super) async fn read(
    mut body: impl Body<Data = Bytes, Error: std::fmt::Display> + Unpin,
    share: &mut Share,
    check: impl Fn(&[u8]) -> Result<(), Status>,
) -> Result<Vec<u8>, Status> {
    let mut bytes = Vec::new();
    // Set only when the body keeps us waiting, which few do.
    let mut timer = None;
    poll_fn(|context| {
        while let Poll::Ready(frame) = Pin::new(&mut body).poll_frame(context) {
            let Some(frame) = frame else {
                return Poll::Ready(Ok(()));
            };
            if let Some(data) = frame.map_err(broke_off)?.data_ref() {
                share.grow(data.len())?;
                bytes.extend_from_slice(data);
                check(&bytes)?;
            }
        }
        // A call with no body yet holds its stream, so it too may have to be refused.
        share.grow(0)?;
        let timer = timer.get_or_insert_with(|| Box::pin(sleep(BODY_TIMEOUT)));
        let late = || Status::deadline_exceeded("the body took over 10 s to arrive");
        timer.as_mut().poll(context).map(|()| Err(late()))
    })
    .await?;
    Ok(bytes)
}

/// For a handler that reads at its own pace, as reflection stops while its answers are not taken.
/// h2 would keep the frames meanwhile. All that was read stays on `share` until the handler is done.
pub(super) fn read_ahead(mut body: Incoming, mut share: Share) -> axum::body::Body {
    let (sender, mut copies) = mpsc::unbounded_channel();
    tokio::spawn(async move {
        let mut done = pin!(sender.closed());
        let copy_all = async {
            while let Some(frame) = poll_fn(|context| Pin::new(&mut body).poll_frame(context)).await
            {
                if let Some(data) = frame.map_err(broke_off)?.data_ref() {
                    share.grow(COPY_BYTES + data.len())?;
                    let _ = sender.send(Some(Ok(Bytes::copy_from_slice(data))));
                }
            }
            Ok::<_, Status>(())
        };
        tokio::select! {
            () = &mut done => return,
            copied = copy_all => drop(sender.send(copied.err().map(Err))),
        }
        drop(body);
        done.await;
    });
    let copies = stream::poll_fn(move |context| copies.poll_recv(context).map(Option::flatten));
    axum::body::Body::from_stream(copies.fuse())
}

fn broke_off(error: impl std::fmt::Display) -> Status {
    Status::invalid_argument(format!("the body broke off: {error}"))
}
