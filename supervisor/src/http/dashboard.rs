//! Serves the dashboard's static files, which are embedded in the binary.

use hyper::{StatusCode, header};

use super::response::{Response, build_response, with_header};

/// Allows only same-origin resources, so that job data cannot inject scripts, and forbids framing.
const SECURITY_POLICY: &str =
    "default-src 'self'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'";

macro_rules! embed_files {
    ($($name:literal)*) => { [$(($name, include_str!(concat!("../../dashboard/", $name)))),*] };
}

const FILES: &[(&str, &str)] = &embed_files! {
    "index.html" "icon.svg" "main.js" "api.js" "dom.js" "format.js" "widgets.js" "chart.js"
    "pages/overview.js" "pages/pools.js" "pages/queues.js" "pages/jobs.js" "pages/dead.js"
    "pages/schedules.js" "pages/workflows.js"
    "styles/base.css" "styles/frame.css" "styles/controls.css" "styles/data.css" "styles/narrow.css"
};

pub(super) fn serve_file(path: &str, base_path: &str) -> Option<Response> {
    let requested_name = match path {
        // The page's links are relative, so its URL needs a trailing slash.
        "" => {
            let mut response = build_response("text/plain", "");
            *response.status_mut() = StatusCode::PERMANENT_REDIRECT;
            return Some(with_header(response, header::LOCATION, &format!("{base_path}/")));
        }
        "/" => "index.html",
        path => path.strip_prefix('/')?,
    };
    let (name, text) = FILES.iter().find(|(name, _)| *name == requested_name)?;
    let content_type = match name.rsplit('.').next() {
        Some("html") => "text/html; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        Some("svg") => "image/svg+xml",
        _ => "text/javascript; charset=utf-8",
    };
    let response = build_response(content_type, *text);
    Some(with_header(response, header::CONTENT_SECURITY_POLICY, SECURITY_POLICY))
}
