//! Getting a request's body into memory, within limits.

use futures_util::poll;
use std::iter::successors;
use std::pin::pin;
use std::task::Poll;

use bytes::Bytes;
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

/// Takes the body of a POST. It counts against the budget until the last copy of the bytes is dropped.
pub(crate) async fn json_body(
    request: &mut Request<Body>,
    limits: &Limits,
    reservation: Reservation,
) -> Result<Bytes, Refusal> {
    let is_chunked = check_media(request.headers()).ok_or(Refusal::UnsupportedMedia)?;
    let mut collecting = pin!(collect(
        std::mem::take(request.body_mut()),
        limits,
        reservation
    ));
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

/// Makes sure that a GET or DELETE smuggles no message past inspection.
pub(crate) async fn no_body(request: &mut Request<Body>, limits: &Limits) -> Result<(), Refusal> {
    let mut body = std::mem::take(request.body_mut());
    request.headers_mut().remove(TRANSFER_ENCODING);
    let first = Box::pin(timeout(limits.body_timeout, next_data(&mut body)))
        .await
        .map_err(|_| Refusal::RequestTimeout)??;
    first.map_or(Ok(()), |_| {
        Err(Refusal::BadRequest("only a POST may have a body".into()))
    })
}

/// Whether it is chunked, or `None` unless it is plain JSON. Backends decode other charsets and encodings, and would
/// then read what we did not.
fn check_media(headers: &HeaderMap) -> Option<bool> {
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
        is_plain.then_some(())?;
    }
    (types == 1).then_some(is_chunked)
}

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
            // Pages that are never written cost nothing, whereas each step would leave a copy behind.
            let most = if declared >= needed {
                declared
            } else {
                limits.body.min(room.saturating_mul(GROWTH * GROWTH))
            };
            if room > held.capacity() {
                held.reserve_exact(if room > SMALL { most } else { room } - held.len());
            }
        }
        held.extend_from_slice(&data);
    }
    Ok(reservation.attach(held))
}

/// Steps that end at the declared length. They are few and large, since the allocator keeps the memory
/// of each earlier one for a while.
fn room_for(needed: usize, declared: usize) -> Option<usize> {
    successors(Some(declared), |room| Some(room / GROWTH))
        .take_while(|room| *room >= needed)
        .last()
}

/// The next bytes, if any. Trailers are dropped: they could carry headers past the stamp.
async fn next_data(body: &mut Body) -> Result<Option<Bytes>, Refusal> {
    while !body.is_end_stream()
        && let Some(frame) = body.frame().await
    {
        let frame = frame
            .map_err(|_| Refusal::BadRequest("the body broke off, so send it again".into()))?;
        if let Some(data) = frame.into_data().ok().filter(|data| !data.is_empty()) {
            return Ok(Some(data));
        }
    }
    Ok(None)
}
