//! Reads a request's body into memory, within the limits on size, time and shared memory.

use std::iter::successors;
use std::pin::pin;
use std::task::Poll;

use bytes::Bytes;
use futures_util::poll;
use http::header::{CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE, TRANSFER_ENCODING};
use http::{HeaderMap, Request};
use http_body::Body as _;
use http_body_util::BodyExt;
use tokio::time::timeout;

use crate::base::body::Body;
use crate::mcp::budget::{Reservation, SMALL};
use crate::mcp::limits::Limits;
use crate::mcp::refusal::Refusal;

/// A body counts against the budget with at most this many times the bytes that have come.
const GROWTH: usize = 16;

/// Takes the body of a POST. It counts against the budget until the last copy of the bytes is
/// dropped.
pub(crate) async fn json_body(
    request: &mut Request<Body>,
    limits: &Limits,
    reservation: Reservation,
) -> Result<Bytes, Refusal> {
    let is_chunked = check_media(request.headers())?;
    let body = std::mem::take(request.body_mut());
    let mut collecting = pin!(collect(body, limits, reservation));
    // The usual body has come with its head, and needs no timer.
    let bytes = match poll!(&mut collecting) {
        Poll::Ready(bytes) => bytes?,
        Poll::Pending => Box::pin(timeout(limits.body_timeout, collecting))
            .await
            .map_err(|_| Refusal::RequestTimeout)??,
    };
    if is_chunked {
        request.headers_mut().remove(TRANSFER_ENCODING);
        request
            .headers_mut()
            .insert(CONTENT_LENGTH, bytes.len().into());
    }
    Ok(bytes)
}

/// Refuses a GET or DELETE that has a body, since a message in it would not be inspected.
pub(crate) async fn no_body(request: &mut Request<Body>, limits: &Limits) -> Result<(), Refusal> {
    let mut body = std::mem::take(request.body_mut());
    request.headers_mut().remove(TRANSFER_ENCODING);
    let first = Box::pin(timeout(limits.body_timeout, next_data(&mut body)))
        .await
        .map_err(|_| Refusal::RequestTimeout)??;
    if first.is_some() {
        return Err(Refusal::BadRequest("only a POST may have a body".into()));
    }
    Ok(())
}

/// Refuses a body that is not declared as plain JSON in UTF-8, and returns whether it is chunked.
///
/// A backend would decode another charset or encoding, and then read a message that was not
/// inspected.
fn check_media(headers: &HeaderMap) -> Result<bool, Refusal> {
    let is =
        |text: &[u8], expected: &str| text.trim_ascii().eq_ignore_ascii_case(expected.as_bytes());
    let is_json = |declared: &[u8]| {
        let mut parts = declared.split(|&byte| byte == b';');
        let harmless = ["", "charset=utf-8", "charset=\"utf-8\"", "charset=utf8"];
        parts
            .next()
            .is_some_and(|kind| is(kind, "application/json"))
            && parts.all(|parameter| harmless.iter().any(|expected| is(parameter, expected)))
    };
    let mut types = 0;
    let mut is_chunked = false;
    for (name, value) in headers {
        let is_plain = if name == CONTENT_TYPE {
            types += 1;
            value == "application/json" || is_json(value.as_bytes())
        } else if name == TRANSFER_ENCODING {
            is_chunked = true;
            is(value.as_bytes(), "chunked")
        } else {
            name != CONTENT_ENCODING || is(value.as_bytes(), "identity")
        };
        if !is_plain {
            return Err(Refusal::UnsupportedMedia);
        }
    }
    if types != 1 {
        return Err(Refusal::UnsupportedMedia);
    }
    Ok(is_chunked)
}

/// Reads all of `body`, and grows `reservation` as its bytes arrive.
async fn collect(
    mut body: Body,
    limits: &Limits,
    mut reservation: Reservation,
) -> Result<Bytes, Refusal> {
    let too_large = Refusal::TooLarge(limits.body);
    let declared = usize::try_from(body.size_hint().lower()).unwrap_or(usize::MAX);
    if declared > limits.body {
        return Err(too_large);
    }
    let mut held = Vec::new();
    let mut room = 0;
    while let Some(data) = next_data(&mut body).await? {
        let needed = held.len() + data.len();
        if needed > limits.body {
            return Err(too_large);
        }
        // Room is taken as bytes arrive, so that a declared length alone cannot use up the budget.
        if needed > room {
            room =
                room_for(needed, declared).unwrap_or_else(|| needed.max(room * 2).min(limits.body));
            reservation.resize(room)?;
            // A large buffer is allocated at its likely final size. Pages that are never written
            // cost no memory, whereas each reallocation would leave a copy with the allocator.
            let most = if declared >= needed {
                declared
            } else {
                limits.body.min(room.saturating_mul(GROWTH * GROWTH))
            };
            if room > held.capacity() {
                let capacity = if room > SMALL { most } else { room };
                held.reserve_exact(capacity - held.len());
            }
        }
        held.extend_from_slice(&data);
    }
    Ok(reservation.attach(held))
}

/// Returns how much to reserve for `needed` bytes of a body of `declared` length, or `None` if the
/// body is longer than that. It is the smallest of `declared`, `declared / 16` and so on that is
/// enough.
///
/// The steps are few and large, since the allocator keeps each earlier buffer for a while.
fn room_for(needed: usize, declared: usize) -> Option<usize> {
    successors(Some(declared), |room| Some(room / GROWTH))
        .take_while(|room| *room >= needed)
        .last()
}

/// Returns the next bytes of `body`, or `None` at its end. Trailers are dropped, since they could
/// carry headers past the stamp.
async fn next_data(body: &mut Body) -> Result<Option<Bytes>, Refusal> {
    while !body.is_end_stream()
        && let Some(frame) = body.frame().await
    {
        let frame = frame
            .map_err(|_| Refusal::BadRequest("the body broke off, so send it again".into()))?;
        if let Ok(data) = frame.into_data()
            && !data.is_empty()
        {
            return Ok(Some(data));
        }
    }
    Ok(None)
}
