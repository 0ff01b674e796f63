//! Literal pieces with any bytes between them, matched in one pass.

use std::sync::Arc;

use memchr::memmem;

use crate::engine::rules::{OverBudget, WorkBudget};

/// For setting up the search for one piece, beside a step for each of its bytes.
const STEPS_A_PIECE: usize = 50;

#[derive(Clone, Debug)]
pub(super) struct Wildcard(Arc<[Box<[u8]>]>);

impl Wildcard {
    pub fn new(pieces: &[String]) -> Self {
        Self(pieces.iter().map(|piece| piece.as_bytes().into()).collect())
    }

    pub fn pieces(&self) -> impl Iterator<Item = &[u8]> {
        self.0.iter().map(|piece| &**piece)
    }

    pub fn matches(&self, value: &[u8], budget: &mut WorkBudget) -> Result<bool, OverBudget> {
        let [first, inner @ .., last] = &*self.0 else {
            return Ok(self.pieces().eq([value]));
        };
        budget.spend((first.len() + last.len()) / 8)?;
        let between = value.strip_prefix(&**first);
        let Some(mut rest) = between.and_then(|rest| rest.strip_suffix(&**last)) else {
            return Ok(false);
        };
        // The earliest place for a piece leaves the most room for the others, so no other is tried.
        for piece in inner {
            let found = memmem::find(rest, piece);
            budget.spend(steps_to_find(piece, found.unwrap_or(rest.len())))?;
            match found {
                Some(at) => rest = &rest[at + piece.len()..],
                None => return Ok(false),
            }
        }
        Ok(true)
    }

    pub fn most_steps(&self, length: usize) -> usize {
        self.pieces()
            .map(|piece| steps_to_find(piece, length))
            .sum()
    }
}

fn steps_to_find(piece: &[u8], skipped: usize) -> usize {
    // memchr leaves SIMD for the Two-Way algorithm on longer pieces.
    let steps_a_byte = if piece.len() > 32 { 4 } else { 1 };
    STEPS_A_PIECE + steps_a_byte * (piece.len() + skipped)
}
