//! The bytes that a connection has read and not yet passed on, and when they arrived.

use std::collections::VecDeque;

use bytes::{Buf, BytesMut};

use super::deadline::Micros;

#[derive(Default)]
pub(super) struct Backlog {
    pub bytes: BytesMut,
    /// Oldest first.
    reads: VecDeque<Read>,
    /// How much of the oldest read has been passed on.
    passed: usize,
}

/// Bytes that were read together, and that arrived between these two times.
struct Read {
    length: usize,
    earliest: Micros,
    latest: Micros,
}

impl Backlog {
    /// Notes when the last `length` bytes arrived.
    pub fn arrived(&mut self, length: usize, earliest: Micros, latest: Micros) {
        self.reads.push_back(Read {
            length,
            earliest,
            latest,
        });
    }

    /// How long the first byte has waited, supposing that its read's bytes came at an even rate.
    pub fn wait(&self, now: Micros) -> Micros {
        self.reads.front().map_or(0, |read| {
            let later = (read.latest - read.earliest) * self.passed as u64 / read.length as u64;
            now - (read.earliest + later)
        })
    }

    pub fn advance(&mut self, count: usize) {
        self.bytes.advance(count);
        self.passed += count;
        while let Some(read) = self.reads.pop_front_if(|read| read.length <= self.passed) {
            self.passed -= read.length;
        }
    }
}
