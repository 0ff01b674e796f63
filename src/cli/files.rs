//! `rategate rules validate` and `convert`, which need only files.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, ensure};
use jiff::Timestamp;

use super::output::{counted, note, raw, say};
use crate::admin::warning_for;
use crate::compat::EitherFormat;
use crate::compat::tree::{Converted, Tree};
use crate::engine::rules::{RuleError, RuleSet, RuleSpec};
use crate::offline::{Sandbox, run_tests};
use crate::server::FormatSettings;
use crate::source::files::Files;
use crate::source::yaml;
use crate::source::{BadStart, LoadedRules};

/// Check rule files, ours or envoyproxy/ratelimit's, and run their tests, with no server; exits 1 on a fault
#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  rategate rules validate rules.yaml\n  rategate rules validate config/ --strict"
)]
pub struct Validate {
    /// YAML files, or folders of them, which are checked together
    #[arg(required = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// Exit 1 on warnings too
    #[arg(long)]
    strict: bool,
    /// Read every file, whatever its name, as `rategate ratelimit` does
    #[arg(long)]
    as_ratelimit: bool,
    /// Print the errors and warnings as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    format: FormatSettings,
}

impl Validate {
    pub fn run(self) -> Result<bool> {
        let format = EitherFormat {
            options: self.format.options(),
            as_ratelimit: self.as_ratelimit,
        };
        let (count, tests, errors, warnings) = match read_files(&self.paths, format) {
            Ok(files) => {
                let tests = files.tests.clone();
                let mut sandbox = Sandbox::new(files, Timestamp::now());
                let rules = sandbox.rules();
                let (count, mut errors, warnings) =
                    (rules.count(), problems(rules), warnings(rules));
                // Without an invalid rule, tests would fail for reasons that only hide it.
                if errors.is_empty() {
                    errors = run_tests(&tests, &mut sandbox);
                }
                (count, tests.len(), errors, warnings)
            }
            Err(BadStart(errors)) => (0, 0, errors, Vec::new()),
        };
        let passes = errors.is_empty() && (warnings.is_empty() || !self.strict);
        if self.json {
            say(
                serde_json::json!({"rules": count, "tests": tests, "errors": errors, "warnings": warnings}),
            )?;
            return Ok(passes);
        }
        errors
            .iter()
            .for_each(|error| note(format_args!("error: {error}")));
        warnings
            .iter()
            .for_each(|warning| note(format_args!("warning: {warning}")));
        if errors.is_empty() {
            let passed = match tests {
                0 => String::new(),
                _ => format!(", {} passed", counted(tests, "test")),
            };
            say(format_args!(
                "Valid: {}, {}{passed}.",
                counted(count, "active rule"),
                counted(warnings.len(), "warning")
            ))?;
        }
        Ok(passes)
    }
}

/// Print envoyproxy/ratelimit's YAML as ours, with a comment wherever the meaning differs
#[derive(clap::Args)]
#[command(after_help = "Example:\n  rategate rules convert config.yaml > rules.yaml")]
pub struct Convert {
    /// A YAML file, or a folder of them
    path: PathBuf,
    #[command(flatten)]
    format: FormatSettings,
}

impl Convert {
    pub fn run(self) -> Result<()> {
        let format = EitherFormat {
            options: self.format.options(),
            as_ratelimit: true,
        };
        let rules = read(&[&self.path], format)?;
        let problems = problems(&rules);
        ensure!(problems.is_empty(), BadStart(problems));
        let mut trees: Vec<_> = Tree::all(&rules).collect();
        ensure!(
            !trees.is_empty(),
            "{} has no `descriptors` to convert",
            self.path.display()
        );
        trees.sort_unstable_by_key(|(domain, _)| *domain);
        let converted: Vec<_> = trees
            .into_iter()
            .flat_map(|(domain, tree)| tree.convert().into_iter().map(move |c| (domain, c)))
            .collect();

        Tree::GENERAL_DIFFERENCES
            .iter()
            .try_for_each(|line| say(format_args!("# {line}")))?;
        say(if converted.is_empty() {
            "rules: []"
        } else {
            "rules:"
        })?;
        for (
            domain,
            Converted {
                spec,
                origin,
                notes,
            },
        ) in converted
        {
            let place = origin
                .map(|origin| format!("{origin}: "))
                .unwrap_or_default();
            notes
                .iter()
                .try_for_each(|line| say(format_args!("  # {place}{line}")))?;
            let spec = RuleSpec {
                domain: Some(domain.to_owned()),
                ..spec
            };
            raw(format!("  - {}\n", yaml::write_rule(&spec)))?;
        }
        Ok(())
    }
}

