//! Adds, lists and removes webhooks.

use base64::prelude::{BASE64_STANDARD, Engine};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use url::Url;

use super::{Error, Result, tokens::generate_random_key};
use crate::model::{Event, Invalid, Timestamp, Webhook};
use crate::store::{self, Store, events::with_audit_action, policy::load_policy};

const EVENTS: [Event; 5] = [
    Event::Completed,
    Event::Failed,
    Event::Buried,
    Event::WorkflowCompleted,
    Event::WorkflowFailed,
];
const MAX_WEBHOOKS: usize = 100;
const MAX_PENDING_COUNT: i64 = 100_000;

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct WebhookView {
    pub id: i64,
    pub event: String,
    /// Only the scheme, host and port, because the path is often a secret.
    pub url: String,
    /// The number of pending deliveries, counted up to 100,000.
    pub pending: i64,
    /// The environment variable that holds the secret, if the store does not.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub secret_env: Option<String>,
    /// When the receiver responded with 410 Gone, which stopped all deliveries.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub disabled_at: Option<Timestamp>,
    /// Only in the reply that adds the webhook, and only without `secret_env`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub secret: Option<String>,
}

fn mask_url(url: &str) -> String {
    let Ok(url) = Url::parse(url) else { return "…".into() };
    let is_bare = url.path() == "/" && url.query().is_none();
    format!("{}/{}", url.origin().ascii_serialization(), if is_bare { "" } else { "…" })
}

impl WebhookView {
    pub fn from_webhook(webhook: &Webhook) -> Self {
        Self {
            id: webhook.id,
            event: webhook.event.format_topic(),
            url: mask_url(&webhook.url),
            pending: 0,
            secret_env: webhook.secret_env.clone(),
            disabled_at: webhook.disabled_at,
            secret: None,
        }
    }
}

/// Generates a secret unless `secret_env` names the variable that holds one. The variable is not
/// read here, so the reply reveals nothing about this host's environment.
pub async fn add_webhook(
    store: &Store,
    event: &str,
    url: &str,
    secret_env: Option<&str>,
) -> Result<WebhookView> {
    secret_env.map(Webhook::check_secret_env).transpose()?;
    let supported = EVENTS.into_iter().find(|supported| supported.format_topic() == event);
    let kind = supported.ok_or_else(|| {
        let topics = EVENTS.map(Event::format_topic).join(", ");
        Invalid(format!("{event:?} is not an event; choose from {topics}"))
    })?;
    let url = Url::parse(url)
        .ok()
        .filter(|url| ["http", "https"].contains(&url.scheme()) && url.as_str().len() <= 4096);
    let url = url.ok_or_else(|| {
        Invalid("the URL must start with https:// or http://, and have at most 4,096 bytes".into())
    })?;
    if load_policy(store).await?.webhooks.len() >= MAX_WEBHOOKS {
        let message = format!("there are {MAX_WEBHOOKS} webhooks, which is the limit");
        return Err(Error::Refused(message));
    }
    let secret = secret_env.is_none().then(|| {
        format!("{}{}", Webhook::SECRET_PREFIX, BASE64_STANDARD.encode(generate_random_key()))
    });
    let detail = format!("{event} {}", mask_url(url.as_str()));
    let store = with_audit_action(store, "webhook add", detail);
    let update = store::policy::update_policy(&store, |policy| {
        policy.last_webhook += 1;
        let webhook = Webhook {
            id: policy.last_webhook,
            event: kind,
            url: url.to_string(),
            secret: secret.clone().unwrap_or_default(),
            secret_env: secret_env.map(str::to_owned),
            disabled_at: None,
        };
        policy.webhooks.push_mut(webhook).clone()
    });
    let webhook = update.await?;
    Ok(WebhookView { secret, ..WebhookView::from_webhook(&webhook) })
}

pub async fn list_webhooks(store: &Store) -> Result<Vec<WebhookView>> {
    let webhooks = &load_policy(store).await?.webhooks;
    let pending_counts =
        store::webhooks::count_pending_deliveries(store, webhooks, MAX_PENDING_COUNT).await?;
    let views = webhooks.iter().map(|webhook| WebhookView {
        pending: if webhook.is_enabled() { pending_counts[&webhook.id] } else { 0 },
        ..WebhookView::from_webhook(webhook)
    });
    Ok(views.collect())
}

/// The webhook's pending deliveries remain until they are pruned.
pub async fn remove_webhook(store: &Store, id: i64) -> Result<WebhookView> {
    let store = with_audit_action(store, "webhook remove", id);
    let removed = store::policy::update_policy(&store, |policy| {
        policy.webhooks.extract_if(.., |webhook| webhook.id == id).next()
    });
    let removed = removed.await?.as_ref().map(WebhookView::from_webhook);
    removed.ok_or_else(|| Error::NotFound(format!("there is no webhook {id}")))
}
