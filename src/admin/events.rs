//! Searching the events in Postgres.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::error::{Error, Result};
use super::inspect::Question;
use super::operations::Operations;
use crate::engine::Plan;
use crate::source::postgres::{EventFilter, EventTable};
use crate::stats::events::{Event, MAX_TEXT_BYTES};
use crate::stats::printable;

const MOST_EVENTS: u32 = 10_000;

#[derive(Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct EventSearch {
    /// Finds the events that have all its entries, and those of the buckets that it is charged to
    /// now. With only a `domain` it finds all of that domain, and with nothing, all.
    pub call: Question,
    #[schema(value_type = Option<String>, format = DateTime)]
    pub since: Option<Timestamp>,
    #[schema(value_type = Option<String>, format = DateTime)]
    pub until: Option<Timestamp>,
    /// How many events: 50 by default, 10,000 at most.
    pub limit: Option<u32>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct FoundEvents {
    /// The newest first.
    pub events: Vec<EventView>,
    /// There are older ones too.
    pub more: bool,
}

/// What one rule did to one bucket, `count` times. The details are those of the first time.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct EventView {
    pub id: String,
    /// `denied`, `shadow_denied`, `locked_out` or `near_limit`.
    pub kind: String,
    #[schema(value_type = String, format = DateTime)]
    pub first_at: Timestamp,
    #[schema(value_type = String, format = DateTime)]
    pub last_at: Timestamp,
    pub count: u64,
    pub domain: String,
    pub rule: String,
    /// A block has none.
    pub bucket: Option<String>,
    /// The values that the rule counts by, as `KEY=VALUE`. Empty if all callers share the bucket.
    pub caller: Vec<String>,
    /// The whole descriptor, with what callers' rows added to it.
    pub entries: Vec<String>,
    /// The tokens in use, and the most that the bucket holds. Absent if the bucket was not read.
    pub used: Option<u64>,
    pub capacity: Option<u64>,
    /// When the call would have passed or, for `near_limit`, when nothing would be in use.
    #[schema(value_type = Option<String>, format = DateTime)]
    pub until: Option<Timestamp>,
    /// Redis gave no answer, so the failure policy decided.
    pub degraded: bool,
    /// The host name of the replica that decided.
    pub replica: String,
}

impl Operations {
    pub(super) async fn events(&self, search: EventSearch) -> Result<FoundEvents> {
        let EventSearch {
            call: question,
            since,
            until,
            limit,
        } = search;
        let invalid = |why: &str| Err(Error::Invalid(why.into()));
        let Some(database) = &self.database else {
            return invalid(
                "events are searched in Postgres, and this service has no --database-url",
            );
        };
        let limit @ 1..=MOST_EVENTS = limit.unwrap_or(50) else {
            return invalid(&format!("`limit` must be from 1 to {MOST_EVENTS}"));
        };
        if since.zip(until).is_some_and(|(since, until)| until < since) {
            return invalid("`until` is before `since`");
        }

        let (mut domain, mut digests, mut buckets) = (question.domain.clone(), None, Vec::new());
        if question.route.is_some() || question.key.is_some() || !question.entries.is_empty() {
            let (replica, rules) = (self.replica()?, self.snapshot().await?);
            let call = question.look(&replica.limiter)?;
            let sent = call.descriptors()[0].sent().iter();
            digests = Some(sent.map(|e| Event::digest(&e.key, &e.value)).collect());
            // An event keeps one call's entries, so a shared bucket's may not have this caller's.
            let charges = Plan::new(&rules, &replica.shared.policy, &call).charges;
            buckets.extend(
                charges
                    .iter()
                    .map(|charge| Event::bucket_name(charge.bucket)),
            );
            domain = Some(call.domain().to_owned());
        }
        let filter = EventFilter {
            domain: domain.map(|domain| printable(domain, MAX_TEXT_BYTES)),
            digests,
            buckets,
            since,
            until,
            limit: limit + 1,
        };
        let mut events = EventTable::new(database.clone()).search(filter).await?;
        let more = events.len() > limit as usize;
        events.truncate(limit as usize);
        Ok(FoundEvents { events, more })
    }
}
