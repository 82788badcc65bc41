//! Ends calls and responses whose credential is no longer valid, or that the rules no longer allow.
//!
//! A credential that is withdrawn (revoked, blocked or no longer admitted) ends everything at once.
//! One that only expires, is rotated or cannot be checked ends listening streams, but gives a
//! running call a grace period, because a client whose call is cut repeats it, side effects
//! included.

mod credential;
mod reload;
mod review;
mod route_auth;
#[cfg(test)]
pub(crate) mod test_support;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Duration;

use http::{Method, Response};

pub use self::credential::CredentialWatch;
pub(crate) use self::reload::ReloadCheck;
use self::review::PolicyRecheck;
pub(crate) use self::route_auth::{RouteAuth, RouteState};
use crate::base::body::{Body, is_event_stream};
use crate::base::share::Share;
use crate::identity::Identity;
use crate::identity::presence::OpenRequest;
use crate::identity::token::Token;
use crate::layers::authorize::PolicyLayer;
use crate::mcp::refusal::Refusal;
use crate::stage::abort::{self, OwnEvents};
use crate::stage::{Call, MessageSlot, Next, Stage, StageResult};

pub(crate) const DEFAULT_GRACE: Duration = Duration::from_secs(300);
/// Load balancers cut a silent connection after 30 s or more.
pub(crate) const DEFAULT_KEEP_ALIVE: Duration = Duration::from_secs(15);
/// A caller with more open requests than this waits for a turn before each further one. Otherwise
/// hundreds of their small calls would run before each step of another caller's one.
const MANY_REQUESTS: usize = 64;
/// The work that the scheduler counts for such a request, in bytes.
const REQUEST_COST: usize = 4 << 10;

/// What counts a request against its caller, until it is dropped.
struct InFlight {
    _share: Share,
    presence: Option<OpenRequest>,
}

/// Runs the remaining stages and the service for an authenticated caller.
///
/// Until the response's last byte, the request counts against the caller's share of open requests,
/// and it is ended if the caller loses access.
pub(crate) async fn serve(
    auth: &Arc<RouteAuth>,
    token: Arc<Token>,
    identity: Identity,
    call: &mut Call,
    next: Next<'_>,
) -> StageResult {
    let share = auth.limits.open_request(identity.holder())?;
    let needs_turn = share.holders_total() > MANY_REQUESTS;
    let in_flight = InFlight {
        _share: share,
        presence: auth.presence.as_ref().map(|route| route.enter(&identity)),
    };
    let message = call.message_slot.get_or_insert_default().clone();
    let interruption = call.interruption.get_or_insert_default().clone();
    let mut watch = CredentialWatch::new(
        Arc::clone(auth),
        token,
        identity.clone(),
        call.is_listening(),
    );
    if call.method == Method::GET {
        // A GET has no message to wait for, so new rules apply to it from the start.
        watch.review_message(None, &auth.policies, &identity);
    }
    let interrupted = async {
        // Set here, so that the service sees it when its future is dropped.
        interruption.set(watch_until_response(&mut watch, &message, auth, &identity).await);
    };
    let rest = async {
        if needs_turn {
            let scheduler = auth.limits.shared_scheduler();
            Box::pin(scheduler.turn(identity.holder(), REQUEST_COST)).await;
        }
        // A tool list holds even where no policy layer follows.
        if identity.has_tool_list() && auth.policies.is_empty() {
            return Box::pin(run_with_tool_list(auth, call, next)).await;
        }
        next.run(call).await
    };
    let outcome = tokio::select! {
        biased;
        outcome = rest => outcome,
        // A 401 would invite the client to send the call again.
        () = interrupted => Err(Refusal::CallInterrupted),
    };
    // If this layer is mounted by itself, the message was read by another layer further in.
    if call.message.is_none() {
        call.message = message.0.get().cloned();
    }
    let response = outcome?;
    if !abort::is_still_arriving(&response) {
        return Ok(response);
    }
    watch.review_message(call.message.as_ref(), &auth.policies, &identity);
    // Boxed, so that the many small responses do not carry its state.
    Box::pin(watch_response(response, watch, in_flight, auth, call)).await
}

/// Runs the remaining stages behind a policy layer that has no policy, and so enforces only the
/// caller's tool list.
async fn run_with_tool_list(auth: &RouteAuth, call: &mut Call, next: Next<'_>) -> StageResult {
    let layer = PolicyLayer::of(auth.policies.clone(), auth.limits.clone());
    layer.run(call, next).await
}

/// Resolves, with the cause, when a call whose response has not begun must end.
///
/// `admitted_by` and `caller` are the route's settings and the identity as they were when the call
/// was admitted.
async fn watch_until_response(
    watch: &mut CredentialWatch,
    message: &MessageSlot,
    admitted_by: &RouteAuth,
    caller: &Identity,
) -> &'static str {
    watch.first_recheck().await;
    // Boxed, so that the many calls that are answered sooner do not carry its state.
    Box::pin(async {
        // While the request's body is still arriving, only the credential can be judged.
        tokio::select! {
            biased;
            message = message.0.wait() => {
                watch.review_message(Some(message), &admitted_by.policies, caller);
            }
            cause = watch.until_over() => return cause,
        }
        watch.until_over().await
    })
    .await
}

/// Wraps the body of `response`, so that it ends when `watch` says so and keeps `in_flight` until
/// then.
async fn watch_response(
    mut response: Response<Body>,
    mut watch: CredentialWatch,
    mut in_flight: InFlight,
    auth: &RouteAuth,
    call: &mut Call,
) -> StageResult {
    let mut own = OwnEvents {
        events: None,
        keep_alive: auth.keep_alive,
    };
    if call.is_listening() {
        if let Some(presence) = &mut in_flight.presence {
            presence.count_as_stream();
        }
        if is_event_stream(response.headers())
            && let Some((events, filter)) = watch.review.as_mut().map(PolicyRecheck::listen)
        {
            own.events = Some(events);
            if let Some(filter) = filter {
                let reservation = auth.limits.reserve_reply(watch.identity().holder());
                response = filter.apply(response, reservation).await?;
            }
        }
    }
    let interruption = call.interruption.get_or_insert_default().clone();
    let over = async move {
        watch.first_recheck().await;
        interruption.set(watch.until_over().await);
    };
    Ok(abort::abort_when(over, in_flight, response, call, own))
}
