//! The `webhook` and `token` commands.

use shiftboss_shared::model::{Grant, Name, Role};
use shiftboss_shared::operations::{TokenView, WebhookView};

use super::{context::Context, failure::Result, input::create_enum_parser, output::format_cells};
use crate::api::admin::{AddToken, AddWebhook, RemoveToken, RemoveWebhook, Tokens, Webhooks};

#[derive(Debug, clap::Subcommand)]
pub(super) enum WebhookCommand {
    /// Add a webhook, which sends a POST request to URL on each EVENT
    Add(AddWebhook),
    /// List the webhooks, without the secret part of their URLs
    List,
    /// Remove a webhook, and discard its pending deliveries
    Remove(RemoveWebhook),
}

pub(super) async fn run_webhook_command(context: &Context, command: WebhookCommand) -> Result<()> {
    let output = context.output;
    match command {
        WebhookCommand::Add(request) => {
            output.print_reply(&context.call_api(request).await?, describe_added_webhook)
        }
        WebhookCommand::List => {
            let webhooks = context.call_api(Webhooks {}).await?;
            let headings = [">ID", "EVENT", "URL", "SECRET", ">PENDING", "STATUS"];
            let empty_message = "No webhooks. Add one with `shiftboss webhook add job.buried URL`.";
            output.print_table(&webhooks, empty_message, headings, format_webhook_row)
        }
        WebhookCommand::Remove(request) => {
            let removed = context.call_api(request).await?;
            output.print_reply(&removed, |webhook| format!("Removed webhook {}", webhook.id))
        }
    }
}

fn describe_added_webhook(webhook: &WebhookView) -> String {
    let (id, secret) = (webhook.id, webhook.secret.as_deref().unwrap_or_default());
    match &webhook.secret_env {
        Some(name) => format!(
            "Added webhook {id}. A supervisor sends its deliveries only if its environment or \
             `env_file` sets {name} to whsec_ and the base64 of at least 24 random bytes."
        ),
        None => format!(
            "Added webhook {id}. Its deliveries are signed with this secret, which is shown only now:\n\
             {secret}"
        ),
    }
}

fn format_webhook_row(webhook: &WebhookView) -> [String; 6] {
    let secret = webhook.secret_env.as_ref().map_or("stored".into(), |name| format!("${name}"));
    let status = webhook.disabled_at.map_or("enabled".into(), |time| {
        format!("disabled by 410 Gone at {}", time.to_local_string())
    });
    format_cells![webhook.id, webhook.event, webhook.url, secret, webhook.pending, status]
}

#[derive(Debug, clap::Subcommand)]
pub(super) enum TokenCommand {
    /// Create an API token, and print it once
    Add {
        /// The name that identifies the token in the audit log
        name: Name,
        /// Each role includes the permissions of the roles before it
        #[arg(long, value_parser = create_enum_parser::<Role>(["viewer", "submitter", "operator", "admin"]))]
        role: Role,
        /// Restrict the token to the queues that match; * is a wildcard
        #[arg(long, value_name = "PATTERN", value_delimiter = ',')]
        queue: Vec<Name>,
    },
    /// List the tokens, without their secrets
    List,
    /// Revoke a token
    Remove(RemoveToken),
}

pub(super) async fn run_token_command(context: &Context, command: TokenCommand) -> Result<()> {
    let output = context.output;
    match command {
        TokenCommand::Add { name, role, queue } => {
            let added =
                context.call_api(AddToken { grant: Grant { name, role, queues: queue } }).await?;
            output.print_note("This token is shown only now; only its hash is stored");
            output.print_reply(&added, |added| added.token.clone().unwrap_or_default())
        }
        TokenCommand::List => {
            let format_row = |TokenView { grant, created_at, .. }: &TokenView| {
                let queues =
                    if grant.queues.is_empty() { "all".into() } else { grant.queues.join(", ") };
                format_cells![grant.name, grant.role, queues, created_at.to_local_string()]
            };
            let tokens = context.call_api(Tokens {}).await?;
            let empty_message = "No tokens. Add one with `shiftboss token add NAME --role viewer`.";
            let headings = ["NAME", "ROLE", "QUEUES", "CREATED"];
            output.print_table(&tokens, empty_message, headings, format_row)
        }
        TokenCommand::Remove(request) => {
            let removed = context.call_api(request).await?;
            output.print_reply(&removed, |token| format!("Removed token {}", token.grant.name))
        }
    }
}
