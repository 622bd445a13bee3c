//! The API client that runs operations when `--server` is set.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::sync::mpsc;
use std::time::Duration;

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::value::RawValue;
use ureq::http::{HeaderName, HeaderValue, Request, Response, Uri};
use ureq::{Agent, Body, BodyReader};

use super::failure::{Failure, Result};
use crate::api::{Fields, MAX_BODY_BYTES, Route};
use crate::http_client;

/// Bounds the wait for the response headers of a read-only operation.
const READ_TIMEOUT: Duration = Duration::from_secs(60);
const STREAM_IDLE_TIMEOUT: Duration = Duration::from_secs(10);

const LAST_EVENT_ID: HeaderName = HeaderName::from_static("last-event-id");

pub(super) struct Remote {
    pub(super) url: String,
    token: String,
    agent: Agent,
}

#[derive(Deserialize)]
struct Problem {
    detail: String,
}

fn encode_url_value(value: &RawValue) -> String {
    let text = serde_json::from_str(value.get()).unwrap_or_else(|_| value.get().to_owned());
    utf8_percent_encode(&text, NON_ALPHANUMERIC).to_string()
}

impl Remote {
    pub(super) fn new(url: &str, token: Option<&str>) -> Result<Self> {
        let is_valid = |uri: Uri| {
            matches!(uri.scheme_str(), Some("http" | "https"))
                && uri.query().is_none()
                && uri.authority().is_some_and(|authority| !authority.as_str().contains('@'))
        };
        if !url.parse().is_ok_and(is_valid) {
            let message =
                "--server is a URL such as http://127.0.0.1:4321, with no password or query";
            return Err(Failure::Usage(message.into()));
        }
        let token =
            token.map(str::trim).filter(|token| token.bytes().all(|byte| byte.is_ascii_graphic()));
        let message = "--server needs --token, or SHIFTBOSS_TOKEN; see `shiftboss token add`";
        let token = token.ok_or_else(|| Failure::Usage(message.into()))?.into();
        let url = url.trim_end_matches('/').into();
        Ok(Self { url, token, agent: http_client::configure_agent().build().into() })
    }

    fn build_request(&self, route: Route, request: &impl Serialize) -> Result<Request<Vec<u8>>> {
        let Fields(mut fields) =
            Fields::from_json(&serde_json::to_vec(request).map_err(io::Error::from)?)?;
        let mut url = format!("{}/v1{}", self.url, route.path);
        for (name, value) in fields.extract_if(.., |name, _| route.has_path_parameter(name)) {
            url = url.replace(&format!("{{{name}}}"), &encode_url_value(&value));
        }
        let mut body = Vec::new();
        if route.has_body() {
            serde_json::to_writer(&mut body, &fields).map_err(io::Error::from)?;
        } else {
            let parameters = fields.iter().filter(|(_, value)| value.get() != "null");
            let pairs =
                parameters.map(|(name, value)| format!("{name}={}", encode_url_value(value)));
            url += &format!("?{}", Vec::from_iter(pairs).join("&"));
        }
        if body.len() > MAX_BODY_BYTES {
            let message =
                "this is over the limit of 32 MiB for one request; split it, or use the database";
            return Err(Failure::Usage(message.into()));
        }
        Request::builder()
            .method(route.method)
            .uri(url)
            .header("authorization", format!("Bearer {}", self.token))
            .header("content-type", "application/json")
            .body(body)
            .map_err(|error| Failure::Usage(error.to_string()))
    }

    fn send_request(&self, route: Route, request: Request<Vec<u8>>) -> Result<Response<Body>> {
        let timeout = route.is_read_only().then_some(READ_TIMEOUT);
        let request = self.agent.configure_request(request).timeout_recv_response(timeout).build();
        self.agent.run(request).map_err(|error| self.create_network_error(route, &error))
    }

