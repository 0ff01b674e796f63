//! What the Rust layer costs an axum server. rategate shares that server's core, as a sidecar would.

use anyhow::Result;

use crate::lab::{Case, Lab};
use crate::load::{Load, Work};
use crate::table::{RATE, Target};

pub async fn layer(lab: &Lab) -> Result<()> {
    let rategate = lab.in_memory(lab.settings()).await?;
    let plain = lab.backend(None).await?;
    let limited = lab.backend(Some(rategate.addr)).await?;
    let load = Load::full(&Work::http_get(lab.size(10_000)));
    let lone = load.clone().spread(1, 1);
    let cases = [
        Case::new("No layer", &plain, load.clone()),
        Case::new("With the layer", &limited, load),
        Case::new("No layer, one request at a time", &plain, lone.clone()),
        Case::new("With the layer, one request at a time", &limited, lone),
    ];
    let title =
        "An axum server: 10,000 keys in memory, 256 connections (the server's CPU is axum's)";
    let rows = lab.compare(title, &cases).await?;
    rows[1].versus(&rows[0], RATE, Target::None);
    Ok(())
}
