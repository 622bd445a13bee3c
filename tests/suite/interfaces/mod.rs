//! The CLI, HTTP API, MCP server, worker protocol and webhooks, and the examples and guides.

mod access;
mod examples;
mod formats;
mod guides;
mod http_api;
mod http_limits;
mod invalid_input;
mod mcp;
mod observability;
mod protocol;
mod webhooks;

pub fn list_trials() -> Vec<libtest_mimic::Trial> {
    [
        access::list_trials(),
        examples::list_trials(),
        formats::list_trials(),
        guides::list_trials(),
        http_api::list_trials(),
        http_limits::list_trials(),
        invalid_input::list_trials(),
        mcp::list_trials(),
        observability::list_trials(),
        protocol::list_trials(),
        webhooks::list_trials(),
    ]
    .into_iter()
    .flatten()
    .collect()
}
