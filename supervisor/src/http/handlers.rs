//! Authorizes each request and runs its endpoint.

use std::{net::IpAddr, rc::Rc};

use hyper::{Method, Request, StatusCode, body::Incoming, header, http::request::Parts};
use percent_encoding::percent_decode_str;
use schemars::Schema;

use super::body::{ResponseBody, build_reply_content, read_request};
use super::connections::Connection;
use super::response::{
    Problem, Result, build_content_response, build_json_response, build_response,
};
use super::router::Endpoint;
use super::state::ServerState;
use super::{auth, dashboard, events, history, openapi, prometheus};
use crate::api::{
    self, Call, Entry, Fields, Operation, ReplyStream, jobs::Dispatch, monitoring::EventFilter,
};

const MAX_LOGIN_BYTES: usize = 4096;
/// Requests with a larger body run one at a time, because parsing can multiply a body's size by 20.
const MAX_CONCURRENT_BODY_BYTES: usize = 256 << 10;

pub(super) async fn handle_request(
    server: Rc<ServerState>,
    connection: Rc<Connection>,
    peer: IpAddr,
    request: Request<Incoming>,
) -> hyper::Response<ResponseBody> {
    let (head, body) = request.into_parts();
    let response = route_request(&server, &connection, peer, &head, body).await;
    let response = response.unwrap_or_else(Problem::into_response);
    response.map(|content| ResponseBody::new(connection, content))
}

async fn route_request(
    server: &Rc<ServerState>,
    connection: &Rc<Connection>,
    peer: IpAddr,
    head: &Parts,
    body: Incoming,
) -> Result {
    let ServerState { base_path, auth, .. } = &**server;
    let create_not_found_error = || {
        let detail = format!("see {base_path}/v1/openapi.json for the available routes");
        Problem::new(StatusCode::NOT_FOUND, detail)
    };
    let path = head.uri.path().strip_prefix(base_path).ok_or_else(create_not_found_error)?;
    let method = if head.method == Method::HEAD { "GET" } else { head.method.as_str() };
    let Ok(matchit::Match { value: endpoints, params }) = server.router.at(path) else {
        let response = dashboard::serve_file(path, base_path);
        return response.filter(|_| method == "GET").ok_or_else(create_not_found_error);
    };
    let Some(&(_, endpoint)) = endpoints.iter().find(|(allowed, _)| *allowed == method) else {
        let allowed = Vec::from_iter(endpoints.iter().map(|(method, _)| *method)).join(", ");
        let problem = Problem::new(StatusCode::METHOD_NOT_ALLOWED, format!("use {allowed}"));
        return Err(problem.with_header(header::ALLOW, allowed));
    };
    if method != "GET" {
        auth::reject_cross_site_request(&head.headers)?;
    }
    let authorize_request = async |route: Option<api::Route>| -> Result<_> {
        let credential = auth.read_credential(&head.headers, peer)?;
        let grant = auth.resolve_grant(&credential).await?;
        route.map_or(Ok(()), |route| route.check_access(&grant))?;
        Ok((grant, credential))
    };
    match endpoint {
        Endpoint::Liveness => Ok(build_response("text/plain", "ok\n")),
        Endpoint::Readiness => {
            auth.load_policy().await.map(|_| build_response("text/plain", "ok\n"))
        }
        Endpoint::OpenApi => {
            let render_json = || openapi::build_document(base_path).to_string().into();
            let json = server.openapi_json.get_or_init(render_json).clone();
            Ok(build_response("application/json", json))
        }
        Endpoint::SignIn => {
            let (body, _) = read_request(connection, body, MAX_LOGIN_BYTES).await?;
            auth.create_session(&head.headers, peer, &body).await
        }
        Endpoint::SignOut => Ok(auth.delete_session(&head.headers)),
        Endpoint::Session => Ok(build_json_response(&authorize_request(None).await?.0)),
        Endpoint::History => {
            authorize_request(Some(history::ROUTE)).await?;
            Ok(build_json_response(&*server.history.borrow()))
        }
        Endpoint::Prometheus => {
            authorize_request(Some(history::ROUTE)).await?;
            prometheus::render_metrics(&server.store).await
        }
        Endpoint::Events => {
            let (grant, credential) = authorize_request(Some(EventFilter::ROUTE)).await?;
            let schema = api::build_schema::<EventFilter>();
            let fields = add_url_parameters(Fields::default(), &schema, head, &params)?;
            let filter: EventFilter = fields.deserialize_request(&schema)?;
            api::check_queue_access(&grant, filter.queue.as_ref())?;
            let last_id = head.headers.get("last-event-id").and_then(|value| value.to_str().ok());
            events::stream_events(Rc::clone(server), credential, filter.into_log_filter(), last_id)
                .await
        }
        Endpoint::Operation(entry) => {
            let (grant, _) = authorize_request(Some(entry.route)).await?;
            let (body, _reservation) = read_request(connection, body, api::MAX_BODY_BYTES).await?;
            let is_large = body.len() > MAX_CONCURRENT_BODY_BYTES;
            let _guard = if is_large { Some(server.large_request_lock.lock().await) } else { None };
            let fields = Fields::from_json(&body)?;
            let fields = add_url_parameters(fields, &entry.request_schema, head, &params)?;
            drop(body);
            let mut call = Call::new(&server.store, &server.config, &grant);
            call.batcher = Some(&server.batcher);
            let reply = run_operation(server, connection, entry, fields, &call).await?;
            let content = build_reply_content(reply, &server.store, connection);
            let mut response = build_content_response("application/json", content);
            if entry.route.creates {
                *response.status_mut() = StatusCode::CREATED;
            }
            Ok(response)
        }
    }
}

/// If the response of a read-only operation exceeds the available memory, discards the response and
/// reruns the operation once memory is available, so a waiting request holds none.
async fn run_operation(
    server: &ServerState,
    connection: &Connection,
    entry: &Entry,
    fields: Fields,
    call: &Call<'_>,
) -> Result<ReplyStream> {
    if !entry.route.is_read_only() {
        let needs_permit = entry.route.name != Dispatch::ROUTE.name;
        let _permit = if needs_permit { Some(server.write_permits.acquire().await) } else { None };
        return Ok(entry.run_operation(fields, call).await?);
    }
    let run_read = async |fields| {
        let _permit = server.read_permits.acquire().await;
        entry.run_operation(fields, call).await
    };
    let byte_count = match run_read(fields.clone()).await? {
        reply if server.connections.has_response_memory(reply.estimate_bytes()) => {
            return Ok(reply);
        }
        reply => reply.estimate_bytes(),
    };
    let Some(_queue_guard) = connection.wait_for_response_memory(byte_count).await else {
        return Err(Problem::new(StatusCode::SERVICE_UNAVAILABLE, "the connection was closed"));
    };
    Ok(run_read(fields).await?)
}

fn add_url_parameters(
    mut fields: Fields,
    schema: &Schema,
    head: &Parts,
    path: &matchit::Params,
) -> Result<Fields> {
    let query = form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes());
    let path =
        path.iter().map(|(name, text)| (name.into(), percent_decode_str(text).decode_utf8_lossy()));
    for (name, text) in query.chain(path) {
        fields.insert_url_parameter(schema, &name, &text)?;
    }
    Ok(fields)
}
