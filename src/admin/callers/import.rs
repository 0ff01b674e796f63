//! Importing CSV: the whole file in one transaction, which sets only the keys that it names and
//! writes only the rows that differ.

use std::collections::BTreeSet;

use axum::body::Bytes;
use foldhash::{HashMap, HashSet};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::browse::has_expired;
use super::identity::{canonical_adds, hashed, is_plain_text};
use super::merge::{Named, key_of};
use super::plan::{Plan, State, identity};
use super::ranges::{Ranges, hiding_warning};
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
    /// The entry: the column of this name, or else the first. A plain list then needs no header.
    entry: Option<String>,
    /// What every row adds besides its columns: `key=value`, one to a line.
    adds: Option<String>,
    /// Take the import's keys off the other callers of the file's entries and domains, and delete those
    /// that have no key left. With `adds`, only off those that add that.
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
    /// With those that `prune` left some keys.
    pub changed: usize,
    pub unchanged: usize,
    pub removed: usize,
    /// Callers that `prune` would have changed or removed.
    pub left_alone: usize,
    /// Where the import has less effect, or more, than the counts suggest.
    #[serde(default)]
    pub warnings: Vec<String>,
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
        let imported = Imported {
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
        let given = defaults.adds.iter().map(|item| key_of(item).to_owned());
        let in_files = self.callers_in_files(|spec| plan.covers(spec) && !has_expired(spec));
        let mut import = Import {
            editor: self.caller_editor(options.dry_run).await?,
            named: Named {
                keys: given.chain(imported.keys.clone()).collect(),
                expiry: file.has_expiry(),
            },
            file,
            options: &options,
            adds: &defaults.adds,
            meter,
            imported,
            in_files: in_files.iter().map(identity).collect(),
            ranges: Ranges::default(),
            caveats: Caveats::default(),
        };
        if !options.dry_run {
            import.editor.exclude_other_imports().await?;
        }
        import.update_stored(&mut plan).await?;
        for row in &in_files {
            import.caveats.overruled += usize::from(plan.find(row).is_some());
            import.ranges.note(row);
        }
        import.imported.added = plan.count(State::New);
        import.imported.unchanged = plan.count(State::Unchanged);
        import.imported.changed += plan.count(State::Changed);
        import.insert(&plan.into_missing()).await?;
        if !options.dry_run {
            self.commit_callers(import.editor).await?;
        }
        import.imported.warnings = import.caveats.in_words();
        Ok(import.imported)
    }
}

#[derive(Default)]
struct Caveats {
    /// Rows for callers that a rule file has too.
    overruled: usize,
    /// Rows that have an end, of which the file says nothing.
    ending: usize,
    /// New rows within a range that adds other keys, and the first such key.
    hiding: Option<(usize, String)>,
}

impl Caveats {
    fn in_words(&self) -> Vec<String> {
        let Self {
            overruled,
            ending,
            hiding,
        } = self;
        let overruled = (*overruled > 0).then(|| {
            format!("for {overruled} of these callers a rule file has a row too, which wins and stays active")
        });
        let ending = (*ending > 0).then(|| {
            format!("{ending} of these callers expired or will expire as before, since the file has no column `expires_at`")
        });
        let hiding = hiding
            .as_ref()
            .map(|(count, key)| hiding_warning(&format!("{count} of the new callers"), key));
        [overruled, ending, hiding].into_iter().flatten().collect()
    }
}

struct Import<'a> {
    editor: CallerEditor,
    file: CsvFile<'a>,
    options: &'a ImportOptions,
    adds: &'a [String],
    named: Named,
    meter: Meter,
    imported: Imported,
    /// The identities of the live callers in rule files.
    in_files: HashSet<[u8; 16]>,
    ranges: Ranges,
    caveats: Caveats,
}

