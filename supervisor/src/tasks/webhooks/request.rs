//! One attempt of a delivery: a signed, blocking HTTP request. No error includes the URL, whose
//! path may be a secret, or the value of a variable.

use std::sync::OnceLock;

use base64::prelude::{BASE64_STANDARD, Engine};
use hmac::{Hmac, KeyInit, Mac};
use jiff::Timestamp;
use sha2::Sha256;
use shiftboss_shared::{model::Webhook, store::Delivery};
use ureq::http::{Response, StatusCode, Uri, header};
use ureq::unversioned::transport::DefaultConnector;
use ureq::{Agent, Body};

use super::resolver::{CheckedResolver, check_proxied_target};
use super::retry::{Failure, parse_retry_after};
use super::window::{MAX_ACTIVE_REQUESTS, REQUEST_TIMEOUT};
use crate::config::WebhookSettings;

/// The minimum in the Standard Webhooks specification.
const MIN_KEY_BYTES: usize = 24;
/// The buffers are small because hundreds of requests may be stalled.
const INPUT_BUFFER_BYTES: usize = 32 << 10;
const OUTPUT_BUFFER_BYTES: usize = 8 << 10;

pub(super) type Signer = Hmac<Sha256>;

pub(super) struct WebhookClient {
    settings: WebhookSettings,
    agent: OnceLock<Agent>,
}

impl WebhookClient {
    pub(super) fn new(settings: WebhookSettings) -> Self {
        Self { settings, agent: OnceLock::new() }
    }

    /// Fails if this host's settings prevent every delivery to `webhook`.
    pub(super) fn create_signer(&self, webhook: &Webhook) -> Result<Signer, String> {
        if !self.settings.allow_link_local {
            Webhook::check_url_address(&webhook.url).map_err(|error| error.0)?;
        }
        let Some(name) = &webhook.secret_env else {
            return parse_secret(&webhook.secret).ok_or("its stored secret is corrupt".into());
        };
        let secret = self.settings.environment.get(name).ok_or_else(|| {
            format!("the variable {name} is not set; export it, or add it to `env_file` and reload")
        })?;
        parse_secret(secret).ok_or_else(|| {
            format!(
                "the variable {name} must hold {} and the base64 of at least {MIN_KEY_BYTES} bytes",
                Webhook::SECRET_PREFIX
            )
        })
    }

    pub(super) fn send_delivery(
        &self,
        url: &str,
        signer: Signer,
        delivery: &Delivery,
    ) -> Result<(), Failure> {
        let response = self.post_request(url, signer, delivery).map_err(|error| {
            Failure::from_cause(match error {
                ureq::Error::BadUri(_) | ureq::Error::Http(_) => "its URL is invalid".into(),
                ureq::Error::Timeout(_) => format!("no response within {REQUEST_TIMEOUT:?}"),
                ureq::Error::Other(cause) => cause.to_string(),
                error => error.to_string(),
            })
        })?;
        let status: StatusCode = response.status();
        if status.is_success() {
            return Ok(());
        }
        let get_header = |name| response.headers().get(name)?.to_str().ok();
        let retry_after = get_header(header::RETRY_AFTER)
            .and_then(|value| parse_retry_after(value, get_header(header::DATE), Timestamp::now()));
        let cause = format!("it responded with {status}");
        Err(Failure { cause, status: Some(status), retry_after })
    }

    fn post_request(
        &self,
        url: &str,
        signer: Signer,
        delivery: &Delivery,
    ) -> Result<Response<Body>, ureq::Error> {
        let agent = self.agent.get_or_init(|| self.create_agent());
        let uri: Uri = url.parse().map_err(ureq::http::Error::from)?;
        if !self.settings.allow_link_local {
            check_proxied_target(&uri, agent.config())?;
        }
        let (id, time) = (format!("msg_{:016x}", delivery.id), Timestamp::now().as_second());
        let digest = signer.chain_update(format!("{id}.{time}.{}", delivery.body)).finalize();
        let signature = format!("v1,{}", BASE64_STANDARD.encode(digest.into_bytes()));
        agent
            .post(uri)
            .content_type("application/json")
            .header("webhook-id", id)
            .header("webhook-timestamp", time)
            .header("webhook-signature", signature)
            .send(&delivery.body)
    }

    fn create_agent(&self) -> Agent {
        let config = crate::http_client::configure_agent()
            .timeout_global(Some(REQUEST_TIMEOUT))
            .max_idle_connections(2 * MAX_ACTIVE_REQUESTS)
            .max_idle_connections_per_host(MAX_ACTIVE_REQUESTS)
            .max_response_header_size(INPUT_BUFFER_BYTES)
            .input_buffer_size(INPUT_BUFFER_BYTES)
            .output_buffer_size(OUTPUT_BUFFER_BYTES)
            .build();
        if self.settings.allow_link_local {
            return config.into();
        }
        Agent::with_parts(config, DefaultConnector::default(), CheckedResolver::default())
    }
}

/// Accepts only a Standard Webhooks secret. An API caller chooses both `secret_env` and the URL, so
/// a signature keyed with any other variable would allow an offline search for a password.
fn parse_secret(secret: &str) -> Option<Signer> {
    let key = BASE64_STANDARD.decode(secret.trim().strip_prefix(Webhook::SECRET_PREFIX)?).ok()?;
    (key.len() >= MIN_KEY_BYTES).then(|| Signer::new_from_slice(&key).ok())?
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn accepts_only_standard_webhooks_secrets() {
        let encode_key = |byte_count| BASE64_STANDARD.encode(vec![7; byte_count]);
        assert!(parse_secret(&format!("whsec_{}", encode_key(24))).is_some());
        assert!(parse_secret(&format!("whsec_{}\n", encode_key(32))).is_some());
        let short = format!("whsec_{}", encode_key(23));
        for value in ["", "whsec_", "hunter2", "whsec_not base64", &short, &encode_key(32)] {
            assert!(parse_secret(value).is_none(), "{value}");
        }
    }
}
