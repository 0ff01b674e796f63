//! Unary gRPC or JSON over HTTP/2 (RFC 9113), for requests that fit in one frame. Response headers
//! are not decoded: a call has failed if its stream ends without a decision.

use std::collections::BTreeMap;
use std::time::Instant;

use anyhow::Result;

use super::gubernator;
use super::protocol::{Protocol, Room};
use super::results::{Answer, Results};

const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
const FRAME_HEADER: usize = 9;
const LARGEST_FRAME: i64 = 16_384;
const FIRST_WINDOW: i64 = 65_535;
/// How many bytes of answers the server is allowed at a time.
const GRANT: u32 = 1 << 30;

mod kind {
    pub const DATA: u8 = 0;
    pub const HEADERS: u8 = 1;
    pub const RST_STREAM: u8 = 3;
    pub const SETTINGS: u8 = 4;
    pub const PING: u8 = 6;
    pub const GOAWAY: u8 = 7;
    pub const WINDOW_UPDATE: u8 = 8;
}

const END_STREAM: u8 = 1;
const ACK: u8 = 1;
const END_HEADERS: u8 = 4;
const CANCEL: u32 = 8;
const MAX_CONCURRENT_STREAMS: [u8; 2] = [0, 3];

pub struct Http2 {
    headers: Headers,
    next_stream: u32,
    /// By stream, and so oldest first.
    open: BTreeMap<u32, Call>,
    is_greeted: bool,
    /// 0 after GOAWAY.
    max_streams: usize,
    send_window: i64,
    receive_window: i64,
}

struct Call {
    due: Instant,
    answer: Option<Answer>,
}

impl Http2 {
    pub fn new(path: &str, headers: &[[&str; 2]], output: &mut Vec<u8>) -> Self {
        output.extend_from_slice(PREFACE);
        write_frame(output, kind::SETTINGS, 0, 0, &[]);
        Self {
            headers: Headers::new(path, headers),
            next_stream: 1,
            open: BTreeMap::new(),
            is_greeted: false,
            max_streams: usize::MAX,
            send_window: FIRST_WINDOW,
            receive_window: FIRST_WINDOW,
        }
    }

    fn apply_settings(&mut self, payload: &[u8]) {
        self.is_greeted = true;
        for &[id @ .., a, b, c, d] in payload.as_chunks::<6>().0 {
            if id == MAX_CONCURRENT_STREAMS {
                self.max_streams = u32::from_be_bytes([a, b, c, d]) as usize;
            }
        }
    }
}

impl Protocol for Http2 {
    fn room(&self) -> Room {
        if self.open.len() >= self.max_streams {
            Room::NoStream
        } else if self.send_window < LARGEST_FRAME {
            Room::NoWindow
        } else {
            Room::Free
        }
    }

    fn open_calls(&self) -> usize {
        self.open.len()
    }

    fn is_greeted(&self) -> bool {
        self.is_greeted
    }

    fn give_up(&mut self, due: Instant, output: &mut Vec<u8>, results: &mut Results) {
        while let Some(oldest) = self.open.first_entry()
            && oldest.get().due <= due
        {
            write_frame(
                output,
                kind::RST_STREAM,
                0,
                *oldest.key(),
                &CANCEL.to_be_bytes(),
            );
            results.miss(oldest.remove().due);
        }
    }

    fn send(&mut self, request: &[u8], due: Instant, output: &mut Vec<u8>) {
        let stream = self.next_stream;
        let headers = match stream {
            1 => &self.headers.spelled_out,
            _ => &self.headers.indexed,
        };
        write_frame(output, kind::HEADERS, END_HEADERS, stream, headers);
        write_frame(output, kind::DATA, END_STREAM, stream, request);
        self.next_stream += 2;
        self.send_window -= request.len() as i64;
        self.open.insert(stream, Call { due, answer: None });
    }

