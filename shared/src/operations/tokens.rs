//! Adds, lists and removes API tokens. Only their hashes are stored.

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::{Error, Result};
use crate::model::{Grant, Invalid, Name, Timestamp, Token};
use crate::store::connections::read_database_time;
use crate::store::events::with_audit_action;
use crate::store::policy::load_policy;
use crate::store::{self, Store};

const MAX_TOKENS: usize = 1000;
const MAX_QUEUE_PATTERNS: usize = 100;

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct TokenView {
    #[serde(flatten)]
    pub grant: Grant,
    pub created_at: Timestamp,
    /// The secret, only in the reply that adds the token.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub token: Option<String>,
}

impl From<Token> for TokenView {
    fn from(Token { grant, created_at }: Token) -> Self {
        Self { grant, created_at, token: None }
    }
}

pub(super) fn generate_random_key() -> [u8; 32] {
    let mut key = [0; 32];
    getrandom::fill(&mut key).expect("Linux has a source of randomness");
    key
}

pub fn generate_secret() -> String {
    format!("sbt_{}", BASE64_URL_SAFE_NO_PAD.encode(generate_random_key()))
}

/// A token is 256 random bits, so it needs neither a salt nor a slow hash.
pub fn hash_secret(secret: &str) -> String {
    hex::encode(Sha256::digest(secret))
}

pub async fn add_token(store: &Store, grant: Grant) -> Result<TokenView> {
    if grant.queues.len() > MAX_QUEUE_PATTERNS {
        let message = format!("a token has at most {MAX_QUEUE_PATTERNS} queue patterns");
        return Err(Invalid(message).into());
    }
    let secret = generate_secret();
    let token = Token { grant, created_at: read_database_time(store).await? };
    let Grant { name, role, queues } = &token.grant;
    let detail = format!("{name} {role} {}", queues.join(","));
    let store = with_audit_action(store, "token add", detail.trim_end());
    let added = store::policy::update_policy(&store, |policy| match &mut policy.tokens {
        tokens if tokens.values().any(|token| token.grant.name == *name) => {
            Err(format!("there is already a token {name}"))
        }
        tokens if tokens.len() >= MAX_TOKENS => {
            Err(format!("there are {MAX_TOKENS} tokens, which is the limit"))
        }
        tokens => Ok(tokens.insert(hash_secret(&secret), token.clone())),
    });
    added.await?.map_err(Error::Refused)?;
    Ok(TokenView { token: Some(secret), ..token.into() })
}

/// Sorted by name.
pub async fn list_tokens(store: &Store) -> Result<Vec<TokenView>> {
    let mut tokens = Vec::from_iter(load_policy(store).await?.tokens.values().cloned());
    tokens.sort_by(|a, b| a.grant.name.cmp(&b.grant.name));
    Ok(tokens.into_iter().map(TokenView::from).collect())
}

pub async fn remove_token(store: &Store, name: &Name) -> Result<TokenView> {
    let store = with_audit_action(store, "token remove", name);
    let removed = store::policy::update_policy(&store, |policy| {
        policy.tokens.extract_if(.., |_, token| token.grant.name == *name).next()
    });
    let (_, token) =
        removed.await?.ok_or_else(|| Error::NotFound(format!("there is no token {name}")))?;
    Ok(token.into())
}
