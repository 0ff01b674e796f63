//! Rate-limit headers for the caller to put on its HTTP response.

use hyper::header::{HeaderMap, HeaderName, HeaderValue};
use jiff::Timestamp;
use parking_lot::Mutex;

use crate::engine::bucket::{Algorithm, Alignment, Limit, Micros, Role, Wait, Windows};
use crate::engine::rules::Effect;
use crate::engine::{DecidedBy, Decision, Verdict};

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum HeaderSet {
    /// Spring Cloud Gateway's four X-RateLimit headers
    Spring,
    /// RateLimit and RateLimit-Policy
    Ietf,
    /// RateLimit-Limit, -Remaining and -Reset, as envoyproxy/ratelimit writes them
    Plain,
    None,
}

#[derive(Clone, Debug)]
pub struct HeaderNames {
    pub remaining: String,
    pub replenish_rate: String,
    pub burst_capacity: String,
    pub requested_tokens: String,
    /// For the limit, the tokens left and the reset.
    pub plain: [String; 3],
}

#[derive(Clone, Debug)]
pub struct Headers {
    pub set: HeaderSet,
    pub names: HeaderNames,
}

/// Puts headers on HTTP responses. A worker uses only a few names, and parses each of them once.
#[derive(Default)]
pub struct HeaderWriter(Mutex<Vec<(String, HeaderName)>>);

impl HeaderWriter {
    /// Leaves out a header that HTTP cannot carry. `name` is ours or a setting, never a caller's.
    pub(super) fn put(&self, map: &mut HeaderMap, name: &str, value: &str) {
        let known = &mut *self.0.lock();
        let at = known.iter().position(|(text, _)| text == name).or_else(|| {
            known.push((name.to_owned(), name.parse().ok()?));
            Some(known.len() - 1)
        });
        if let (Some(at), Ok(value)) = (at, HeaderValue::from_str(value)) {
            map.insert(&known[at].1, value);
        }
    }
}

impl Headers {
    pub(super) fn write(&self, decision: &Decision, mut put: impl FnMut(&str, String)) {
        let tightest = match self.set {
            HeaderSet::None => None,
            HeaderSet::Plain => return self.plain(decision, &mut put),
            HeaderSet::Spring | HeaderSet::Ietf => decision.tightest(),
        };
        let Some(tightest) = tightest else { return };
        match self.set {
            HeaderSet::Spring => self.spring(tightest, &mut put),
            _ => ietf(decision, &mut put),
        }
        if let (false, Wait::For(wait)) = (decision.allowed, tightest.wait()) {
            put("Retry-After", whole_seconds(wait).max(1).to_string());
        }
    }

    /// The headers describe the last descriptor that was denied. If none was, they describe the
    /// first of those with the least remaining.
    fn plain(&self, decision: &Decision, put: &mut impl FnMut(&str, String)) {
        let denials = decision
            .shown_for_each_descriptor()
            .filter(|v| !v.passes() && v.rule.role == Role::Enforce);
        let denied = denials.filter_map(LimitStatus::of).last();
        let least = || {
            decision
                .shown_for_each_descriptor()
                .filter_map(LimitStatus::of)
                .min_by_key(|s| s.remaining)
        };
        if let Some(limit) = denied.or_else(least) {
            let values = [Some(limit.count), Some(limit.remaining), limit.reset];
            for (name, value) in self.names.plain.iter().zip(values) {
                value.inspect(|value| put(name, value.to_string()));
            }
        }
    }

    fn spring(&self, verdict: &Verdict, put: &mut impl FnMut(&str, String)) {
        let (rate, burst) = match (&verdict.effect, verdict.decided_by) {
            (Effect::Unlimited, _) | (_, DecidedBy::EmptyKey) => return,
            (Effect::Block(_), _) => ("0".to_owned(), 0),
            (Effect::Limit(limit), _) => (rate_per_second(limit), limit.capacity()),
        };
        let names = &self.names;
        put(&names.remaining, remaining(verdict).to_string());
        put(&names.replenish_rate, rate);
        put(&names.burst_capacity, burst.to_string());
        put(&names.requested_tokens, verdict.cost.to_string());
    }
}

