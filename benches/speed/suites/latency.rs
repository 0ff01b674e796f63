//! What a call waits when the server is not saturated.

use anyhow::Result;

use super::cases::{CEILING, ON_REDIS, peers_on_redis, usual_load};
use crate::lab::{Case, Lab};
use crate::table::{P50, REDIS_READS, Target};

pub async fn lone(lab: &Lab) -> Result<()> {
    let load = usual_load(lab).spread(1, 1);
    let mut cases = vec![
        Case::new(CEILING, &lab.ceiling().await?, load.clone()),
        Case::new(ON_REDIS, &lab.on_redis(lab.settings()).await?, load.clone()),
    ];
    cases.extend(peers_on_redis(lab, &load));
    let rows = lab.compare("One call at a time", &cases).await?;
    // The count includes a few reads of the benchmark's own.
    Target::AtMost(1.01).report("Redis round trips a call", rows[1].median(REDIS_READS));
    for peer in &rows[2..] {
        rows[1].versus(peer, P50, Target::AtMost(0.6));
    }
    Ok(())
}
