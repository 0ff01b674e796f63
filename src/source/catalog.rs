//! Adds up what the sources have read, and keeps the live snapshot.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use arc_swap::{ArcSwapOption, Guard};
use foldhash::HashSet;
use futures_util::FutureExt;
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::sync::{Notify, SetOnce};

use super::callers::LiveCallers;
use super::in_background;
use super::pacing::Pacing;
use super::rule_test::RuleTest;
use crate::engine::callers::CallerSpec;
use crate::engine::rules::{Definition, MatcherSpec, Origin, RuleError, RuleSet};

/// A broken import can reject thousands of rules at once.
pub(super) const MAX_LOGGED_REJECTIONS: usize = 20;

/// A rule's domain and name.
pub type RuleKey = (String, String);

#[derive(Default)]
pub struct Catalog {
    pub callers: LiveCallers,
    live: ArcSwapOption<RuleSet>,
    sources: Mutex<Vec<Source>>,
    changed: Notify,
    loaded: SetOnce<()>,
    hurry: Notify,
    pacing: Pacing,
    /// The invalid rules that have no last good version, for Postgres to look up in its history.
    wanted: Mutex<HashSet<RuleKey>>,
    /// Snapshots built from sources that were all valid, and from others.
    builds: [AtomicU64; 2],
}

struct Source {
    status: SourceStatus,
    /// `None` until it has loaded.
    holds: Option<LoadedRules>,
}

#[derive(Clone, Debug, Default)]
pub struct SourceStatus {
    /// Fit to show: it holds no password.
    pub name: String,
    /// When the source last proved to be readable, changed or not.
    pub refreshed_at: Option<Timestamp>,
    /// Why it cannot be read now.
    pub error: Option<String>,
    /// Files or rows that could not be read as rules.
    pub unreadable: Vec<String>,
}

/// All that one source holds.
#[derive(Clone, Debug, Default)]
pub struct LoadedRules {
    pub definitions: Vec<Arc<Definition>>,
    pub matchers: Vec<Arc<dyn MatcherSpec>>,
    /// Those of files, which are all valid. A list for each document.
    pub callers: Vec<Arc<[CallerSpec]>>,
    /// Those of files. Only `rules validate` runs them.
    pub tests: Vec<Arc<RuleTest>>,
    /// The domains that files name at their top, with rules or without.
    pub domains: Vec<String>,
    pub unreadable: Vec<String>,
    /// Earlier versions of invalid rules, for where this process has none of its own.
    pub last_good: Vec<Arc<Definition>>,
    /// The rules that it has looked for such a version of, whether or not it found one.
    pub searched: HashSet<RuleKey>,
    /// Whether the source is Postgres, where a rule that a file overrides can come and go.
    pub is_database: bool,
}

impl<'a> FromIterator<&'a LoadedRules> for LoadedRules {
    fn from_iter<I: IntoIterator<Item = &'a Self>>(parts: I) -> Self {
        let mut all = Self::default();
        for part in parts {
            all.definitions.extend_from_slice(&part.definitions);
            all.matchers.extend_from_slice(&part.matchers);
            all.callers.extend_from_slice(&part.callers);
            all.tests.extend_from_slice(&part.tests);
            all.domains.extend_from_slice(&part.domains);
            all.unreadable.extend_from_slice(&part.unreadable);
            all.last_good.extend_from_slice(&part.last_good);
            all.searched.extend(part.searched.iter().cloned());
            all.is_database |= part.is_database;
        }
        all
    }
}

/// Invalid rules in a file, which stop the start: there is no last good version to serve.
#[derive(Debug, thiserror::Error)]
#[error("{}", .0.join("\n"))]
pub struct BadStart(pub Vec<String>);

impl Catalog {
    /// No snapshot is built until every source added has loaded.
    pub fn add_source(self: &Arc<Self>, name: String) -> SourceHandle {
        self.add(format!("rules from {name}"), name)
    }

    /// The same for a source that holds only callers.
    pub fn add_callers_source(self: &Arc<Self>, place: &str) -> SourceHandle {
        let name = format!("callers from {place}");
        self.add(name.clone(), name)
    }

    fn add(self: &Arc<Self>, subject: String, name: String) -> SourceHandle {
        let mut sources = self.sources.lock();
        sources.push(Source {
            status: SourceStatus {
                name,
                ..SourceStatus::default()
            },
            holds: None,
        });
        SourceHandle {
            catalog: self.clone(),
            source: sources.len() - 1,
            subject,
        }
    }

    /// Takes no lock, and writes to no memory that threads share.
    pub fn live(&self) -> Guard<Option<Arc<RuleSet>>> {
        self.live.load()
    }

    /// Waits for the first snapshot.
    pub async fn loaded(&self) {
        self.loaded.wait().await;
    }

    /// Makes the Postgres sources look for changes now, since NOTIFY does not arrive everywhere.
    pub fn hurry(&self) {
        self.callers.hurry.notify_one();
        self.hurry.notify_one();
    }

