//! Changing one caller in Postgres.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::browse::has_expired;
use super::identity::{CallerName, canonical_adds, hashed, is_plain_text};
use super::merge::{key_of, set_items};
use super::ranges::{Ranges, hiding_warning};
use crate::admin::error::{Error, Result};
use crate::admin::operations::Operations;
use crate::engine::callers::CallerSpec;
use crate::source::csv::parse_expiry;
use crate::source::postgres::{CallerEditor, Database};

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct SetCaller {
    pub caller: CallerName,
    /// Each is `key=value`. The other keys that the caller adds stay as they are.
    #[serde(default)]
    pub adds: Vec<String>,
    /// Drop those other keys instead.
    #[serde(default)]
    pub replace: bool,
    /// Keys that the caller is to add no longer.
    #[serde(default)]
    pub unset: Vec<String>,
    /// A time, or `never`. Without it the caller's end stays as it is.
    pub expires_at: Option<String>,
    /// Store only the key's SHA-256 digest.
    #[serde(default)]
    pub hash: bool,
    /// Only say what would change.
    #[serde(default)]
    pub dry_run: bool,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct DeleteCaller {
    pub caller: CallerName,
    /// Only say what would change.
    #[serde(default)]
    pub dry_run: bool,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct CallerEdited {
    /// `added`, `changed`, `unchanged` or `removed`.
    pub outcome: String,
    /// What the caller adds now, or added until it was removed.
    pub adds: Vec<String>,
    #[schema(value_type = Option<String>, format = DateTime)]
    pub expires_at: Option<Timestamp>,
    /// Where the edit has less effect, or more, than `outcome` suggests.
    #[serde(default)]
    pub warnings: Vec<String>,
}

impl CallerEdited {
    fn new(outcome: &str, spec: CallerSpec) -> Self {
        Self {
            outcome: outcome.to_owned(),
            adds: spec.adds,
            expires_at: spec.expires_at,
            warnings: Vec::new(),
        }
    }
}

impl SetCaller {
    fn applied_to(&self, old: Option<&CallerSpec>) -> Result<CallerSpec> {
        let mut adds = old.map(|old| old.adds.clone()).unwrap_or_default();
        adds.retain(|item| !self.replace && self.unset.iter().all(|key| key != key_of(item)));
        set_items(&mut adds, canonical_adds(self.adds.clone())?);
        let bad_end =
            "give the end as `never`, or as a time from 1970 to 9998 such as 2027-03-01T12:00:00Z";
        let spec = CallerSpec {
            domain: self.caller.domain.clone(),
            entry: self.caller.entry.clone(),
            value: self.caller.value.clone(),
            adds,
            expires_at: match self.expires_at.as_deref() {
                None => old.and_then(|old| old.expires_at),
                Some("never") => None,
                Some(time) => {
                    Some(parse_expiry(time).ok_or_else(|| Error::Invalid(bad_end.into()))?)
                }
            },
        };
        if old.is_none() && spec.adds.is_empty() && !self.replace {
            let why = "there is no such caller yet, and a new one needs KEY=VALUE to add";
            return Err(Error::Invalid(why.into()));
        }
        if self.expires_at.is_none() && has_expired(&spec) {
            let why = "the caller has expired, so this would have no effect; \
                give it a new end (--expires-in) or none (--expires-at never)";
            return Err(Error::Invalid(why.into()));
        }
        let caller = spec.validate()?;
        if old.is_none() {
            caller.check_address()?;
        }
        Ok(caller.to_spec())
    }
}

impl Operations {
    pub(in crate::admin) async fn set_caller(&self, set: SetCaller) -> Result<CallerEdited> {
        self.refuse_if_in_files(&set.caller)?;
        let mut editor = self.caller_editor(set.dry_run).await?;
        let near = set.caller.rows_near(&mut editor).await?;
        let is_own = |row: &CallerSpec| set.caller.distance(row) == Some(0);
        let (mut stored, mut wider): (Vec<_>, Vec<_>) = near.into_iter().partition(is_own);
        if !set.dry_run {
            stored = editor.lock(&stored).await?;
        }
        // A digest comes first, so that it is the row that stays.
        stored.sort_by_key(|row| is_plain_text(&row.value));
        let mut new = set.applied_to(stored.first())?;
        // The row keeps its spelling, by which the application's SQL finds it.
        if let Some(old) = stored.first() {
            new.value.clone_from(&old.value);
        }
        if set.hash && is_plain_text(&new.value) {
            new.value = hashed(&new.value);
        }
        let outcome = match &stored[..] {
            [] => "added",
            [old] if *old == new => return Ok(CallerEdited::new("unchanged", new)),
            _ => "changed",
        };
        let mut warnings = Vec::new();
        // A row that adds nothing is meant as an exception.
        if stored.is_empty() && !new.adds.is_empty() {
            wider.extend(self.callers_in_files(|spec| set.caller.distance(spec).is_some()));
            let mut ranges = Ranges::default();
            wider.iter().for_each(|row| ranges.note(row));
            warnings.extend(
                ranges
                    .hidden_by(&new)
                    .map(|key| hiding_warning("this caller", key)),
            );
        }
        if !set.dry_run {
            stored.retain(|row| row.value != new.value);
            editor.delete(&stored).await?;
            editor.put(std::slice::from_ref(&new)).await?;
            self.commit_callers(editor).await?;
        }
        Ok(CallerEdited {
            warnings,
            ..CallerEdited::new(outcome, new)
        })
    }

    pub(in crate::admin) async fn delete_caller(
        &self,
        delete: DeleteCaller,
    ) -> Result<CallerEdited> {
        let mut stored = Vec::new();
        if self.database.is_some() {
            let mut editor = self.caller_editor(delete.dry_run).await?;
            stored = delete.caller.rows(&mut editor).await?;
            if !delete.dry_run {
                editor.delete(&stored).await?;
                self.commit_callers(editor).await?;
            }
        }
        let Some(removed) = stored.pop() else {
            self.refuse_if_in_files(&delete.caller)?;
            return Err(delete.caller.not_found());
        };
        let mut edited = CallerEdited::new("removed", removed);
        let is_live =
            |spec: &CallerSpec| delete.caller.distance(spec) == Some(0) && !has_expired(spec);
        if !self.callers_in_files(is_live).is_empty() {
            let why =
                "only its row in Postgres goes; a rule file has a row too, which stays active";
            edited.warnings.push(why.into());
        }
        Ok(edited)
    }

    fn refuse_if_in_files(&self, name: &CallerName) -> Result<()> {
        let why = "the caller is read-only here; it comes from `callers:` in a rule file";
        match self.callers_in_files(|spec| name.distance(spec) == Some(0))[..] {
            [] => Ok(()),
            _ => Err(Error::Invalid(why.into())),
        }
    }

    pub(super) async fn commit_callers(&self, editor: CallerEditor) -> Result<()> {
        editor.commit().await?;
        if let Some(replica) = &self.replica {
            replica.shared.catalog.hurry();
        }
        Ok(())
    }

    pub(super) fn caller_database(&self) -> Result<&Database> {
        let none = "this service has no --database-url, so its callers are those under `callers:` \
            in its rule files; edit them there";
        self.database
            .as_ref()
            .ok_or_else(|| Error::Invalid(none.into()))
    }

    pub(super) async fn caller_editor(&self, dry_run: bool) -> Result<CallerEditor> {
        let database = self.caller_database()?;
        if dry_run {
            return Ok(CallerEditor::for_reading(database).await?);
        }
        self.create_schema().await?;
        Ok(CallerEditor::for_writing(database).await?)
    }
}