impl Import<'_> {
    /// Goes through the stored rows of the file's entries, and changes or prunes them.
    async fn update_stored(&mut self, plan: &mut Plan) -> Result<()> {
        let selection = Selection {
            domains: self.imported.domains.iter().cloned().collect(),
            entries: self.imported.entries.iter().cloned().collect(),
            ..Selection::default()
        };
        let total = self.editor.count(&selection).await?;
        self.meter.begin("comparing", Some(total));
        self.editor.scan(&selection).await?;
        while let Some(mut rows) = self.editor.next_batch().await? {
            let count = rows.len();
            rows.retain(|stored| self.compare(plan, stored));
            if !self.options.dry_run {
                // The keys that stay must be those of now, and not those that the scan saw.
                rows = self.editor.lock(&rows).await?;
            }
            self.update(plan, rows).await?;
            self.meter.advance(count);
        }
        Ok(())
    }

    /// Takes note of the row, and tells whether it has to change.
    fn compare(&mut self, plan: &mut Plan, stored: &CallerSpec) -> bool {
        self.ranges.note(stored);
        let Some(wanted) = plan.find(stored) else {
            let is_extra = plan.covers(stored) && self.is_on_this_list(stored);
            self.imported.left_alone += usize::from(is_extra && !self.options.prune);
            return is_extra && self.options.prune;
        };
        self.caveats.ending += usize::from(stored.expires_at.is_some() && !self.named.expiry);
        let is_met = !self.must_hash(stored) && wanted.is_met_by(&self.named.part_of(stored));
        if is_met {
            wanted.state = wanted.state.max(State::Unchanged);
        }
        !is_met
    }

    async fn update(&mut self, plan: &mut Plan, rows: Vec<CallerSpec>) -> Result<()> {
        let (mut changed, mut gone, mut digests) = (Vec::new(), Vec::new(), Vec::new());
        for mut stored in rows {
            if let Some(wanted) = plan.find(&stored) {
                wanted.state = State::Changed;
                let new = self.file.row_at(wanted.offset)?;
                let mut row = self.named.merge(stored, &new).map_err(|error| {
                    self.file.fault(
                        wanted.offset,
                        format!("with the keys that it has already, {error}"),
                    )
                })?;
                if self.must_hash(&row) {
                    gone.push(row.clone());
                    row.value = hashed(&row.value);
                    digests.push(row);
                } else {
                    changed.push(row);
                }
            } else if self.is_on_this_list(&stored) {
                self.caveats.overruled += usize::from(self.in_files.contains(&identity(&stored)));
                stored.adds.retain(|item| !self.named.has(item));
                if stored.adds.is_empty() {
                    self.imported.removed += 1;
                    gone.push(stored);
                } else {
                    self.imported.changed += 1;
                    changed.push(stored);
                }
            }
        }
        if !self.options.dry_run {
            self.editor.delete(&gone).await?;
            self.editor.put(&changed).await?;
            self.add(&digests).await?;
        }
        Ok(())
    }

    fn must_hash(&self, stored: &CallerSpec) -> bool {
        self.options.hash && is_plain_text(&stored.value)
    }

    /// A deny-list and an allow-list have the same entry, and neither may prune the other.
    fn is_on_this_list(&self, stored: &CallerSpec) -> bool {
        match self.adds {
            [] => stored.adds.iter().any(|item| self.named.has(item)),
            given => canonical_adds(stored.adds.clone())
                .is_ok_and(|adds| given.iter().all(|item| adds.contains(item))),
        }
    }

    async fn insert(&mut self, offsets: &[Offset]) -> Result<()> {
        let stage = if self.options.dry_run {
            "checking"
        } else {
            "writing"
        };
        self.meter.begin(stage, Some(offsets.len()));
        for batch in offsets.chunks(CallerEditor::BATCH) {
            let mut rows = Vec::with_capacity(batch.len());
            for &offset in batch {
                let mut row = self.file.row_at(offset)?;
                if let Some(key) = self.ranges.hidden_by(&row).find(|key| !self.named.has(key)) {
                    self.caveats
                        .hiding
                        .get_or_insert_with(|| (0, key.clone()))
                        .0 += 1;
                }
                if self.options.hash {
                    row.value = hashed(&row.value);
                }
                rows.push(row);
            }
            match self.options.dry_run {
                true => tokio::task::yield_now().await,
                false => self.add(&rows).await?,
            }
            self.meter.advance(rows.len());
        }
        Ok(())
    }

    /// Inserts the rows. One that is there after all, as the application may just have added it,
    /// keeps its other keys.
    async fn add(&mut self, rows: &[CallerSpec]) -> Result<()> {
        if self.editor.put_new(rows).await? {
            return Ok(());
        }
        let new = HashMap::from_iter(rows.iter().map(|row| (identity(row), row)));
        let mut merged = Vec::new();
        for stored in self.editor.lock(rows).await? {
            if let Some(row) = new.get(&identity(&stored)) {
                merged.push(self.named.merge(stored, row)?);
            }
        }
        Ok(self.editor.put(&merged).await?)
    }
}
