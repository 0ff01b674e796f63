//! A replica's recent traffic as bytes for another replica: deflated JSON, cut to a given size.

use std::cmp::Reverse;
use std::io::Read;
use std::sync::Arc;

use flate2::Compression;
use flate2::read::{DeflateDecoder, DeflateEncoder};
use foldhash::HashMap;
use serde::{Deserialize, Serialize};

use super::counts::{RuleCounts, entry};
use super::recent::{Minute, Recent, Second};
use super::samples::Sample;
use super::top::{Caller, ranked};
use super::unmatched::Seen;
use crate::engine::bucket::BucketId;
use crate::engine::rules::RuleId;

const MAX_JSON_BYTES: usize = 2 * 1024 * 1024;
/// About what a caller with short values takes in a report.
const BYTES_A_CALLER: usize = 48;

/// Which callers someone wants to see.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Search {
    pub domain: Option<String>,
    pub rule: Option<String>,
    /// A part of the caller's entries.
    pub caller: Option<String>,
}

impl Search {
    pub fn finds(&self, Caller { rule, caller, .. }: &Caller) -> bool {
        let is = |wanted: &Option<String>, text| wanted.as_ref().is_none_or(|name| name == text);
        is(&self.domain, &rule.domain)
            && is(&self.rule, &rule.name)
            && self
                .caller
                .as_ref()
                .is_none_or(|part| caller.contains(part))
    }
}

/// Replicas of different versions read each other's, so a change may only add a field. Each list
/// has its most telling items first.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Report {
    /// The time, and the calls allowed, denied and degraded.
    seconds: Vec<(i64, [u64; 3])>,
    /// The domain, the name, and the calls allowed, denied, denied in shadow and near the limit.
    rules: Vec<(String, String, [u64; 4])>,
    callers: Vec<ReportedCaller>,
    unmatched: Vec<Seen>,
    /// Some rules, callers or shapes did not fit.
    pub is_cut: bool,
    /// How many of the callers that were searched for did not fit.
    pub found_but_cut: usize,
}

/// The rule's domain and name, the bucket, the entries, an example, and the calls and denials.
type ReportedCaller = (String, String, Option<u128>, String, Sample, [u64; 2]);

impl Report {
    /// At most `most_bytes`, which must be some kilobytes. The callers that any of `searches` finds
    /// are the last to be cut.
    pub fn encode(recent: &Recent, searches: &[Search], most_bytes: usize) -> Vec<u8> {
        let (mut report, found) = Self::of(recent, searches);
        let mut most_items = most_bytes / BYTES_A_CALLER;
        loop {
            report.cut_to(most_items);
            report.found_but_cut = found.saturating_sub(most_items);
            let (json, mut bytes) = (serde_json::to_vec(&report).unwrap_or_default(), Vec::new());
            let deflated =
                DeflateEncoder::new(&json[..], Compression::default()).read_to_end(&mut bytes);
            let fits =
                deflated.is_ok() && bytes.len() <= most_bytes && json.len() <= MAX_JSON_BYTES;
            if fits || most_items == 0 {
                return bytes;
            }
            most_items /= 2;
        }
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let (mut inflated, mut json) = (
            DeflateDecoder::new(bytes).take(MAX_JSON_BYTES as u64),
            Vec::new(),
        );
        inflated.read_to_end(&mut json).ok()?;
        serde_json::from_slice(&json).ok()
    }

    /// With the number of callers that the searches find.
    fn of(recent: &Recent, searches: &[Search]) -> (Self, usize) {
        let mut by_rule = HashMap::<_, RuleCounts>::default();
        for (id, counts) in recent.minutes.iter().flat_map(|minute| &minute.rules) {
            *entry(&mut by_rule, id) += *counts;
        }
        let mut rules = Vec::from_iter(by_rule.into_iter().map(|(id, c)| {
            let counts = [c.allowed, c.denied, c.shadow_denied, c.near_limit];
            (id.domain.clone(), id.name.clone(), counts)
        }));
        rules.sort_unstable_by_key(|(.., counts)| Reverse(counts[..3].iter().sum::<u64>()));

        // The narrower a search, the sooner its callers come, so that a wide one cannot crowd it out.
        let mut callers = ranked(recent.callers(), |c| (c.rule.digest(), [c.calls, c.denied]));
        let breadth = |search: &Search| callers.iter().filter(|(_, c)| search.finds(c)).count();
        let searches = Vec::from_iter(searches.iter().map(|search| (breadth(search), search)));
        callers.sort_by_cached_key(|(rank, caller)| {
            let finding = searches.iter().filter(|(_, search)| search.finds(caller));
            let narrowest = finding.map(|(breadth, _)| *breadth).min();
            (
                narrowest.unwrap_or(usize::MAX),
                *rank,
                Reverse(caller.calls),
            )
        });
        let found = callers.partition_point(|(_, c)| searches.iter().any(|(_, s)| s.finds(c)));
        let callers = callers.into_iter().map(|(_, c)| {
            let (domain, name) = (c.rule.domain.clone(), c.rule.name.clone());
            let bucket = c.bucket.map(|bucket| bucket.0);
            (
                domain,
                name,
                bucket,
                c.caller,
                c.example,
                [c.calls, c.denied],
            )
        });

        let seconds = recent.seconds.iter();
        let seconds = seconds.map(|s| (s.at, [s.allowed, s.denied, s.degraded]));
        let report = Self {
            seconds: seconds.filter(|(_, counts)| *counts != [0; 3]).collect(),
            rules,
            callers: callers.collect(),
            unmatched: recent.unmatched.commonest().cloned().collect(),
            ..Self::default()
        };
        (report, found)
    }

