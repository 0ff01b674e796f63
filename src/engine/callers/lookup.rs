//! Adds to a call's descriptors what the callers' rows say of them.

use std::sync::Arc;

use jiff::Timestamp;

use super::table::{CallerTable, Columns, Row};
use crate::engine::Call;
use crate::engine::rules::{Descriptor, Entry, OverBudget, WorkBudget};

/// For making an entry, besides copying its bytes and comparing its key.
const STEPS_AN_ENTRY: usize = 100;

#[derive(Clone, Default)]
pub struct Callers {
    pub from_files: Arc<CallerTable>,
    pub from_database: Arc<CallerTable>,
}

/// Each table that has rows in a call's domain.
type InDomain<'a> = [Option<(&'a CallerTable, &'a Columns)>; 2];

impl Callers {
    pub fn count(&self) -> usize {
        self.tables().iter().map(|table| table.count()).sum()
    }

    /// The clock is read only if the call's domain has callers.
    pub fn look_up(&self, call: &mut Call, now: impl FnOnce() -> Timestamp) {
        let tables = self.in_domain(&call.domain);
        if tables.iter().all(Option::is_none) {
            return;
        }
        let (now, mut budget) = (now(), WorkBudget::for_call(call.size()));
        let mut descriptors = call.descriptors.iter_mut();
        let done = descriptors.try_for_each(|one| add_to(one, tables, now, &mut budget));
        // Skipping the rest would let a caller pad a call to get past a deny-list, so it is denied.
        call.budget_left = Some(done.map_or(WorkBudget::SPENT, |()| budget));
    }

    /// Whether entries with this key are looked up.
    pub fn have_entry(&self, domain: &str, key: &[u8]) -> bool {
        let mut tables = self.in_domain(domain).into_iter().flatten();
        tables.any(|(_, columns)| columns.contains_key(key))
    }

    /// Whether more than `count` rows add this entry. It may read every row.
    pub fn more_than_add(&self, count: usize, entry: &Entry) -> bool {
        let rows = self.tables().into_iter().flat_map(CallerTable::rows);
        let mut adding =
            rows.filter(|row| row.adds().any(|added| added == (&entry.key, &entry.value)));
        adding.nth(count).is_some()
    }

    /// In their order of precedence.
    fn tables(&self) -> [&CallerTable; 2] {
        [&self.from_files, &self.from_database]
    }

    fn in_domain(&self, domain: &str) -> InDomain<'_> {
        self.tables()
            .map(|table| Some((table, table.columns(domain)?)))
    }
}

/// Where the rows of two entries add the same key, that of the earlier entry wins.
fn add_to(
    descriptor: &mut Descriptor,
    tables: InDomain,
    now: Timestamp,
    budget: &mut WorkBudget,
) -> Result<(), OverBudget> {
    let sent = descriptor.entries.len();
    for source in 0..sent {
        let Some(row) = find(&descriptor.entries[source], tables, now, budget)? else {
            continue;
        };
        let entries = &mut descriptor.entries;
        let before = entries.len();
        let bytes: usize = row
            .adds()
            .map(|(key, value)| key.len() * (1 + before / 8) + value.len())
            .sum();
        budget.spend(bytes + row.count() * (STEPS_AN_ENTRY + 4 * before))?;
        entries.reserve(row.count());
        for (key, value) in row.adds() {
            if !entries[sent..before].iter().any(|added| added.key == key) {
                entries.push(Entry::new(key, value));
            }
        }
        descriptor.lookups.note(source, entries.len() - before);
    }
    descriptor.drop_replaced();
    Ok(())
}

fn find<'a>(
    entry: &Entry,
    tables: InDomain<'a>,
    now: Timestamp,
    budget: &mut WorkBudget,
) -> Result<Option<Row<'a>>, OverBudget> {
    let mut best: Option<Row> = None;
    for (table, columns) in tables.into_iter().flatten() {
        if let Some(column) = columns.get(&*entry.key)
            && let Some(row) = table.find(column, &entry.value, now, budget)?
            && best.is_none_or(|best| row.narrowness > best.narrowness)
        {
            best = Some(row);
        }
    }
    Ok(best)
}
