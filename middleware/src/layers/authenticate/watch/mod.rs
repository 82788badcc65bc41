//! Ends responses whose credential has died, or that the rules no longer allow.
//!
//! A credential that is withdrawn (revoked, no longer admitted) ends everything at once. One that merely
//! expires, is rotated or cannot be checked, ends listening streams and leaves a running call its grace:
//! cutting a call makes the client repeat its side effects.

mod credential;
mod review;
mod route_auth;
#[cfg(test)]
pub(crate) mod test_support;
#[cfg(test)]
mod tests;

use crate::identity::presence::OpenRequest;
use std::sync::Arc;
use std::time::Duration;

pub use self::credential::CredentialWatch;
use http_body::Body as _;

use self::review::PolicyRecheck;
pub(crate) use self::route_auth::{RouteAuth, RouteState};
use crate::base::body::is_event_stream;
use crate::identity::Identity;
use crate::identity::token::Token;
use crate::mcp::refusal::Refusal;
use crate::mcp::reply::PEEK;
use crate::stage::abort::OwnEvents;
use crate::stage::{Call, Next, StageResult, abort};

pub(crate) const DEFAULT_GRACE: Duration = Duration::from_secs(300);
/// Load balancers cut a silent connection after 30 s or more.
pub(crate) const DEFAULT_KEEP_ALIVE: Duration = Duration::from_secs(15);

/// Runs the rest of the stack under watch, first until the response begins and then until it ends.
pub(crate) async fn serve(
    auth: Arc<RouteAuth>,
    token: Arc<Token>,
    identity: Identity,
    call: &mut Call,
    next: Next<'_>,
) -> StageResult {
    let open = auth.limits.open_request(identity.holder())?;
    let mut present = auth
        .presence
        .as_ref()
        .map(|presence| presence.enter(&identity));
    let admitted_at = Arc::clone(&auth);
    let mut watched = CredentialWatch::new(auth, token, identity, call.is_listening());
    let mut response = tokio::select! {
        biased;
        outcome = next.run(call) => outcome?,
        // Not a 401, which would invite the client to send the call again.
        cause = watched.until_over() => {
            call.cut = Some(Arc::new(cause.into()));
            return Err(Refusal::CallInterrupted);
        }
    };
    if abort::is_complete(&response) {
        // A small reply fits into the socket. A larger one keeps its upstream's connection until the client has it.
        if response.body().size_hint().lower() <= PEEK as u64 {
            return Ok(response);
        }
        return Ok(response.map(|body| body.keeping((open, present))));
    }
    // Only now has the body been read.
    watched.listening = call.is_listening();
    let review = watched.review.insert(PolicyRecheck::new(
        call.message.as_ref(),
        &admitted_at.policies,
        &watched.identity,
    ));
    let mut own_events = None;
    if watched.listening && is_event_stream(response.headers()) {
        let (events, filter) = review.listen();
        own_events = Some(events);
        if let Some(filter) = filter {
            response = Box::pin(filter.apply(
                response,
                admitted_at.limits.reserve_reply(watched.identity.holder()),
            ))
            .await?;
        }
    }
    let own = OwnEvents {
        events: own_events,
        keep_alive: admitted_at.keep_alive,
    };
    present
        .iter_mut()
        .filter(|_| watched.listening)
        .for_each(OpenRequest::count_as_stream);
    call.cut = call.request_id.as_ref().map(|_| Arc::default());
    let cut = call.cut.clone();
    let over = move || async move {
        let _open = (open, present);
        let cause = watched.until_over().await;
        cut.inspect(|cut| _ = cut.set(cause));
    };
    Ok(abort::abort_when(over, response, call, own))
}
