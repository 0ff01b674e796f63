//! Adds the workers' counts up into the process's metrics, and into what the admin API shows.

use std::sync::Arc;

use jiff::Timestamp;
use metrics::{counter, histogram};
use parking_lot::Mutex;

use super::observer::{Collector, Observer, SeriesSweeper};
use super::recent::Recent;
use super::series::RuleSeries;
use super::worker::WorkerStats;
use crate::engine::bucket::HoldEvent;
use crate::source::Catalog;

pub struct Stats {
    catalog: Arc<Catalog>,
    totals: Mutex<Totals>,
}

struct Totals {
    workers: Vec<Arc<Mutex<WorkerStats>>>,
    /// Swapped with a worker's counts to collect them, so that no map has to grow again.
    spare: WorkerStats,
    series: RuleSeries,
    sweeper: SeriesSweeper,
    recent: Option<Recent>,
}

impl Stats {
    /// `for_admin` also keeps recent traffic, top callers and unmatched descriptors. A call is near
    /// the limit once `near_limit_ratio` of its bucket is in use.
    pub fn new(catalog: Arc<Catalog>, near_limit_ratio: f64, for_admin: bool) -> Self {
        let totals = Totals {
            workers: Vec::new(),
            spare: WorkerStats::new(near_limit_ratio, for_admin),
            series: RuleSeries::default(),
            sweeper: SeriesSweeper::default(),
            recent: for_admin.then(Recent::default),
        };
        let totals = totals.into();
        Self { catalog, totals }
    }

    /// Reads the last minutes, up to now.
    pub fn recent<T>(&self, read: impl FnOnce(&Recent) -> T) -> T {
        self.collect();
        let totals = self.totals.lock();
        read(totals.recent.as_ref().unwrap_or(&Recent::default()))
    }
}

impl Collector for Stats {
    fn add_worker(&self) -> Arc<dyn Observer> {
        let mut totals = self.totals.lock();
        let worker = WorkerStats::new(totals.spare.near_limit_ratio, totals.recent.is_some());
        let worker = Arc::new(Mutex::new(worker));
        totals.workers.push(worker.clone());
        worker
    }

    fn collect(&self) {
        let Totals {
            workers,
            spare,
            series,
            sweeper,
            recent,
        } = &mut *self.totals.lock();
        let now = Timestamp::now();
        // This sweep makes room for the series of new rules. The one below removes series that the
        // last calls of a deleted rule have brought back.
        sweeper.sweep(&self.catalog, |is_live| series.retain(is_live));
        for worker in workers {
            std::mem::swap(&mut *worker.lock(), spare);
            publish_calls(spare);
            if let Some(recent) = recent {
                recent.add(spare, now);
            }
            for (id, counts) in spare.rules.drain() {
                if series.add(id, counts) {
                    sweeper.series_added();
                }
            }
            spare.durations.clear();
            spare.calls = Default::default();
        }
        sweeper.sweep(&self.catalog, |is_live| series.retain(is_live));
    }

    fn write_series(&self, page: &mut String) {
        self.totals.lock().series.write(page);
    }
}

fn publish_calls(
    WorkerStats {
        calls, durations, ..
    }: &WorkerStats,
) {
    counter!("rategate_calls_total", "result" => "allowed").increment(calls.allowed);
    counter!("rategate_calls_total", "result" => "denied").increment(calls.denied);
    counter!("rategate_calls_total", "result" => "error").increment(calls.failed);
    counter!("rategate_calls_total", "result" => "refused").increment(calls.refused);
    counter!("rategate_calls_total", "result" => "settled").increment(calls.settled);
    for (event, name) in [
        (HoldEvent::Opened, "opened"),
        (HoldEvent::Renewed, "renewed"),
        (HoldEvent::Settled, "settled"),
        (HoldEvent::Unknown, "unknown"),
    ] {
        counter!("rategate_holds_total", "event" => name).increment(calls.holds[event as usize]);
    }
    counter!("rategate_holds_total", "event" => "expired").increment(calls.expired_slots);
    counter!("rategate_degraded_total").increment(calls.degraded);
    counter!("rategate_local_decisions_total", "by" => "lease").increment(calls.from_lease);
    counter!("rategate_local_decisions_total", "by" => "remembered_denial")
        .increment(calls.from_remembered_denial);
    counter!("rategate_unmatched_total").increment(calls.unmatched_descriptors);
    let seconds = histogram!("rategate_decision_duration_seconds");
    durations.iter().for_each(|took| seconds.record(*took));
}