    /// How many snapshots were built from valid sources, and how many from others.
    pub fn builds(&self) -> [u64; 2] {
        self.builds
            .each_ref()
            .map(|count| count.load(Ordering::Relaxed))
    }

    pub fn sources(&self) -> Vec<SourceStatus> {
        let sources = self.sources.lock();
        sources.iter().map(|source| source.status.clone()).collect()
    }

    /// Builds a snapshot whenever a source changes or a rule expires. It returns only if the first
    /// snapshot has invalid rules in files.
    pub async fn keep_current(&self) -> BadStart {
        loop {
            // What has changed so far goes into this snapshot.
            self.changed.notified().now_or_never();
            if let Some(all) = self.all() {
                let (previous, all_readable) = (self.live.load_full(), all.unreadable.is_empty());
                let (live, started) = (previous.clone(), Instant::now());
                let (rules, all) = in_background(move || {
                    let served = live.as_deref().map_or(&[][..], RuleSet::accepted);
                    let last_good = [&all.last_good, served].concat();
                    let rules =
                        RuleSet::with_last_good(&all.definitions, &last_good, Timestamp::now());
                    (rules.with_matchers(&all.matchers, live.as_deref()), all)
                })
                .await;
                let valid = all_readable && rules.problems().next().is_none();
                if previous.is_none()
                    && !valid
                    && let Some(bad_start) = bad_start(&all)
                {
                    return bad_start;
                }
                // The first snapshot waits for the history, or it would lift an invalid block.
                let is_first = previous.is_none();
                if all.is_database && self.ask_history(&rules, &all, is_first) && is_first {
                    self.changed.notified().await;
                    continue;
                }
                self.builds[usize::from(!valid)].fetch_add(1, Ordering::Relaxed);
                log_reload(&rules, previous.as_deref());
                let rules = Arc::new(rules);
                self.live.store(Some(rules.clone()));
                let _ = self.loaded.set(());
                in_background(move || log_new_conflicts(&rules, previous.as_deref())).await;
                if !is_first {
                    self.pacing.rest(started.elapsed()).await;
                }
            }
            let _ = tokio::time::timeout(self.time_to_next_expiry(), self.changed.notified()).await;
        }
    }

    /// Asks the Postgres source to search its history for the invalid rules that have no last good
    /// version. Returns whether an answer is still to come.
    fn ask_history(&self, rules: &RuleSet, all: &LoadedRules, is_first: bool) -> bool {
        let rejected = rules.rejected().iter();
        let mut lacking: HashSet<_> = rejected.map(|r| r.definition.spec.key()).collect();
        if !lacking.is_empty() {
            for definition in rules.accepted() {
                lacking.remove(&definition.spec.key());
            }
        }
        let mut wanted = self.wanted.lock();
        // Until the first snapshot serves, earlier requests are repeated, since nothing else keeps
        // the versions that the history gave.
        if !is_first {
            wanted.clear();
        }
        wanted.extend(lacking.iter().map(|&(d, n)| (d.to_owned(), n.to_owned())));
        let unanswered = !wanted.is_subset(&all.searched);
        if unanswered {
            self.hurry();
        }
        unanswered
    }

    /// What the sources hold, once each has loaded.
    pub fn all(&self) -> Option<LoadedRules> {
        let sources = self.sources.lock();
        sources.iter().map(|source| source.holds.as_ref()).collect()
    }

    fn time_to_next_expiry(&self) -> Duration {
        let expiry = self.live().as_ref().and_then(|rules| rules.next_expiry());
        expiry.map_or(Duration::MAX, |expiry| {
            let left = Timestamp::now().duration_until(expiry);
            left.try_into().unwrap_or_default()
        })
    }

    /// Sets the gauges that describe the rules. Called before each scrape.
    pub fn update_metrics(&self) {
        self.callers.update_metrics();
        let (sources, live) = (self.sources(), self.live());
        let unreadable: usize = sources.iter().map(|source| source.unreadable.len()).sum();
        let (loaded, rejected) = live
            .as_ref()
            .map_or((0, 0), |rules| (rules.count(), rules.problems().count()));
        let stalest = sources.iter().map(|s| s.refreshed_at.unwrap_or_default());
        let stalest = stalest.min().unwrap_or_else(Timestamp::now);
        metrics::gauge!("rategate_rules_loaded").set(loaded as f64);
        metrics::gauge!("rategate_rules_rejected").set((rejected + unreadable) as f64);
        metrics::gauge!("rategate_rules_refreshed_timestamp_seconds")
            .set(stalest.as_duration().as_secs_f64());
    }
}