/// Lists every limit that applied.
fn ietf(decision: &Decision, put: &mut impl FnMut(&str, String)) {
    let (mut policies, mut balances) = (Vec::new(), Vec::new());
    let enforced = |v: &&Verdict| v.rule.role != Role::Shadow && !v.repeated;
    for verdict in decision.verdicts.iter().filter(enforced) {
        // A written rule's name needs no escaping, but a positional rule's may hold any text.
        let unfit = |c| matches!(c, '"' | '\\') || !matches!(c, ' '..='~');
        let name = verdict.rule.id.name.replace(unfit, "_");
        match (&verdict.effect, verdict.decided_by) {
            (Effect::Limit(limit), DecidedBy::Bucket(outcome)) => {
                let (quota, window) = in_whole_seconds(limit);
                let (left, reset) = (remaining(verdict), reset_seconds(&outcome));
                policies.push(match limit.algorithm() {
                    Algorithm::Concurrency => format!(
                        "\"{name}\";q={};qu=\"concurrent-requests\"",
                        limit.capacity()
                    ),
                    _ => format!("\"{name}\";q={quota};w={window}"),
                });
                balances.push(format!("\"{name}\";r={left};t={reset}"));
            }
            (_, DecidedBy::Block) => {
                policies.push(format!("\"{name}\";q=0"));
                balances.push(format!("\"{name}\";r=0"));
            }
            _ => {}
        }
    }
    if !policies.is_empty() {
        put("RateLimit-Policy", policies.join(", "));
        put("RateLimit", balances.join(", "));
    }
}

/// A verdict in whole numbers and whole seconds, as Envoy's statuses and headers tell it.
pub(super) struct LimitStatus {
    pub count: u64,
    pub window: u64,
    /// 0 on a denial, because Envoy's headers show the status with the least remaining.
    pub remaining: u64,
    pub reset: Option<u64>,
}

impl LimitStatus {
    /// `None` if no limit applied, or its bucket was not read.
    pub fn of(verdict: &Verdict) -> Option<Self> {
        match (&verdict.effect, verdict.decided_by) {
            (Effect::Limit(limit), DecidedBy::Bucket(outcome)) => {
                let (count, window) = in_whole_seconds(limit);
                let remaining = if outcome.fits() { outcome.remaining } else { 0 };
                let reset = Some(reset_seconds(&outcome));
                Some(Self {
                    count,
                    window,
                    remaining,
                    reset,
                })
            }
            (Effect::Block(period), _) => {
                let reset = verdict.rule.reporting().block_resets.then(|| {
                    let now = Timestamp::now().as_microsecond() as Micros;
                    whole_seconds(Windows::new(*period, Alignment::default()).at(now).end - now)
                });
                Some(Self {
                    count: 0,
                    window: whole_seconds(period.micros()),
                    remaining: 0,
                    reset,
                })
            }
            _ => None,
        }
    }
}

/// -1 if no limit applied or the balance is unknown, as in Spring.
pub(super) fn remaining(verdict: &Verdict) -> i64 {
    match verdict.decided_by {
        DecidedBy::Bucket(outcome) => outcome.remaining as i64,
        DecidedBy::Block => 0,
        DecidedBy::Exemption | DecidedBy::EmptyKey | DecidedBy::Nothing | DecidedBy::DenyPolicy => {
            -1
        }
    }
}

/// The wait of a denied charge, or else the time until its bucket is full.
fn reset_seconds(outcome: &crate::engine::bucket::Outcome) -> u64 {
    match outcome.wait {
        Wait::For(wait) => whole_seconds(wait).max(1),
        Wait::None | Wait::Forever => whole_seconds(outcome.reset_after),
    }
}

/// Rounded up, so that a client that waits this long is not early.
fn whole_seconds(time: Micros) -> u64 {
    time.div_ceil(1_000_000)
}

/// The limit as a count and a window of whole seconds, which is all that headers can say.
fn in_whole_seconds(limit: &Limit) -> (u64, u64) {
    let period = limit.period().micros();
    let seconds = whole_seconds(period);
    // A window's capacity is its rate and any grant.
    let rate = if limit.algorithm().is_window() {
        limit.capacity()
    } else {
        limit.rate()
    };
    let count = u128::from(rate) * u128::from(seconds * 1_000_000) / u128::from(period);
    (count as u64, seconds)
}

fn rate_per_second(limit: &Limit) -> String {
    let (rate, period) = (limit.rate() * 1_000_000, limit.period().micros());
    if rate.is_multiple_of(period) {
        return (rate / period).to_string();
    }
    // Nine places show the slowest rate, one a year.
    let billionths = (u128::from(rate) * 2_000_000_000 / u128::from(period)).div_ceil(2);
    let (whole, part) = (
        (billionths / 1_000_000_000) as u64,
        (billionths % 1_000_000_000) as u32,
    );
    let mut decimal = format!("{whole}.{part:09}");
    decimal.truncate(decimal.trim_end_matches('0').trim_end_matches('.').len());
    decimal
}
