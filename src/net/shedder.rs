//! Picks the calls of a connection's turn, and sheds those that can no longer be answered in time.
//!
//! Once h2 has seen a call, refusing it costs nearly as much as deciding it, so a flood would leave
//! time for neither. A call is therefore shed as frames, before h2, for a hundredth of that cost.

use std::collections::VecDeque;
use std::ops::RangeInclusive;

use foldhash::HashSet;

use super::backlog::Backlog;
use super::deadline::Micros;
use super::frame::{
    DATA, END_HEADERS, END_STREAM, Frame, HEADERS, MAX_FRAME_BYTES, PREFACE, REFUSED_STREAM,
    RST_STREAM, WINDOW_UPDATE, write_frame,
};
use super::hpack::Scanner;
use super::overload::Overload;

const CALLS_A_TURN: usize = 24;
const BYTES_A_TURN: usize = 16 * 1024;
/// Reading far ahead shows when calls came and which were given up. That is of use only to callers
/// whose timeout is this short.
const HURRIED: Micros = 1_000_000;
const FAR_AHEAD_BYTES: usize = 256 * 1024;
/// As many as a connection may have streams. h2 takes older ones for closed, and copes with their frames.
const MAX_RUNS: usize = 1024;
const MAX_ADDITIONS_BYTES: usize = 2048;
/// Refusals share a write with the next answer, unless they and their credit come to this much.
const MAX_HELD_BYTES: usize = 16 * 1024;

#[derive(Default)]
pub(super) struct Shedder {
    protocol: Protocol,
    scanner: Scanner,
    /// How much of the backlog has been searched for resets.
    searched: usize,
    /// The calls in that part.
    waiting_calls: usize,
    /// The calls in the backlog that their caller has reset.
    abandoned: HashSet<u32>,
    last_seen: u32,
    /// The latest runs of streams that were shed, whose later frames h2 must not see either.
    shed: VecDeque<RangeInclusive<u32>>,
    /// What the shed calls added to the table of headers, which h2 has yet to be told.
    additions: Vec<u8>,
    overload: Overload,
    is_hurried: bool,
    /// Frames for the client.
    refusals: Vec<u8>,
    /// The bytes of shed messages, which the client must get back in its flow-control window.
    credit: u32,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Protocol {
    #[default]
    Unknown,
    Http2,
    Http1,
    /// HTTP/2 that we cannot follow. All of it is passed on.
    Opaque,
}

/// What came of a turn.
#[derive(Debug, Default)]
pub(super) struct Turn {
    /// The most calls that it may pass.
    room: usize,
    pub passed: usize,
    pub shed: u64,
    /// The longest that a passed call had waited, where that is a notable part of its timeout.
    pub waited: Micros,
}

impl Shedder {
    /// Whether enough has arrived for a turn.
    pub fn can_go_on(&self, bytes: &[u8]) -> bool {
        match self.protocol {
            Protocol::Unknown => bytes.len() >= PREFACE.len() || !PREFACE.starts_with(bytes),
            Protocol::Http2 => bytes.len() >= MAX_FRAME_BYTES || Frame::first_in(bytes).is_some(),
            Protocol::Http1 | Protocol::Opaque => !bytes.is_empty(),
        }
    }

    pub fn is_http1(&self) -> bool {
        self.protocol == Protocol::Http1
    }

    /// The size of backlog at which to stop reading.
    pub fn read_ahead(&self) -> usize {
        if self.is_hurried {
            FAR_AHEAD_BYTES
        } else {
            MAX_FRAME_BYTES
        }
    }

    /// Moves one turn's bytes from the backlog to `passed`.
    pub fn take_turn(
        &mut self,
        backlog: &mut Backlog,
        passed: &mut Vec<u8>,
        allowance: usize,
        now: Micros,
    ) -> Turn {
        if self.protocol == Protocol::Unknown && self.can_go_on(&backlog.bytes) {
            self.protocol = Protocol::Http1;
            if backlog.bytes.starts_with(PREFACE) {
                passed.extend(PREFACE);
                backlog.advance(PREFACE.len());
                self.protocol = Protocol::Http2;
            }
        }
        let mut turn = Turn {
            room: allowance.min(CALLS_A_TURN),
            ..Turn::default()
        };
        if self.protocol == Protocol::Http2 {
            self.find_resets(&backlog.bytes);
        }
        while self.protocol == Protocol::Http2 && passed.len() < BYTES_A_TURN {
            let Some(frame) = Frame::first_in(&backlog.bytes) else {
                if backlog.bytes.len() >= MAX_FRAME_BYTES {
                    self.stop_following(passed);
                }
                break;
            };
            if frame.kind == HEADERS {
                if turn.passed == turn.room {
                    break;
                }
                self.judge(&frame, backlog.wait(now), now, &mut turn, passed);
            }
            // A reset of a stream that never began would otherwise be remembered for good.
            if frame.kind == RST_STREAM {
                self.abandoned.remove(&frame.stream);
            }
            let length = frame.length();
            if self.protocol == Protocol::Opaque || !self.was_shed(frame.stream) {
                passed.extend(&backlog.bytes[..length]);
            } else if frame.kind == DATA {
                self.credit = self.credit.saturating_add(frame.payload.len() as u32);
            }
            self.searched -= length;
            backlog.advance(length);
        }
        if matches!(self.protocol, Protocol::Http1 | Protocol::Opaque) {
            let length = backlog.bytes.len().min(BYTES_A_TURN);
            passed.extend(&backlog.bytes[..length]);
            backlog.advance(length);
            turn.passed += length * CALLS_A_TURN / BYTES_A_TURN;
        }
        turn
    }

