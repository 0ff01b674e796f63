//! What a connection needs of the protocol spoken on it.

use std::time::Instant;

use anyhow::Result;

use super::results::Results;

/// Whether one more call may start.
#[derive(Clone, Copy, PartialEq)]
pub enum Room {
    Free,
    /// The server has yet to grant more bytes.
    NoWindow,
    /// The connection is at its limit of calls, or is going away.
    NoStream,
}

pub trait Protocol: Send {
    fn room(&self) -> Room;

    fn open_calls(&self) -> usize;

    /// Whether the server has sent what it begins with.
    fn is_greeted(&self) -> bool {
        true
    }

    /// Resets the calls that were due by `due`, if the protocol can.
    fn give_up(&mut self, _due: Instant, _output: &mut Vec<u8>, _: &mut Results) {}

    fn send(&mut self, request: &[u8], due: Instant, output: &mut Vec<u8>);

    /// Handles the complete messages at the start of `input`, and returns their length.
    fn receive(
        &mut self,
        input: &[u8],
        output: &mut Vec<u8>,
        results: &mut Results,
    ) -> Result<usize>;
}
