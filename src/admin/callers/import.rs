//! Importing CSV: the whole file in one transaction, which writes only the rows that differ.

use std::collections::BTreeSet;

use axum::body::Bytes;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::identity::{canonical_adds, hashed, is_plain_text};
use super::plan::{Plan, State};
use crate::admin::error::{Error, Result};
use crate::admin::operations::Operations;
use crate::admin::progress::Meter;
use crate::engine::callers::CallerSpec;
use crate::source::csv::{CsvFile, Defaults, Offset};
use crate::source::in_background;
use crate::source::postgres::{CallerEditor, Selection};

/// Room for two million digests, each with a customer and a plan.
pub const MAX_CSV_BYTES: usize = 256 * 1024 * 1024;

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
// A misspelt `dry_run` must not make the change.
#[serde(deny_unknown_fields)]
pub struct ImportOptions {
    /// The domain of the rows. Without it, that of their `domain` column, or else `default`.
    domain: Option<String>,
    /// The entry of the first column, whatever the header calls it. A plain list then needs no header.
    entry: Option<String>,
    /// What every row adds besides its columns: `key=value`, one to a line.
    adds: Option<String>,
    /// Delete the other callers of the file's entries and domains. With `adds`, only those that add that.
    #[serde(default)]
    prune: bool,
    /// Store only the SHA-256 digests of keys.
    #[serde(default)]
    hash: bool,
    /// Only say what would change.
    #[serde(default)]
    dry_run: bool,
}

/// How the file was read, and how many callers it changed.
#[derive(Default, Serialize, Deserialize, ToSchema)]
pub struct Imported {
    pub domains: BTreeSet<String>,
    pub entries: BTreeSet<String>,
    /// The added keys that the header names.
    pub keys: Vec<String>,
    pub added: usize,
    pub changed: usize,
    pub unchanged: usize,
    pub removed: usize,
    /// Callers that `prune` would have removed.
    pub left_alone: usize,
}

impl Operations {
    pub(in crate::admin) async fn import_callers(
        &self,
        csv: Bytes,
        options: ImportOptions,
    ) -> Result<Imported> {
        self.caller_database()?;
        let adds = options.adds.iter().flat_map(|adds| adds.lines());
        let defaults = Defaults {
            domain: options.domain.clone(),
            entry: options.entry.clone(),
            adds: canonical_adds(adds.map(str::to_owned).collect())?,
        };
        let meter = self.imports.take_turn().await;
        meter.begin("reading", None);
        let (text, given) = (csv.clone(), defaults.clone());
        let read = move || {
            Ok::<_, Error>((
                Plan::read(&mut CsvFile::open(&text, &given)?, &meter)?,
                meter,
            ))
        };
        let (mut plan, meter) = in_background(read).await?;

        let file = CsvFile::open(&csv, &defaults)?;
        let mut imported = Imported {
            domains: plan.scopes.keys().cloned().collect(),
            entries: plan.scopes.values().flatten().cloned().collect(),
            keys: file.keys().map(str::to_owned).collect(),
            ..Imported::default()
        };
        match (plan.len(), options.prune) {
            (0, true) => {
                let why =
                    "the file has no rows, so it may be incomplete; --prune needs one at least";
                return Err(Error::Invalid(why.into()));
            }
            (0, false) => return Ok(imported),
            _ => {}
        }
        let mut import = Import {
            editor: self.caller_editor(options.dry_run).await?,
            file,
            options: &options,
            adds: &defaults.adds,
            meter,
        };
        if !options.dry_run {
            import.editor.exclude_other_imports().await?;
        }
        import.update_stored(&mut plan, &mut imported).await?;
        imported.added = plan.count(State::New);
        imported.unchanged = plan.count(State::Unchanged);
        imported.changed = plan.len() - imported.added - imported.unchanged;
        if !options.dry_run {
            import.insert(&plan.into_missing()).await?;
            self.commit_callers(import.editor).await?;
        }
        Ok(imported)
    }
}

struct Import<'a> {
    editor: CallerEditor,
    file: CsvFile<'a>,
    options: &'a ImportOptions,
    adds: &'a [String],
    meter: Meter,
}

impl Import<'_> {
    /// Goes through the stored rows of the file's entries, and changes or prunes them.
    async fn update_stored(&mut self, plan: &mut Plan, imported: &mut Imported) -> Result<()> {
        let selection = Selection {
            domains: imported.domains.iter().cloned().collect(),
            entries: imported.entries.iter().cloned().collect(),
            ..Selection::default()
        };
        let total = self.editor.count(&selection).await?;
        self.meter.begin("comparing", Some(total));
        self.editor.scan(&selection).await?;
        while let Some(rows) = self.editor.next_batch().await? {
            let (count, mut changed, mut gone) = (rows.len(), Vec::new(), Vec::new());
            for stored in rows {
                let Some(wanted) = plan.find(&stored) else {
                    match plan.covers(&stored) && self.is_on_this_list(&stored) {
                        true if self.options.prune => {
                            imported.removed += 1;
                            gone.push(stored);
                        }
                        true => imported.left_alone += 1,
                        false => {}
                    }
                    continue;
                };
                let state = if self.options.hash && is_plain_text(&stored.value) {
                    gone.push(stored);
                    State::ToBeHashed
                } else if wanted.is_met_by(&stored) {
                    State::Unchanged
                } else {
                    // The row keeps its spelling, and a digest never turns back into its key.
                    let (row, value) = (self.file.row_at(wanted.offset)?, stored.value);
                    changed.push(CallerSpec { value, ..row });
                    State::Changed
                };
                wanted.state = wanted.state.max(state);
            }
            if !self.options.dry_run {
                self.editor.delete(&gone).await?;
                self.editor.put(&changed).await?;
            }
            self.meter.advance(count);
        }
        Ok(())
    }

    /// A deny-list and an allow-list have the same entry, and neither may prune the other.
    fn is_on_this_list(&self, stored: &CallerSpec) -> bool {
        self.adds.is_empty()
            || canonical_adds(stored.adds.clone())
                .is_ok_and(|adds| self.adds.iter().all(|item| adds.contains(item)))
    }

    async fn insert(&mut self, offsets: &[Offset]) -> Result<()> {
        self.meter.begin("writing", Some(offsets.len()));
        for batch in offsets.chunks(CallerEditor::BATCH) {
            let mut rows = Vec::with_capacity(batch.len());
            for &offset in batch {
                let mut row = self.file.row_at(offset)?;
                if self.options.hash {
                    row.value = hashed(&row.value);
                }
                rows.push(row);
            }
            self.editor.put(&rows).await?;
            self.meter.advance(rows.len());
        }
        Ok(())
    }
}
