//! Brings the schema `rategate` up to date, and tells a whole one from one that is being restored.

use sqlx::{Connection, PgConnection, raw_sql};

use super::error::DatabaseError;

#[derive(Clone, Copy)]
pub(super) enum IfMissing {
    Create,
    Fail,
}

/// With no migration to apply it only reads, so a read-only role can run the service.
pub(super) async fn migrate(
    connection: &mut PgConnection,
    if_missing: IfMissing,
) -> Result<bool, DatabaseError> {
    let mut migrator = sqlx::migrate!();
    let latest = migrator.iter().map(|migration| migration.version).max();
    match (version(connection).await?, if_missing) {
        (version, _) if version >= latest => return Ok(false),
        (Some(_), _) => expect_data(connection).await?,
        (None, IfMissing::Fail) => return Err(DatabaseError::Incomplete),
        (None, IfMissing::Create) => {}
    }

    // sqlx's own lock belongs to the session, which PgBouncer does not keep. Nor does it keep
    // track of the statements that sqlx prepares here, so none may be left behind.
    migrator.set_locking(false);
    migrator.dangerous_set_table_name("rategate.migrations");
    connection.clear_cached_statements().await?;
    let mut transaction = connection.begin().await?;
    let lock = "SET LOCAL client_min_messages = warning; \
                SELECT pg_advisory_xact_lock(hashtext('rategate.migrations'))";
    raw_sql(lock).execute(&mut *transaction).await?;
    // Even with IF NOT EXISTS, creating it takes a right on the database that its owner may lack.
    let find = raw_sql("SELECT FROM pg_namespace WHERE nspname = 'rategate'");
    if find.fetch_all(&mut *transaction).await?.is_empty() {
        migrator.create_schema("rategate");
    }
    let migrated = migrator.run_direct(None, &mut *transaction, false).await;
    let cleared = transaction.clear_cached_statements().await;
    migrated.map_err(DatabaseError::Migration)?;
    cleared?;
    transaction.commit().await?;
    Ok(true)
}

async fn version(connection: &mut PgConnection) -> Result<Option<i64>, DatabaseError> {
    let query = raw_sql("SELECT max(version) FROM rategate.migrations WHERE success");
    match query
        .fetch_one(connection)
        .await
        .map_err(DatabaseError::from)
    {
        Ok(row) => Ok(sqlx::Row::try_get(&row, 0)?),
        Err(DatabaseError::NoSchema) => Ok(None),
        Err(error) => Err(error),
    }
}

/// A restore creates the tables, then fills them, and only then adds their primary keys. With
/// `--clean` it drops the keys before the tables. So a table that has its key has its rows.
pub(super) async fn expect_data(connection: &mut PgConnection) -> Result<(), DatabaseError> {
    let have_keys = "SELECT count(*) = 4 FROM pg_index WHERE indisprimary AND indrelid IN \
        (to_regclass('rategate.rules'), to_regclass('rategate.state'), \
        to_regclass('rategate.changes'), to_regclass('rategate.revisions'))";
    expect(connection, have_keys).await
}

/// The same for the callers' tables, which a schema that is about to be migrated may lack.
pub(super) async fn expect_callers(connection: &mut PgConnection) -> Result<(), DatabaseError> {
    let have_keys = "SELECT count(*) = 2 FROM pg_index WHERE indisprimary AND indrelid IN \
        (to_regclass('rategate.callers'), to_regclass('rategate.caller_changes'))";
    expect(connection, have_keys).await
}

/// A restore adds the triggers last, and an edit before that would leave no history.
pub(super) async fn expect_triggers(connection: &mut PgConnection) -> Result<(), DatabaseError> {
    let have_triggers = "SELECT count(*) = 5 FROM pg_trigger \
        WHERE tgrelid = 'rategate.rules'::regclass AND tgname IN \
        ('announce_change', 'record_insert', 'record_update', 'record_delete', 'record_truncate')";
    expect(connection, have_triggers).await
}

async fn expect(connection: &mut PgConnection, holds: &'static str) -> Result<(), DatabaseError> {
    let row = raw_sql(holds).fetch_one(connection).await?;
    match sqlx::Row::try_get(&row, 0)? {
        true => Ok(()),
        false => Err(DatabaseError::Incomplete),
    }
}
