//! The layer that holds a server to the tools in a [`ToolLock`].

mod changes;
mod listing;
mod screen;
#[cfg(test)]
mod tests;
mod views;

use std::fmt;
use std::sync::Arc;

use http::header::ACCEPT_ENCODING;
use http::{Method, Request};

pub use self::changes::{ToolChange, ToolChangeKind};
pub use self::views::ToolsVersion;

use self::changes::Changes;
use self::screen::{Purpose, Screen};
use self::views::Views;
use crate::base::body::{Body, is_event_stream};
use crate::base::share::Holder;
use crate::identity::Identity;
use crate::mcp::limits::Limits;
use crate::mcp::message::Message;
use crate::mcp::method::{self, DISCOVER, INITIALIZE, LISTEN, TOOLS_LIST};
use crate::mcp::refusal::Refusal;
use crate::mcp::reply::{Rewrite, Strictness};
use crate::mcp::{SESSION_ID, json};
use crate::policy::tool_lock::ToolLock;
use crate::stage::{Call, Check, CheckResult, Next, Stage, StageResult, stage_layer};

/// How often one call is checked, if its server changes each time between the check and the call.
const MOST_ATTEMPTS: usize = 4;

/// Removes from `tools/list` each tool that is not in a [`ToolLock`] or differs from it, and refuses
/// calls of such a tool with [`Refusal::ToolChanged`]. It also removes a server's `instructions` if
/// they differ.
///
/// A client need not list before it calls. So unless the caller's session has listed the tool in the
/// last 30 seconds, and no change was announced since, the layer first sends the service a
/// `tools/list` of its own, with the call's headers and extensions.
///
/// Give it to [`GateBuilder::tool_lock`](crate::GateBuilder::tool_lock), or mount it inside a
/// credential layer.
///
/// ```
/// use seatgate::{ToolLock, ToolLockLayer};
///
/// let lock = ToolLock::from_json(r#"{"version": 1, "tools": [{"name": "read"}]}"#)?;
/// let layer = ToolLockLayer::new(lock).on_change(|change, _caller| eprintln!("{change}"));
/// # Ok::<(), seatgate::ConfigError>(())
/// ```
#[derive(Clone)]
pub struct ToolLockLayer {
    shared: Arc<Shared>,
    limits: Limits,
}

/// What the clones of a layer, and the editors of its replies, have in common.
struct Shared {
    lock: ToolLock,
    views: Views,
    changes: Changes,
}

/// What an entry of a list is, compared with the lock.
#[derive(Clone, Copy)]
enum Entry {
    /// The tool is locked at `position`, with this definition or with another.
    Locked {
        position: usize,
        is_same: bool,
    },
    New,
}

impl ToolLockLayer {
    /// Creates a layer that enforces `lock`.
    pub fn new(lock: ToolLock) -> Self {
        Self {
            shared: Shared::new(lock, Changes::default()),
            limits: Limits::default(),
        }
    }

    /// Calls `report` when a difference from the lock is first seen, with the caller whose list had
    /// it. The same difference is reported again only after it was not seen for 15 minutes.
    #[must_use]
    pub fn on_change(
        self,
        report: impl Fn(&ToolChange, &Identity) + Send + Sync + 'static,
    ) -> Self {
        Self {
            shared: Shared::new(self.shared.lock.clone(), Changes::reported_to(report)),
            limits: self.limits,
        }
    }

    /// Sets the memory budget for the replies that the layer holds in order to filter them, the
    /// scheduler for long messages, and the limits for reading the body if no layer further out has
    /// read it.
    #[must_use]
    pub fn limits(self, limits: Limits) -> Self {
        Self { limits, ..self }
    }

    /// Returns the lock that the layer enforces.
    pub fn lock(&self) -> &ToolLock {
        &self.shared.lock
    }

    /// Returns the differences from the lock that were seen in the last 15 minutes, sorted. It holds
    /// at most 1,024 new tools.
    pub fn changes(&self) -> Vec<ToolChange> {
        self.shared.changes.recent()
    }

    /// Passes on a call of the locked tool at `position`, once the server is known to offer that
    /// tool unchanged. `key` stands for the caller's session.
    async fn check_and_call(
        &self,
        call: &mut Call,
        mut next: Next<'_>,
        key: Holder,
        position: usize,
    ) -> StageResult {
        let view = self.shared.views.of(key);
        for _ in 0..MOST_ATTEMPTS {
            let verdict = match self.shared.views.verdict(&view, position) {
                Some(verdict) => verdict,
                None => Box::pin(self.check(call, next.reborrow(), &view, position)).await?,
            };
            if !verdict.is_callable {
                return Err(Refusal::ToolChanged);
            }
            let Some(version) = verdict.version else {
                return next.run(call).await;
            };
            let body = call.request.body().whole().cloned();
            let body = body.ok_or(Refusal::Misconfigured)?;
            let unsent = copy_with_body(&call.request, Body::from(body));
            let resumes = call.resumes.clone();
            call.request.extensions_mut().insert(version);
            let response = next.reborrow().run(call).await?;
            let current = response.extensions().get::<ToolsVersion>();
            if current.is_none_or(|current| *current == version) {
                return Ok(response);
            }
            view.forget_version(version);
            call.request = unsent;
            call.resumes = resumes;
            call.forwarded = false;
        }
        tracing::warn!(
            fix = "see whether the server restarts, or announces changes, all the time",
            "the tools changed each time that they were compared with the lock"
        );
        Err(Refusal::ToolChanged)
    }
}

