//! Lets a burst of edits share one reload.
//!
//! A reload is followed by a rest in proportion to the time that it took, and a source that has
//! just reported a change reads nothing more until that rest is over. An edit that comes alone finds
//! no rest under way, so it waits for nothing.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::watch;

/// So reloads take a third of the time at most, unless `LONGEST_REST` cuts the rests short.
const REST_FACTOR: u32 = 2;
/// A reload can also be slow because the CPU is busy or Postgres is, and edits must still get through.
const LONGEST_REST: Duration = Duration::from_secs(10);

pub(super) fn rest_after(reload: Duration) -> Duration {
    LONGEST_REST.min(reload * REST_FACTOR)
}

#[derive(Default)]
pub(super) struct Pacing {
    /// From a source's report of a change until the end of the next rest.
    busy: watch::Sender<bool>,
    /// The time that sources have spent reading their changes since the last rest began.
    reading: Mutex<Duration>,
}

impl Pacing {
    /// A source has read a change, which took this long.
    pub fn changed(&self, reading: Duration) {
        *self.reading.lock() += reading;
        self.busy.send_replace(true);
    }

    /// Follows the building of a snapshot, which took this long.
    pub async fn rest(&self, building: Duration) {
        let reload = std::mem::take(&mut *self.reading.lock()) + building;
        tokio::time::sleep(rest_after(reload)).await;
        self.busy.send_replace(false);
    }

    pub async fn rested(&self) {
        // It fails only once the sender is gone, and `self` holds that.
        let _ = self.busy.subscribe().wait_for(|busy| !busy).await;
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use tokio::time::{Instant, sleep, timeout};

    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    #[tokio::test(start_paused = true)]
    async fn a_source_that_always_has_a_change_reloads_a_third_of_the_time() {
        let (pacing, mut reloads) = (Pacing::default(), 0);
        let (changes, mut changed) = tokio::sync::mpsc::unbounded_channel();
        let source = async {
            loop {
                pacing.rested().await;
                sleep(SECOND).await;
                pacing.changed(SECOND);
                changes.send(()).unwrap();
            }
        };
        let catalog = async {
            while changed.recv().await.is_some() {
                sleep(SECOND).await;
                reloads += 1;
                pacing.rest(SECOND).await;
            }
        };
        let _ = timeout(60 * SECOND, async { tokio::join!(source, catalog) }).await;
        assert_eq!(reloads, 10);
    }

    #[tokio::test(start_paused = true)]
    async fn a_lone_edit_does_not_wait_and_no_rest_is_long() {
        let (pacing, started) = (Pacing::default(), Instant::now());
        assert!(pacing.rested().now_or_never().is_some());
        pacing.changed(60 * SECOND);
        assert!(pacing.rested().now_or_never().is_none());
        pacing.rest(SECOND).await;
        assert_eq!(started.elapsed(), LONGEST_REST);
        assert!(pacing.rested().now_or_never().is_some());
    }
}
