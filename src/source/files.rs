//! Rules and callers from a YAML file or a folder of them, reloaded on change.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use notify::{RecommendedWatcher, RecursiveMode, Watcher};
use tokio::sync::Notify;
use walkdir::WalkDir;

use super::yaml::{FileError, FileFormat, MAX_FILE_BYTES, is_hidden};
use super::{BadStart, LoadedRules, SourceHandle, in_background};
use crate::engine::callers::CallerTable;

/// An editor saves in several steps, and the state between them is not worth reading.
const SETTLE: Duration = Duration::from_millis(100);

pub struct Files {
    root: PathBuf,
    format: Arc<dyn FileFormat>,
    known: BTreeMap<Arc<Path>, File>,
}

#[derive(Default)]
struct File {
    digest: Option<blake3::Hash>,
    /// Its last good rules, and why it cannot be read if it cannot.
    holds: LoadedRules,
}

/// What a refresh found to have changed.
#[derive(Clone, Copy, Default)]
struct Changed {
    rules: bool,
    callers: bool,
}

impl Files {
    /// Reads `root` for the first time, when every file must be readable.
    pub fn open(root: &Path, format: Arc<dyn FileFormat>) -> Result<Self, BadStart> {
        let mut files = Self {
            root: root.to_owned(),
            format,
            known: BTreeMap::new(),
        };
        files.refresh().map_err(|e| BadStart(vec![e.to_string()]))?;
        let problems = files.loaded().unreadable;
        match problems.is_empty() {
            true => Ok(files),
            false => Err(BadStart(problems)),
        }
    }

    /// Whether it is a folder with no rule file in it.
    pub fn is_empty(&self) -> bool {
        self.known.is_empty()
    }

    pub fn loaded(&self) -> LoadedRules {
        self.known.values().map(|file| &file.holds).collect()
    }

    /// Keeps the catalog up to date, and never returns. It reads the files when they change, and on
    /// the timer too, since some file systems report no changes.
    pub async fn watch(mut self, source: SourceHandle, interval: Duration) {
        if self.is_empty() {
            tracing::warn!("{} holds no rule files yet", self.root.display());
        }
        self.publish_callers(&source).await;
        source.loaded(self.loaded(), Duration::ZERO);
        let touched = Arc::new(Notify::new());
        let _watcher = self.watcher(touched.clone()).inspect_err(|error| {
            tracing::warn!(%error, "cannot watch the rule files; reading them on the timer");
        });
        // The files may have changed before the watch began.
        touched.notify_one();
        loop {
            let _ = tokio::time::timeout(interval, touched.notified()).await;
            source.rested().await;
            tokio::time::sleep(SETTLE).await;
            let started = Instant::now();
            let changed;
            (changed, self) = in_background(move || (self.refresh(), self)).await;
            if let Ok(Changed { callers: true, .. }) = changed {
                self.publish_callers(&source).await;
            }
            match changed {
                Ok(Changed { rules: true, .. }) => source.loaded(self.loaded(), started.elapsed()),
                Ok(_) => source.unchanged(),
                Err(error) => source.failed(&error),
            }
        }
    }

    async fn publish_callers(&self, source: &SourceHandle) {
        let lists = self.loaded().callers;
        let table = in_background(move || CallerTable::of(lists.iter().flat_map(|list| &**list)));
        let table = Arc::new(table.await);
        source
            .callers()
            .change(|all| all.from_files = table.clone())
            .await;
    }

    fn watcher(&self, touched: Arc<Notify>) -> notify::Result<RecommendedWatcher> {
        let mut watcher =
            notify::recommended_watcher(move |event: notify::Result<notify::Event>| {
                // Our own reads are reported too.
                if !event.is_ok_and(|event| event.kind.is_access()) {
                    touched.notify_one();
                }
            })?;
        // Editors and Kubernetes replace a file rather than write to it, so watch its folder.
        let root = std::path::absolute(&self.root)?;
        match root.parent() {
            Some(folder) if !root.is_dir() => watcher.watch(folder, RecursiveMode::NonRecursive)?,
            _ => watcher.watch(&root, RecursiveMode::Recursive)?,
        }
        Ok(watcher)
    }

    /// A file that has left the folder takes its rules and callers with it.
    fn refresh(&mut self) -> Result<Changed, FileError> {
        let paths = list(&self.root, &*self.format)
            .map_err(|e| FileError::new(&self.root.as_path().into(), None, e))?;
        let other_files = !self.known.keys().eq(&paths);
        let mut changed = Changed {
            rules: other_files,
            callers: other_files,
        };
        self.known
            .retain(|path, _| paths.binary_search(path).is_ok());
        for path in paths {
            let file = self.known.entry(path.clone()).or_default();
            let Changed { rules, callers } = file.refresh(&path, &*self.format);
            changed.rules |= rules;
            changed.callers |= callers;
        }
        Ok(changed)
    }
}

impl File {
    fn refresh(&mut self, path: &Arc<Path>, format: &dyn FileFormat) -> Changed {
        let bytes = read(path).map_err(|error| FileError::new(path, None, error));
        let digest = bytes.as_deref().ok().map(blake3::hash);
        if digest == self.digest && (digest.is_some() || !self.holds.unreadable.is_empty()) {
            return Changed::default();
        }
        self.digest = digest;
        match bytes.and_then(|bytes| format.parse(path, &bytes)) {
            Ok(new) => {
                let (old, new) = (std::mem::replace(&mut self.holds, new), &self.holds);
                let callers = old.callers != new.callers;
                let same_rules = (&old.definitions, &old.domains)
                    == (&new.definitions, &new.domains)
                    && old.matchers.len() + new.matchers.len() + old.unreadable.len() == 0;
                Changed {
                    rules: !(callers && same_rules),
                    callers,
                }
            }
            Err(error) => {
                self.holds.unreadable = vec![error.to_string()];
                Changed {
                    rules: true,
                    callers: false,
                }
            }
        }
    }
}

/// `root` if it is a file, else the rule files below it, sorted.
fn list(root: &Path, format: &dyn FileFormat) -> io::Result<Vec<Arc<Path>>> {
    if !root.metadata()?.is_dir() {
        return Ok(vec![root.into()]);
    }
    let is_left_out = |path: &Path| path != root && !format.looks_at(path);
    let walk = WalkDir::new(root).follow_links(true).into_iter();
    let mut paths = Vec::new();
    for entry in walk.filter_entry(|entry| !is_left_out(entry.path())) {
        match entry {
            Ok(entry) if entry.file_type().is_file() && format.is_rule_file(entry.path()) => {
                paths.push(entry.path().into());
            }
            Ok(_) => {}
            Err(error) => match error.path() {
                Some(path) if is_left_out(path) || path.ends_with("lost+found") => {}
                // Such as an editor's lock, which is a link to nowhere.
                Some(path) if path != root && is_hidden(path) => {}
                Some(path) if format.is_rule_file(path) && !path.is_dir() => {
                    paths.push(path.into())
                }
                _ => return Err(error.into()),
            },
        }
    }
    paths.sort();
    Ok(paths)
}

fn read(path: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let file = std::fs::File::open(path)?;
    if file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)? as u64 > MAX_FILE_BYTES {
        return Err(io::Error::other("a rule file may be 64 MiB at most"));
    }
    Ok(bytes)
}
