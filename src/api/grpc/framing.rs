//! Reads a call's one message, which may be compressed, and writes its answer. tonic would set aside
//! the length that a caller claims, and inflate in one go, both unseen by the budget.

use std::io::Write;
use std::pin::Pin;
use std::task::{Context, Poll};

use flate2::write::GzDecoder;
use hyper::body::{Body, Bytes, Frame, Incoming};
use hyper::header::{CONTENT_TYPE, HeaderName, HeaderValue};
use hyper::{HeaderMap, Response};
use prost::Message;
use tonic::Status;
use tonic::metadata::{GRPC_CONTENT_TYPE, MetadataValue};

use super::decoder::{Request, decode_request};
use crate::api::body::{self, MAX_MESSAGE_BYTES};
use crate::net::Share;

static GRPC_ENCODING: HeaderName = HeaderName::from_static("grpc-encoding");
/// A flag for compression, and the message's length.
const PREFIX_BYTES: usize = 5;
/// The inflater's window, tables and buffer.
const INFLATER_BYTES: usize = 80 * 1024;
/// Other calls get a turn after this much input or output. Input can be slow and give no output.
const TURN_INPUT_BYTES: usize = 1024;
const TURN_OUTPUT_BYTES: usize = 32 * 1024;

#[derive(Clone, Copy)]
pub(super) enum Encoding {
    Identity,
    Gzip,
    Unknown,
}

impl Encoding {
    pub(super) fn of(headers: &HeaderMap) -> Self {
        match headers.get(&GRPC_ENCODING).map(|name| name.as_bytes()) {
            None | Some(b"identity") => Self::Identity,
            Some(b"gzip") => Self::Gzip,
            _ => Self::Unknown,
        }
    }
}

pub(super) async fn read<In: Request>(
    body: Incoming,
    encoding: Encoding,
    share: &mut Share,
) -> Result<In, Status> {
    let check = |bytes: &[u8]| match split(bytes) {
        Some((_, length, _)) if length > MAX_MESSAGE_BYTES => Err(too_large()),
        Some((_, length, message)) if message.len() > length => Err(not_one_message()),
        _ => Ok(()),
    };
    let bytes = body::read(body, share, check).await?;
    let whole = split(&bytes).filter(|(_, length, message)| message.len() == *length);
    let (flag, _, message) = whole.ok_or_else(not_one_message)?;
    match (flag, encoding) {
        // A sender may leave any message as it is, whatever its header says.
        (0, _) => decode_request(message),
        // Boxed, so that the future of a plain call is no larger for it.
        (1, Encoding::Gzip) => {
            decode_request(&Box::pin(inflate(message, share.account().share())).await?)
        }
        (1, Encoding::Identity) => Err(Status::invalid_argument(
            "a compressed message needs a `grpc-encoding`",
        )),
        (1, Encoding::Unknown) => {
            let mut status = Status::unimplemented("the only compression that is taken is gzip");
            status
                .metadata_mut()
                .insert("grpc-accept-encoding", MetadataValue::from_static("gzip"));
            Err(status)
        }
        _ => Err(Status::invalid_argument(
            "the flag for compression must be 0 or 1",
        )),
    }
}

pub(super) fn write(message: &impl Message) -> Response<tonic::body::Body> {
    let length = message.encoded_len();
    let mut bytes = Vec::with_capacity(PREFIX_BYTES + length);
    bytes.push(0);
    bytes.extend((length as u32).to_be_bytes());
    message.encode_raw(&mut bytes);
    let mut response = Response::new(tonic::body::Body::new(Answer::Message(bytes.into())));
    response
        .headers_mut()
        .insert(CONTENT_TYPE, GRPC_CONTENT_TYPE);
    response
}

/// What is still to be sent of a successful answer.
enum Answer {
    Message(Bytes),
    Trailers,
    Nothing,
}

impl Body for Answer {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        _: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        Poll::Ready(match std::mem::replace(&mut *self, Self::Nothing) {
            Self::Message(bytes) => {
                *self = Self::Trailers;
                Some(Ok(Frame::data(bytes)))
            }
            Self::Trailers => {
                let mut trailers = HeaderMap::with_capacity(1);
                trailers.insert(Status::GRPC_STATUS, const { HeaderValue::from_static("0") });
                Some(Ok(Frame::trailers(trailers)))
            }
            Self::Nothing => None,
        })
    }
}

/// The flag, the stated length, and what has come of the message.
fn split(bytes: &[u8]) -> Option<(u8, usize, &[u8])> {
    let (&[flag, length @ ..], message) = bytes.split_first_chunk::<PREFIX_BYTES>()?;
    Some((flag, u32::from_be_bytes(length) as usize, message))
}

async fn inflate(mut input: &[u8], mut share: Share) -> Result<Vec<u8>, Status> {
    let bad = |error| Status::invalid_argument(format!("the message is not valid gzip: {error}"));
    share.grow(INFLATER_BYTES)?;
    let mut inflater = GzDecoder::new(Vec::new());
    let (mut charged, mut turn_began) = (0, (input.len(), 0));
    loop {
        // Each of these adds little more than the inflater's buffer to the output.
        let is_last = input.is_empty();
        if is_last {
            inflater.try_finish().map_err(bad)?;
        } else {
            let piece = &input[..input.len().min(TURN_INPUT_BYTES)];
            match inflater.write(piece).map_err(bad)? {
                0 => {
                    return Err(Status::invalid_argument(
                        "bytes follow the end of the gzip stream",
                    ));
                }
                taken => input = &input[taken..],
            }
        }
        let size = inflater.get_ref().len();
        if size > MAX_MESSAGE_BYTES {
            return Err(too_large());
        }
        share.grow(size - charged)?;
        charged = size;
        if is_last {
            return inflater.finish().map_err(bad);
        }
        if turn_began.0 - input.len() >= TURN_INPUT_BYTES
            || size - turn_began.1 >= TURN_OUTPUT_BYTES
        {
            tokio::task::yield_now().await;
            turn_began = (input.len(), size);
        }
    }
}

fn too_large() -> Status {
    Status::out_of_range(format!(
        "the message is over the limit of {MAX_MESSAGE_BYTES} bytes"
    ))
}

fn not_one_message() -> Status {
    Status::invalid_argument("a call must have exactly one message")
}
