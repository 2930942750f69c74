//! The bodies of requests and responses.

use std::convert::Infallible;
use std::fmt::Display;
use std::time::Duration;

use axum::body::{Body, HttpBody};
use axum::http::StatusCode;
use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use tokio::time::timeout;

use crate::Server;
use crate::answers::{Answers, Piece};
use crate::error::{Error, Result, aside};
use crate::fields::Fields;

/// The longest pause within a request's body.
const PAUSE: Duration = Duration::from_secs(30);
/// For how long the body of a refused request is taken.
const LINGER: Duration = Duration::from_secs(5);

/// Reads a JSON object, and makes something of it. Any content type will do, since `curl -d` names a wrong one.
pub async fn read<T: Send + 'static>(server: &Server, body: Body, make: fn(Fields) -> Result<T>) -> Result<T> {
    let limit = server.settings.max_body_bytes;
    let (mut length, mut bytes, mut chunks) = (body.size_hint().lower(), Vec::new(), body.into_data_stream());
    while length <= limit as u64 {
        let late = |_| Error::new(StatusCode::REQUEST_TIMEOUT, "the request's body stopped coming");
        let Some(chunk) = timeout(PAUSE, chunks.next()).await.map_err(late)? else {
            return aside(move || make(parse(&bytes)?)).await;
        };
        bytes.extend(chunk.map_err(Error::invalid)?);
        length = bytes.len() as u64;
    }
    discard(Body::from_stream(chunks));
    let message = format!("the request's body is over the limit of {} MiB (see --max-body)", limit >> 20);
    Err(Error::new(StatusCode::PAYLOAD_TOO_LARGE, message).coded("request_too_large"))
}

fn parse(bytes: &[u8]) -> Result<Fields> {
    let json = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
    let invalid = |error| Error::invalid(format_args!("the request's body is not a JSON object in UTF-8: {error}"));
    serde_json::from_slice(json).map(Fields::new).map_err(invalid)
}

/// A client that is cut off while it sends would see a broken connection, and not why it was refused.
pub fn discard(body: Body) {
    let mut chunks = body.into_data_stream();
    tokio::spawn(timeout(LINGER, async move { while let Some(Ok(_)) = chunks.next().await {} }));
}

pub fn json(value: impl Display) -> Response {
    ([(CONTENT_TYPE, "application/json")], value.to_string()).into_response()
}

/// Sends what `write` makes of each piece, and at last of the end or of an error. If the client leaves, the body is
/// dropped, and with it the answers.
pub fn stream(
    answers: Answers,
    content_type: &'static str,
    write: impl FnMut(Result<Option<Piece>>, &Answers) -> String + Send + 'static,
) -> Response {
    let texts = stream::unfold(Some((answers, write)), async |state| {
        let (mut answers, mut write) = state?;
        let next = answers.next().await;
        let goes_on = matches!(next, Ok(Some(_)));
        Some((Ok::<_, Infallible>(write(next, &answers)), goes_on.then_some((answers, write))))
    });
    ([(CONTENT_TYPE, content_type), (CACHE_CONTROL, "no-cache")], Body::from_stream(texts)).into_response()
}
