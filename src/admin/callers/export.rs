//! The callers in Postgres as CSV.

use serde::Deserialize;
use utoipa::IntoParams;

use crate::admin::error::{Error, Result};
use crate::admin::operations::Operations;
use crate::engine::callers::Caller;
use crate::source::csv::{Columns, CsvWriter};
use crate::source::postgres::{CallerEditor, Selection};

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub struct ExportFilter {
    domain: Option<String>,
    entry: Option<String>,
}

impl Operations {
    /// Reads one snapshot twice, since the header depends on every row.
    pub(in crate::admin) async fn export_callers(&self, filter: ExportFilter) -> Result<Vec<u8>> {
        let selection = Selection {
            domains: Vec::from_iter(filter.domain),
            entries: Vec::from_iter(filter.entry),
            ..Selection::default()
        };
        let mut editor = CallerEditor::for_reading(self.caller_database()?).await?;
        let mut columns = Columns::default();
        for_each(&mut editor, &selection, |caller| {
            columns.make_room_for(caller)
        })
        .await?;
        let mut csv = CsvWriter::new(columns).map_err(invalid)?;
        for_each(&mut editor, &selection, |caller| csv.write(caller)).await?;
        csv.finish().map_err(invalid)
    }
}

/// Fails on an invalid row, since a file without it would look complete.
async fn for_each<E: ToString>(
    editor: &mut CallerEditor,
    selection: &Selection,
    mut visit: impl FnMut(&Caller) -> std::result::Result<(), E>,
) -> Result<()> {
    editor.scan(selection).await?;
    while let Some(rows) = editor.next_batch().await? {
        for row in &rows {
            let caller = row.validate().map_err(|error| {
                invalid(format_args!(
                    "a caller in the domain {:?} is invalid, as `rategate callers list` shows: {error}",
                    row.domain()
                ))
            })?;
            visit(&caller).map_err(invalid)?;
        }
    }
    Ok(())
}

fn invalid(error: impl ToString) -> Error {
    Error::Invalid(error.to_string())
}
