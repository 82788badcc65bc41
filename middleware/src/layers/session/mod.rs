//! The layer that ties sessions, streams and tasks to the caller who started them.

mod event_ids;
mod handles;
mod key;
mod sealer;
mod started;

use std::sync::Arc;

use http::HeaderValue;

pub use key::SessionKey;

use self::key::{Handle, Owner};
use crate::base::digest::are_equal;
use crate::base::headers::{Repeated, only};
use crate::identity::actor::Actor;
use crate::mcp::SESSION_ID;
use crate::mcp::limits::Limits;
use crate::mcp::message::Message;
use crate::mcp::refusal::Refusal;
use crate::policy::started_by::StartedBy;
use crate::stage::connection::OpenedSession;
use crate::stage::{Call, Next, Stage, StageResult, stage_layer};

/// Ties each `Mcp-Session-Id`, event id, task id and `requestState` to the caller who got it.
///
/// The client gets the service's id plus a MAC over that id, the route, the issuer and the subject;
/// the service gets its own id back. So ownership needs no store, holds across replicas that share
/// the key, and survives a token refresh. Someone else's session is answered like one that does not
/// exist. It needs a credential layer outside it.
#[derive(Clone, Debug)]
pub struct SessionLayer {
    route: Arc<str>,
    key: SessionKey,
    limits: Limits,
}

impl SessionLayer {
    /// Creates a layer that seals ids with `key`. `route` names the endpoint, so that its ids are
    /// not valid at another endpoint with the same key.
    pub fn new(route: &str, key: SessionKey) -> Self {
        Self {
            route: route.into(),
            key,
            limits: Limits::default(),
        }
    }

    /// Sets the memory budget for the messages that the layer rewrites, the scheduler for long
    /// messages, and the limits for reading the body if no layer further out has read it.
    #[must_use]
    pub fn limits(self, limits: Limits) -> Self {
        Self { limits, ..self }
    }
}

stage_layer!(SessionLayer, Session);

impl Stage for SessionLayer {
    const NAME: &'static str = "session";

    async fn run(&self, call: &mut Call, next: Next<'_>) -> StageResult {
        call.ensure_inspected(&self.limits).await?;
        let owner = Owner::new(&self.key, &self.route, call.identity()?);
        let known = open_session(call, &owner, &self.route)?;
        event_ids::open(call, &owner)?;
        let sealer = handles::open(call, &owner, &self.limits).await?;
        let earlier = call.resumes.last().cloned();

        let mut response = next.run(call).await?;
        if let Some(id) = response.headers().get(SESSION_ID) {
            let sealed = match known {
                Some((own, sealed)) if own == id => sealed,
                _ => {
                    let suffix = owner.suffix(Handle::Session, id.as_bytes());
                    HeaderValue::from_bytes(&[id.as_bytes(), suffix.as_bytes()].concat())
                        .map_err(|_| Refusal::UpstreamInvalid)?
                }
            };
            response.headers_mut().insert(SESSION_ID, sealed);
        }
        if let Some(sealer) = sealer
            && !sealer.spares(&response)
        {
            let reservation = self.limits.reserve_reply(call.identity()?.holder());
            response = Box::pin(sealer.apply(response, reservation)).await?;
        }
        // From revision 2026-07-28 on, no stream can be resumed.
        if call.message.as_ref().is_some_and(Message::is_modern) || !event_ids::may_be_in(&response)
        {
            return Ok(response);
        }
        // A stream that resumes another, or that carries a task's result, belongs to the earlier
        // call.
        let started_by = earlier.or_else(|| call.message.as_ref().map(StartedBy::of));
        Ok(event_ids::seal(
            response,
            owner,
            started_by.unwrap_or_default(),
        ))
    }
}

/// Checks that the request's session is `owner`'s, and puts the service's own id in the header. It
/// returns that id and the sealed one, or `None` if the request has no session.
fn open_session(
    call: &mut Call,
    owner: &Owner,
    route: &Arc<str>,
) -> Result<Option<(HeaderValue, HeaderValue)>, Refusal> {
    let headers = call.request.headers_mut();
    let presented = only(headers, &SESSION_ID).map_err(|Repeated| {
        Refusal::BadRequest("send one Mcp-Session-Id header, not several".into())
    })?;
    let Some(sealed) = presented.cloned() else {
        return Ok(None);
    };
    // Some clients send the header empty until they have a session.
    if sealed.is_empty() {
        headers.remove(SESSION_ID);
        return Ok(None);
    }
    let caller = call.identity.as_ref().ok_or(Refusal::Misconfigured)?;
    let caller = caller.principal();
    let connection = call.connection.as_deref();
    // The connection remembers its last session, which saves computing the MAC again.
    if let Some(connection) = connection
        && let Some(last) = &*connection.session.lock()
        && Arc::ptr_eq(&last.route, route)
        && last.caller.issuer() == caller.issuer()
        && last.caller.subject() == caller.subject()
        && last.caller.actor().map(Actor::id) == caller.actor().map(Actor::id)
        && are_equal(last.sealed.as_bytes(), sealed.as_bytes())
    {
        headers.insert(SESSION_ID, last.own.clone());
        return Ok(Some((last.own.clone(), last.sealed.clone())));
    }
    let own = owner.open(Handle::Session, sealed.as_bytes());
    // Both ids are copied, since a header value keeps alive the whole buffer that it was read into.
    let copy = |bytes| HeaderValue::from_bytes(bytes).map_err(|_| Refusal::UnknownSession);
    let own = copy(own.ok_or(Refusal::UnknownSession)?)?;
    let sealed = copy(sealed.as_bytes())?;
    if let Some(connection) = connection {
        *connection.session.lock() = Some(OpenedSession {
            route: Arc::clone(route),
            caller: caller.clone(),
            sealed: sealed.clone(),
            own: own.clone(),
        });
    }
    headers.insert(SESSION_ID, own.clone());
    Ok(Some((own, sealed)))
}