    /// Whether the refusals must be sent without waiting for an answer to share their write.
    pub fn holds_much(&self) -> bool {
        self.refusals.len() + self.credit as usize >= MAX_HELD_BYTES
    }

    /// Adds the frames that the client is owed.
    pub fn write_refusals(&mut self, to: &mut Vec<u8>) {
        to.append(&mut self.refusals);
        if let credit @ 1.. = std::mem::take(&mut self.credit) {
            write_frame(to, WINDOW_UPDATE, 0, 0, &credit.to_be_bytes());
        }
    }

    fn find_resets(&mut self, bytes: &[u8]) {
        while let Some(frame) = Frame::first_in(&bytes[self.searched..]) {
            if frame.kind == RST_STREAM && frame.stream > self.last_seen {
                self.abandoned.insert(frame.stream);
            }
            self.waiting_calls += usize::from(frame.kind == HEADERS);
            self.searched += frame.length();
        }
    }

    /// Decides whether the stream of these headers is passed on or shed.
    fn judge(
        &mut self,
        headers: &Frame,
        waited: Micros,
        now: Micros,
        turn: &mut Turn,
        passed: &mut Vec<u8>,
    ) {
        let block = headers
            .header_block()
            .and_then(|block| self.scanner.scan(block));
        // Headers on a known stream are trailers, which no gRPC client sends.
        let Some(block) = block.filter(|_| headers.stream > self.last_seen) else {
            return self.stop_following(passed);
        };
        self.is_hurried = block.timeout.is_some_and(|timeout| timeout <= HURRIED);
        self.waiting_calls -= 1;
        let has_replacements = turn.passed + self.waiting_calls >= turn.room;
        let is_abandoned = !self.abandoned.is_empty() && self.abandoned.remove(&headers.stream);
        let is_late = block
            .timeout
            .is_some_and(|timeout| self.overload.sheds(timeout, waited, has_replacements, now));
        let can_shed = !block.resizes_table && self.scanner.additions.len() <= MAX_ADDITIONS_BYTES;
        let sheds = can_shed && (is_abandoned || is_late);
        if self.additions.len() > if sheds { MAX_ADDITIONS_BYTES } else { 0 } {
            self.pass_additions(passed);
        }
        let previous = std::mem::replace(&mut self.last_seen, headers.stream);
        if sheds {
            let run = self.shed.pop_back_if(|run| *run.end() == previous);
            if self.shed.len() == MAX_RUNS {
                self.shed.pop_front();
            }
            self.shed
                .push_back(run.map_or(headers.stream, |run| *run.start())..=headers.stream);
            self.additions.append(&mut self.scanner.additions);
            if !is_abandoned {
                write_frame(
                    &mut self.refusals,
                    RST_STREAM,
                    0,
                    headers.stream,
                    &REFUSED_STREAM.to_be_bytes(),
                );
            }
            turn.shed += u64::from(block.timeout.is_some());
        } else {
            turn.passed += 1;
            if block.timeout.is_some_and(|timeout| waited > timeout / 16) {
                turn.waited = turn.waited.max(waited);
            }
        }
    }

    /// Gives h2 the additions as the headers of the last shed call. They start with `:method` twice,
    /// so h2 updates its table, finds them malformed, and resets that stream without running a call.
    fn pass_additions(&mut self, passed: &mut Vec<u8>) {
        self.additions.splice(..0, [0x82, 0x82]);
        write_frame(
            passed,
            HEADERS,
            END_STREAM | END_HEADERS,
            self.last_seen,
            &self.additions,
        );
        self.additions.clear();
    }

    fn was_shed(&self, stream: u32) -> bool {
        let at = || self.shed.partition_point(|run| *run.end() < stream);
        self.shed
            .back()
            .is_some_and(|newest| stream <= *newest.end() && self.shed[at()].contains(&stream))
    }

    /// Leaves all further frames to h2, which knows what is wrong with them, if anything.
    fn stop_following(&mut self, passed: &mut Vec<u8>) {
        // This also tells h2 that the shed streams are closed, and not yet to come.
        if self.was_shed(self.last_seen) {
            self.pass_additions(passed);
        }
        (self.protocol, self.is_hurried) = (Protocol::Opaque, false);
    }
}

#[cfg(test)]
mod tests;
