//! The layer that writes an audit line for each request that is allowed or refused.

mod line;
mod log;
mod outcome;
#[cfg(test)]
mod tests;

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::SystemTime;

use http::header::CONTENT_LENGTH;
use http::{HeaderMap, HeaderName, HeaderValue, Response};
use wildmatch::WildMatch;

pub use log::AuditLog;

use self::line::{Arguments, RequestRecord};
use self::outcome::Watched;
use crate::base::body::{Body, is_event_stream};
use crate::base::share::Holder;
use crate::base::{clock, headers};
use crate::mcp::refusal::{OwnBody, Refusal};
use crate::stage::audit_slot::AuditSlot;
use crate::stage::{Call, Next, Stage, StageResult, stage_layer};

const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");
const LONGEST_REQUEST_ID: usize = 128;

/// Writes one JSON line for each request that the layers inside it allow or refuse, so mount it
/// outermost. A line never holds a token, and only the [`arguments`](Self::arguments) that were
/// asked for. A tool call that fails or is cut after its reply began gets a second line, with the
/// outcome.
///
/// The request and its response get the line's id as `X-Request-Id`, and a refusal's text ends with
/// it.
///
/// ```no_run
/// use seatgate::{AuditLayer, AuditLog};
///
/// # async fn serve(_: AuditLayer) {}
/// # async fn run() -> Result<(), seatgate::ConfigError> {
/// let log = AuditLog::open("audit.jsonl")?;
/// serve(AuditLayer::new("/mcp", log.clone())).await;
/// log.flush().await;
/// # Ok(())
/// # }
/// ```
#[derive(Clone, Debug)]
pub struct AuditLayer {
    route: Arc<str>,
    log: AuditLog,
    arguments: Arc<[WildMatch]>,
    ids: Arc<RequestIds>,
    /// Whether the layer is mounted by itself. The layers inside it then have their own [`Call`],
    /// and report back through an [`AuditSlot`].
    alone: bool,
}

impl AuditLayer {
    /// Creates a layer that writes to `log`. Each line names the endpoint as `route`.
    pub fn new(route: &str, log: AuditLog) -> Self {
        Self {
            route: route.into(),
            log,
            arguments: Arc::default(),
            ids: Arc::new(RequestIds::new()),
            alone: true,
        }
    }

    /// Records the arguments whose top-level keys match one of `globs`, up to 4 KiB for a call.
    #[must_use]
    pub fn arguments(self, globs: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        Self {
            arguments: globs
                .into_iter()
                .map(|glob| WildMatch::new(glob.as_ref().trim()))
                .collect(),
            ..self
        }
    }

    /// Returns the layer as a stage of a gate.
    pub(crate) fn of_gate(self) -> Self {
        Self {
            alone: false,
            ..self
        }
    }
}

stage_layer!(AuditLayer, Audit);

impl Stage for AuditLayer {
    const NAME: &'static str = "audit";

    async fn run(&self, call: &mut Call, next: Next<'_>) -> StageResult {
        let id = self.ids.assign(call.request.headers_mut());
        call.request_id = Some(id.clone());
        let audit_slot = self.alone.then(|| AuditSlot::new(id.clone()));
        if let Some(audit_slot) = &audit_slot {
            call.request.extensions_mut().insert(audit_slot.clone());
        }
        let mut entry = PendingLine {
            layer: self,
            call,
            id,
            time: clock::now(),
            audit_slot,
            written: false,
        };
        let outcome = next.run(entry.call).await;
        let mut response = entry.call.respond(outcome);
        let watched = entry.write(Some(&response));
        if let Some(refusal) = response.extensions().get::<Refusal>()
            && response.extensions().get::<OwnBody>().is_none()
        {
            *response.body_mut() = refusal
                .to_traceable_json(response.extensions().get(), Some(&entry.id))
                .into();
            response.headers_mut().remove(CONTENT_LENGTH);
        } else if let Some(watched) = watched
            && response.status().is_success()
        {
            let is_stream = is_event_stream(response.headers());
            response = response.map(|body| watched.over(body, is_stream));
        }
        response.headers_mut().insert(REQUEST_ID, entry.id.clone());
        Ok(response)
    }
}

/// A request's line before it is written. Dropping it writes the line, so that a caller who hangs
/// up is recorded too.
struct PendingLine<'a> {
    layer: &'a AuditLayer,
    call: &'a mut Call,
    id: HeaderValue,
    time: SystemTime,
    audit_slot: Option<AuditSlot>,
    written: bool,
}

impl PendingLine<'_> {
    /// Writes the line. If the call can still fail or be cut, it returns what records that outcome.
    fn write(&mut self, response: Option<&Response<Body>>) -> Option<Watched> {
        self.written = true;
        let call = &mut *self.call;
        if let Some(audit_slot) = self.audit_slot.take() {
            audit_slot.note(call);
            let inner = audit_slot.take();
            call.identity = inner.identity;
            call.message = inner.message;
            call.former_holder = inner.former_holder;
            call.reported = inner.reported;
            call.decision = inner.decision;
            call.interruption = inner.interruption;
            call.forwarded = inner.forwarded.unwrap_or(call.forwarded);
        }
        let facts = RequestRecord {
            time: self.time,
            request_id: self.id.to_str().unwrap_or_default(),
            route: &self.layer.route,
            arguments: Arguments::of(call.message.as_ref(), &self.layer.arguments),
            status: response.map(Response::status),
            refusal: response.and_then(|response| response.extensions().get()),
            call,
        };
        self.layer.log.append(&facts.line()?, || {
            call.holder().unwrap_or_else(|| Holder::of_address(None))
        });
        Watched::of(self.layer, call, &self.id, response?)
    }
}

impl Drop for PendingLine<'_> {
    fn drop(&mut self) {
        if !self.written {
            self.write(None);
        }
    }
}

/// Makes request ids: a random prefix, which tells layers and processes apart, followed by a
/// counter.
#[derive(Debug)]
struct RequestIds {
    prefix: u64,
    count: AtomicU64,
}

impl RequestIds {
    fn new() -> Self {
        Self {
            prefix: RandomState::new().hash_one(std::process::id()),
            count: AtomicU64::new(0),
        }
    }

    /// Returns the id that an ingress gave the request if it is short and printable. Otherwise it
    /// sets a new one.
    fn assign(&self, headers: &mut HeaderMap) -> HeaderValue {
        if let Ok(Some(id)) = headers::only(headers, &REQUEST_ID)
            && (1..=LONGEST_REQUEST_ID).contains(&id.len())
            && id.as_bytes().iter().all(u8::is_ascii_graphic)
        {
            return id.clone();
        }
        let count = self.count.fetch_add(1, Ordering::Relaxed);
        let number = u128::from(self.prefix) << 64 | u128::from(count);
        let id = HeaderValue::try_from(format!("{number:032x}"));
        let id = id.unwrap_or(HeaderValue::from_static("-"));
        headers.insert(REQUEST_ID, id.clone());
        id
    }
}
