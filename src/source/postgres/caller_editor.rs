//! One transaction on the callers. Dropping it changes nothing.

use sqlx::postgres::{PgArguments, PgRow};
use sqlx::query::Query;
use sqlx::{AssertSqlSafe, Postgres, Row, query};

use super::database::{Database, WORK_TIMEOUT, within};
use super::editor::Editor;
use super::error::DatabaseError;
use super::schema;
use crate::engine::callers::CallerSpec;

const COLUMNS: &str = r#"domain, entry, value, adds,
    to_char(expires_at AT TIME ZONE 'UTC', 'YYYY-MM-DD"T"HH24:MI:SS.US"Z"')"#;
/// The last test finds an item that was stored as `plan = pro`.
const SELECTED: &str = r"FROM rategate.callers
    WHERE (cardinality($1) = 0 OR domain = ANY ($1))
    AND (cardinality($2) = 0 OR entry = ANY ($2))
    AND ($3 IS NULL OR rategate.caller_digest(value) = rategate.caller_digest($3))
    AND (adds @> $4 OR strpos(array_to_string(adds, ''), ' ') > 0
        AND ARRAY(SELECT regexp_replace(btrim(item), ' *= *', '=') FROM unnest(adds) item) @> $4)";
const IN_ORDER: &str = "ORDER BY domain, entry, value";
/// No item of `adds` holds a line break, and an array cannot hold arrays of different lengths.
const INSERT: &str = "INSERT INTO rategate.callers (domain, entry, value, adds, expires_at)
    SELECT domain, entry, value, string_to_array(adds, chr(10)), expires_at::timestamptz
    FROM unnest($1, $2, $3, $4, $5) AS given (domain, entry, value, adds, expires_at)
    ON CONFLICT (domain, entry, value) DO";
const NAMED: &str = "(domain, entry, value) IN (SELECT * FROM unnest($1, $2, $3))";

/// Which rows to read. An empty list lets every row pass.
#[derive(Default)]
pub struct Selection {
    pub domains: Vec<String>,
    pub entries: Vec<String>,
    /// As it is stored, but a key and its digest find each other.
    pub value: Option<String>,
    /// A row must add all of these.
    pub adds: Vec<String>,
}

pub struct CallerEditor(Editor);

impl CallerEditor {
    /// The rows that are read or written at a time, which bounds the memory that a large table takes.
    pub const BATCH: usize = 10_000;

    pub async fn for_reading(database: &Database) -> Result<Self, DatabaseError> {
        let begin = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SET LOCAL jit = off; \
            LOCK rategate.callers IN ACCESS SHARE MODE";
        Self::begin(database, begin).await
    }

    /// It locks only the rows that it changes, so that the application can go on writing others.
    pub async fn for_writing(database: &Database) -> Result<Self, DatabaseError> {
        database.upgrade().await?;
        let begin = "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL jit = off; \
            SET LOCAL lock_timeout = '30s'; LOCK rategate.callers IN ROW EXCLUSIVE MODE";
        Self::begin(database, begin).await
    }

    async fn begin(database: &Database, statements: &'static str) -> Result<Self, DatabaseError> {
        let mut editor = Editor::begin(database, statements).await?;
        within(WORK_TIMEOUT, schema::expect_callers(&mut editor.0)).await?;
        Ok(Self(editor))
    }

    /// Two imports at once could leave a mix of their files, or deadlock.
    pub async fn exclude_other_imports(&mut self) -> Result<(), DatabaseError> {
        let lock = query("SELECT pg_advisory_xact_lock(hashtext('rategate.callers'))");
        self.run(lock).await.map(drop)
    }

    /// Locks the rows until the transaction ends, and gives them as they are now.
    pub async fn lock(&mut self, rows: &[CallerSpec]) -> Result<Vec<CallerSpec>, DatabaseError> {
        if rows.is_empty() {
            return Ok(Vec::new());
        }
        let select = format!("SELECT {COLUMNS} FROM rategate.callers WHERE {NAMED} FOR UPDATE");
        self.read(with_keys(select, rows)).await
    }

    pub async fn count(&mut self, selection: &Selection) -> Result<usize, DatabaseError> {
        let rows = self
            .run(selection.query(format!("SELECT count(*) {SELECTED}")))
            .await?;
        let count: Option<i64> = rows.first().map(|row| row.try_get(0)).transpose()?;
        Ok(count.unwrap_or_default() as usize)
    }

