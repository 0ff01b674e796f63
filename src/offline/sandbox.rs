//! The limiter with the rules and callers of some files, buckets of its own, and a clock to set.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use futures_util::FutureExt;
use jiff::Timestamp;

use crate::admin::{Explanation, Question};
use crate::engine::bucket::Algorithm;
use crate::engine::callers::{CallerSpec, CallerTable, Callers};
use crate::engine::rules::{Effect, FailurePolicy, Mode, Rule, RuleSet};
use crate::engine::{Call, DEFAULT_LIMIT, Decision, Policy, parse_limit};
use crate::limiter::{Limiter, Shared};
use crate::source::LoadedRules;
use crate::store::{AnyStore, Clock, MemoryStore};

/// The times that the clock takes, in seconds: from the year 2000 to 2200.
pub(super) const CLOCK_SECONDS: Range<i64> = 946_684_800..7_258_118_400;
/// So many that none is evicted, which would change answers. Refilled buckets are still swept.
const MAX_BUCKETS: usize = 1 << 30;

pub struct Sandbox {
    files: LoadedRules,
    rules: RuleSet,
    /// When a rule last expired, as of the time at which `rules` were compiled.
    last_expiry: Option<Timestamp>,
    callers: Callers,
    now: Timestamp,
    clock: Arc<AtomicU64>,
    limiter: Limiter,
}

impl Sandbox {
    pub fn new(files: LoadedRules, now: Timestamp) -> Self {
        let clock = Arc::new(AtomicU64::new(now.as_microsecond().unsigned_abs()));
        let table = CallerTable::of(files.callers.iter().flat_map(|list| &**list));
        let (rules, last_expiry) = compile(&files, now);
        Self {
            rules,
            last_expiry,
            callers: Callers {
                from_files: table.into(),
                ..Callers::default()
            },
            limiter: limiter(&clock),
            files,
            now,
            clock,
        }
    }

    pub fn rules(&self) -> &RuleSet {
        &self.rules
    }

    pub async fn explain(&self, question: &Question) -> anyhow::Result<Explanation> {
        Ok(question
            .explain(&self.limiter, &self.rules, &self.callers)
            .await?)
    }

    pub(super) fn callers(&self) -> impl Iterator<Item = &CallerSpec> {
        self.files.callers.iter().flat_map(|list| &**list)
    }

    pub(super) fn now(&self) -> Timestamp {
        self.now
    }

    /// Rules and callers expire by this time too. It must be within [`CLOCK_SECONDS`].
    pub(super) fn set_time(&mut self, now: Timestamp) {
        self.now = now;
        self.clock
            .store(now.as_microsecond().unsigned_abs(), Ordering::Relaxed);
        if self.rules.next_expiry().is_some_and(|end| end <= now)
            || self.last_expiry.is_some_and(|end| end > now)
        {
            (self.rules, self.last_expiry) = compile(&self.files, now);
        }
    }

    pub(super) fn refill_all(&mut self) {
        self.limiter = limiter(&self.clock);
    }

    /// Turns off the `concurrency` rules, for calls that nobody will settle. Gives their domains and names.
    pub(super) fn turn_off_concurrency(&mut self) -> Vec<(String, String)> {
        let counts_slots = |rule: &&Rule| matches!(rule.effect, Effect::Limit(limit) if limit.algorithm() == Algorithm::Concurrency);
        let rules = self.rules.active().iter().filter(counts_slots);
        let mut keys: Vec<_> = rules
            .map(|rule| (rule.id.domain.clone(), rule.id.name.clone()))
            .collect();
        keys.sort_unstable();
        for definition in &mut self.files.definitions {
            let key = definition.spec.key();
            if keys
                .binary_search_by(|(domain, name)| (&**domain, &**name).cmp(&key))
                .is_ok()
            {
                Arc::make_mut(definition).spec.mode = Mode::Off;
            }
        }
        if !keys.is_empty() {
            (self.rules, self.last_expiry) = compile(&self.files, self.now);
        }
        keys
    }

    /// Leaves only the rules that match by their terms. Says whether `domain` had others.
    pub(super) fn drop_matchers(&mut self, domain: &str) -> bool {
        let had_one = self.rules.matchers().get(domain).is_some();
        if had_one {
            self.files.matchers.clear();
            (self.rules, self.last_expiry) = compile(&self.files, self.now);
        }
        had_one
    }

    /// Adds the entries of the call's callers. Do this once for a call.
    pub(super) fn look_up(&self, call: &mut Call) {
        self.callers.look_up(call, || self.now);
    }

    pub(super) fn decide(&self, call: &Call) -> Decision<'_> {
        at_once(self.limiter.decide(&self.rules, call, None))
    }

    pub(super) fn dry_run(&self, call: &Call) -> Decision<'_> {
        at_once(self.limiter.dry_run(&self.rules, call))
    }
}

fn at_once<T, E>(deciding: impl Future<Output = Result<T, E>>) -> T {
    let decided = deciding.now_or_never().and_then(Result::ok);
    decided.expect("the memory store neither waits nor fails")
}

/// The rules as of `now`, and when the last of them expired before it.
fn compile(files: &LoadedRules, now: Timestamp) -> (RuleSet, Option<Timestamp>) {
    let rules = RuleSet::new(&files.definitions, None, now).with_matchers(&files.matchers, None);
    let expiries = files.definitions.iter().filter_map(|d| d.spec.expires_at);
    (rules, expiries.filter(|&end| end <= now).max())
}

/// Set up as `rategate serve` is by default.
fn limiter(clock: &Arc<AtomicU64>) -> Limiter {
    let memory = Arc::new(MemoryStore::new(MAX_BUCKETS, Clock::Manual(clock.clone())));
    let shared = Shared {
        policy: Policy::new(FailurePolicy::Local, parse_limit(DEFAULT_LIMIT).ok(), false),
        catalog: Arc::default(),
        memory: memory.clone(),
        collectors: Vec::new(),
    };
    Limiter::new(shared.into(), AnyStore::Memory(memory))
}
