//! One replica's place in `rategate.caller_changes`.
//!
//! Transactions commit out of the order of their ids, so the highest id would not do. The place is
//! the set of ids that have been seen, and each poll asks for all others. Unlike a list of running
//! transactions, that also works on a standby.

use std::collections::BTreeSet;

use foldhash::HashSet;
use futures_util::TryStreamExt;
use sqlx::{PgConnection, query_as, query_scalar};

use crate::engine::callers::RowName;

/// `OFFSET 0` makes each gap a search of the index.
const UNSEEN: &str = "SELECT c.* FROM unnest($1::bigint[], $2::bigint[]) AS gap (low, high), \
    LATERAL (SELECT id, domain, entry, digest, pruned FROM rategate.caller_changes \
        WHERE id > gap.low AND id < gap.high OFFSET 0) AS c";

type Change = (
    i64,
    Option<String>,
    Option<String>,
    Option<[u8; 32]>,
    Option<Vec<i64>>,
);

pub(super) struct Cursor {
    seen: BTreeSet<i64>,
}

impl Cursor {
    /// Past every change that this transaction can see.
    pub async fn at_end(connection: &mut PgConnection) -> sqlx::Result<Self> {
        let ids = query_scalar::<_, i64>("SELECT id FROM rategate.caller_changes");
        let seen = ids
            .persistent(false)
            .fetch(connection)
            .try_collect()
            .await?;
        Ok(Self { seen })
    }

    /// Moves past the new changes, and gives the rows that they name. `None` if all rows must be read.
    pub async fn advance(
        &mut self,
        connection: &mut PgConnection,
    ) -> sqlx::Result<Option<HashSet<RowName>>> {
        let (lows, highs) = self.gaps();
        let unseen = query_as::<_, Change>(UNSEEN).bind(lows).bind(highs);
        let mut unseen = unseen.persistent(false).fetch(connection);
        let (mut rows, mut is_complete) = (HashSet::default(), true);
        while let Some(change) = unseen.try_next().await? {
            self.seen.insert(change.0);
            match change {
                (_, Some(domain), Some(entry), Some(digest), _) => {
                    rows.insert(RowName {
                        domain,
                        entry,
                        digest,
                    });
                }
                (.., Some(pruned)) => is_complete &= pruned.iter().all(|id| self.seen.remove(id)),
                _ => is_complete = false,
            }
        }
        Ok(is_complete.then_some(rows))
    }

    /// The bounds of each run of ids that have not been seen. The bounds are not part of it.
    fn gaps(&self) -> (Vec<i64>, Vec<i64>) {
        let seen = self.seen.iter().copied();
        let bounds = [0]
            .into_iter()
            .chain(seen.clone())
            .zip(seen.chain([i64::MAX]));
        bounds
            .filter(|&(low, high)| low < high.saturating_sub(1))
            .unzip()
    }
}