    fn receive(
        &mut self,
        input: &[u8],
        output: &mut Vec<u8>,
        results: &mut Results,
    ) -> Result<usize> {
        let (now, mut rest) = (Instant::now(), input);
        while let Some((frame, after)) = Frame::split_off(rest) {
            rest = after;
            let Frame {
                kind,
                flags,
                stream,
                payload,
            } = frame;
            match kind {
                kind::DATA => {
                    self.receive_window -= payload.len() as i64;
                    // An answer may cross its reset.
                    if let Some(call) = self.open.get_mut(&stream) {
                        call.answer.get_or_insert_with(|| read_answer(payload));
                    }
                }
                kind::RST_STREAM => {
                    if let Some(call) = self.open.remove(&stream) {
                        results.miss(call.due);
                    }
                }
                kind::SETTINGS if flags & ACK == 0 => {
                    self.apply_settings(payload);
                    write_frame(output, kind, ACK, 0, &[]);
                }
                kind::PING if flags & ACK == 0 => write_frame(output, kind, ACK, 0, payload),
                kind::WINDOW_UPDATE if stream == 0 => {
                    self.send_window += i64::from(u32::from_be_bytes(payload.try_into()?));
                }
                kind::GOAWAY => self.max_streams = 0,
                _ => {}
            }
            if matches!(kind, kind::DATA | kind::HEADERS)
                && flags & END_STREAM != 0
                && let Some(call) = self.open.remove(&stream)
            {
                results.record(call.answer.unwrap_or(Answer::Failed), call.due, now);
            }
        }
        if self.receive_window < i64::from(GRANT / 2) {
            write_frame(output, kind::WINDOW_UPDATE, 0, 0, &GRANT.to_be_bytes());
            self.receive_window += i64::from(GRANT);
        }
        Ok(input.len() - rest.len())
    }
}

/// In both gRPC APIs the decision is field 1, which encoders write first: 1 for `OK` and for
/// `allowed: true`, 2 for `OVER_LIMIT`, and left out for `allowed: false`.
/// Where field 1 is a message, the answer is a usage if that starts with a text, and else Gubernator's.
fn read_answer(body: &[u8]) -> Answer {
    const FIELD_1: u8 = 1 << 3;
    const MESSAGE_1: u8 = FIELD_1 | 2;
    match body {
        [0, _, _, _, _, MESSAGE_1, _, MESSAGE_1, ..] => Answer::Allowed,
        [0, _, _, _, _, MESSAGE_1, _, first @ ..] => gubernator::read_answer(first),
        [0, _, _, _, _, FIELD_1, 1, ..] => Answer::Allowed,
        [0, _, _, _, _, _, _, ..] => Answer::Denied,
        json if json.starts_with(br#"{"allowed":true"#) => Answer::Allowed,
        json if json.starts_with(br#"{"allowed":false"#) => Answer::Denied,
        _ => Answer::Failed,
    }
}

/// A request's header block in HPACK (RFC 7541). As with Envoy, the first call puts the headers in
/// the server's table and later calls refer to them.
struct Headers {
    spelled_out: Vec<u8>,
    indexed: Vec<u8>,
}

impl Headers {
    fn new(path: &str, others: &[[&str; 2]]) -> Self {
        const INDEXED: u8 = 0x80;
        const NEW_ENTRY: u8 = 0x40;
        const METHOD_POST: u8 = 3;
        const SCHEME_HTTP: u8 = 6;
        const NEWEST_ENTRY: u8 = 62;
        let fields = [&[[":path", path], [":authority", "bench"]], others].concat();
        let mut indexed = vec![INDEXED | METHOD_POST, INDEXED | SCHEME_HTTP];
        let mut spelled_out = indexed.clone();
        for (field, age) in fields.iter().zip((0..fields.len() as u8).rev()) {
            indexed.push(INDEXED | (NEWEST_ENTRY + age));
            spelled_out.push(NEW_ENTRY);
            for text in field {
                spelled_out.push(text.len() as u8);
                spelled_out.extend_from_slice(text.as_bytes());
            }
        }
        Self {
            spelled_out,
            indexed,
        }
    }
}

struct Frame<'a> {
    kind: u8,
    flags: u8,
    stream: u32,
    payload: &'a [u8],
}

impl<'a> Frame<'a> {
    /// The first frame of `input`, if it is all there, and what follows it.
    fn split_off(input: &'a [u8]) -> Option<(Self, &'a [u8])> {
        let (&[a, b, c, kind, flags, stream @ ..], rest) =
            input.split_first_chunk::<FRAME_HEADER>()?;
        let (payload, rest) = rest.split_at_checked(u32::from_be_bytes([0, a, b, c]) as usize)?;
        let stream = u32::from_be_bytes(stream);
        Some((
            Self {
                kind,
                flags,
                stream,
                payload,
            },
            rest,
        ))
    }
}

fn write_frame(output: &mut Vec<u8>, kind: u8, flags: u8, stream: u32, payload: &[u8]) {
    let [_, a, b, c] = (payload.len() as u32).to_be_bytes();
    output.extend_from_slice(&[a, b, c, kind, flags]);
    output.extend_from_slice(&stream.to_be_bytes());
    output.extend_from_slice(payload);
}
