//! The flag `--cost`, of every command that describes a call.

use std::collections::BTreeMap;

#[derive(clap::Args)]
#[command(about = None, long_about = None)]
pub(super) struct Costs {
    /// The cost or, as UNIT=N, the cost for rules with that unit; may be repeated [default: each rule's own]
    #[arg(long, value_name = "[UNIT=]N", value_parser = cost)]
    cost: Vec<(Option<String>, u64)>,
}

impl Costs {
    /// The plain cost, and the others by unit.
    pub fn split(&self) -> anyhow::Result<(Option<u64>, BTreeMap<String, u64>)> {
        let (mut plain, mut by_unit) = (None, BTreeMap::new());
        for (unit, cost) in self.cost.iter().cloned() {
            let earlier = match unit {
                Some(unit) => by_unit.insert(unit, cost),
                None => plain.replace(cost),
            };
            anyhow::ensure!(earlier.is_none(), "--cost is given twice for one unit");
        }
        Ok((plain, by_unit))
    }
}

fn cost(text: &str) -> Result<(Option<String>, u64), &'static str> {
    let (unit, number) = match text.split_once('=') {
        Some((unit, number)) => (Some(unit.to_owned()), number),
        None => (None, text),
    };
    let number = number
        .parse()
        .map_err(|_| "write a whole number, such as 5 or tokens=8000")?;
    Ok((unit, number))
}