impl fmt::Debug for ToolLockLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ToolLockLayer")
            .field("lock", &self.shared.lock)
            .finish_non_exhaustive()
    }
}

stage_layer!(ToolLockLayer);

impl Stage for ToolLockLayer {
    const NAME: &'static str = "tool lock";

    async fn run(&self, call: &mut Call, next: Next<'_>) -> StageResult {
        call.ensure_inspected(&self.limits).await?;
        let holder = call.identity()?.holder();
        let headers = call.request.headers_mut();
        headers.remove(ACCEPT_ENCODING);
        let session = headers.get(SESSION_ID).map(|id| Holder::of(id.as_bytes()));
        let key = session.map_or(holder, |session| session.within(holder));
        let views = &self.shared.views;
        let strictness = strictness(call);
        let mut purpose = Purpose::Other;

        let response = if let Some(tool) = call.message.as_ref().and_then(Message::tool) {
            let position = self.shared.lock.position(tool);
            let position = position.ok_or(Refusal::ToolChanged)?;
            if call.awaits_approval {
                // An earlier list may be outdated, and this call can be tried only once.
                views.forget(key);
            }
            let response = if views.is_confirmed(key, position) {
                next.run(call).await?
            } else {
                Box::pin(self.check_and_call(call, next, key, position)).await?
            };
            // Only a stream can announce a change, and only a session can bring another request's
            // answer.
            if session.is_none() && !is_event_stream(response.headers()) {
                return Ok(response);
            }
            response
        } else {
            match call.message.as_ref().and_then(Message::method) {
                Some(TOOLS_LIST) => purpose = Purpose::List(views.of(key), views.stamp()),
                Some(INITIALIZE | DISCOVER) => {
                    views.forget(key);
                    purpose = Purpose::Greeting;
                }
                _ => {}
            }
            next.run(call).await?
        };

        if let Purpose::List(_, stamp) = &mut purpose {
            stamp.version = response.extensions().get().copied();
        }
        let screen = Screen {
            shared: Arc::clone(&self.shared),
            caller: call.identity()?.clone(),
            purpose,
        };
        let rewrite = Rewrite::new(screen, strictness);
        if rewrite.spares(&response) {
            return Ok(response);
        }
        Box::pin(rewrite.apply(response, self.limits.reserve_reply(holder))).await
    }
}

/// Refuses a call of a tool that the lock does not name. A gate runs it before the stages that spend
/// an allowance or an upstream token on a call.
pub(crate) struct LockedNameCheck(pub ToolLock);

impl Check for LockedNameCheck {
    const NAME: &'static str = "locked name";

    fn check(&self, call: &mut Call) -> CheckResult {
        match call.message.as_ref().and_then(Message::tool) {
            Some(tool) if self.0.position(tool).is_none() => Err(Refusal::ToolChanged),
            _ => Ok(None),
        }
    }
}

impl Shared {
    fn new(lock: ToolLock, changes: Changes) -> Arc<Self> {
        let views = Views::new(lock.tools().len());
        Arc::new(Self {
            lock,
            views,
            changes,
        })
    }

    /// Compares the JSON text `entry` of a list for `caller` with the lock, and reports a difference.
    fn judge(&self, entry: &str, caller: &Identity) -> Entry {
        let name = json::members(entry).find(|(key, _)| key.decoded() == "name");
        let name = name.and_then(|(_, name)| json::string(name));
        let Some(position) = name.as_ref().and_then(|name| self.lock.position(name)) else {
            let name = name.as_deref().unwrap_or_default();
            self.changes.note(ToolChangeKind::New, name, caller);
            return Entry::New;
        };
        let is_same = self.lock.admits_text(position, entry);
        let name = name.as_deref().unwrap_or_default();
        if !is_same && self.changes.note(ToolChangeKind::Changed, name, caller) {
            // The server has probably changed for other callers too.
            self.views.doubt_all();
        }
        Entry::Locked { position, is_same }
    }
}

/// Returns how strictly the reply to `call` must be read.
fn strictness(call: &Call) -> Strictness {
    let Some(message) = &call.message else {
        // Any earlier answer can be replayed on a GET stream.
        return if call.method == Method::GET {
            Strictness::Strict
        } else {
            Strictness::Lenient
        };
    };
    match message.method() {
        Some(TOOLS_LIST | INITIALIZE | DISCOVER) => Strictness::Required(message.stub()),
        Some(name) if name == LISTEN || method::imitates_another(name) => Strictness::Strict,
        _ => Strictness::Lenient,
    }
}

fn copy_with_body(request: &Request<Body>, body: Body) -> Request<Body> {
    let mut copy = Request::new(body);
    *copy.method_mut() = request.method().clone();
    *copy.uri_mut() = request.uri().clone();
    *copy.version_mut() = request.version();
    *copy.headers_mut() = request.headers().clone();
    *copy.extensions_mut() = request.extensions().clone();
    copy
}
