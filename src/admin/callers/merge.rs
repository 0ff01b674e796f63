//! Changing some keys of a row and keeping the others, which may belong to another list or job.

use crate::engine::callers::{CallerError, CallerSpec};

pub fn key_of(item: &str) -> &str {
    item.split('=').next().unwrap_or_default().trim()
}

/// An item takes the place of the one with its key, if there is one.
pub fn set_items(adds: &mut Vec<String>, items: impl IntoIterator<Item = String>) {
    for item in items {
        match adds.iter_mut().find(|old| key_of(old) == key_of(&item)) {
            Some(old) => *old = item,
            None => adds.push(item),
        }
    }
}

/// What an import names, and so may change.
pub struct Named {
    pub keys: Vec<String>,
    pub expiry: bool,
}

impl Named {
    pub fn has(&self, item: &str) -> bool {
        self.keys.iter().any(|key| key == key_of(item))
    }

    /// The row as the file would state it.
    pub fn part_of(&self, stored: &CallerSpec) -> CallerSpec {
        let mut part = stored.clone();
        part.adds.retain(|item| self.has(item));
        part.expires_at = part.expires_at.filter(|_| self.expiry);
        part
    }

    /// The row keeps its spelling, and a digest never turns back into its key.
    pub fn merge(
        &self,
        mut stored: CallerSpec,
        new: &CallerSpec,
    ) -> Result<CallerSpec, CallerError> {
        let is_stated = |old: &str| new.adds.iter().any(|item| key_of(item) == key_of(old));
        stored.adds.retain(|old| !self.has(old) || is_stated(old));
        set_items(&mut stored.adds, new.adds.iter().cloned());
        if self.expiry {
            stored.expires_at = new.expires_at;
        }
        stored.validate()?;
        Ok(stored)
    }
}
