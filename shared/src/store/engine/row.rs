//! Result rows, and their decoding into tuples and row structs. Columns are decoded in order, with
//! no lookup by name.

use std::borrow::Cow;

use serde::de::DeserializeOwned;
use sqlx::mysql::MySqlRow;
use sqlx::postgres::PgRow;
use sqlx::sqlite::SqliteRow;
use sqlx::{Decode, MySql, Postgres, Row as _, Sqlite, Type, ValueRef};

use crate::model::{JobId, Name, Timestamp};
use crate::store::types::{Error, Result};

pub(crate) enum Row {
    Postgres(PgRow),
    Sqlite(SqliteRow),
    Mysql(MySqlRow),
}

impl Row {
    pub(crate) fn decode<'r, T: FromRow<'r>>(&'r self) -> Result<T> {
        RowReader { row: self, index: 0 }.read()
    }
}

/// A cursor over the columns of a row.
pub(crate) struct RowReader<'r> {
    row: &'r Row,
    index: usize,
}

impl<'r> RowReader<'r> {
    pub(crate) fn read<T: FromRow<'r>>(&mut self) -> Result<T> {
        T::from_row(self)
    }

    /// Decodes the column `offset` columns after the cursor, without advancing.
    pub(crate) fn peek_column<T: FromRow<'r>>(&self, offset: usize) -> Result<T> {
        Self { row: self.row, index: self.index + offset }.read()
    }

    fn take_index(&mut self) -> usize {
        self.index += 1;
        self.index - 1
    }

    fn is_null(&self) -> Result<bool> {
        Ok(match self.row {
            Row::Postgres(row) => row.try_get_raw(self.index)?.is_null(),
            Row::Sqlite(row) => row.try_get_raw(self.index)?.is_null(),
            Row::Mysql(row) => row.try_get_raw(self.index)?.is_null(),
        })
    }

    fn read_scalar<T>(&mut self) -> Result<T>
    where
        T: Decode<'r, Postgres> + Decode<'r, Sqlite> + Decode<'r, MySql>,
        T: Type<Postgres> + Type<Sqlite>,
    {
        Ok(match (self.row, self.take_index()) {
            (Row::Postgres(row), index) => row.try_get(index)?,
            (Row::Sqlite(row), index) => row.try_get(index)?,
            // The type check would reject a binary column as text, and a sum as an integer.
            (Row::Mysql(row), index) => row.try_get_unchecked(index)?,
        })
    }

    /// Does not validate UTF-8, so that one invalid row cannot fail a query. NULL is empty.
    fn read_bytes(&mut self) -> Result<&'r [u8]> {
        let bytes = match (self.row, self.take_index()) {
            // The raw value is the content of text and, in a prepared statement, of bytea.
            (Row::Postgres(row), index) => row.try_get_raw(index)?.as_bytes().ok(),
            (Row::Sqlite(row), index) => row.try_get_unchecked(index)?,
            (Row::Mysql(row), index) => row.try_get_unchecked(index)?,
        };
        Ok(bytes.unwrap_or_default())
    }

    /// NULL is an empty array.
    fn read_array<T>(&mut self) -> Result<Vec<T>>
    where
        Vec<T>: Decode<'r, Postgres> + Type<Postgres>,
    {
        let Row::Postgres(row) = self.row else { unreachable!("only PostgreSQL has arrays") };
        Ok(row.try_get::<Option<Vec<T>>, _>(self.take_index())?.unwrap_or_default())
    }
}

/// A column type, a tuple of them, or a row struct.
pub(crate) trait FromRow<'r>: Sized {
    /// The select list of a row struct, with a leading comma.
    const COLUMNS: &'static str = "";

    fn from_row(reader: &mut RowReader<'r>) -> Result<Self>;

    /// Replaces `{columns}` in `sql` with the select list.
    fn expand_columns(sql: &str) -> Cow<'_, str> {
        match Self::COLUMNS.strip_prefix(", ") {
            Some(columns) => sql.replace("{columns}", columns).into(),
            None => sql.into(),
        }
    }
}

/// `T` must be a single column.
impl<'r, T: FromRow<'r>> FromRow<'r> for Option<T> {
    fn from_row(reader: &mut RowReader<'r>) -> Result<Self> {
        if reader.is_null()? {
            reader.take_index();
            return Ok(None);
        }
        reader.read().map(Some)
    }
}

