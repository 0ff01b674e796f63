//! Brings the schema `rategate` up to date.

use sqlx::{Connection, PgConnection, raw_sql};

use super::DatabaseError;

/// With no migration to apply it only reads, so a read-only role can run the service.
pub(super) async fn migrate(connection: &mut PgConnection) -> Result<bool, DatabaseError> {
    let mut migrator = sqlx::migrate!();
    let latest = migrator.iter().map(|migration| migration.version).max();
    if version(connection).await? >= latest {
        return Ok(false);
    }

    // sqlx's own lock belongs to the session, which PgBouncer does not keep. Nor does it keep
    // track of the statements that sqlx prepares here, so none may be left behind.
    migrator.set_locking(false);
    migrator.create_schema("rategate");
    migrator.dangerous_set_table_name("rategate.migrations");
    connection.clear_cached_statements().await?;
    let mut transaction = connection.begin().await?;
    let lock = "SET LOCAL client_min_messages = warning; \
                SELECT pg_advisory_xact_lock(hashtext('rategate.migrations'))";
    raw_sql(lock).execute(&mut *transaction).await?;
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
