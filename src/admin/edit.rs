//! Changing the rules in Postgres. Every edit is one transaction, checked as a whole.

use std::sync::Arc;
use std::time::Duration;

use foldhash::{HashMap, HashSet};
use futures_util::future::OptionFuture;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::access::author_or_default;
use super::browse::{RuleName, no_such_rule};
use super::change;
use super::error::{Error, Result};
use super::operations::Operations;
use super::review::{Intent, review};
use crate::engine::rules::{Definition, Origin, RuleSet, RuleSpec};
use crate::source::postgres::{DatabaseError, Editor, Rows, UnreadableRow};
use crate::source::{Change, in_background};

/// How long an edit waits for this replica to serve it. It is committed even if the wait runs out.
const CATCH_UP: Duration = Duration::from_secs(3);
/// An import of this many changes does not wait.
const BULK: usize = 10_000;

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
// A misspelt `dry_run` must not make the change.
#[serde(deny_unknown_fields)]
pub struct EditOptions {
    /// For the history. A user's own name takes its place.
    pub author: Option<String>,
    /// Only say what would change.
    #[serde(default)]
    pub dry_run: bool,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Put {
    pub rule: RuleSpec,
    /// The version that this replaces. Without one, the rule must be new.
    pub version: Option<String>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Apply {
    pub rules: Vec<RuleSpec>,
    /// Domains that count as named even if no rule here is in them.
    #[serde(default)]
    pub domains: Vec<String>,
    #[serde(default)]
    pub prune: Prune,
}

/// Where to delete the rules that are not given.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Prune {
    #[default]
    Nowhere,
    NamedDomains,
    AllDomains,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Rollback {
    /// The revision to undo.
    pub revision: i64,
}

#[derive(Default, Serialize, Deserialize, ToSchema)]
pub struct Edited {
    /// Null after a dry run, and if nothing changed.
    pub revision: Option<i64>,
    pub changes: Vec<change::Change>,
    pub warnings: Vec<String>,
    /// After `apply`: rules in Postgres that were neither given nor pruned.
    pub left_alone: usize,
}

type Stored<'a> = HashMap<(&'a str, &'a str), &'a RuleSpec>;

impl Operations {
    pub(super) async fn put(
        &self,
        Put { rule, version }: Put,
        options: EditOptions,
    ) -> Result<Edited> {
        let rule = rule.as_stored();
        let editor = self.editor(&options).await?;
        let concerns = |row: &UnreadableRow| row.key() == rule.key();
        self.edit(editor, options, Intent::Write, concerns, |stored| {
            let current = stored.get(&rule.key()).copied();
            let has_ended = rule.has_expired(Timestamp::now());
            if has_ended && current.is_some_and(|current| current.expires_at == rule.expires_at) {
                let advice = "give it a new end (--expires-in) or none (--unset expires_at)";
                return Err(Error::Invalid(format!(
                    "the rule has expired, so this would have no effect; {advice}"
                )));
            }
            if current != Some(&rule) {
                expect_version(rule.key(), current, version.as_deref())?;
            }
            Ok(Vec::from_iter(Change::between(
                current.cloned(),
                Some(rule.clone()),
            )))
        })
        .await
    }

    pub(super) async fn delete(
        &self,
        name: RuleName,
        version: Option<String>,
        options: EditOptions,
    ) -> Result<Edited> {
        let editor = self.editor(&options).await?;
        let concerns = |row: &UnreadableRow| row.key() == name.key();
        self.edit(editor, options, Intent::Write, concerns, |stored| {
            let Some(&current) = stored.get(&name.key()) else {
                let elsewhere = self
                    .other_rules()
                    .into_iter()
                    .find(|d| d.spec.key() == name.key());
                let read_only = |d: Arc<Definition>| {
                    Error::Invalid(format!(
                        "the rule is read-only here; it comes from {}",
                        d.origin
                    ))
                };
                return Err(elsewhere.map_or_else(|| no_such_rule(name.key()), read_only));
            };
            if version.is_some() {
                expect_version(name.key(), Some(current), version.as_deref())?;
            }
            Ok(Vec::from_iter(Change::between(Some(current.clone()), None)))
        })
        .await
    }

    pub(super) async fn apply(&self, apply: Apply, options: EditOptions) -> Result<Edited> {
        let rules: Vec<_> = apply.rules.into_iter().map(RuleSpec::as_stored).collect();
        let mut given = HashSet::default();
        if let Some(twice) = rules.iter().find(|rule| !given.insert(rule.key())) {
            return Err(Error::Invalid(format!(
                "the rule {:?} is given twice",
                twice.name
            )));
        }
        let named = rules
            .iter()
            .map(RuleSpec::domain)
            .chain(apply.domains.iter().map(String::as_str));
        let named: HashSet<_> = named.collect();
        let prunes = |domain: &str| match apply.prune {
            Prune::Nowhere => false,
            Prune::NamedDomains => named.contains(domain),
            Prune::AllDomains => true,
        };

        let (editor, mut left_alone) = (self.editor(&options).await?, 0);
        let concerns = |row: &UnreadableRow| given.contains(&row.key()) || prunes(&row.domain);
        let edited = self.edit(editor, options, Intent::Write, concerns, |stored| {
            let differing = rules
                .iter()
                .filter(|rule| stored.get(&rule.key()) != Some(rule));
            let current = |rule: &RuleSpec| stored.get(&rule.key()).copied().cloned();
            let mut changes: Vec<_> = differing
                .filter_map(|rule| Change::between(current(rule), Some(rule.clone())))
                .collect();
            for (_, &other) in stored.iter().filter(|(key, _)| !given.contains(*key)) {
                match prunes(other.domain()) {
                    true => changes.extend(Change::between(Some(other.clone()), None)),
                    false => left_alone += 1,
                }
            }
            changes.sort_unstable_by(|a, b| a.key().cmp(&b.key()));
            Ok(changes)
        });
        let edited = edited.await?;
        Ok(Edited {
            left_alone,
            ..edited
        })
    }

    /// Undoes one revision, as a new one, and leaves all other changes as they are.
    pub(super) async fn rollback(
        &self,
        Rollback { revision }: Rollback,
        options: EditOptions,
    ) -> Result<Edited> {
        let mut editor = self.editor(&options).await?;
        let made = editor.all_changes(revision).await?;
        if made.is_empty() {
            return Err(Error::NotFound(format!("there is no revision {revision}")));
        }
        let keys: HashSet<_> = made.iter().map(Change::key).collect();
        let concerns = |row: &UnreadableRow| keys.contains(&row.key());
        self.edit(editor, options, Intent::Restore, concerns, |stored| {
            let undo = |change: &Change| {
                let current = stored.get(&change.key()).copied().cloned();
                if current != change.after && current != change.before {
                    return Err(Error::Conflict(format!(
                        "the rule {:?} has changed since revision {revision}; roll back its later revisions first",
                        change.name
                    )));
                }
                Ok(Change::between(current, change.before.clone()))
            };
            made.iter().filter_map(|change| undo(change).transpose()).collect()
        })
        .await
    }

    async fn editor(&self, options: &EditOptions) -> Result<Editor> {
        let database = self.database()?;
        if options.dry_run {
            return Ok(Editor::for_reading(database).await?);
        }
        self.create_schema().await?;
        Ok(Editor::for_writing(database).await?)
    }

    /// Runs one edit, whose changes `plan` works out from the stored rules. `plan` cannot see rows
    /// that this version cannot read, so the edit is refused if `concerns` is true of any of them.
    async fn edit(
        &self,
        mut editor: Editor,
        options: EditOptions,
        intent: Intent,
        concerns: impl Fn(&UnreadableRow) -> bool,
        plan: impl FnOnce(&Stored) -> Result<Vec<Change>>,
    ) -> Result<Edited> {
        let Rows {
            definitions: stored,
            unreadable,
        } = editor.rows().await?;
        refuse_any(&unreadable, concerns)?;
        let changes = plan(&stored.iter().map(|d| (d.spec.key(), &d.spec)).collect())?;
        let deleted = changes.iter().filter(|change| change.after.is_none());
        let deleted: HashSet<_> = deleted.map(Change::key).collect();
        refuse_any(&unreadable, |row| {
            let parent = row.overrides.as_deref();
            parent.is_some_and(|parent| deleted.contains(&(&row.domain, parent)))
        })?;
        if changes.is_empty() {
            return Ok(Edited::default());
        }
        // Checking a large edit takes about as long as writing it, so the two go side by side.
        let (others, changes) = (self.other_rules(), Arc::new(changes));
        let checked = changes.clone();
        let checked = in_background(move || review(&others, &stored, &checked, intent));
        let author = author_or_default(options.author.as_deref());
        let written =
            OptionFuture::from((!options.dry_run).then(|| editor.write(&changes, &author)));
        let (warnings, written) = tokio::join!(checked, written);
        let (warnings, revision) = (warnings?, written.transpose()?);
        if revision.is_some() {
            editor.commit().await?;
            let patience = if changes.len() < BULK {
                CATCH_UP
            } else {
                Duration::ZERO
            };
            let _ = tokio::time::timeout(patience, self.until_served(&changes[0])).await;
        }
        Ok(Edited {
            revision,
            changes: Arc::unwrap_or_clone(changes)
                .into_iter()
                .map(Into::into)
                .collect(),
            warnings,
            left_alone: 0,
        })
    }

    /// The rules from files and xDS. A rule in Postgres may override one, but not take its name.
    fn other_rules(&self) -> Vec<Arc<Definition>> {
        let all = self
            .replica
            .as_ref()
            .and_then(|replica| replica.shared.catalog.all());
        let mut rules = all.unwrap_or_default().definitions;
        rules.retain(|definition| definition.origin != Origin::Postgres);
        rules
    }

    /// Waits until this replica serves the change, so that the next read shows it.
    async fn until_served(&self, change: &Change) {
        let Some(replica) = &self.replica else { return };
        let catalog = &replica.shared.catalog;
        let serves = |rules: &Arc<RuleSet>| {
            let mut stored = rules
                .accepted()
                .iter()
                .filter(|d| d.origin == Origin::Postgres);
            stored
                .find(|d| d.spec.key() == change.key())
                .map(|d| &d.spec)
                == change.after.as_ref()
        };
        catalog.hurry();
        while !catalog.live().as_ref().is_some_and(serves) {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    }
}

fn refuse_any(rows: &[UnreadableRow], concerns: impl Fn(&UnreadableRow) -> bool) -> Result<()> {
    match rows.iter().find(|row| concerns(row)) {
        Some(row) => Err(DatabaseError::Unreadable(row.clone()).into()),
        None => Ok(()),
    }
}

fn expect_version(
    (_, name): (&str, &str),
    current: Option<&RuleSpec>,
    version: Option<&str>,
) -> Result<()> {
    Err(Error::Conflict(
        match (current.map(RuleSpec::version).as_deref(), version) {
            (current, expected) if current == expected => return Ok(()),
            (_, None) => {
                format!("the rule {name:?} exists already; to replace it, give its version")
            }
            (None, _) => format!("someone has deleted the rule {name:?} since you read it"),
            _ => format!("someone has changed the rule {name:?} since you read it; read it again"),
        },
    ))
}
