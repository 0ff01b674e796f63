//! Runs an access log through one set of rules, or two, and counts the denials.

mod coverage;

use std::cmp::Reverse;
use std::io::Read;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use foldhash::HashMap;
use jiff::Timestamp;

use self::coverage::Coverage;
use super::access_log::{AccessLog, Keys, Request};
use super::reorder::{MAX_HELD_BYTES, Reorder};
use super::report::{CallerCount, Comparison, Report, RuleCount};
use super::sandbox::Sandbox;
use super::tally::{Count, MAX_CALLERS, Tally};
use crate::engine::rules::RuleId;
use crate::engine::{BadCall, Call, Descriptor};
use crate::stats::entry;

const LINES_BETWEEN_REPORTS: u64 = 4096;

#[derive(Default)]
pub struct ReplayOptions {
    /// By default, the only one that the rules have.
    pub domain: Option<String>,
    /// Keys, each with the JSON field that holds its value.
    pub fields: Vec<(String, String)>,
    pub trusted_hops: usize,
}

/// `progress` is told now and then how many lines have been read.
pub fn replay(
    input: impl Read,
    mut new: Sandbox,
    mut old: Option<Sandbox>,
    options: &ReplayOptions,
    mut progress: impl FnMut(u64),
) -> Result<Report> {
    let coverage = Coverage::prepare(
        [&mut new].into_iter().chain(&mut old).collect(),
        options.domain.as_deref(),
    )?;
    let (mut log, keys) = AccessLog::open(
        input,
        &coverage.keys(),
        &options.fields,
        options.trusted_hops,
    )?;
    let mut run = Run::new(new, old, keys, &coverage.domain)?;
    let mut reorder = Reorder::new(MAX_HELD_BYTES);
    while let Some(request) = log
        .read_line()
        .with_context(|| format!("cannot read past line {}", log.counts.lines))?
    {
        if let Some(request) = request {
            reorder.push(request, |request| run.decide(&request));
        }
        if log.counts.lines.is_multiple_of(LINES_BETWEEN_REPORTS) {
            progress(log.counts.lines);
        }
    }
    reorder.finish(|request| run.decide(&request));

    let (seen, counts) = (log.seen(&run.keys), log.counts);
    let mut warnings = Vec::new();
    match (counts.first_unreadable, run.report.requests) {
        (Some(first), 0) => bail!("no request could be read; see {first}"),
        (None, 0) => bail!("it holds no request to replay"),
        (Some(first), _) => warnings.push(format!(
            "unreadable lines: {}. The first is {first}",
            counts.unreadable
        )),
        (None, _) => {}
    }
    warnings.extend(coverage.warnings(&seen));
    Ok(Report {
        domain: coverage.domain,
        lines: counts.lines,
        unreadable: counts.unreadable,
        refused: counts.refused,
        ..run.into_report(warnings)
    })
}

struct Run {
    new: Sandbox,
    old: Option<Sandbox>,
    keys: Keys,
    /// A call for each set of rules, whose memory each request uses again.
    calls: [Call; 2],
    report: Report,
    rules: HashMap<Arc<RuleId>, RuleCount>,
    denials: Tally,
    /// For each caller, the denials under the new rules less those under the old.
    changes: Tally,
    denied_by_old: u64,
    /// Requests that came too late to be put in order.
    late: u64,
}

impl Run {
    fn new(new: Sandbox, old: Option<Sandbox>, keys: Keys, domain: &str) -> Result<Self, BadCall> {
        let call = Call::new(domain.to_owned(), vec![Descriptor::default()])?;
        Ok(Self {
            new,
            old,
            keys,
            calls: [call.clone(), call],
            report: Report::default(),
            rules: HashMap::default(),
            denials: Tally::default(),
            changes: Tally::default(),
            denied_by_old: 0,
            late: 0,
        })
    }

    fn decide(&mut self, request: &Request) {
        let report = &mut self.report;
        let now = report.to.unwrap_or(Timestamp::MIN).max(request.time);
        self.late += u64::from(request.time < now);
        (report.from, report.to) = (report.from.or(Some(now)), Some(now));
        let sandboxes = [&mut self.new].into_iter().chain(&mut self.old);
        for (sandbox, call) in sandboxes.zip(&mut self.calls) {
            sandbox.set_time(now);
            call.reuse(|entries| request.unpack(&self.keys, entries));
            sandbox.look_up(call);
        }

        let [call, old_call] = &self.calls;
        let decision = self.new.decide(call);
        report.requests += 1;
        report.denied += u64::from(!decision.allowed);
        for verdict in decision.verdicts.iter().filter(|verdict| !verdict.repeated) {
            let counts = entry(&mut self.rules, &verdict.rule.id);
            counts.shadow = verdict.rule.is_shadow();
            counts.requests += 1;
            if !verdict.passes() {
                counts.denied += 1;
                self.denials.add_by_rule(call, verdict);
            }
        }
        let Some(before) = self.old.as_ref().map(|old| old.decide(old_call)) else {
            return;
        };
        self.denied_by_old += u64::from(!before.allowed);
        let (denial, call, change) = match (before.allowed, decision.allowed) {
            (true, false) => (&decision, call, 1),
            (false, true) => (&before, old_call, -1),
            _ => return,
        };
        if let Some(verdict) = denial.tightest() {
            self.changes.add_by_caller(call, verdict, change);
        }
    }

    fn into_report(mut self, mut warnings: Vec<String>) -> Report {
        if self.late > 0 {
            warnings.push(format!(
                "requests too far out of order, which were decided at a later time: {}. Sort the log by time",
                self.late
            ));
        }
        if self.denials.has_dropped || self.changes.has_dropped {
            warnings.push(format!(
                "over {MAX_CALLERS} callers were denied, so the least denied are left out, and \
                 callers' counts may be low. The counts of each rule's requests are exact"
            ));
        }
        let denials = Vec::from_iter(self.denials.into_counts());
        for (_, Count { rule, .. }) in &denials {
            entry(&mut self.rules, rule).callers += 1;
        }
        let named = |(id, counts): (Arc<RuleId>, _)| RuleCount {
            rule: id.name.clone(),
            ..counts
        };
        let mut rules: Vec<_> = self.rules.into_iter().map(named).collect();
        rules.sort_by_cached_key(|counts| (Reverse(counts.denied), counts.rule.clone()));
        let changes = self
            .changes
            .into_counts()
            .filter(|(_, change)| change.count != 0);
        let (more, fewer) = changes.partition(|(_, change)| change.count > 0);
        Report {
            rules,
            callers: most_first(denials),
            against: self.old.map(|_| Comparison {
                denied: self.denied_by_old,
                newly_denied: most_first(more),
                newly_allowed: most_first(fewer),
            }),
            warnings,
            ..self.report
        }
    }
}

fn most_first(counts: Vec<(String, Count)>) -> Vec<CallerCount> {
    let row = |(caller, Count { rule, count })| CallerCount {
        caller,
        rule: rule.name.clone(),
        requests: count.unsigned_abs(),
    };
    let mut rows: Vec<_> = counts.into_iter().map(row).collect();
    rows.sort_unstable_by(|a, b| {
        (b.requests, &a.caller, &a.rule).cmp(&(a.requests, &b.caller, &b.rule))
    });
    rows
}