/// Implements [`FromRow`] for one column: JSON text, the name of an enum variant, an `i64` newtype,
/// or any expression.
macro_rules! impl_column {
    (json $type:ty, $label:expr) => {
        $crate::store::engine::impl_column!(reader: $type => {
            $crate::store::engine::parse_json(Some(reader.read()?), $label)?
                .ok_or($crate::store::types::Error::Corrupt($label))?
        });
    };
    (variant $type:ty) => {
        $crate::store::engine::impl_column!(
            reader: $type => $crate::store::engine::parse_variant(reader.read()?)?
        );
    };
    (integer $type:ty) => {
        $crate::store::engine::impl_column!(reader: $type => Self(reader.read()?));
    };
    ($reader:ident: $($type:ty => $value:expr),+ $(,)?) => {$(
        impl<'r> $crate::store::engine::FromRow<'r> for $type {
            fn from_row(
                $reader: &mut $crate::store::engine::RowReader<'r>,
            ) -> $crate::store::types::Result<Self> {
                Ok($value)
            }
        }
    )+};
}

impl_column! { reader:
    i64 => reader.read_scalar()?,
    i16 => reader.read::<i64>()? as i16,
    u32 => reader.read::<i64>()? as u32,
    usize => reader.read::<i64>()? as usize,
    bool => reader.read::<i64>()? != 0,
    JobId => Self(reader.read()?),
    Timestamp => Self(reader.read()?),
    &'r str => reader.read_scalar()?,
    String => reader.read_scalar()?,
    Name => Name::from_stored(&String::from_utf8_lossy(reader.read()?)),
    &'r [u8] => reader.read_bytes()?,
    Vec<u8> => reader.read_bytes()?.to_vec(),
    Vec<i64> => reader.read_array()?,
    Vec<String> => reader.read_array()?,
}

macro_rules! impl_tuples {
    ($(($($element:ident),*))*) => {$(
        impl<'r, $($element: FromRow<'r>),*> FromRow<'r> for ($($element,)*) {
            fn from_row(_reader: &mut RowReader<'r>) -> Result<Self> {
                Ok(($(_reader.read::<$element>()?,)*))
            }
        }
    )*};
}

impl_tuples! { () (A, B) (A, B, C) (A, B, C, D) }

/// Implements [`FromRow`] for a struct. Each field's column is its name, or else `= "expression"`.
macro_rules! impl_row {
    (@column $field:ident) => { stringify!($field) };
    (@column $field:ident $column:expr) => { $column };
    ($name:ident $(<$lifetime:lifetime>)? { $($field:ident $(= $column:expr)?),+ $(,)? }) => {
        impl<'row $(: $lifetime, $lifetime: 'row)?> $crate::store::engine::FromRow<'row>
            for $name $(<$lifetime>)?
        {
            const COLUMNS: &'static str =
                concat!($(", ", $crate::store::engine::impl_row!(@column $field $($column)?)),+);

            fn from_row(
                reader: &mut $crate::store::engine::RowReader<'row>,
            ) -> $crate::store::types::Result<Self> {
                Ok(Self { $($field: reader.read()?),+ })
            }
        }
    };
}

/// Declares a struct, whose fields have its visibility, and applies [`impl_row`] to it.
macro_rules! define_row {
    ($(#[$attribute:meta])* $visibility:vis struct $name:ident $(<$lifetime:lifetime>)? {
        $($(#[$field_attribute:meta])* $field:ident: $type:ty $(= $column:expr)?),+ $(,)?
    }) => {
        $(#[$attribute])*
        $visibility struct $name $(<$lifetime>)? {
            $($(#[$field_attribute])* $visibility $field: $type),+
        }
        $crate::store::engine::impl_row!($name $(<$lifetime>)? { $($field $(= $column)?),+ });
    };
}

pub(crate) use {define_row, impl_column, impl_row};

/// Parses a nullable JSON column. `label` names the value in [`Error::Corrupt`].
pub(crate) fn parse_json<T: DeserializeOwned>(
    bytes: Option<&[u8]>,
    label: &'static str,
) -> Result<Option<T>> {
    bytes.map(serde_json::from_slice).transpose().map_err(|_| Error::Corrupt(label))
}

pub(crate) fn parse_variant<T: DeserializeOwned>(name: &str) -> Result<T> {
    serde_json::from_value(name.into()).map_err(|_| Error::Corrupt("enum variant"))
}
