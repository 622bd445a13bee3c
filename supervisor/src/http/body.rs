//! Request and response bodies, which report their size and progress to the connection.

use std::convert::Infallible;
use std::error::Error;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::Duration;

use http_body_util::{BodyExt, LengthLimitError, Limited, channel::Channel};
use hyper::StatusCode;
use hyper::body::{Body, Bytes, Frame, Incoming, SizeHint};
use shiftboss_shared::{model::Invalid, operations, store::Store};

use super::connections::{Connection, Phase, ResponseReservation, UploadReservation};
use super::response::{Content, Problem, Result};
use super::upload_budget::SMALL_BODY_BYTES;
use crate::api::ReplyStream;

const UPLOAD_TIMEOUT: Duration = Duration::from_secs(60);

/// Reads a body of at most `max_bytes`. Its memory is accounted until the reservation is dropped.
pub(super) async fn read_request(
    connection: &Connection,
    body: Incoming,
    max_bytes: usize,
) -> Result<(Vec<u8>, UploadReservation<'_>)> {
    let create_size_error = || {
        let limit = bytesize::ByteSize(max_bytes as u64);
        let detail = format!("the request is over the limit of {limit}");
        Problem::new(StatusCode::PAYLOAD_TOO_LARGE, detail)
    };
    if body.size_hint().lower() > max_bytes as u64 {
        return Err(create_size_error());
    }
    let reservation = UploadReservation(connection);
    let read_frames = async {
        let (mut body, mut bytes) = (Limited::new(body, max_bytes), Vec::new());
        while let Some(frame) = body.frame().await {
            let data = frame?.into_data().unwrap_or_default();
            let byte_count = bytes.len() + data.len();
            if byte_count / SMALL_BODY_BYTES > bytes.len() / SMALL_BODY_BYTES {
                connection.set_phase(Phase::Uploading);
            }
            if !reservation.reserve_bytes(byte_count).await {
                return Err("the connection was closed".into());
            }
            bytes.extend_from_slice(&data);
        }
        Ok::<_, Box<dyn Error + Send + Sync>>(bytes)
    };
    connection.set_phase(Phase::Uploading);
    let result = tokio::time::timeout(UPLOAD_TIMEOUT, read_frames).await;
    connection.set_phase(Phase::Processing);
    match result {
        Ok(Ok(bytes)) => Ok((bytes, reservation)),
        Ok(Err(error)) if error.is::<LengthLimitError>() => Err(create_size_error()),
        Ok(Err(error)) => Err(Invalid(format!("cannot read the request: {error}")).into()),
        Err(_) => Err(Problem::new(StatusCode::REQUEST_TIMEOUT, "the upload timed out after 60s")),
    }
}

/// Returns the content of `reply`. If the store fails after the response has started, `connection`
/// is closed, so that the client does not take the partial body for a complete one.
pub(super) fn build_reply_content(
    reply: ReplyStream,
    store: &Store,
    connection: &Rc<Connection>,
) -> Content {
    if reply.is_complete() {
        return Content::Buffer(reply.head.into_boxed_str().into_boxed_bytes().into());
    }
    let ((mut sender, channel), byte_count) = (Channel::new(1), reply.estimate_bytes());
    let (store, connection) = (store.clone(), Rc::clone(connection));
    tokio::task::spawn_local(async move {
        let mut is_disconnected = false;
        let send_part = async |part: Vec<u8>| {
            for chunk in part.chunks(SMALL_BODY_BYTES) {
                if sender.send_data(Bytes::copy_from_slice(chunk)).await.is_err() {
                    is_disconnected = true;
                    return Err(operations::Error::Refused("the client has disconnected".into()));
                }
            }
            Ok(())
        };
        if let (Err(error), false) = (reply.write_json(&store, send_part).await, is_disconnected) {
            tracing::warn!("a response was aborted: {error}");
            connection.request_close();
        }
    });
    Content::Parts(channel, byte_count)
}

pub(super) struct ResponseBody {
    content: Content,
    reservation: ResponseReservation,
}

impl ResponseBody {
    pub(super) fn new(connection: Rc<Connection>, content: Content) -> Self {
        let (phase, byte_count) = match &content {
            Content::Buffer(bytes) => (Phase::Downloading, bytes.len()),
            Content::Parts(_, byte_count) => (Phase::Processing, *byte_count),
            Content::Stream(_) => (Phase::Processing, 0),
        };
        connection.set_phase(phase);
        Self { content, reservation: ResponseReservation::new(connection, byte_count) }
    }
}

impl Body for ResponseBody {
    type Data = Bytes;
    type Error = Infallible;

    /// hyper polls for a frame only when its write buffer has space, so each call is progress.
    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<std::result::Result<Frame<Bytes>, Infallible>>> {
        let Self { content, reservation } = self.get_mut();
        match content {
            Content::Stream(channel) => Channel::poll_frame(Pin::new(channel), context),
            Content::Parts(channel, _) => {
                let frame = Channel::poll_frame(Pin::new(channel), context);
                // A wait for the store is not a stall of the client.
                let phase = if frame.is_ready() { Phase::Downloading } else { Phase::Processing };
                reservation.connection.set_phase(phase);
                frame
            }
            Content::Buffer(bytes) if bytes.is_empty() => Poll::Ready(None),
            Content::Buffer(bytes) => {
                reservation.connection.set_phase(Phase::Downloading);
                // A slice would keep the complete response in memory after its reservation is
                // released.
                let chunk = bytes.split_to(bytes.len().min(SMALL_BODY_BYTES));
                Poll::Ready(Some(Ok(Frame::data(Bytes::copy_from_slice(&chunk)))))
            }
        }
    }

    fn is_end_stream(&self) -> bool {
        matches!(&self.content, Content::Buffer(bytes) if bytes.is_empty())
    }

    fn size_hint(&self) -> SizeHint {
        match &self.content {
            Content::Buffer(bytes) => SizeHint::with_exact(bytes.len() as u64),
            Content::Parts(..) | Content::Stream(_) => SizeHint::default(),
        }
    }
}
