//! Ends responses whose credential has died, or that the rules no longer allow.
//!
//! A credential that is withdrawn (revoked, rotated, no longer admitted) ends everything at once. One that
//! merely expires, or cannot be checked, ends listening streams and leaves a running call its grace:
//! cutting a call makes the client repeat its side effects.

mod credential;
mod review;
mod route_auth;
#[cfg(test)]
pub(crate) mod test_support;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Duration;

pub use self::credential::CredentialWatch;
use self::review::PolicyRecheck;
pub(crate) use self::route_auth::{RouteAuth, RouteState};
use crate::base::body::is_event_stream;
use crate::identity::Identity;
use crate::identity::token::Token;
use crate::mcp::refusal::Refusal;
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
    let admitted_at = Arc::clone(&auth);
    let mut watched = CredentialWatch::new(auth, token, identity, call.is_listening());
    let mut response = tokio::select! {
        biased;
        outcome = next.run(call) => outcome?,
        // Not a 401, which would invite the client to send the call again.
        () = watched.until_over() => return Err(Refusal::CallInterrupted),
    };
    if abort::is_complete(&response) {
        return Ok(response);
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
            response = Box::pin(filter.apply(response)).await?;
        }
    }
    let own = OwnEvents { events: own_events, keep_alive: admitted_at.keep_alive };
    Ok(abort::abort_when(move || async move { watched.until_over().await }, response, call, own))
}