/// Judges the files without Postgres's rules, so that no edit there can stop a replica's start.
fn bad_start(all: &LoadedRules) -> Option<BadStart> {
    let mut own = all.definitions.clone();
    own.retain(|definition| definition.origin != Origin::Postgres);
    if all.is_database {
        let alone = RuleSet::new(&own, None, Timestamp::now());
        let rejected = alone.rejected().iter();
        let orphans = rejected.filter(|r| matches!(r.error, RuleError::NoSuchRule(_)));
        let orphans: HashSet<_> = orphans.map(|r| Arc::as_ptr(&r.definition)).collect();
        own.retain(|definition| !orphans.contains(&Arc::as_ptr(definition)));
    }
    let rules = RuleSet::new(&own, None, Timestamp::now()).with_matchers(&all.matchers, None);
    let in_files = rules
        .problems()
        .filter(|(origin, _)| matches!(origin, Origin::File { .. }));
    let problems: Vec<_> = in_files.map(|(_, problem)| problem.to_string()).collect();
    (!problems.is_empty()).then_some(BadStart(problems))
}

fn log_reload(rules: &RuleSet, previous: Option<&RuleSet>) {
    let of_rules = rules
        .rejected()
        .iter()
        .map(|r| (r.to_string(), rules.has_last_good(r)));
    let of_domains = rules
        .matchers()
        .errors
        .iter()
        .map(|e| (e.to_string(), rules.matchers().get(&e.domain).is_some()));
    for (rejection, has_last_good) in of_rules.chain(of_domains).take(MAX_LOGGED_REJECTIONS) {
        match has_last_good {
            true => tracing::error!("rule rejected; its last good version serves: {rejection}"),
            false => tracing::error!("rule rejected, and it limits nothing: {rejection}"),
        }
    }
    let (active, rejected) = (rules.count(), rules.problems().count());
    match previous {
        Some(_) => tracing::info!(active, rejected, "rules reloaded"),
        None => tracing::debug!(active, rejected, "rules loaded"),
    }
}

/// Files and plain SQL are checked by no edit, so the log is where their authors hear of these.
fn log_new_conflicts(rules: &RuleSet, previous: Option<&RuleSet>) {
    let known = previous.map_or(&[][..], RuleSet::conflicts);
    for conflict in rules
        .conflicts()
        .iter()
        .filter(|conflict| !known.contains(conflict))
    {
        tracing::warn!("{conflict}");
    }
}

/// What a source uses to report its rules and its status to the catalog.
pub struct SourceHandle {
    catalog: Arc<Catalog>,
    source: usize,
    /// What it reads, for the log.
    subject: String,
}

impl SourceHandle {
    /// Waits until the last change is live and the rest after it is over. A source calls this before
    /// each read, so that the edits made meanwhile share one reload.
    pub async fn rested(&self) {
        self.catalog.pacing.rested().await;
    }

    /// Replaces what this source holds. `reading` is how long it took to read.
    pub fn loaded(&self, loaded: LoadedRules, reading: Duration) {
        self.unchanged();
        // No rest follows the first snapshot, which may need a source to read again.
        if self.catalog.live().is_some() {
            self.catalog.pacing.changed(reading);
        }
        let mut sources = self.catalog.sources.lock();
        let source = &mut sources[self.source];
        let known = &source.status.unreadable;
        let new = loaded.unreadable.iter().filter(|p| !known.contains(p));
        for problem in new.take(MAX_LOGGED_REJECTIONS) {
            tracing::error!("cannot read rules; the last good ones, if any, serve: {problem}");
        }
        source.status.unreadable.clone_from(&loaded.unreadable);
        source.holds = Some(loaded);
        self.catalog.changed.notify_one();
    }

    pub(super) fn callers(&self) -> &LiveCallers {
        &self.catalog.callers
    }

    /// Waits for [`Catalog::hurry`].
    pub async fn hurried(&self) {
        self.catalog.hurry.notified().await;
    }

    /// The invalid rules of which the catalog has no last good version.
    pub fn wanted(&self) -> HashSet<RuleKey> {
        self.catalog.wanted.lock().clone()
    }

    pub fn live(&self) -> Option<Arc<RuleSet>> {
        self.catalog.live.load_full()
    }

    /// The rules of the other sources that have loaded.
    pub fn other_definitions(&self) -> Vec<Arc<Definition>> {
        let sources = self.catalog.sources.lock();
        let others = sources
            .iter()
            .enumerate()
            .filter(|(at, _)| *at != self.source);
        let held = others.filter_map(|(_, source)| source.holds.as_ref());
        held.flat_map(|held| &held.definitions).cloned().collect()
    }

    /// The source was read, and holds what it held.
    pub fn unchanged(&self) {
        let status = &mut self.catalog.sources.lock()[self.source].status;
        status.refreshed_at = Some(Timestamp::now());
        if status.error.take().is_some() {
            tracing::info!("{} can be read again", status.name);
        }
    }

    /// The source cannot be read. Its last good rules go on serving.
    pub fn failed(&self, error: &dyn std::fmt::Display) {
        metrics::counter!("rategate_rules_refresh_errors_total").increment(1);
        let status = &mut self.catalog.sources.lock()[self.source].status;
        let error = error.to_string();
        if status.error.as_ref() != Some(&error) {
            tracing::warn!(error, "cannot read {}; trying again", self.subject);
        }
        status.error = Some(error);
    }
}
