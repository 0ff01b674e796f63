//! Puts requests in the order of their times. A log has them in the order in which they ended.

use super::access_log::Request;

/// Some 600,000 requests. The newer half stays behind, so a line may be half that many lines late.
pub const MAX_HELD_BYTES: usize = 64 * 1024 * 1024;

pub struct Reorder {
    held: Vec<Request>,
    bytes: usize,
    max_bytes: usize,
}

impl Reorder {
    pub fn new(max_bytes: usize) -> Self {
        Self {
            held: Vec::new(),
            bytes: 0,
            max_bytes,
        }
    }

    pub fn push(&mut self, request: Request, release: impl FnMut(Request)) {
        self.bytes += request.size();
        self.held.push(request);
        if self.bytes > self.max_bytes {
            self.release_down_to(self.max_bytes / 2, release);
        }
    }

    pub fn finish(mut self, release: impl FnMut(Request)) {
        self.release_down_to(0, release);
    }

    fn release_down_to(&mut self, bytes: usize, release: impl FnMut(Request)) {
        // The sort is stable, so requests of one time keep the log's order.
        self.held.sort_by_key(|request| request.time);
        let mut count = 0;
        while self.bytes > bytes {
            self.bytes -= self.held[count].size();
            count += 1;
        }
        self.held.drain(..count).for_each(release);
    }
}
