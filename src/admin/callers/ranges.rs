//! Only the narrowest row around an address applies, so a new row can lift a range's `list=deny`.

use std::iter::successors;

use foldhash::HashMap;
use ipnet::IpNet;

use super::browse::has_expired;
use super::merge::key_of;
use crate::engine::callers::{CallerSpec, CallerValue};

/// The keys that each live range adds, by domain and entry.
#[derive(Default)]
pub struct Ranges(HashMap<(String, String), HashMap<IpNet, Vec<String>>>);

impl Ranges {
    /// Of two rows for one range, the later counts.
    pub fn note(&mut self, row: &CallerSpec) {
        if let Ok(CallerValue::Range(net)) = row.value.parse()
            && net.prefix_len() < net.max_prefix_len()
            && !has_expired(row)
        {
            let keys = row.adds.iter().map(|item| key_of(item).to_owned());
            self.0
                .entry(scope(row))
                .or_default()
                .insert(net, keys.collect());
        }
    }

    /// The keys that the next wider range adds and `row` does not.
    pub fn hidden_by(&self, row: &CallerSpec) -> impl Iterator<Item = &String> {
        let wider = || {
            let Ok(CallerValue::Range(net)) = row.value.parse() else {
                return None;
            };
            let ranges = self.0.get(&scope(row))?;
            successors(net.supernet(), IpNet::supernet).find_map(|net| ranges.get(&net))
        };
        let is_hidden =
            move |key: &&String| row.adds.iter().all(|item| key_of(item) != key.as_str());
        wider().into_iter().flatten().filter(is_hidden)
    }
}

fn scope(row: &CallerSpec) -> (String, String) {
    (row.domain().to_owned(), row.entry.clone())
}

pub fn hiding_warning(who: &str, key: &str) -> String {
    format!(
        "a wider range's `{key}` no longer applies to {who}, since only the narrowest row counts; \
         to keep it, add that key there too"
    )
}
