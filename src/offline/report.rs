//! What a replay found. This is also the form of `--json`.

use jiff::Timestamp;
use serde::Serialize;

#[derive(Default, Serialize)]
pub struct Report {
    pub domain: String,
    pub lines: u64,
    pub unreadable: u64,
    /// Requests that a proxy refuses as malformed, which reach no limit.
    pub refused: u64,
    /// The requests that were decided, and the times of the first and the last.
    pub requests: u64,
    pub from: Option<Timestamp>,
    pub to: Option<Timestamp>,
    pub denied: u64,
    pub rules: Vec<RuleCount>,
    /// For each rule, the callers that it denied.
    pub callers: Vec<CallerCount>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub against: Option<Comparison>,
    pub warnings: Vec<String>,
}

#[derive(Default, Serialize)]
pub struct RuleCount {
    pub rule: String,
    pub shadow: bool,
    /// The requests that it applied to.
    pub requests: u64,
    pub denied: u64,
    /// How many callers it denied.
    pub callers: u64,
}

#[derive(Serialize)]
pub struct CallerCount {
    /// The values that pick the rule's bucket. It is empty where all callers share one.
    pub caller: String,
    pub rule: String,
    pub requests: u64,
}

#[derive(Serialize)]
pub struct Comparison {
    /// The requests that the old rules deny.
    pub denied: u64,
    /// Each with how many more of their requests are denied, and a new rule that denies them.
    pub newly_denied: Vec<CallerCount>,
    /// Each with how many fewer are denied, and an old rule that denied them.
    pub newly_allowed: Vec<CallerCount>,
}
