//! What the lookup of callers did to a call, and which entries then make a bucket one caller's own.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::misses::is_impersonal;
use crate::engine::callers::Callers;
use crate::engine::rules::{Entry, PerValue};
use crate::engine::{Call, Verdict};
use crate::stats::printable;

/// An entry that more rows than this add names a group, such as a region, and not a customer.
const MOST_ROWS_OF_A_CALLER: usize = 100;

/// One entry that was looked up. Its value is left out, since it may be an API key.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct Lookup {
    /// The entry's key.
    pub entry: String,
    /// Whether a caller has its value, and has not expired.
    pub found: bool,
    /// As `KEY=VALUE`.
    pub adds: Vec<String>,
    /// The keys of the call's own entries that those took the place of.
    pub replaces: Vec<String>,
}

pub(super) fn lookups(call: &Call, callers: &Callers) -> Vec<Lookup> {
    let (descriptor, text) = (&call.descriptors()[0], |bytes: &[u8]| {
        printable(bytes, usize::MAX)
    });
    let sent = descriptor.sent();
    let lookup = |entry: &Entry| {
        let row = descriptor
            .additions()
            .find(|(source, _)| std::ptr::eq(*source, entry));
        let added = row.map_or_default(|(_, added)| added).iter();
        let replacing = added
            .clone()
            .filter(|added| sent.iter().any(|own| own.key == added.key));
        Lookup {
            entry: text(&entry.key),
            found: row.is_some(),
            adds: added
                .map(|added| format!("{}={}", text(&added.key), text(&added.value)))
                .collect(),
            replaces: replacing.map(|added| text(&added.key)).collect(),
        }
    };
    let looked_up = sent
        .iter()
        .filter(|entry| callers.have_entry(call.domain(), &entry.key));
    looked_up.map(lookup).collect()
}

/// The entries that make the verdict's bucket this caller's own. None if others share it.
pub(super) fn callers_own_entries<'a>(
    verdict: &Verdict,
    call: &'a Call,
    callers: &Callers,
) -> Vec<&'a Entry> {
    let entries = verdict.rule.entries_of(&call.descriptors()[0]);
    let own = callers_own_values(verdict, call, callers).into_iter();
    own.map(|per| &entries[per.position]).collect()
}

pub(super) fn callers_own_values<'a>(
    verdict: &'a Verdict,
    call: &'a Call,
    callers: &Callers,
) -> Vec<PerValue<'a>> {
    let (rule, entries) = (
        verdict.rule,
        verdict.rule.entries_of(&call.descriptors()[0]),
    );
    let is_own = |per: &PerValue| {
        let entry = &entries[per.position];
        match (added_for(entry, call), call.route_and_key_entries()) {
            _ if per.is_catch_all() => false,
            (Some(_), _) => {
                !is_impersonal(&String::from_utf8_lossy(per.key))
                    && rule.tells_callers_apart(per)
                    && !callers.more_than_add(MOST_ROWS_OF_A_CALLER, entry)
            }
            (None, Some(_)) => per.key == b"key",
            (None, None) => per.key != b"route" && rule.tells_callers_apart(per),
        }
    };
    rule.per_values(entries).filter(is_own).collect()
}

/// The sent entry whose row added this one, if one did.
pub(super) fn added_for<'a>(entry: &Entry, call: &'a Call) -> Option<&'a Entry> {
    let mut additions = call.descriptors()[0].additions();
    let (source, _) = additions.find(|(_, added)| added.element_offset(entry).is_some())?;
    Some(source)
}
