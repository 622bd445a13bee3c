//! Authentication by bearer token, root password or session cookie.

use std::{cell::RefCell, collections::VecDeque, net::IpAddr, sync::Arc, time::Duration};

use base64::prelude::{BASE64_STANDARD, Engine};
use hyper::{HeaderMap, StatusCode, header};
use serde::Deserialize;
use shiftboss_shared::model::{Grant, Invalid, Moment, Name, Policy, Role};
use shiftboss_shared::operations::{generate_secret, hash_secret};
use shiftboss_shared::store::{self, Store};

use super::response::{Problem, Response, Result, build_json_response, with_header};

const COOKIE_NAME: &str = "shiftboss_session";
const SESSION_TTL: Duration = Duration::from_secs(12 * 3600);
const MAX_SESSIONS: usize = 1000;
/// The sliding window in which failed password logins are counted.
const LOGIN_RATE_LIMIT_WINDOW: Duration = Duration::from_secs(300);
const MAX_FAILED_LOGINS_PER_PEER: usize = 10;
const MAX_FAILED_LOGINS: usize = 100;

pub(crate) struct RootUser {
    name: Name,
    hash: String,
}

impl RootUser {
    pub(crate) fn new(name: Name, password: &str) -> Self {
        Self { hash: hash_secret(&format!("{name}:{password}")), name }
    }
}

/// Secrets are compared by hash, so the comparison time does not leak them.
#[derive(Clone)]
pub(super) enum Credential {
    Root,
    Token(String),
}

pub(super) struct Authenticator {
    root_user: Option<RootUser>,
    store: Store,
    cookie_path: String,
    /// Each session's cookie hash, creation time and credential, oldest first.
    sessions: RefCell<VecDeque<(String, Moment, Credential)>>,
    failed_logins: RefCell<VecDeque<(Moment, IpAddr)>>,
    /// The start time and result of the last policy read. The result is `None` if the read failed.
    last_read: tokio::sync::Mutex<(Moment, Option<Arc<Policy>>)>,
}

#[derive(Deserialize)]
struct Login {
    #[serde(default)]
    user: String,
    /// A token if `user` is empty.
    password: String,
}

fn create_auth_error(detail: &str) -> Problem {
    Problem::new(StatusCode::UNAUTHORIZED, detail).with_header(header::WWW_AUTHENTICATE, "Bearer")
}

fn get_header(headers: &HeaderMap, name: impl header::AsHeaderName) -> Option<&str> {
    headers.get(name).map(|value| value.to_str().unwrap_or_default())
}

fn hash_session_cookie(headers: &HeaderMap) -> Option<String> {
    let mut cookies = get_header(headers, header::COOKIE)?.split(';').map(str::trim);
    cookies.find_map(|cookie| cookie.strip_prefix(COOKIE_NAME)?.strip_prefix('=')).map(hash_secret)
}

/// Prevents CSRF. Browsers send `Sec-Fetch-Site` or `Origin`. Other clients send neither, and are
/// accepted because they do not attach a user's cookie automatically.
pub(super) fn reject_cross_site_request(headers: &HeaderMap) -> Result<()> {
    let is_same_origin = match get_header(headers, "sec-fetch-site") {
        Some(fetch_site) => ["same-origin", "none"].contains(&fetch_site),
        None => get_header(headers, header::ORIGIN).is_none_or(|origin| {
            let host = origin.split_once("://").map(|(_, host)| host);
            host.is_some() && host == get_header(headers, header::HOST)
        }),
    };
    let detail = "cross-site requests cannot modify data";
    is_same_origin.then_some(()).ok_or_else(|| Problem::new(StatusCode::FORBIDDEN, detail))
}

impl Authenticator {
    pub(super) fn new(root_user: Option<RootUser>, store: Store, cookie_path: String) -> Self {
        let (sessions, failed_logins, last_read) = Default::default();
        Self { root_user, store, cookie_path, sessions, failed_logins, last_read }
    }

    /// Returns a policy whose read started after this call, so that a revoked token is rejected
    /// immediately. Concurrent callers share one read.
    pub(super) async fn load_policy(&self) -> Result<Arc<Policy>> {
        let (requested_at, mut last_read) = (Moment::now(), self.last_read.lock().await);
        if last_read.0 <= requested_at {
            let (started_at, policy) =
                (Moment::now(), store::policy::load_policy(&self.store).await);
            if let (Err(error), Some(_)) = (&policy, &last_read.1) {
                tracing::warn!("{error}");
            }
            *last_read = (started_at, policy.ok());
        }
        let detail = "the database is unavailable";
        last_read.1.clone().ok_or_else(|| Problem::new(StatusCode::SERVICE_UNAVAILABLE, detail))
    }

