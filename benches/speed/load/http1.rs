//! HTTP/1.1 with keep-alive, one request at a time, for answers that state their length.

use std::time::Instant;

use anyhow::{Context, Result};

use super::protocol::{Protocol, Room};
use super::results::{Answer, Results};

#[derive(Default)]
pub struct Http1 {
    /// When the open request was due.
    open: Option<Instant>,
}

impl Protocol for Http1 {
    fn room(&self) -> Room {
        self.open.map_or(Room::Free, |_| Room::NoStream)
    }

    fn open_calls(&self) -> usize {
        self.open.iter().count()
    }

    fn send(&mut self, request: &[u8], due: Instant, output: &mut Vec<u8>) {
        output.extend_from_slice(request);
        self.open = Some(due);
    }

    fn receive(&mut self, input: &[u8], _: &mut Vec<u8>, results: &mut Results) -> Result<usize> {
        let Some((head, body)) = str::from_utf8(input)?.split_once("\r\n\r\n") else {
            return Ok(0);
        };
        let mut headers = head.lines().filter_map(|line| line.split_once(": "));
        let length = headers.find(|(name, _)| name.eq_ignore_ascii_case("content-length"));
        if body.len()
            < length
                .context("an answer has no content-length")?
                .1
                .parse()?
        {
            return Ok(0);
        }
        let answer = match head.split(' ').nth(1) {
            Some("200") => Answer::Allowed,
            Some("429") => Answer::Denied,
            _ => Answer::Failed,
        };
        let due = self.open.take().context("an answer to no request")?;
        results.record(answer, due, Instant::now());
        Ok(input.len())
    }
}
