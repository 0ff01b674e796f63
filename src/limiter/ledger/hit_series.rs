//! envoyproxy/ratelimit's Prometheus series for each limit in its format.

use foldhash::HashMap;
use metrics::{Counter, counter};

use super::series::MAX_LABELLED;
use crate::limiter::tally::Hits;
use crate::rules::RuleId;

const NAMES: [&str; 5] = [
    "ratelimit_service_rate_limit_total_hits",
    "ratelimit_service_rate_limit_within_limit",
    "ratelimit_service_rate_limit_near_limit",
    "ratelimit_service_rate_limit_over_limit",
    "ratelimit_service_rate_limit_shadow_mode",
];

type Labels = Vec<(&'static str, String)>;

#[derive(Default)]
pub(super) struct HitSeries {
    series: HashMap<Labels, [Counter; 5]>,
    /// How many of them hold callers' values. With a cap of their own, they crowd out no limit.
    by_value: usize,
}

impl HitSeries {
    /// `path` is the limit's, with a caller's values in it.
    pub fn add(&mut self, id: &RuleId, path: Option<&str>, hits: Hits) {
        let known = |labels: &Labels| self.series.contains_key(labels);
        let by_value = path.map(|path| labels(&id.domain, path));
        let by_value = by_value.filter(|labels| self.by_value < MAX_LABELLED || known(labels));
        let plain = || {
            let room = self.series.len() - self.by_value < MAX_LABELLED;
            Some(labels(&id.domain, &id.name)).filter(|labels| room || known(labels))
        };
        let is_new_value = by_value.as_ref().is_some_and(|labels| !known(labels));
        let labels = by_value
            .or_else(plain)
            .unwrap_or_else(|| labels("", "(other)"));
        self.by_value += usize::from(is_new_value);

        let register = |labels: &Labels| NAMES.map(|name| counter!(name, labels));
        let counters = self.series.entry(labels).or_insert_with_key(register);
        let Hits {
            total,
            within_limit,
            near_limit,
            over_limit,
            shadow_mode,
        } = hits;
        let counts = [total, within_limit, near_limit, over_limit, shadow_mode];
        counters
            .iter()
            .zip(counts)
            .for_each(|(counter, count)| counter.increment(count));
    }
}

/// That service makes one dotted statsd name, and takes its first three parts as labels.
fn labels(domain: &str, path: &str) -> Labels {
    let name = format!("{domain}.{path}").replace([':', '|', '\\'], "_");
    let parts: Vec<&str> = name.split('.').collect();
    let is_octet =
        |part: &str| (1..=3).contains(&part.len()) && part.bytes().all(|b| b.is_ascii_digit());
    let is_digit = |c: char| c.is_ascii_digit();

    let (mut labels, mut rest) = (Labels::new(), parts.as_slice());
    for label in ["domain", "key1", "key2"] {
        let Some((first, after)) = rest.split_first() else {
            break;
        };
        let mut value = (*first).to_owned();
        rest = after;
        // The dots of an IPv4 address divide nothing.
        while let [b, c, d, after @ ..] = rest
            && value.ends_with(is_digit)
            && is_octet(b)
            && is_octet(c)
            && d.starts_with(is_digit)
        {
            (value, rest) = (format!("{value}_{b}_{c}_{d}"), after);
        }
        labels.push((label, value));
    }
    labels
}
