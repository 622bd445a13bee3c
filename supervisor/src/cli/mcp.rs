//! The `mcp` command and its subcommands.

use serde_json::json;

use super::context::Context;
use super::failure::{Failure, Result};
use crate::{api::Entry, mcp};

#[derive(Debug, clap::Subcommand)]
pub(super) enum Command {
    /// Expose the operations as MCP tools, over standard input and output
    Start {
        /// Also expose the tools that modify data
        #[arg(long)]
        allow_write: bool,
    },
    /// List the MCP tools
    List,
}

pub(super) async fn run_command(context: &Context, command: Command) -> Result<()> {
    if let Command::Start { allow_write } = command {
        context.get_remote().await?;
        let execute_call = async |entry: &Entry, fields| {
            context.call_tool(entry, fields).await.map_err(|error| error.to_string())
        };
        return mcp::serve_tools(allow_write, execute_call).await.map_err(Failure::Failed);
    }
    let describe_tool = |entry: &Entry| {
        json!({
            "name": entry.route.name,
            "read_only": entry.route.is_read_only(),
            "description": entry.get_description(),
            "input_schema": entry.request_schema,
        })
    };
    let format_row = |entry: &Entry| {
        let required_flag = if entry.route.is_read_only() { "" } else { "--allow-write" };
        [entry.route.name.into(), required_flag.into(), entry.get_description()]
    };
    let output = context.output;
    let tools = Vec::from_iter(mcp::list_tool_entries(true).map(describe_tool));
    let rows = mcp::list_tool_entries(true).map(format_row);
    output.print_reply(&tools, |_| output.format_table(["TOOL", "NEEDS", "ABOUT"], rows))
}
