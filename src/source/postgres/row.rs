//! A row of `rategate.rules` as a [`RuleSpec`].

use std::error::Error;
use std::str::FromStr;

use jiff::Timestamp;
use sqlx::Row;
use sqlx::postgres::PgRow;
use sqlx::postgres::types::PgInterval;

use crate::bucket::Period;
use crate::rules::RuleSpec;

type BoxError = Box<dyn Error + Send + Sync>;

/// The columns that [`read`] expects.
pub(super) const COLUMNS: &str = "domain, name, match, rate, period, burst, cost, algorithm, per, \
    overrides, mode, unlimited, overdraft, on_failure, \
    (extract(epoch FROM expires_at) * 1000000)::bigint AS expires_at";

/// The table's constraints refuse what fails here, unless someone has dropped them.
pub(super) fn read(row: &PgRow) -> Result<RuleSpec, BoxError> {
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
