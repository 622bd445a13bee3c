//! Decoders for model types and repeated columns, and conditions on optional columns.

use crate::model::{Event, JobError, RunId, Status};
use crate::store::engine::{FromRow, RowReader, Value, impl_column};
use crate::store::types::Result;

impl_column!(integer RunId);
impl_column!(json JobError, "error");
impl_column!(variant Event);
impl_column!(variant Status);

/// Decodes `N` consecutive columns.
impl<'r, T: FromRow<'r> + Copy + Default, const N: usize> FromRow<'r> for [T; N] {
    fn from_row(reader: &mut RowReader<'r>) -> Result<Self> {
        let mut columns = [T::default(); N];
        for column in &mut columns {
            *column = reader.read()?;
        }
        Ok(columns)
    }
}

/// Returns `column = ? AND ` for each column that has a value, concatenated, and those values.
pub(crate) fn build_equality_conditions<'a, const N: usize>(
    filters: [(&str, Option<&'a str>); N],
) -> (String, Vec<Value<'a>>) {
    filters
        .into_iter()
        .filter_map(|(column, text)| Some((format!("{column} = ? AND "), Value::from(text?))))
        .unzip()
}
