//! Tells a server what its clients have subscribed to, also when it takes the place of one that was stopped.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use seatgate::Refusal;
use seatgate::util::method;
use serde_json::json;
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::handshake::{Greeting, modernize};
use super::instance::Instance;
use super::peer::PendingCall;
use super::rpc::{Level, Rpc, SUBSCRIPTION};
use super::sessions::Audience;

/// How long a server has to acknowledge subscriptions before its clients' calls go ahead anyway.
const PATIENCE: Duration = Duration::from_secs(10);
/// The pause before the bridge listens again at a server that has ended its subscription.
const RELISTEN_PAUSE: Duration = Duration::from_secs(1);

/// Returns the most verbose log level that any of `audience` has set.
pub fn lowest_level(audience: &Audience) -> Option<Level> {
    audience
        .sessions()
        .iter()
        .filter_map(|session| session.level())
        .min()
}

/// Gives a new server the log level and the subscriptions that sessions gave to an earlier one.
///
/// # Errors
///
/// Fails if the server ends meanwhile.
pub async fn restore(instance: &Instance, greeting: &Greeting) -> Result<(), Refusal> {
    let peer = &instance.peer;
    let level = lowest_level(&peer.audience);
    let uris = subscribed_uris(&peer.audience);
    match greeting {
        Greeting::Legacy(_) if level.is_some() || !uris.is_empty() => {}
        Greeting::Modern(_) => {
            let opener = instance.opening.session.as_ref();
            if peer
                .audience
                .sessions()
                .iter()
                .any(|session| Some(&session.id) != opener)
            {
                instance.confirm(greeting).await?;
            }
            return Ok(());
        }
        Greeting::Legacy(_) | Greeting::Refused(_) => return Ok(()),
    }

    instance.confirm(greeting).await?;
    let replay = async {
        if let Some(level) = level {
            peer.ask(Rpc::calling(
                method::SET_LEVEL,
                &json!({"level": level.name()}),
            ))
            .await?;
        }
        for uri in uris {
            peer.ask(Rpc::calling(method::SUBSCRIBE, &json!({"uri": uri})))
                .await?;
        }
        Ok(())
    };
    timeout(PATIENCE, replay).await.unwrap_or(Ok(()))
}

/// Listens at a server of revision 2026-07-28 for all that its earlier clients would be told.
///
/// This replaces the subscription that an earlier call has made.
///
/// # Errors
///
/// Fails if the server ends meanwhile.
pub async fn listen_for_sessions(instance: &Instance) -> Result<(), Refusal> {
    let mut current = instance.subscription.lock().await;
    let mut filter = json!({"resourceSubscriptions": subscribed_uris(&instance.peer.audience)});
    for (flag, _) in method::LIST_CHANGES {
        filter[flag] = true.into();
    }
    let request = Rpc::calling(method::LISTEN, &json!({"notifications": filter}));
    let request = modernize(request, &instance.opening.initialize);

    let mut call = instance.peer.listen(request.clone()).await?;
    if let Ok(first) = timeout(PATIENCE, call.next()).await
        && first?.is_none_or(|message| message.is_response())
    {
        // This server offers no subscriptions.
        return Ok(());
    }
    *current = Some(AbortOnDropHandle::new(tokio::spawn(announce_changes(
        call, request,
    ))));
    Ok(())
}

/// Passes the notifications of `call` to the sessions. When the server ends the subscription, sends `request` again.
async fn announce_changes(mut call: PendingCall, request: Rpc) -> Result<(), Refusal> {
    let peer = Arc::clone(call.peer());
    while let Some(message) = call.next().await? {
        if message.has(&["error"]) {
            break;
        }
        if message.is_response() {
            drop(message);
            sleep(RELISTEN_PAUSE).await;
            call = peer.listen(request.clone()).await?;
        } else if message.method() != method::ACKNOWLEDGED {
            peer.announce(message.without(SUBSCRIPTION));
        }
    }
    Ok(())
}

fn subscribed_uris(audience: &Audience) -> BTreeSet<String> {
    audience
        .sessions()
        .iter()
        .flat_map(|session| session.uris())
        .collect()
}
