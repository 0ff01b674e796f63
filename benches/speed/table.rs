//! Figures: medians as a Markdown table, and ratios against their targets.

/// What one round measured. Latencies are in microseconds.
pub struct Round {
    /// Answers, and under a deadline only those in time.
    pub per_second: f64,
    pub offered_per_second: f64,
    /// The share of the calls that were answered in time, less the share that was degraded.
    pub exact: f64,
    /// The share of the calls that were decided without Redis.
    pub degraded: f64,
    pub server_micros: Option<f64>,
    pub redis_micros: Option<f64>,
    pub redis_reads: Option<f64>,
    /// The share of a core that Redis used.
    pub redis_cores: Option<f64>,
    /// The share of Redis's CPU that its busiest node used.
    pub busiest_node: Option<f64>,
    pub p50: f64,
    pub p99: f64,
    pub slowest: f64,
    /// Calls that would have missed Envoy's default timeout.
    pub late: f64,
    pub peak_megabytes: Option<f64>,
}

#[derive(Clone, Copy)]
pub struct Figure(&'static str, fn(&Round) -> Option<f64>);

pub const RATE: Figure = Figure("Calls/s", |round| Some(round.per_second));
pub const SERVER_CPU: Figure = Figure("Server µs/call", |round| round.server_micros);
pub const REDIS_CPU: Figure = Figure("Redis µs/call", |round| round.redis_micros);
pub const REDIS_READS: Figure = Figure("Redis reads/call", |round| round.redis_reads);
pub const P50: Figure = Figure("p50 µs", |round| Some(round.p50));
pub const P99: Figure = Figure("p99 µs", |round| Some(round.p99));
pub const MEMORY: Figure = Figure("Peak MB", |round| round.peak_megabytes);
pub const OFFERED: Figure = Figure("Offered/s", |round| Some(round.offered_per_second));
pub const EXACT: Figure = Figure("In time and exact, %", |round| Some(round.exact * 100.0));
pub const DEGRADED: Figure = Figure("Degraded, %", |round| Some(round.degraded * 100.0));
pub const REDIS_LOAD: Figure = Figure("Redis ms/s", |round| Some(round.redis_cores? * 1e3));
pub const BUSIEST_NODE: Figure = Figure("Busiest primary, %", |round| {
    Some(round.busiest_node? * 100.0)
});
pub const USUAL: [Figure; 7] = [RATE, SERVER_CPU, REDIS_CPU, REDIS_READS, P50, P99, MEMORY];

pub struct Row {
    pub name: String,
    /// `None` for a round that does not count.
    pub rounds: Vec<Option<Round>>,
}

impl Row {
    pub fn new(name: &str) -> Self {
        Self {
            name: name.into(),
            rounds: Vec::new(),
        }
    }

    fn values(&self, Figure(_, value): Figure) -> impl Iterator<Item = Option<f64>> {
        self.rounds
            .iter()
            .map(move |round| round.as_ref().and_then(value))
    }

    pub fn median(&self, figure: Figure) -> Option<f64> {
        median(self.values(figure).flatten())
    }

    /// Prints and returns this row's figure over `base`'s.
    pub fn versus(&self, base: &Self, figure: Figure, target: Target) -> Option<f64> {
        let pairs = self.values(figure).zip(base.values(figure));
        let ratio = median(pairs.filter_map(|(ours, theirs)| Some(ours? / theirs?)));
        target.report(
            &format!("{}, {} ÷ {}", figure.0, self.name, base.name),
            ratio,
        );
        ratio
    }
}

/// A Markdown table, built a column at a time.
pub struct Table {
    /// Each starts with its title.
    columns: Vec<Vec<String>>,
}

impl Table {
    /// The names of `rows`, and these figures.
    pub fn new(rows: &[Row], figures: &[Figure]) -> Self {
        let names = rows.iter().map(|row| row.name.clone());
        let empty = Self {
            columns: Vec::new(),
        };
        empty.column("", names).figures(rows, figures)
    }

    pub fn figures(self, rows: &[Row], figures: &[Figure]) -> Self {
        figures.iter().fold(self, |table, &figure| {
            table.numbers(figure.0, rows.iter().map(|row| row.median(figure)))
        })
    }

    pub fn numbers(self, title: &str, values: impl Iterator<Item = Option<f64>>) -> Self {
        self.column(
            title,
            values.map(|value| value.map(number).unwrap_or_default()),
        )
    }

    fn column(mut self, title: &str, cells: impl Iterator<Item = String>) -> Self {
        self.columns
            .push([title.into()].into_iter().chain(cells).collect());
        self
    }

    pub fn print(self) {
        let mut lines = vec![String::from("|"); self.columns[0].len() + 1];
        for (n, mut cells) in self.columns.into_iter().enumerate() {
            let width = cells
                .iter()
                .fold(3, |most, cell| cell.chars().count().max(most));
            cells.insert(1, format!("{:->width$}", if n == 0 { "" } else { ":" }));
            for (line, cell) in lines.iter_mut().zip(cells) {
                *line += &match n {
                    0 => format!(" {cell:width$} |"),
                    _ => format!(" {cell:>width$} |"),
                };
            }
        }
        println!("{}\n", lines.join("\n"));
    }
}

#[derive(Clone, Copy)]
pub enum Target {
    AtLeast(f64),
    AtMost(f64),
    /// The figure is only reported.
    None,
}

impl Target {
    pub fn report(self, what: &str, value: Option<f64>) {
        let Some(value) = value else {
            return println!("- {what}: not measured");
        };
        let verdict = |met| if met { "met" } else { "MISSED" };
        let target = match self {
            Self::AtLeast(bound) => format!(" (at least {bound}: {})", verdict(value >= bound)),
            Self::AtMost(bound) => format!(" (at most {bound}: {})", verdict(value <= bound)),
            Self::None => String::new(),
        };
        println!("- {what}: {}{target}", number(value));
    }
}

pub fn median(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    let mut values: Vec<f64> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    let (low, high) = (values.len().checked_sub(1)? / 2, values.len() / 2);
    Some(values[low].midpoint(values[high]))
}

/// About three digits, as no figure here is steadier than that.
pub fn number(value: f64) -> String {
    match value.abs() {
        0.0 => "0".into(),
        // The latency of a call that was not answered.
        size if !size.is_finite() => "late".into(),
        ..0.1 => format!("{value:.3}"),
        ..10.0 => format!("{value:.2}"),
        // So that 99.95% does not read as all.
        99.0..100.0 => format!("{value:.2}"),
        ..100.0 => format!("{value:.1}"),
        ..10_000.0 => format!("{value:.0}"),
        _ => {
            let hundreds = (value / 100.0).round() as i64;
            format!("{},{}00", hundreds / 10, hundreds.abs() % 10)
        }
    }
}
