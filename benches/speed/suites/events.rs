//! What recording events costs, when all calls pass and in floods of denials.

use anyhow::Result;

use super::cases::{users, usual_load};
use crate::lab::{Case, Lab};
use crate::load::{Answer, Load};
use crate::support::Postgres;
use crate::table::{MEMORY, RATE, SERVER_CPU, Target};

pub async fn events(lab: &Lab) -> Result<()> {
    let postgres = Postgres::start().await;
    let flood = |keys| Load::full(&users("spent", keys));
    for (title, load, expected) in [
        (
            "Events, all calls allowed",
            usual_load(lab),
            Answer::Allowed,
        ),
        ("Events, a flood on one spent key", flood(1), Answer::Denied),
        (
            "Events, a flood on 100,000 spent keys",
            flood(lab.size(100_000)),
            Answer::Denied,
        ),
    ] {
        let mut cases = Vec::new();
        for sink in ["off", "postgres"] {
            let settings = lab.settings().postgres(&postgres).args(["--events", sink]);
            let server = lab.on_redis(settings).await?;
            let case = Case::new(format!("--events {sink}"), &server, load.clone());
            cases.push(Case { expected, ..case });
        }
        let rows = lab.compare(title, &cases).await?;
        rows[1].versus(&rows[0], RATE, Target::AtLeast(0.95));
        for figure in [SERVER_CPU, MEMORY] {
            rows[1].versus(&rows[0], figure, Target::None);
        }
    }
    Ok(())
}
