//! How far away Redis is, as the shortest of its recent round trips.
//!
//! The shortest is the distance without the queues on the way. Slow replies do not raise it unless
//! they go on, and one quick reply lowers it at once.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

/// A period lasts until it has had both this time and this many replies. A stall makes many replies
/// slow in one moment, and a quiet connection may have one reply in a long time.
const PERIOD: Duration = Duration::from_millis(100);
const PERIOD_REPLIES: usize = 3;
/// After this long without a reply, nothing is known.
const FORGET_AFTER: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct RoundTrip(Mutex<Option<Recent>>);

struct Recent {
    /// The shortest in the previous period.
    previous: Option<Duration>,
    current: Duration,
    replies: usize,
    period_began: Instant,
    last_reply: Instant,
}

impl RoundTrip {
    pub fn record(&self, took: Duration, now: Instant) {
        let new_period = |previous| Recent {
            previous,
            current: took,
            replies: 1,
            period_began: now,
            last_reply: now,
        };
        let mut recent = self.0.lock();
        match recent.as_mut().filter(|recent| recent.is_fresh(now)) {
            None => *recent = Some(new_period(None)),
            Some(recent)
                if recent.replies >= PERIOD_REPLIES && now - recent.period_began >= PERIOD =>
            {
                *recent = new_period(Some(recent.current));
            }
            Some(recent) => {
                recent.current = recent.current.min(took);
                recent.replies += 1;
                recent.last_reply = now;
            }
        }
    }

    /// A new connection may lead to another server.
    pub fn forget(&self) {
        *self.0.lock() = None;
    }

    /// Zero until there has been a reply.
    pub fn shortest(&self) -> Duration {
        self.0.lock().as_ref().map_or_default(Recent::shortest)
    }

    /// Whether every reply for over a period has taken longer than is left until `deadline`.
    pub fn rules_out(&self, deadline: Instant, now: Instant) -> bool {
        self.0.lock().as_ref().is_some_and(|recent| {
            recent.shortest() > deadline - now && recent.previous.is_some() && recent.is_fresh(now)
        })
    }
}

impl Recent {
    fn shortest(&self) -> Duration {
        self.previous
            .map_or(self.current, |previous| previous.min(self.current))
    }

    fn is_fresh(&self, now: Instant) -> bool {
        now - self.last_reply < FORGET_AFTER
    }
}
