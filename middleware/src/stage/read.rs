//! Getting a request's body into memory, within limits.

use std::iter::successors;

use bytes::Bytes;
use http::header::{CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE, TRANSFER_ENCODING};
use http::{HeaderMap, Request};
use http_body::Body as _;
use http_body_util::BodyExt;
use tokio::time::timeout;

use crate::base::body::Body;
use crate::base::headers::only;
use crate::mcp::budget::Reservation;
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
    if !is_plain_json(request.headers()) {
        return Err(Refusal::UnsupportedMedia);
    }
    let body = std::mem::take(request.body_mut());
    let bytes = timeout(limits.body_timeout, collect(body, limits, reservation))
        .await
        .map_err(|_| Refusal::RequestTimeout)??;
    if request.headers_mut().remove(TRANSFER_ENCODING).is_some() {
        request.headers_mut().insert(CONTENT_LENGTH, bytes.len().into());
    }
    Ok(bytes)
}

/// Makes sure that a GET or DELETE smuggles no message past inspection.
pub(crate) async fn no_body(request: &mut Request<Body>, limits: &Limits) -> Result<(), Refusal> {
    let mut body = std::mem::take(request.body_mut());
    request.headers_mut().remove(TRANSFER_ENCODING);
    let first =
        timeout(limits.body_timeout, next_data(&mut body)).await.map_err(|_| Refusal::RequestTimeout)??;
    first.map_or(Ok(()), |_| Err(Refusal::BadRequest("only a POST may have a body".into())))
}

/// Backends decode other charsets and encodings, and would then read what we did not.
fn is_plain_json(headers: &HeaderMap) -> bool {
    let is = |text: &[u8], expected: &str| text.trim_ascii().eq_ignore_ascii_case(expected.as_bytes());
    let Ok(Some(declared)) = only(headers, &CONTENT_TYPE) else { return false };
    let mut parts = declared.as_bytes().split(|&byte| byte == b';');
    let harmless = ["", "charset=utf-8", "charset=\"utf-8\"", "charset=utf8"];
    parts.next().is_some_and(|kind| is(kind, "application/json"))
        && parts.all(|parameter| harmless.iter().any(|expected| is(parameter, expected)))
        && headers.get_all(CONTENT_ENCODING).iter().all(|coding| is(coding.as_bytes(), "identity"))
        && headers.get_all(TRANSFER_ENCODING).iter().all(|coding| is(coding.as_bytes(), "chunked"))
}

async fn collect(mut body: Body, limits: &Limits, mut reservation: Reservation) -> Result<Bytes, Refusal> {
    let too_large = Refusal::TooLarge(limits.body);
    let declared = usize::try_from(body.size_hint().lower()).unwrap_or(usize::MAX);
    if declared > limits.body {
        return Err(too_large);
    }
    let mut held = Vec::new();
    while let Some(data) = next_data(&mut body).await? {
        let needed = held.len() + data.len();
        if needed > limits.body {
            return Err(too_large);
        }
        // Room is taken as bytes arrive, so that a declared length alone cannot use up the budget.
        let room = held.capacity();
        if needed > room {
            let wanted = room_for(needed, declared).unwrap_or_else(|| needed.max(room * 2).min(limits.body));
            reservation.resize(wanted)?;
            held.reserve_exact(wanted - held.len());
        }
        held.extend_from_slice(&data);
    }
    Ok(reservation.attach(held))
}

/// Steps that end at the declared length. They are few and large, since the allocator keeps the memory
/// of each earlier one for a while.
fn room_for(needed: usize, declared: usize) -> Option<usize> {
    successors(Some(declared), |room| Some(room / GROWTH)).take_while(|room| *room >= needed).last()
}

/// The next bytes, if any. Trailers are dropped: they could carry headers past the stamp.
async fn next_data(body: &mut Body) -> Result<Option<Bytes>, Refusal> {
    while !body.is_end_stream()
        && let Some(frame) = body.frame().await
    {
        let frame = frame.map_err(|_| Refusal::BadRequest("the body broke off, so send it again".into()))?;
        if let Some(data) = frame.into_data().ok().filter(|data| !data.is_empty()) {
            return Ok(Some(data));
        }
    }
    Ok(None)
}
