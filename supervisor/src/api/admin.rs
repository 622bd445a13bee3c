//! Operations on webhooks and tokens, which require the `admin` role.

use shiftboss_shared::model::{Grant, Name, Role, Webhook};
use shiftboss_shared::operations::{self, Result, TokenView, WebhookView};

use super::operation::{Call, define_operations};

define_operations!(
    /// List the webhooks, without the secret part of their URLs.
    pub(crate) struct Webhooks {}
    #[route(new_get("webhook_list", "/webhooks").with_role(Role::Admin))]
    async fn run(self, call: &Call<'_>) -> Result<Vec<WebhookView>> {
        operations::list_webhooks(&call.store).await
    }

    /// Add a webhook, which sends a POST request to `url` on each `event`.
    #[derive(Debug, clap::Args)]
    pub(crate) struct AddWebhook {
        /// `job.completed`, `job.failed`, `job.buried`, `workflow.completed` or `workflow.failed`.
        event: String,
        /// The URL to POST to; Slack incoming webhooks are supported.
        url: String,
        /// The environment variable that holds the signing secret on each supervisor's host. By
        /// default, a secret is generated and stored.
        #[serde(skip_serializing_if = "Option::is_none")]
        #[arg(long, value_name = "NAME")]
        secret_env: Option<String>,
    }
    #[route(new_create("webhook_add", "/webhooks", Role::Admin))]
    async fn run(self, call: &Call<'_>) -> Result<WebhookView> {
        if !call.config.is_link_local_allowed() {
            Webhook::check_url_address(&self.url)?;
        }
        operations::add_webhook(&call.store, &self.event, &self.url, self.secret_env.as_deref())
            .await
    }

    /// Remove a webhook, and discard its pending deliveries.
    #[derive(Debug, clap::Args)]
    pub(crate) struct RemoveWebhook {
        #[arg(help = "The webhook's id, as listed by `webhook list`")]
        id: i64,
    }
    #[route(new_delete("webhook_remove", "/webhooks/{id}").with_role(Role::Admin))]
    async fn run(self, call: &Call<'_>) -> Result<WebhookView> {
        operations::remove_webhook(&call.store, self.id).await
    }

    /// List the tokens, without their secrets.
    pub(crate) struct Tokens {}
    #[route(new_get("token_list", "/tokens").with_role(Role::Admin))]
    async fn run(self, call: &Call<'_>) -> Result<Vec<TokenView>> {
        operations::list_tokens(&call.store).await
    }

    /// Create a token. Only this response contains its secret.
    pub(crate) struct AddToken {
        #[serde(flatten)]
        pub(crate) grant: Grant,
    }
    #[route(new_create("token_add", "/tokens", Role::Admin))]
    async fn run(self, call: &Call<'_>) -> Result<TokenView> {
        operations::add_token(&call.store, self.grant).await
    }

    /// Revoke a token.
    #[derive(Debug, clap::Args)]
    pub(crate) struct RemoveToken {
        #[arg(help = "The token's name")]
        name: Name,
    }
    #[route(new_delete("token_remove", "/tokens/{name}").with_role(Role::Admin))]
    async fn run(self, call: &Call<'_>) -> Result<TokenView> {
        operations::remove_token(&call.store, &self.name).await
    }
);
