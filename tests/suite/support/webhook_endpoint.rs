//! A local HTTP endpoint that records webhook requests.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::wait::wait_for_value;

#[derive(Clone)]
pub struct WebhookRequest {
    path: String,
    pub headers: BTreeMap<String, String>,
    pub body: String,
}

/// The path selects the response: see `handle_request`.
pub struct WebhookEndpoint {
    pub url: String,
    pub requests: Arc<Mutex<Vec<WebhookRequest>>>,
}

impl WebhookEndpoint {
    pub fn start_server() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (url, requests) =
            (format!("http://{}", listener.local_addr().unwrap()), Arc::default());
        let shared = Arc::clone(&requests);
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let requests = Arc::clone(&shared);
                std::thread::spawn(move || handle_request(&stream, &requests));
            }
        });
        Self { url, requests }
    }

    #[track_caller]
    pub fn wait_for_requests(&self, path: &str, count: usize) -> Vec<WebhookRequest> {
        wait_for_value(&format!("{count} requests to {path}"), || {
            let requests = self.requests.lock();
            let requests =
                Vec::from_iter(requests.iter().filter(|request| request.path == path).cloned());
            (requests.len() >= count).then_some(requests)
        })
    }
}

fn handle_request(mut stream: &TcpStream, requests: &Mutex<Vec<WebhookRequest>>) -> Option<()> {
    let mut reader = BufReader::new(stream);
    let mut lines = (&mut reader).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
    let path = lines.next()?.split(' ').nth(1)?.to_owned();
    let headers = lines.filter_map(|line| {
        line.split_once(": ").map(|(name, value)| (name.to_lowercase(), value.to_owned()))
    });
    let (headers, mut body) = (BTreeMap::from_iter(headers), String::new());
    let length = headers.get("content-length").map_or(0, |length| length.parse().unwrap());
    (&mut reader).take(length).read_to_string(&mut body).ok()?;
    let index = {
        let mut requests = requests.lock();
        requests.push(WebhookRequest { path: path.clone(), headers, body });
        requests.iter().filter(|request| request.path == path).count() - 1
    };
    if path == "/silent" || path == "/hanging" && index.is_multiple_of(20) {
        return reader.read(&mut [0]).ok().map(drop);
    }
    let status = match &*path {
        "/slow" => {
            std::thread::sleep(Duration::from_millis(200));
            "200 OK"
        }
        "/moving" if index == 0 => "302 Found\r\nlocation: /elsewhere",
        "/gone" => "410 Gone",
        "/retry-seconds" => "429 Too Many Requests\r\nretry-after: 7200",
        "/retry-date" => {
            let time = jiff::Timestamp::now() + Duration::from_secs(7201);
            let date = time.strftime("%a, %d %b %Y %H:%M:%S GMT");
            &format!("503 Service Unavailable\r\nretry-after: {date}")
        }
        "/retry-soon" if index == 0 => "503 Service Unavailable\r\nretry-after: 3",
        _ => "200 OK",
    };
    write!(stream, "HTTP/1.1 {status}\r\nconnection: close\r\ncontent-length: 0\r\n\r\n").ok()
}