    /// By domain, entry and value.
    pub async fn page(
        &mut self,
        selection: &Selection,
        offset: usize,
        limit: usize,
    ) -> Result<Vec<CallerSpec>, DatabaseError> {
        let [offset, limit] = [offset, limit].map(|n| i64::try_from(n).unwrap_or(i64::MAX));
        let select = format!("SELECT {COLUMNS} {SELECTED} {IN_ORDER} OFFSET $5 LIMIT $6");
        self.read(selection.query(select).bind(offset).bind(limit))
            .await
    }

    /// Starts a scan, in the same order. It does not see what this transaction writes meanwhile.
    pub async fn scan(&mut self, selection: &Selection) -> Result<(), DatabaseError> {
        let declare =
            format!("DECLARE callers NO SCROLL CURSOR FOR SELECT {COLUMNS} {SELECTED} {IN_ORDER}");
        self.run(query("CLOSE ALL")).await?;
        self.run(selection.query(declare)).await.map(drop)
    }

    /// The next rows of the scan, or `None` at its end.
    pub async fn next_batch(&mut self) -> Result<Option<Vec<CallerSpec>>, DatabaseError> {
        let fetch = format!("FETCH {} FROM callers", Self::BATCH);
        let rows = self.read(query(AssertSqlSafe(fetch))).await?;
        Ok(Some(rows).filter(|rows| !rows.is_empty()))
    }

    /// Inserts or replaces each row.
    pub async fn put(&mut self, rows: &[CallerSpec]) -> Result<(), DatabaseError> {
        let replace = "UPDATE SET adds = excluded.adds, expires_at = excluded.expires_at";
        self.insert(rows, replace).await.map(drop)
    }

    /// Inserts the rows that the table lacks, and tells whether that was all of them.
    pub async fn put_new(&mut self, rows: &[CallerSpec]) -> Result<bool, DatabaseError> {
        Ok(self.insert(rows, "NOTHING RETURNING 1").await?.len() == rows.len())
    }

    async fn insert(
        &mut self,
        rows: &[CallerSpec],
        on_conflict: &'static str,
    ) -> Result<Vec<PgRow>, DatabaseError> {
        if rows.is_empty() {
            return Ok(Vec::new());
        }
        let adds = Vec::from_iter(rows.iter().map(|row| row.adds.join("\n")));
        let ends = rows
            .iter()
            .map(|row| row.expires_at.map(|time| time.to_string()));
        let insert = with_keys(format!("{INSERT} {on_conflict}"), rows);
        self.run(insert.bind(adds).bind(Vec::from_iter(ends))).await
    }

    pub async fn delete(&mut self, rows: &[CallerSpec]) -> Result<(), DatabaseError> {
        if !rows.is_empty() {
            let delete = format!("DELETE FROM rategate.callers WHERE {NAMED}");
            self.run(with_keys(delete, rows)).await?;
        }
        Ok(())
    }

    pub async fn commit(self) -> Result<(), DatabaseError> {
        self.0.commit().await
    }

    async fn read(&mut self, select: Statement<'_>) -> Result<Vec<CallerSpec>, DatabaseError> {
        let rows = self.run(select).await?;
        Ok(rows.iter().map(spec).collect::<sqlx::Result<_>>()?)
    }

    async fn run(&mut self, statement: Statement<'_>) -> Result<Vec<PgRow>, DatabaseError> {
        within(
            WORK_TIMEOUT,
            statement.persistent(false).fetch_all(&mut self.0.0),
        )
        .await
    }
}

/// Only this file's constants go into its text.
type Statement<'a> = Query<'a, Postgres, PgArguments>;

impl Selection {
    fn query(&self, sql: String) -> Statement<'_> {
        query(AssertSqlSafe(sql))
            .bind(&self.domains)
            .bind(&self.entries)
            .bind(&self.value)
            .bind(&self.adds)
    }
}

fn with_keys(sql: String, rows: &[CallerSpec]) -> Statement<'_> {
    query(AssertSqlSafe(sql))
        .bind(Vec::from_iter(rows.iter().map(CallerSpec::domain)))
        .bind(Vec::from_iter(rows.iter().map(|row| row.entry.as_str())))
        .bind(Vec::from_iter(rows.iter().map(|row| row.value.as_str())))
}

fn spec(row: &PgRow) -> sqlx::Result<CallerSpec> {
    let expires_at = row
        .try_get::<Option<&str>, _>(4)?
        .map(str::parse)
        .transpose();
    Ok(CallerSpec {
        domain: row.try_get(0)?,
        entry: row.try_get(1)?,
        value: row.try_get(2)?,
        adds: row.try_get(3)?,
        expires_at: expires_at.map_err(|error| sqlx::Error::Decode(Box::new(error)))?,
    })
}
