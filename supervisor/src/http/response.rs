//! Builds responses, including errors as RFC 9457 problem details.

use http_body_util::channel::Channel;
use hyper::StatusCode;
use hyper::body::Bytes;
use hyper::header::{self, HeaderName, HeaderValue};
use schemars::JsonSchema;
use serde::Serialize;
use shiftboss_shared::{model::Invalid, operations, store};

pub(super) enum Content {
    Buffer(Bytes),
    /// The parts of a reply, and the memory that their producer holds.
    Parts(Channel<Bytes>, usize),
    /// An event stream.
    Stream(Channel<Bytes>),
}

pub(super) type Response = hyper::Response<Content>;
pub(super) type Result<T = Response> = std::result::Result<T, Problem>;

pub(super) fn build_content_response(content_type: &'static str, body: Content) -> Response {
    let mut response = Response::new(body);
    let headers = response.headers_mut();
    headers.insert(header::CONTENT_TYPE, HeaderValue::from_static(content_type));
    headers.insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
    headers.insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response
}

pub(super) fn build_response(content_type: &'static str, body: impl Into<Bytes>) -> Response {
    build_content_response(content_type, Content::Buffer(body.into()))
}

pub(super) fn build_json_response(value: &impl Serialize) -> Response {
    let json = serde_json::to_vec(value).expect("replies have only string keys");
    build_response("application/json", json)
}

pub(super) fn with_header(mut response: Response, name: HeaderName, text: &str) -> Response {
    if let Ok(value) = HeaderValue::from_str(text) {
        response.headers_mut().insert(name, value);
    }
    response
}

#[derive(Debug, Clone, Serialize, JsonSchema)]
pub(super) struct Problem {
    r#type: &'static str,
    title: &'static str,
    pub(super) status: u16,
    detail: String,
    #[serde(skip)]
    header: Option<Box<(HeaderName, String)>>,
}

impl Problem {
    pub(super) fn new(status: StatusCode, detail: impl ToString) -> Self {
        let (title, detail) = (status.canonical_reason().unwrap_or_default(), detail.to_string());
        Self { r#type: "about:blank", title, status: status.as_u16(), detail, header: None }
    }

    pub(super) fn with_header(self, name: HeaderName, text: impl ToString) -> Self {
        Self { header: Some((name, text.to_string()).into()), ..self }
    }

    pub(super) fn into_response(self) -> Response {
        let response = build_json_response(&self);
        let mut response = with_header(response, header::CONTENT_TYPE, "application/problem+json");
        *response.status_mut() = StatusCode::from_u16(self.status).unwrap_or_default();
        match self.header {
            Some(header) => with_header(response, header.0, &header.1),
            None => response,
        }
    }
}

impl From<operations::Error> for Problem {
    fn from(error: operations::Error) -> Self {
        let status = match &error {
            operations::Error::Invalid(_) => StatusCode::BAD_REQUEST,
            operations::Error::Forbidden(_) => StatusCode::FORBIDDEN,
            operations::Error::NotFound(_) => StatusCode::NOT_FOUND,
            operations::Error::Refused(_) => StatusCode::CONFLICT,
            operations::Error::Store(cause) => {
                tracing::warn!("a request failed: {cause}");
                match **cause {
                    store::Error::Corrupt(_) => StatusCode::INTERNAL_SERVER_ERROR,
                    _ => StatusCode::SERVICE_UNAVAILABLE,
                }
            }
        };
        Self::new(status, error)
    }
}

impl From<store::Error> for Problem {
    fn from(error: store::Error) -> Self {
        operations::Error::from(error).into()
    }
}

impl From<Invalid> for Problem {
    fn from(error: Invalid) -> Self {
        Self::new(StatusCode::BAD_REQUEST, error)
    }
}
