//! Counts decisions as that service does, for its Prometheus series.

use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use metrics::{counter, histogram};
use parking_lot::Mutex;

use super::drop_in::DropIn;
use super::hit_series::{HitSeries, Hits};
use super::tree::{Leaf, Tree};
use crate::engine::rules::{RuleId, RuleSet};
use crate::engine::{Call, DecidedBy, Decision, Verdict};
use crate::source::Catalog;
use crate::stats::{Collector, Observer, SeriesSweeper, entry};

/// The most paths with callers' values that a worker counts between collections, which is more than
/// can get a series. Further hits are counted without the caller's values.
const MAX_VALUE_PATHS: usize = 4096;

pub struct Metrics {
    catalog: Arc<Catalog>,
    settings: Settings,
    totals: Mutex<Totals>,
}

#[derive(Clone, Copy)]
struct Settings {
    near_limit_ratio: f64,
    /// Also keep the series for calls and for loads, and not only those of each limit.
    for_whole_service: bool,
    /// Dots in keys and values become underscores, where they would start the next label.
    undotted: bool,
}

#[derive(Default)]
struct Totals {
    workers: Vec<Arc<Worker>>,
    series: HitSeries,
    sweeper: SeriesSweeper,
}

#[repr(align(128))]
struct Worker {
    settings: Settings,
    counts: Mutex<Counts>,
}

#[derive(Default)]
struct Counts {
    durations: Vec<Duration>,
    failed: u64,
    refused: u64,
    hits: HashMap<Arc<RuleId>, Hits>,
    /// The same, where the configuration puts callers' values in a limit's path.
    hits_by_value: HashMap<(Arc<RuleId>, String), Hits>,
    /// A rule's name does not tell the dots between its steps from those inside them.
    undotted_names: HashMap<Arc<RuleId>, String>,
}

impl Metrics {
    pub fn new(catalog: Arc<Catalog>, near_limit_ratio: f64, drop_in: Option<&DropIn>) -> Self {
        Self {
            catalog,
            settings: Settings {
                near_limit_ratio,
                for_whole_service: drop_in.is_some(),
                undotted: drop_in.is_some_and(|drop_in| drop_in.undotted_labels),
            },
            totals: Mutex::default(),
        }
    }
}

impl Collector for Metrics {
    fn add_worker(&self) -> Arc<dyn Observer> {
        let (settings, counts) = (self.settings, Mutex::default());
        let worker = Arc::new(Worker { settings, counts });
        self.totals.lock().workers.push(worker.clone());
        worker
    }

    fn collect(&self) {
        let Totals {
            workers,
            series,
            sweeper,
        } = &mut *self.totals.lock();
        sweeper.sweep(&self.catalog, |is_live| series.retain(is_live));
        for worker in workers {
            let counts = std::mem::take(&mut *worker.counts.lock());
            if self.settings.for_whole_service {
                counts.publish_calls();
            }
            let plain = counts.hits.into_iter().map(|(id, hits)| (id, None, hits));
            let by_value = counts
                .hits_by_value
                .into_iter()
                .map(|((id, path), hits)| (id, Some(path), hits));
            for (id, path, hits) in plain.chain(by_value) {
                let name = counts.undotted_names.get(&id).unwrap_or(&id.name);
                if series.add(&id, name, path.as_deref(), hits) {
                    sweeper.series_added();
                }
            }
        }
        sweeper.sweep(&self.catalog, |is_live| series.retain(is_live));
        if self.settings.for_whole_service {
            let [valid, invalid] = self.catalog.builds();
            counter!("ratelimit_service_config_load_success").absolute(valid);
            counter!("ratelimit_service_config_load_error").absolute(invalid);
        }
    }

    fn write_series(&self, page: &mut String) {
        self.totals.lock().series.write(page);
    }
}

impl Observer for Worker {
    fn decided(&self, rules: &RuleSet, call: &Call, decision: Option<&Decision>, took: Duration) {
        if self.settings.for_whole_service {
            let mut counts = self.counts.lock();
            counts.durations.push(took);
            counts.failed += u64::from(decision.is_none());
        }
        let (Some(tree), Some(decision)) = (Tree::of(rules, call.domain()), decision) else {
            return;
        };
        let mut counts = self.counts.lock();
        for verdict in decision.verdicts.iter().filter(|verdict| !verdict.repeated) {
            if let Some(leaf) = tree.leaf_of(verdict.rule) {
                let near = decision.cost_near_limit(verdict, self.settings.near_limit_ratio);
                counts.record_hits(call, verdict, leaf, near, self.settings.undotted);
            }
        }
    }

    fn refused(&self) {
        self.counts.lock().refused += 1;
    }
}

impl Counts {
    fn record_hits(
        &mut self,
        call: &Call,
        verdict: &Verdict,
        leaf: &Leaf,
        near: u64,
        undotted: bool,
    ) {
        let (descriptor, id) = (&call.descriptors()[verdict.descriptor], &verdict.rule.id);
        if descriptor.refund || descriptor.settles || verdict.decided_by == DecidedBy::Exemption {
            return;
        }
        if undotted && !self.undotted_names.contains_key(id) {
            self.undotted_names.insert(id.clone(), leaf.undotted_path());
        }
        let has_room = self.hits_by_value.len() < MAX_VALUE_PATHS;
        let hits = match has_room
            .then(|| leaf.metric_path(descriptor.sent(), undotted))
            .flatten()
        {
            Some(path) => self.hits_by_value.entry((id.clone(), path)).or_default(),
            None => entry(&mut self.hits, id),
        };
        // That service's limits are 32-bit numbers, so a larger cost would say nothing more.
        let cost = verdict.cost.min(u32::MAX.into());
        hits.total += cost;
        if verdict.passes() {
            hits.within_limit += cost;
            hits.near_limit += near;
        } else {
            hits.over_limit += cost;
            hits.shadow_mode += cost * u64::from(verdict.rule.is_shadow());
        }
    }

    fn publish_calls(&self) {
        let method = [("grpc_method", "ShouldRateLimit")];
        let calls = self.durations.len() as u64 + self.refused;
        counter!("ratelimit_service_total_requests", &method).increment(calls);
        let errors =
            |kind| counter!("ratelimit_service_should_rate_limit_error", "err_type" => kind);
        errors("redis_error").increment(self.failed);
        errors("service_error").increment(self.refused);
        let seconds = histogram!("ratelimit_service_response_time_seconds", &method);
        self.durations.iter().for_each(|took| seconds.record(*took));
    }
}
