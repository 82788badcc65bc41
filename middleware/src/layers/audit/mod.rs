//! One line per decision.

mod line;
mod log;
#[cfg(test)]
mod tests;

use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::SystemTime;

use http::{HeaderMap, HeaderName, HeaderValue, Response};

pub use log::AuditLog;

use self::line::RequestRecord;
use crate::base::body::Body;
use crate::base::share::Holder;
use crate::base::{clock, headers};
use crate::identity::Identity;
use crate::policy::Decision;
use crate::stage::audit_slot::AuditSlot;
use crate::stage::{Call, Next, Stage, StageResult, stage_layer};

const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");
const LONGEST_REQUEST_ID: usize = 128;

/// Writes one JSON line for each request that the layers inside it allow or refuse, so mount it outermost.
/// A line never holds a token or an argument's value.
///
/// The request and its response get the line's id as `X-Request-Id`.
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
    /// A gate's stages share one [`Call`]. Layers that are mounted one by one have to report back.
    alone: bool,
}

impl AuditLayer {
    /// `route` tells this endpoint's lines from those of others in the same log.
    pub fn new(route: &str, log: AuditLog) -> Self {
        Self { route: route.into(), log, alone: true }
    }

    /// The layer as a gate mounts it.
    pub(crate) fn of_gate(self) -> Self {
        Self { alone: false, ..self }
    }
}

stage_layer!(AuditLayer);

impl Stage for AuditLayer {
    const NAME: &'static str = "audit";

    async fn run(&self, call: &mut Call, next: Next<'_>) -> StageResult {
        let id = request_id(call.request.headers_mut());
        let audit_slot = self.alone.then(AuditSlot::default);
        if let Some(audit_slot) = &audit_slot {
            call.request.extensions_mut().insert(audit_slot.clone());
        }
        let mut entry = PendingLine { layer: self, call, id, time: clock::now(), audit_slot, written: false };
        let outcome = next.run(entry.call).await;
        let mut response = entry.call.respond(outcome);
        entry.write(Some(&response));
        response.headers_mut().insert(REQUEST_ID, entry.id.clone());
        Ok(response)
    }
}

/// A line that is owed. A caller who hangs up drops the request's future, and must not get by unrecorded.
struct PendingLine<'a> {
    layer: &'a AuditLayer,
    call: &'a mut Call,
    id: HeaderValue,
    time: SystemTime,
    audit_slot: Option<AuditSlot>,
    written: bool,
}

impl PendingLine<'_> {
    fn write(&mut self, response: Option<&Response<Body>>) {
        self.written = true;
        let call = &*self.call;
        let fields = self.audit_slot.take().map(|audit_slot| {
            audit_slot.note(call);
            audit_slot.take()
        });
        let (identity, message, reported, decision) = match &fields {
            Some(fields) => (&fields.identity, &fields.message, &fields.reported, &fields.decision),
            None => (&call.identity, &call.message, &call.reported, &call.decision),
        };
        let facts = RequestRecord {
            time: self.time,
            request_id: self.id.to_str().unwrap_or_default(),
            route: &self.layer.route,
            http_method: &call.method,
            identity: identity.as_ref(),
            message: message.as_ref(),
            reported: reported.as_ref(),
            rule: decision.as_ref().and_then(Decision::rule),
            forwarded: fields.as_ref().and_then(|all| all.forwarded).unwrap_or(call.forwarded),
            status: response.map(Response::status),
            refusal: response.and_then(|response| response.extensions().get()),
        };
        if let Some(line) = facts.line() {
            self.layer.log.append(&line, || {
                identity.as_ref().map_or_else(|| Holder::of_address(call.address), Identity::holder)
            });
        }
    }
}

impl Drop for PendingLine<'_> {
    fn drop(&mut self) {
        if !self.written {
            self.write(None);
        }
    }
}

/// Keeps the id that an ingress gave the request, if it is a plain one, and otherwise gives it one.
fn request_id(headers: &mut HeaderMap) -> HeaderValue {
    static PROCESS: LazyLock<u64> = LazyLock::new(|| RandomState::new().hash_one(std::process::id()));
    static COUNT: AtomicU64 = AtomicU64::new(0);

    let is_plain = |id: &&HeaderValue| {
        (1..=LONGEST_REQUEST_ID).contains(&id.len()) && id.as_bytes().iter().all(u8::is_ascii_graphic)
    };
    if let Some(id) = headers::only(headers, &REQUEST_ID).ok().flatten().filter(is_plain) {
        return id.clone();
    }
    let number = u128::from(*PROCESS) << 64 | u128::from(COUNT.fetch_add(1, Ordering::Relaxed));
    let id = HeaderValue::try_from(format!("{number:032x}")).unwrap_or(HeaderValue::from_static("-"));
    headers.insert(REQUEST_ID, id.clone());
    id
}
