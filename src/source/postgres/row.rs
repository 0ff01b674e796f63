//! The rows of `rategate.rules` as [`RuleSpec`]s.

use std::error::Error;
use std::str::FromStr;
use std::sync::Arc;

use futures_util::TryStreamExt;
use jiff::Timestamp;
use sqlx::postgres::PgRow;
use sqlx::postgres::types::PgInterval;
use sqlx::{PgConnection, Row};

use crate::bucket::Period;
use crate::rules::{Definition, Origin, RuleSpec};
use crate::source::Contribution;

type BoxError = Box<dyn Error + Send + Sync>;

const SELECT: &str = "SELECT domain, name, match, rate, period, burst, cost, algorithm, per, \
    overrides, mode, unlimited, overdraft, on_failure, \
    (extract(epoch FROM expires_at) * 1000000)::bigint AS expires_at FROM rategate.rules";

/// Where a row cannot be read, its version in `last_good` stands in.
pub(super) async fn read_all(
    connection: &mut PgConnection,
    last_good: &[Arc<Definition>],
) -> sqlx::Result<Contribution> {
    let mut rows = sqlx::query(SELECT).persistent(false).fetch(connection);
    let mut all = Contribution::default();
    let mut unreadable = Vec::<(String, String)>::new();
    while let Some(row) = rows.try_next().await? {
        match read(&row) {
            Ok(spec) => all.definitions.push(Arc::new(Definition {
                spec,
                origin: Origin::Postgres,
            })),
            Err(error) => {
                let name = row.try_get("name")?;
                all.unreadable
                    .push(format!("Postgres: rule {name:?}: {error}"));
                unreadable.push((row.try_get("domain")?, name));
            }
        }
    }
    let unreadable: foldhash::HashSet<_> = unreadable
        .iter()
        .map(|(domain, name)| (&**domain, &**name))
        .collect();
    let stand_ins = last_good
        .iter()
        .filter(|old| unreadable.contains(&old.spec.key()));
    all.definitions.extend(stand_ins.cloned());
    Ok(all)
}

/// The table's constraints refuse what fails here, unless someone has dropped them.
fn read(row: &PgRow) -> Result<RuleSpec, BoxError> {
    let period = |interval: PgInterval| {
        let days = i64::from(interval.days).saturating_mul(86_400_000_000);
        Period::from_parts(
            interval.months.into(),
            days.saturating_add(interval.microseconds),
        )
    };
    Ok(RuleSpec {
        domain: row.try_get("domain")?,
        name: row.try_get("name")?,
        overrides: row.try_get("overrides")?,
        terms: row.try_get("match")?,
        rate: column::<i64, _, _>(row, "rate", u64::try_from)?,
        period: column(row, "period", period)?,
        burst: column::<i64, _, _>(row, "burst", u64::try_from)?,
        cost: column::<i64, _, _>(row, "cost", u64::try_from)?,
        algorithm: column(row, "algorithm", FromStr::from_str)?,
        per: row.try_get("per")?,
        mode: column(row, "mode", FromStr::from_str)?.unwrap_or_default(),
        unlimited: row.try_get("unlimited")?,
        overdraft: row.try_get("overdraft")?,
        on_failure: column(row, "on_failure", FromStr::from_str)?,
        expires_at: column(row, "expires_at", Timestamp::from_microsecond)?,
    })
}

fn column<'r, Sql, T, E>(
    row: &'r PgRow,
    name: &str,
    convert: impl FnOnce(Sql) -> Result<T, E>,
) -> Result<Option<T>, BoxError>
where
    Sql: sqlx::Decode<'r, sqlx::Postgres> + sqlx::Type<sqlx::Postgres>,
    E: std::fmt::Display,
{
    let converted = row
        .try_get::<Option<Sql>, _>(name)?
        .map(convert)
        .transpose();
    converted.map_err(|error| format!("`{name}`: {error}").into())
}
