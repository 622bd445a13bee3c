//! Prints lists one page at a time, so that memory is bounded and no database snapshot is held
//! while the output blocks.

use std::{io, num::NonZeroUsize};

use indexmap::IndexSet;
use schemars::JsonSchema;
use serde::Serialize;

use super::context::Context;
use super::failure::Result;
use super::output::{Format, Output, print_text};
use super::render;
use crate::api::{Operation, PageCursor, PageReply, PageRequest, list_field_names};

#[derive(Debug, Clone, Copy, clap::Args)]
#[command(next_help_heading = "Paging")]
pub(super) struct PageFlags {
    /// Maximum number of items
    #[arg(long, value_name = "N", default_value = "50", conflicts_with = "all")]
    limit: NonZeroUsize,
    /// Number of items to skip
    #[arg(long, value_name = "N", default_value_t = 0)]
    offset: u32,
    /// Continue from the cursor that a previous page printed
    #[arg(long)]
    cursor: Option<PageCursor>,
    /// Show all matching items
    #[arg(long)]
    all: bool,
    /// The maximum number of items per request.
    #[arg(skip = PageRequest::MAX_LIMIT)]
    pub(super) page_size: u32,
}

/// Writes items incrementally. In JSON, each item is one line.
#[derive(Default)]
pub(super) struct ItemWriter {
    columns: IndexSet<String>,
}

impl ItemWriter {
    pub(super) fn write_items<T: Serialize + JsonSchema>(
        &mut self,
        output: Output,
        items: &[T],
        format_text: impl FnOnce(&[T]) -> String,
    ) -> Result<()> {
        print_text(&match output.get_format() {
            _ if items.is_empty() => return Ok(()),
            Format::Table => format_text(items),
            Format::Json => {
                items.iter().map(render::to_json).collect::<io::Result<Vec<_>>>()?.join("\n")
            }
            Format::Csv => render::to_csv(&items, &mut self.columns, &list_field_names::<T>())?,
            Format::Yaml => render::to_yaml(&items)?,
        })
    }

    /// Writes one page of a list. In JSON, the pages form one array.
    pub(super) fn write_page<T: Serialize + JsonSchema>(
        &mut self,
        output: Output,
        items: &[T],
        (is_first, is_last): (bool, bool),
        format_text: impl FnOnce(&[T]) -> String,
    ) -> Result<()> {
        match output.get_format() {
            Format::Json => {
                let items = items.iter().map(render::to_json);
                let items = items.collect::<io::Result<Vec<_>>>()?.join(",\n");
                let separator = if items.is_empty() { "" } else { "," };
                let prefix = if is_first { "[" } else { separator };
                print_text(&format!("{prefix}{items}{}", if is_last { "]" } else { "" }))
            }
            Format::Yaml if is_first && items.is_empty() => print_text("[]"),
            _ => self.write_items(output, items, format_text),
        }
    }
}

impl PageFlags {
    /// Prints `empty_message` to standard error if the list is empty.
    pub(super) async fn print_pages<
        T: Serialize + JsonSchema,
        R: Operation<Reply = PageReply<T>>,
    >(
        self,
        context: &Context,
        empty_message: &str,
        build_request: impl Fn(PageRequest) -> R,
        format_text: impl Fn(&[T]) -> String,
    ) -> Result<()> {
        let mut writer = ItemWriter::default();
        let print_page = async |items: Vec<T>, position| {
            writer.write_page(context.output, &items, position, &format_text)
        };
        self.visit_pages(context, empty_message, build_request, print_page).await
    }

    /// Passes each page to `print_page`, with whether it is the first and whether it is the last.
    pub(super) async fn visit_pages<T, R: Operation<Reply = PageReply<T>>>(
        self,
        context: &Context,
        empty_message: &str,
        build_request: impl Fn(PageRequest) -> R,
        mut print_page: impl AsyncFnMut(Vec<T>, (bool, bool)) -> Result<()>,
    ) -> Result<()> {
        let (mut item_count, max_count) = (0, if self.all { usize::MAX } else { self.limit.get() });
        let (output, mut cursor, mut offset) = (context.output, self.cursor, self.offset);
        loop {
            let limit = Some((self.page_size as usize).min(max_count - item_count) as u32);
            let request = build_request(PageRequest { cursor, offset: Some(offset), limit });
            let page = context.call_api(request).await?;
            let is_first = item_count == 0;
            (item_count, cursor, offset) = (item_count + page.items.len(), page.cursor, 0);
            let is_last = cursor.is_none() || item_count == max_count;
            print_page(page.items, (is_first, is_last)).await?;
            if is_last {
                break;
            }
        }
        if let Some(cursor) = cursor {
            output.print_note(format_args!("There are more: add --cursor {cursor}, or --all"));
        } else if item_count == 0 && output.is_human_readable() {
            output.print_note(empty_message);
        }
        Ok(())
    }
}
