//! Puts each reset and grant into the log and the history, without the caller's API key.

use sha2::{Digest, Sha256};

use super::access::author_or_default;
use super::error::{Error, Result};
use super::grant::{Grant, Granted};
use super::inspect::Question;
use super::lookups::added_for;
use super::misses::is_impersonal;
use super::operations::Operations;
use super::reset::{Refilled, Reset};
use crate::engine::Call;
use crate::engine::bucket::BucketId;
use crate::engine::rules::Entry;
use crate::source::postgres::Adjustment;
use crate::stats::{Search, printable};

/// Enough to tell a million callers apart.
const DIGEST_BYTES: usize = 6;
const MAX_TEXT_BYTES: usize = 512;

impl Operations {
    pub(super) async fn reset_by(&self, author: Option<String>, reset: Reset) -> Result<Refilled> {
        let mut entry = blank("reset", author);
        entry.rules.extend(reset.rule.clone());
        match (&reset.call, &reset.bucket) {
            (Some(question), _) => self.name_caller(&mut entry, question),
            (None, Some(bucket)) => self.name_bucket(&mut entry, bucket).await,
            (None, None) => {}
        }
        let by_call = reset.call.is_some();
        let done = self.reset(reset).await;
        let mut done = done.inspect_err(|error| log_if_unsure(&entry, error))?;
        let rules = [&done.refilled[..], &done.unused].concat();
        if !rules.is_empty() {
            entry.rules = rules;
        } else if by_call {
            // Every bucket was left alone.
            return Ok(done);
        }
        done.warning = self.record(&entry).await;
        Ok(done)
    }

    pub(super) async fn grant_by(&self, author: Option<String>, grant: Grant) -> Result<Granted> {
        let mut entry = blank("grant", author);
        (entry.rules, entry.amount) = (vec![grant.rule.clone()], Some(grant.amount));
        self.name_caller(&mut entry, &grant.call);
        let done = self.grant(grant).await;
        let mut done = done.inspect_err(|error| log_if_unsure(&entry, error))?;
        entry.rules = vec![done.rule.clone()];
        done.warning = self.record(&entry).await;
        Ok(done)
    }

    /// A question that makes no call is left for the operation to refuse.
    fn name_caller(&self, entry: &mut Adjustment, question: &Question) {
        if let Ok(call) = self
            .replica()
            .and_then(|replica| question.look(&replica.limiter))
        {
            let entries = call.descriptors()[0].entries.iter();
            entry.caller = Vec::from_iter(entries.map(|entry| masked(entry, &call))).join(" ");
            entry.domain = Some(printable(call.domain(), MAX_TEXT_BYTES));
        }
    }

    /// A bucket's name is a digest, so its rule and its caller are known only from recent calls.
    async fn name_bucket(&self, entry: &mut Adjustment, bucket: &str) {
        let (Ok(replica), Ok(bucket)) = (self.replica(), u128::from_str_radix(bucket, 16)) else {
            return;
        };
        (entry.caller, entry.rules) = (format!("bucket {bucket:032x}"), Vec::new());
        let (recent, _) = replica.fleet.recent(&Search::default()).await;
        let mut callers = recent.callers().into_iter();
        let Some(seen) = callers.find(|seen| seen.bucket == Some(BucketId(bucket))) else {
            return;
        };
        let example = seen.example.to_example();
        entry.rules.push(seen.rule.name.clone());
        entry.domain = Some(example.domain);
        if example.exact {
            let question = Question {
                domain: entry.domain.clone(),
                entries: example.entries,
                ..Question::default()
            };
            self.name_caller(entry, &question);
        }
    }

    /// Gives a warning if Postgres did not take it. What was done stands all the same.
    async fn record(&self, entry: &Adjustment) -> Option<String> {
        tracing::info!("{}", in_words(entry));
        let error = self.database.as_ref()?.record(entry).await.err()?;
        tracing::warn!("not in the history: {}: {error}", in_words(entry));
        Some(format!(
            "this is in the service's log, but not in the history: {error}"
        ))
    }
}

fn blank(action: &str, author: Option<String>) -> Adjustment {
    Adjustment {
        author: author_or_default(author.as_deref()),
        action: action.to_owned(),
        domain: None,
        rules: Vec::new(),
        caller: String::new(),
        amount: None,
    }
}

/// Redis may have done what it did not confirm.
fn log_if_unsure(entry: &Adjustment, error: &Error) {
    if matches!(error, Error::Unavailable(_)) {
        tracing::warn!("not confirmed: {}: {error}", in_words(entry));
    }
}

fn in_words(entry: &Adjustment) -> String {
    let Adjustment {
        author,
        action,
        caller,
        ..
    } = entry;
    let amount = entry
        .amount
        .map_or_default(|amount| format!(" of {amount}"));
    let domain = entry.domain.as_deref().unwrap_or("unknown");
    let rules = printable(entry.rules.join(", "), MAX_TEXT_BYTES);
    format!("{action}{amount} by {author} for {caller} (domain {domain}, rules [{rules}])")
}

/// Any value that a call brings may be a key, so only those known to be harmless are shown.
fn masked(entry: &Entry, call: &Call) -> String {
    let key = printable(&*entry.key, MAX_TEXT_BYTES);
    let is_harmless = match added_for(entry, call) {
        // A row may map one API key to another.
        Some(source) => source.key != entry.key && key != "key",
        // A path may have a key in it.
        None => is_impersonal(&key) && !entry.value.iter().any(|byte| b"/?".contains(byte)),
    };
    if is_harmless {
        return format!("{key}={}", printable(&*entry.value, MAX_TEXT_BYTES));
    }
    let digest = Sha256::digest(&*entry.value);
    format!("{key}=sha256:{}", hex::encode(&digest[..DIGEST_BYTES]))
}
