//! What the process knows of Redis's state, for the log, the metrics and the console.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use redis::RedisError;

use super::large_calls::LargeCalls;

/// An outage fails many batches a second, so errors are logged only this often.
const LOG_EVERY: Duration = Duration::from_secs(10);
/// How long Redis is reported as unwell after a failed call. It may be connected and yet refuse to
/// write or answer too late, which the breakers do not show.
const FAILURE_SHOWS_FOR: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Health {
    state: Mutex<State>,
    /// How busy large calls are keeping it.
    pub(super) large_calls: LargeCalls,
}

#[derive(Clone, Default)]
pub struct Evictions {
    /// How many keys, ours or not, Redis has dropped to make room since this process started.
    pub keys: u64,
    /// The `maxmemory-policy` of each server that may drop keys, by the server's run id.
    pub policies: BTreeMap<String, String>,
}

#[derive(Default)]
struct State {
    evictions: Option<Evictions>,
    open_breakers: usize,
    last_error: Option<String>,
    last_failed: Option<Instant>,
    last_logged: Option<Instant>,
}

impl Health {
    /// Whether every worker reaches every shard.
    pub fn is_up(&self) -> bool {
        self.state.lock().open_breakers == 0
    }

    /// Whether it is up, and no call has failed in the last [`FAILURE_SHOWS_FOR`].
    pub fn is_well(&self) -> bool {
        let state = self.state.lock();
        let long_ago = |at: Instant| at.elapsed() > FAILURE_SHOWS_FOR;
        state.open_breakers == 0 && state.last_failed.is_none_or(long_ago)
    }

    pub fn last_error(&self) -> Option<String> {
        self.state.lock().last_error.clone()
    }

    /// `None` until Redis has told us.
    pub fn evictions(&self) -> Option<Evictions> {
        self.state.lock().evictions.clone()
    }

    pub(super) fn set_evictions(&self, evictions: Evictions) {
        self.state.lock().evictions = Some(evictions);
    }

    pub(super) fn failed(&self, error: &RedisError) {
        metrics::counter!("rategate_redis_errors_total").increment(1);
        let mut state = self.state.lock();
        state.last_error = Some(error.to_string());
        state.last_failed = Some(Instant::now());
        if state.last_logged.is_none_or(|at| at.elapsed() > LOG_EVERY) {
            state.last_logged = Some(Instant::now());
            tracing::warn!(%error, "Redis failed; its calls get the failure policy");
        }
    }

    /// Records that a call was not stored by its deadline, for any reason. While a breaker is open
    /// this does nothing, so that the error which opened it stays on show.
    pub(super) fn missed_a_call(&self) {
        let mut state = self.state.lock();
        if state.open_breakers == 0 {
            if state
                .last_failed
                .is_none_or(|at| at.elapsed() > FAILURE_SHOWS_FOR)
            {
                state.last_error = Some("it answered a call too late, or not at all".to_owned());
            }
            state.last_failed = Some(Instant::now());
        }
    }

    pub(super) fn breaker_opened(&self) {
        self.state.lock().open_breakers += 1;
    }

    pub(super) fn breaker_closed(&self) {
        let mut state = self.state.lock();
        state.open_breakers -= 1;
        state.last_failed = None;
        if state.open_breakers == 0 && state.last_logged.take().is_some() {
            tracing::info!("Redis is back; answers are exact again");
        }
    }
}
