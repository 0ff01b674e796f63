//! Reads Prometheus's text format.

pub struct Metrics {
    pub text: String,
}

impl Metrics {
    pub async fn scrape(url: &str) -> Self {
        let (status, text) = super::get(url).await.unwrap();
        assert_eq!(status, 200, "{url}: {text}");
        Self { text }
    }

    /// Each series, as `name{labels}`, with its value.
    pub fn series(&self) -> impl Iterator<Item = (&str, f64)> {
        let samples = self.text.lines().filter(|line| !line.starts_with('#'));
        samples
            .filter_map(|line| line.rsplit_once(' '))
            .map(|(series, value)| (series, value.parse().unwrap()))
    }

    /// The sum of the series of `name` that have all these labels; 0 if there are none.
    pub fn sum(&self, name: &str, labels: &[(&str, &str)]) -> f64 {
        let selected = self.series().filter(|(series, _)| {
            let (own_name, own_labels) = series.split_once('{').unwrap_or((series, ""));
            let own_labels = format!(",{own_labels}");
            let has =
                |(label, value): &(_, _)| own_labels.contains(&format!(",{label}=\"{value}\""));
            own_name == name && labels.iter().all(has)
        });
        selected.fold(0.0, |sum, (_, value)| sum + value)
    }

    /// The sum of all series of `name`, which must exist.
    pub fn value(&self, name: &str) -> f64 {
        let exists = |(series, _): (&str, _)| series.split('{').next() == Some(name);
        assert!(self.series().any(exists), "no {name} in:\n{}", self.text);
        self.sum(name, &[])
    }

    /// How many calls `rule` gave `result`: `allowed`, `denied` or `shadow_denied`.
    pub fn decisions(&self, rule: &str, result: &str) -> u64 {
        let labels = [("rule", rule), ("result", result)];
        self.sum("rategate_decisions_total", &labels) as u64
    }
}
