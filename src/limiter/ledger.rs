//! Collects the workers' tallies into the process's metrics, and into what the admin API shows.

mod hit_series;
mod recent;
mod series;
mod top;
mod unmatched;

use std::sync::Arc;

use jiff::Timestamp;
use metrics::{counter, histogram};
use parking_lot::Mutex;

use self::hit_series::HitSeries;
pub use self::recent::{Recent, Second};
use self::series::RuleSeries;
pub use self::top::Caller;
pub use self::unmatched::Shape;
use super::tally::Tally;

#[derive(Default)]
pub struct Ledger {
    /// Also keep envoyproxy/ratelimit's series for calls.
    as_ratelimit: bool,
    books: Mutex<Books>,
}

#[derive(Default)]
struct Books {
    tallies: Vec<Arc<Mutex<Tally>>>,
    /// Takes a tally's place when that is collected, so that none has to grow again.
    spare: Tally,
    rules: RuleSeries,
    hits: HitSeries,
    recent: Option<Recent>,
}

impl Ledger {
    /// `for_admin` also keeps recent traffic, top callers and unmatched descriptors.
    pub fn new(for_admin: bool, as_ratelimit: bool) -> Self {
        let books = Books {
            spare: Tally::new(for_admin),
            recent: for_admin.then(Recent::default),
            ..Books::default()
        };
        Self {
            as_ratelimit,
            books: books.into(),
        }
    }

    pub(super) fn open_tally(&self) -> Arc<Mutex<Tally>> {
        let mut books = self.books.lock();
        let tally = Arc::new(Mutex::new(Tally::new(books.recent.is_some())));
        books.tallies.push(tally.clone());
        tally
    }

    /// Reads the last minutes, up to now.
    pub fn recent<T>(&self, read: impl FnOnce(&Recent) -> T) -> T {
        self.collect();
        read(
            self.books
                .lock()
                .recent
                .as_ref()
                .unwrap_or(&Recent::default()),
        )
    }

    /// Call this before each scrape, and often enough in between that tallies stay small.
    pub fn collect(&self) {
        let Books {
            tallies,
            spare: tally,
            rules,
            hits,
            recent,
        } = &mut *self.books.lock();
        let now = Timestamp::now();
        for workers in tallies {
            std::mem::swap(&mut *workers.lock(), tally);
            self.publish_calls(tally);
            if let Some(recent) = recent {
                recent.add(tally, now);
            }
            tally
                .rules
                .drain()
                .for_each(|(id, counts)| rules.add(id, counts));
            tally
                .hits
                .drain()
                .for_each(|(id, counts)| hits.add(&id, None, counts));
            for ((id, path), counts) in tally.hits_by_value.drain() {
                hits.add(&id, Some(&path), counts);
            }
            tally.durations.clear();
            tally.calls = Default::default();
        }
    }

    fn publish_calls(
        &self,
        Tally {
            calls, durations, ..
        }: &Tally,
    ) {
        counter!("rategate_calls_total", "result" => "allowed").increment(calls.allowed);
        counter!("rategate_calls_total", "result" => "denied").increment(calls.denied);
        counter!("rategate_calls_total", "result" => "error").increment(calls.failed);
        counter!("rategate_calls_total", "result" => "refused").increment(calls.refused);
        counter!("rategate_degraded_total").increment(calls.degraded);
        counter!("rategate_unmatched_total").increment(calls.unmatched_descriptors);
        let seconds = histogram!("rategate_decision_duration_seconds");
        durations.iter().for_each(|took| seconds.record(*took));
        if !self.as_ratelimit {
            return;
        }

        let method = [("grpc_method", "ShouldRateLimit")];
        counter!("ratelimit_service_total_requests", &method)
            .increment(durations.len() as u64 + calls.refused);
        let errors =
            |kind| counter!("ratelimit_service_should_rate_limit_error", "err_type" => kind);
        errors("redis_error").increment(calls.failed);
        errors("service_error").increment(calls.refused);
        let seconds = histogram!("ratelimit_service_response_time_seconds", &method);
        durations.iter().for_each(|took| seconds.record(*took));
    }
}
