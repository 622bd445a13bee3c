//! A running API server, and an HTTP client for it.

use serde_json::Value;

use super::process::ChildProcess;

pub struct ApiServer {
    /// The base URL, without a trailing slash.
    pub url: String,
    /// A token with the `admin` role.
    pub token: String,
    pub process: ChildProcess,
}

pub struct HttpResponse {
    pub status: u16,
    pub headers: ureq::http::HeaderMap,
    pub text: String,
}

impl HttpResponse {
    #[track_caller]
    pub fn parse_json(&self) -> Value {
        self.text.parse().unwrap()
    }
}

impl ApiServer {
    /// `request` is a method and a path, such as `GET /v1/jobs`.
    #[track_caller]
    pub fn send_request(
        &self,
        request: &str,
        headers: &[(&str, &str)],
        body: &str,
    ) -> HttpResponse {
        let (method, path) = request.split_once(' ').unwrap();
        let request =
            ureq::http::Request::builder().method(method).uri(format!("{}{path}", self.url));
        let request =
            headers.iter().fold(request, |request, (name, value)| request.header(*name, *value));
        let agent =
            ureq::Agent::config_builder().http_status_as_error(false).max_redirects(0).proxy(None);
        let (head, mut body) =
            agent.build().new_agent().run(request.body(body).unwrap()).unwrap().into_parts();
        let is_stream = head.headers["content-type"] == "text/event-stream";
        let text = if is_stream { String::new() } else { body.read_to_string().unwrap() };
        HttpResponse { status: head.status.as_u16(), headers: head.headers, text }
    }

    #[track_caller]
    pub fn call_with_token(&self, token: &str, request: &str, body: &str) -> HttpResponse {
        self.send_request(request, &[("authorization", &format!("Bearer {token}"))], body)
    }

    #[track_caller]
    pub fn call_as_admin(&self, request: &str, body: &str) -> HttpResponse {
        self.call_with_token(&self.token, request, body)
    }
}
