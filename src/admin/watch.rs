//! This replica's state, and the recent traffic of all replicas.

use std::cmp::Reverse;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::counts::{Example, Second, Shape};
use super::error::{Error, Result};
use super::fleet::{Coverage, Member};
use super::operations::Operations;
use crate::stats::{Caller, Recent, Search};

const MAX_LISTED_PROBLEMS: usize = 20;
const MAX_LISTED_RULES: usize = 50;
const MAX_SEARCH_BYTES: usize = 1024;

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Status {
    pub version: String,
    pub replica: String,
    /// Null until every source has loaded.
    pub rules: Option<usize>,
    /// Valid callers, expired or not.
    #[serde(default)]
    pub callers: usize,
    /// Whether there is a Postgres to edit rules in.
    pub editable: bool,
    pub sources: Vec<Source>,
    /// The first few invalid rules, callers and files.
    pub problems: Vec<String>,
    /// The first few overrides that can never take effect, or that win or lose only by name,
    /// and what to change about the callers' table.
    #[serde(default)]
    pub conflicts: Vec<String>,
    /// Null if the buckets are in this replica's memory.
    pub redis: Option<Redis>,
    /// This replica, and then the others that share its Redis. The fields above are of this one.
    #[serde(default)]
    pub replicas: Vec<Member>,
    /// Why other replicas are not listed.
    #[serde(default)]
    pub notes: Vec<String>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Source {
    pub name: String,
    /// Seconds since it was last read.
    pub age: Option<f64>,
    /// Why it cannot be read now.
    pub error: Option<String>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Redis {
    pub name: String,
    /// It can be reached, and has failed no call in the last seconds.
    pub up: bool,
    pub last_error: Option<String>,
    /// Keys that Redis has dropped to make room since this replica started. Null if it does not say.
    pub evicted_keys: Option<u64>,
    /// Its `maxmemory-policy`, if that lets it drop buckets.
    pub eviction_policy: Option<String>,
}

#[derive(Serialize, ToSchema)]
pub struct Traffic {
    /// The one that was asked.
    replica: String,
    fleet: Coverage,
    /// Oldest first. The last is not over yet.
    seconds: Vec<Second>,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub struct TopFilter {
    domain: Option<String>,
    rule: Option<String>,
    /// Callers in each list; 10 by default.
    limit: Option<usize>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct TopSearch {
    /// A part of the caller's entries as they are listed, such as `acme` or `key=acme`.
    pub caller: Option<String>,
    pub domain: Option<String>,
    pub rule: Option<String>,
    /// Callers in each list; 10 by default.
    pub limit: Option<usize>,
}

impl From<TopFilter> for TopSearch {
    fn from(filter: TopFilter) -> Self {
        Self {
            caller: None,
            domain: filter.domain,
            rule: filter.rule,
            limit: filter.limit,
        }
    }
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct TopCallers {
    /// The one that was asked.
    pub replica: String,
    #[serde(default)]
    pub fleet: Coverage,
    /// It covers up to this many.
    pub minutes: i64,
    /// Those that deny the most come first.
    pub rules: Vec<TopOfRule>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct TopOfRule {
    pub domain: String,
    pub rule: String,
    pub busiest: Vec<TopCaller>,
    pub most_denied: Vec<TopCaller>,
}

/// The counts are estimates once a rule is busy.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct TopCaller {
    pub caller: String,
    /// One of its calls, for `explain`.
    pub example: Example,
    pub calls: u64,
    /// With those that a shadow rule would have denied.
    pub denied: u64,
    /// For `reset`.
    pub bucket: Option<String>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct UnmatchedShapes {
    /// The one that was asked.
    pub replica: String,
    #[serde(default)]
    pub fleet: Coverage,
    pub shapes: Vec<Shape>,
}

impl Operations {
    pub(super) async fn status(&self) -> Result<Status> {
        let replica = self.replica()?;
        let (replicas, notes) = replica.fleet.members().await;
        let (catalog, now) = (&replica.shared.catalog, Timestamp::now());
        let (rules, sources) = (catalog.live().clone(), catalog.sources());
        let unreadable = sources
            .iter()
            .flat_map(|source| source.unreadable.iter().cloned());
        let invalid = rules
            .iter()
            .flat_map(|rules| rules.problems())
            .map(|(_, problem)| problem.to_string());
        Ok(Status {
            replicas,
            notes,
            version: env!("CARGO_PKG_VERSION").to_owned(),
            replica: replica.name.clone(),
            rules: rules.as_ref().map(|rules| rules.count()),
            callers: catalog.callers.load().count(),
            editable: self.database.is_some(),
            conflicts: rules
                .iter()
                .flat_map(|rules| rules.conflicts())
                .cloned()
                .chain(catalog.callers.warning().map(str::to_owned))
                .collect(),
            problems: unreadable
                .chain(invalid)
                .chain(catalog.callers.problems(MAX_LISTED_PROBLEMS))
                .take(MAX_LISTED_PROBLEMS)
                .collect(),
            sources: Vec::from_iter(sources.into_iter().map(|source| {
                Source {
                    name: source.name,
                    age: source
                        .refreshed_at
                        .map(|at| now.duration_since(at).as_secs_f64()),
                    error: source.error,
                }
            })),
            redis: replica.redis.as_ref().map(|redis| Redis {
                name: redis.address.to_string(),
                up: redis.health.is_well(),
                last_error: redis.health.last_error(),
                evicted_keys: redis.health.evictions().map(|seen| seen.keys),
                eviction_policy: redis
                    .health
                    .evictions()
                    .and_then(|seen| seen.policies.into_values().next()),
            }),
        })
    }

    pub(super) async fn traffic(&self) -> Result<Traffic> {
        let replica = self.replica()?;
        let (recent, fleet) = replica.fleet.recent(&Search::default()).await;
        Ok(Traffic {
            replica: replica.name.clone(),
            fleet,
            seconds: recent.seconds().into_iter().map(Second::from).collect(),
        })
    }

    pub(super) async fn top(&self, filter: TopSearch) -> Result<TopCallers> {
        let replica = self.replica()?;
        let texts = [&filter.caller, &filter.domain, &filter.rule];
        if texts.into_iter().flatten().map(String::len).sum::<usize>() > MAX_SEARCH_BYTES {
            let most = format!("a search can be {MAX_SEARCH_BYTES} bytes long at most");
            return Err(Error::Invalid(most));
        }
        let search = Search {
            domain: filter.domain,
            rule: filter.rule,
            caller: filter.caller,
        };
        let (recent, fleet) = replica.fleet.recent(&search).await;
        let mut callers = recent.callers();
        callers.retain(|caller| search.finds(caller));
        callers.sort_unstable_by(|a, b| (&a.rule, &a.caller).cmp(&(&b.rule, &b.caller)));

        let mut by_rule: Vec<_> = callers.chunk_by(|a, b| a.rule == b.rule).collect();
        let sums = |callers: &[Caller]| {
            callers.iter().fold((0, 0), |sum, c| {
                (
                    c.denied.saturating_add(sum.0),
                    c.calls.saturating_add(sum.1),
                )
            })
        };
        by_rule.sort_by_cached_key(|callers| Reverse(sums(callers)));
        let limit = filter.limit.unwrap_or(10);
        let rules = by_rule
            .into_iter()
            .take(MAX_LISTED_RULES)
            .map(|callers| TopOfRule {
                domain: callers[0].rule.domain.clone(),
                rule: callers[0].rule.name.clone(),
                busiest: leading(callers, limit, |caller| caller.calls),
                most_denied: leading(callers, limit, |caller| caller.denied),
            });
        Ok(TopCallers {
            replica: replica.name.clone(),
            fleet,
            minutes: Recent::MINUTES,
            rules: rules.collect(),
        })
    }

    pub(super) async fn unmatched(&self) -> Result<UnmatchedShapes> {
        let replica = self.replica()?;
        let (recent, fleet) = replica.fleet.recent(&Search::default()).await;
        Ok(UnmatchedShapes {
            replica: replica.name.clone(),
            fleet,
            shapes: recent.unmatched().into_iter().map(Shape::from).collect(),
        })
    }
}

fn leading(callers: &[Caller], limit: usize, measure: fn(&Caller) -> u64) -> Vec<TopCaller> {
    let mut callers: Vec<_> = callers
        .iter()
        .filter(|caller| measure(caller) > 0)
        .collect();
    callers.sort_by_key(|caller| Reverse(measure(caller)));
    let view = |caller: &Caller| TopCaller {
        caller: caller.caller.clone(),
        example: caller.example.to_example().into(),
        calls: caller.calls,
        denied: caller.denied,
        bucket: caller.bucket.map(|bucket| format!("{:032x}", bucket.0)),
    };
    callers.into_iter().take(limit).map(view).collect()
}