    fn read_body(&self, response: Response<Body>) -> Result<BodyReader<'static>> {
        let (status, body) = (response.status(), response.into_body().into_reader());
        if status.is_success() {
            return Ok(body);
        }
        let problem = serde_json::from_reader(BufReader::new(body.take(1 << 20)));
        Err(match (problem, status.as_u16()) {
            (Ok(Problem { detail }), 400 | 413) => Failure::Usage(detail),
            (Ok(Problem { detail }), _) => Failure::Failed(detail),
            (Err(_), _) => {
                Failure::Failed(format!("{} responded with {status}; check --server", self.url))
            }
        })
    }

    fn create_network_error(&self, route: Route, error: &dyn std::fmt::Display) -> Failure {
        let warning = match route.is_read_only() {
            true => "",
            false => ". If the request arrived, it may have been executed",
        };
        Failure::Failed(format!("no response from {}: {error}{warning}", self.url))
    }

    pub(super) fn call_api<T: DeserializeOwned>(
        &self,
        route: Route,
        request: &impl Serialize,
    ) -> Result<T> {
        let response = self.send_request(route, self.build_request(route, request)?)?;
        serde_json::from_reader(BufReader::new(self.read_body(response)?))
            .map_err(|error| self.create_network_error(route, &error))
    }

    /// Copies at most `max_bytes` of the reply's JSON to `writer`, and returns their count.
    pub(super) fn copy_reply(
        &self,
        route: Route,
        request: &impl Serialize,
        max_bytes: u64,
        writer: &mut impl Write,
    ) -> Result<u64> {
        let response = self.send_request(route, self.build_request(route, request)?)?;
        let content_type = response.headers().get("content-type");
        if response.status().is_success()
            && content_type.is_none_or(|value| value != "application/json")
        {
            return Err(
                self.create_network_error(route, &"the response is not JSON; check --server")
            );
        }
        io::copy(&mut self.read_body(response)?.take(max_bytes), writer)
            .map_err(|error| self.create_network_error(route, &error))
    }

    /// Calls `handle_batch` with each batch of server-sent events; the first is empty. After that,
    /// connection errors also go to `handle_batch`, and the stream resumes from the last event id.
    pub(super) fn stream_events<T: DeserializeOwned>(
        &self,
        route: Route,
        request: &impl Serialize,
        mut handle_batch: impl FnMut(Result<Vec<T>>) -> Result<()>,
    ) -> Result<()> {
        let mut last_id = None::<HeaderValue>;
        loop {
            let mut request = self.build_request(route, request)?;
            request.headers_mut().extend(last_id.clone().map(|id| (LAST_EVENT_ID, id)));
            let error = match self.send_request(route, request) {
                Ok(response) if response.status().is_server_error() => {
                    self.create_network_error(route, &response.status())
                }
                Ok(response) => {
                    let (lines, mut batch) =
                        (spawn_line_reader(self.read_body(response)?), Vec::new());
                    while let Ok(line) = lines.recv_timeout(STREAM_IDLE_TIMEOUT) {
                        match line.split_once(": ") {
                            Some(("data", json)) => {
                                batch.push(serde_json::from_str(json).map_err(io::Error::from)?)
                            }
                            Some(("id", id)) => {
                                last_id = id.parse().ok();
                                handle_batch(Ok(std::mem::take(&mut batch)))?;
                            }
                            _ => {}
                        }
                    }
                    self.create_network_error(route, &"the stream has ended")
                }
                Err(error) => error,
            };
            if last_id.is_none() {
                return Err(error);
            }
            handle_batch(Err(error))?;
            std::thread::sleep(Duration::from_secs(1));
        }
    }
}

/// Reads complete lines on a separate thread, because ureq has no per-read timeout.
fn spawn_line_reader(body: BodyReader<'static>) -> mpsc::Receiver<String> {
    let (sender, lines) = mpsc::sync_channel(1024);
    std::thread::spawn(move || {
        let (mut reader, mut line) = (BufReader::new(body), String::new());
        while reader.read_line(&mut line).is_ok()
            && line.pop() == Some('\n')
            && sender.send(std::mem::take(&mut line)).is_ok()
        {}
    });
    lines
}
