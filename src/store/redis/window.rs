//! When a batcher may send its next batch.
//!
//! A few batches in flight are enough for a Redis that is near. With one that is far, they would all
//! leave in a moment, and the calls after them would wait a round trip before starting their own. So
//! further batches leave at a steady pace, as many as the round trip has room for.

use std::time::Duration;

use tokio::time::Instant;

/// Several small batches in flight keep both Redis and this thread busy.
pub(super) const BATCHES_IN_FLIGHT: usize = 8;
/// Redis does nothing else while a script runs, which takes about a millisecond for this many
/// charges. A single call with more is not split, and gets a batch of its own.
pub(super) const MAX_BATCH_CHARGES: usize = 512;
const PACE: Duration = Duration::from_micros(500);
/// Paced batches give a stalled Redis no more to catch up on than the usual ones can.
const MAX_CHARGES: usize = BATCHES_IN_FLIGHT * MAX_BATCH_CHARGES;

pub(super) enum NextBatch {
    Now,
    /// No sooner than this, with all the calls that are waiting by then.
    Paced(Instant),
    AfterAReply,
}

pub(super) struct Window {
    batches: usize,
    charges: usize,
    last_sent: Instant,
}

impl Window {
    pub fn new() -> Self {
        Self {
            batches: 0,
            charges: 0,
            last_sent: Instant::now(),
        }
    }

    pub fn sent(&mut self, charges: usize) {
        self.batches += 1;
        self.charges += charges;
        self.last_sent = Instant::now();
    }

    pub fn answered(&mut self, charges: usize) {
        self.batches -= 1;
        self.charges -= charges;
    }

    pub fn next_batch(&self, round_trip: Duration) -> NextBatch {
        // Twice the shortest round trip leaves room for the longer ones.
        let has_room = PACE * (self.batches as u32) < round_trip * 2;
        if self.batches < BATCHES_IN_FLIGHT {
            NextBatch::Now
        } else if self.charges < MAX_CHARGES && has_room {
            NextBatch::Paced(self.last_sent + PACE)
        } else {
            NextBatch::AfterAReply
        }
    }
}