    fn check_password(&self, user_and_password: &str, peer: IpAddr) -> Result<Credential> {
        let mut failures = self.failed_logins.borrow_mut();
        failures.retain(|(failed_at, _)| failed_at.elapsed() < LOGIN_RATE_LIMIT_WINDOW);
        let peer_failure_count = failures.iter().filter(|(_, address)| *address == peer).count();
        if failures.len() >= MAX_FAILED_LOGINS || peer_failure_count >= MAX_FAILED_LOGINS_PER_PEER {
            let detail = "there have been too many wrong passwords; try again in 5 minutes";
            return Err(Problem::new(StatusCode::TOO_MANY_REQUESTS, detail)
                .with_header(header::RETRY_AFTER, LOGIN_RATE_LIMIT_WINDOW.as_secs()));
        }
        if self.root_user.as_ref().is_some_and(|root| root.hash == hash_secret(user_and_password)) {
            return Ok(Credential::Root);
        }
        failures.push_back((Moment::now(), peer));
        tracing::warn!("rejected a wrong password from {peer}");
        Err(create_auth_error("the user or the password is wrong"))
    }

    pub(super) fn read_credential(&self, headers: &HeaderMap, peer: IpAddr) -> Result<Credential> {
        match get_header(headers, header::AUTHORIZATION).and_then(|value| value.split_once(' ')) {
            Some((scheme, token)) if scheme.eq_ignore_ascii_case("bearer") => {
                Ok(Credential::Token(hash_secret(token.trim())))
            }
            Some((scheme, encoded)) if scheme.eq_ignore_ascii_case("basic") => {
                let decoded = BASE64_STANDARD.decode(encoded.trim()).unwrap_or_default();
                self.check_password(&String::from_utf8_lossy(&decoded), peer)
            }
            _ => {
                let (sessions, cookie_hash) =
                    (self.sessions.borrow(), hash_session_cookie(headers));
                let session = sessions.iter().find(|(hash, created_at, _)| {
                    Some(hash) == cookie_hash.as_ref() && created_at.elapsed() < SESSION_TTL
                });
                let credential = session.map(|(.., credential)| credential.clone());
                let detail = "send a token, as `Authorization: Bearer TOKEN`";
                credential.ok_or_else(|| create_auth_error(detail))
            }
        }
    }

    pub(super) async fn resolve_grant(&self, credential: &Credential) -> Result<Grant> {
        let policy = self.load_policy().await?;
        let root_name = self.root_user.as_ref().map(|root| &root.name);
        let grant = match credential {
            Credential::Root => {
                root_name.map(|name| Grant::with_all_queues(name.clone(), Role::Admin))
            }
            Credential::Token(hash) => policy.tokens.get(hash).map(|token| token.grant.clone()),
        };
        grant.ok_or_else(|| create_auth_error("the token is not known, or was removed"))
    }

    pub(super) async fn create_session(
        &self,
        headers: &HeaderMap,
        peer: IpAddr,
        body: &[u8],
    ) -> Result {
        let Login { user, password } = serde_json::from_slice(body).map_err(|_| {
            Invalid("send {\"user\", \"password\"}, with no user for a token".into())
        })?;
        let credential = match user.is_empty() {
            true => Credential::Token(hash_secret(password.trim())),
            false => self.check_password(&format!("{user}:{password}"), peer)?,
        };
        let (grant, secret) = (self.resolve_grant(&credential).await?, generate_secret());
        let mut sessions = self.sessions.borrow_mut();
        if sessions.len() == MAX_SESSIONS {
            sessions.pop_front();
        }
        sessions.push_back((hash_secret(&secret), Moment::now(), credential));
        let cookie = self.format_cookie(headers, &secret, SESSION_TTL);
        Ok(with_header(build_json_response(&grant), header::SET_COOKIE, &cookie))
    }

    pub(super) fn delete_session(&self, headers: &HeaderMap) -> Response {
        let cookie_hash = hash_session_cookie(headers);
        self.sessions.borrow_mut().retain(|(hash, ..)| Some(hash) != cookie_hash.as_ref());
        let cookie = self.format_cookie(headers, "", Duration::ZERO);
        with_header(build_json_response(&()), header::SET_COOKIE, &cookie)
    }

    fn format_cookie(&self, headers: &HeaderMap, secret: &str, ttl: Duration) -> String {
        let origin = get_header(headers, header::ORIGIN).unwrap_or_default();
        let secure = if origin.starts_with("https:") { "; Secure" } else { "" };
        let (path, max_age) = (&self.cookie_path, ttl.as_secs());
        format!(
            "{COOKIE_NAME}={secret}; Path={path}; Max-Age={max_age}; HttpOnly; SameSite=Strict{secure}"
        )
    }
}
