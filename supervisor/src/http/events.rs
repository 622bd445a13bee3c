//! Streams the event log as server-sent events. Clients resume from the id that follows each batch.

use std::{rc::Rc, time::Duration};

use http_body_util::channel::Channel;
use hyper::{StatusCode, header::HeaderName};
use shiftboss_shared::model::Moment;
use shiftboss_shared::store::{self, LogFilter};

use super::auth::Credential;
use super::response::{Content, Problem, Result, build_content_response, with_header};
use super::state::ServerState;

/// An idle stream sends an id at this interval, to prevent proxy timeouts and detect disconnects.
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(2);

pub(super) async fn stream_events(
    server: Rc<ServerState>,
    credential: Credential,
    filter: LogFilter,
    last_id: Option<&str>,
) -> Result {
    let detail = "too many clients are listening";
    let mut cursor = store::events::open_log_cursor(&server.store).await?;
    last_id.map(|id| cursor.set_position(id)).transpose()?;
    let permit = server.stream_permits.try_acquire();
    permit.map_err(|_| Problem::new(StatusCode::TOO_MANY_REQUESTS, detail))?.forget();
    let (mut sender, body) = Channel::new(1);
    tokio::task::spawn_local(async move {
        let (mut text, mut last_sent_at) = (String::new(), None::<Moment>);
        while !server.is_stopping.get() {
            let is_idle = last_sent_at.is_none_or(|time| time.elapsed() > KEEPALIVE_INTERVAL);
            if !text.is_empty() || is_idle {
                let grant = server.auth.resolve_grant(&credential).await;
                let is_revoked = grant.is_err_and(|error| error.status == StatusCode::UNAUTHORIZED);
                text += &format!("id: {}\n\n", cursor.get_position());
                if is_revoked || sender.send_data(text.into()).await.is_err() {
                    break;
                }
                last_sent_at = Some(Moment::now());
            }
            // A failed read leaves `cursor` unchanged, so an outage loses no entries.
            let entries = cursor.wait_for_entries().await.unwrap_or_default();
            text = (entries.iter().filter(|entry| filter.matches_entry(entry)))
                .filter_map(|entry| serde_json::to_string(entry).ok())
                .map(|json| format!("data: {json}\n\n"))
                .collect();
        }
        server.stream_permits.add_permits(1);
    });
    let response = build_content_response("text/event-stream", Content::Stream(body));
    Ok(with_header(response, HeaderName::from_static("x-accel-buffering"), "no"))
}