pub fn read_for_postgres(path: &Path) -> Result<LoadedRules> {
    let files = read_files(&[path], EitherFormat::default())?;
    ensure!(
        files.matchers.is_empty(),
        "Postgres holds only our own rules; `rategate rules convert` turns `descriptors` into them"
    );
    let callers = files.callers.iter().map(|callers| callers.len()).sum();
    // Taken for "no rules", files that state none would have --prune delete every rule.
    let states_rules = !files.definitions.is_empty() || !files.domains.is_empty();
    if callers > 0 {
        let advice = "`rategate callers import` and `set` write callers to Postgres";
        ensure!(
            states_rules,
            "{} holds only callers; {advice}",
            path.display()
        );
        let callers = counted(callers, "caller");
        note(format_args!(
            "warning: left out: {callers} under `callers:`; {advice}"
        ));
    }
    ensure!(
        states_rules,
        "{} has no `rules`; write `rules: []` to mean that",
        path.display()
    );
    Ok(files)
}

/// A file or folder, whose rules must all be valid, ready to decide calls.
pub fn sandbox(path: &Path) -> Result<Sandbox> {
    let sandbox = Sandbox::new(
        read_files(&[path], EitherFormat::default())?,
        Timestamp::now(),
    );
    let problems = problems(sandbox.rules());
    ensure!(problems.is_empty(), BadStart(problems));
    Ok(sandbox)
}

/// Finds the invalid rules again after a refused `apply`, to name their files and lines, which the
/// service does not know. It cannot see the rules that are already in Postgres.
pub fn locate_faults(files: &LoadedRules) -> Option<BadStart> {
    let rules = RuleSet::new(&files.definitions, None, Timestamp::now());
    let invalid = rules
        .rejected()
        .iter()
        .filter(|r| !matches!(r.error, RuleError::NoSuchRule(_)));
    let invalid: Vec<_> = invalid.map(ToString::to_string).collect();
    (!invalid.is_empty()).then_some(BadStart(invalid))
}

fn read(paths: &[impl AsRef<Path>], format: EitherFormat) -> Result<RuleSet, BadStart> {
    let files = read_files(paths, format)?;
    Ok(RuleSet::new(&files.definitions, None, Timestamp::now())
        .with_matchers(&files.matchers, None))
}

fn read_files(paths: &[impl AsRef<Path>], format: EitherFormat) -> Result<LoadedRules, BadStart> {
    let open = |path: &Path| match Files::open(path, Arc::new(format))? {
        files if files.is_empty() => Err(BadStart(vec![format!(
            "{} holds no rule files",
            path.display()
        )])),
        files => Ok(files.loaded()),
    };
    let each: Vec<_> = paths
        .iter()
        .map(|path| open(path.as_ref()))
        .collect::<Result<_, _>>()?;
    Ok(each.iter().collect())
}

fn problems(rules: &RuleSet) -> Vec<String> {
    rules
        .problems()
        .map(|(_, problem)| problem.to_string())
        .collect()
}

fn warnings(rules: &RuleSet) -> Vec<String> {
    let odd = rules
        .active()
        .iter()
        .filter_map(|rule| Some((rule.definition()?, warning_for(rules, rule)?)));
    let now = Timestamp::now();
    let expired = rules.accepted().iter().filter(|d| d.spec.has_expired(now));
    let expired = expired.map(|definition| (definition, "it has expired".to_owned()));
    odd.chain(expired)
        .map(|(d, warning)| format!("{}: rule {:?}: {warning}", d.origin, d.spec.name))
        .collect()
}