    fn cut_to(&mut self, most: usize) {
        let items = |all: &Self| all.rules.len() + all.callers.len() + all.unmatched.len();
        let before = items(self);
        self.rules.truncate(2 * most);
        self.callers.truncate(most);
        self.unmatched.truncate(most / 4);
        self.is_cut |= items(self) < before;
    }

    /// Adds it to `sum`, which holds only reports.
    pub fn add_to(self, sum: &mut Recent) {
        let seconds = self.seconds.into_iter().take(60 * Recent::MINUTES as usize);
        for (at, [allowed, denied, degraded]) in seconds {
            sum.add_second(Second {
                at,
                allowed,
                denied,
                degraded,
            });
        }
        for seen in self.unmatched {
            sum.unmatched.add_reported(seen);
        }
        let mut minute: Minute = Arc::unwrap_or_clone(sum.minutes.pop_back().unwrap_or_default());
        for (domain, name, [allowed, denied, shadow_denied, near_limit]) in self.rules {
            *entry(&mut minute.rules, &RuleId::new(&domain, &name)) += RuleCounts {
                allowed,
                denied,
                shadow_denied,
                near_limit,
                unaligned: 0,
            };
        }
        for (domain, name, bucket, caller, example, [calls, denied]) in self.callers {
            minute.top.add_reported(Caller {
                rule: RuleId::new(&domain, &name),
                bucket: bucket.map(BucketId),
                caller,
                example,
                calls,
                denied,
            });
        }
        sum.minutes.push_back(minute.into());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn traffic(callers: impl IntoIterator<Item = (String, u64)>) -> Recent {
        let caller = |(name, calls)| {
            let (domain, rule, bucket) = ("d".into(), "r".into(), Some(fastrand::u128(..)));
            (domain, rule, bucket, name, Sample::default(), [calls, 0])
        };
        let report = Report {
            callers: callers.into_iter().map(caller).collect(),
            ..Report::default()
        };
        let mut recent = Recent::default();
        report.add_to(&mut recent);
        recent
    }

    #[test]
    fn a_report_that_is_cut_keeps_the_busiest_and_those_searched_for() {
        let recent = traffic((1..=5000).map(|n| (format!("key={n};"), n)));
        let search = |part: &str| Search {
            caller: Some(part.into()),
            ..Search::default()
        };
        let bytes = Report::encode(&recent, &[search("key"), search("=7;")], 4096);
        assert!(bytes.len() <= 4096);
        let report = Report::decode(&bytes).unwrap();
        assert!(report.is_cut);
        assert_eq!(report.found_but_cut + report.callers.len(), 5000);
        assert_eq!(
            [&report.callers[0].3, &report.callers[1].3],
            ["key=7;", "key=5000;"]
        );
    }

    #[test]
    fn counts_that_are_too_large_to_add_stay_at_the_most() {
        let recent = traffic([("key=a".into(), u64::MAX)]);
        let (bytes, mut sum) = (Report::encode(&recent, &[], 4096), recent.clone());
        Report::decode(&bytes).unwrap().add_to(&mut sum);
        assert_eq!(
            Vec::from_iter(sum.callers().iter().map(|c| c.calls)),
            [u64::MAX]
        );
    }

    #[test]
    fn a_report_that_inflates_past_the_bound_is_not_read() {
        let read = |spaces| {
            let (json, mut bytes) = (" ".repeat(spaces) + "{}", Vec::new());
            let mut deflated = DeflateEncoder::new(json.as_bytes(), Compression::fast());
            deflated.read_to_end(&mut bytes).unwrap();
            Report::decode(&bytes).is_some()
        };
        assert_eq!([read(10), read(MAX_JSON_BYTES)], [true, false]);
    }
}
