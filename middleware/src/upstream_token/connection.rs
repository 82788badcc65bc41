//! Gives the service each caller's own credential at a third party.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;

use super::{Origin, UpstreamToken};
use crate::base::digest::are_equal;
use crate::connections::unconnected::{Unconnected, is_own_session};
use crate::connections::{Connector, Lent, Lookup, Owner};
use crate::gate::GateBuilder;
use crate::mcp::refusal::Refusal;
use crate::stage::interruption::Interruption;
use crate::stage::{Call, Next, Stage, StageResult, abort};

/// How long a call runs before it is watched for the removal of its connection.
const FIRST_LOOK: Duration = Duration::from_millis(250);
const IS_OWN_TOKEN: &str = "The key that you connected is also your token for this gateway, which is never passed on. Connect another key.";

struct ConnectionStage(Connector);

impl GateBuilder {
    /// Puts each caller's own credential into the request's extensions, as an [`UpstreamToken`].
    /// This runs in order with the [steps](Self::step).
    ///
    /// The service never sees a request of a caller who has not connected. The gate answers their
    /// `initialize` and their lists itself, and refuses the rest with [`Refusal::NotConnected`].
    /// Removing a connection ends the calls that use it.
    pub fn connection(self, connector: Connector) -> Self {
        let stage = Arc::new(ConnectionStage(connector.clone()));
        self.with_connector(connector, stage)
    }
}

impl UpstreamToken {
    /// Returns the credential of `owner`, for a program that calls the upstream in their name
    /// outside a gate.
    ///
    /// # Errors
    ///
    /// Fails with [`Refusal::NotConnected`] if they have none, or with an outage.
    pub async fn of_connection(connector: &Connector, owner: Owner<'_>) -> Result<Self, Refusal> {
        match connector.lend(owner, false).await? {
            Lookup::Found(lent) => Ok(Self(Origin::Connection(lent))),
            Lookup::Absent(state) => Err(connector.not_connected(state, false)),
        }
    }
}

impl Stage for ConnectionStage {
    const NAME: &'static str = "connection";

    async fn run(&self, call: &mut Call, next: Next<'_>) -> StageResult {
        let connector = &self.0;
        let caller = call.identity()?.clone();
        let is_seat = caller.plane().is_some();
        let lent = match connector.lend(Owner::of(&caller), is_seat).await? {
            Lookup::Found(lent) => lent,
            Lookup::Absent(state) => {
                let request = Unconnected {
                    connector,
                    method: &call.method,
                    headers: call.request.headers(),
                    message: call.message.as_ref(),
                    is_seat,
                    refusal: connector.not_connected(state, is_seat),
                };
                let mut response = request.answer()?;
                // `explain` learns from this who was admitted, as it does from a service's reply.
                response.extensions_mut().insert(caller);
                return Ok(response);
            }
        };
        let own = call.token.as_deref().ok_or(Refusal::Misconfigured)?;
        if are_equal(own.expose().as_bytes(), lent.expose().as_bytes()) {
            return Err(Refusal::NotConnected(IS_OWN_TOKEN.to_owned()));
        }
        if is_own_session(call.request.headers()) {
            return Err(Refusal::UnknownSession);
        }
        let token = UpstreamToken(Origin::Connection(lent.clone()));
        call.request.extensions_mut().insert(token);

        let interruption = call.interruption.clone().unwrap_or_default();
        let response = tokio::select! {
            biased;
            outcome = next.run(call) => outcome?,
            () = until_removed(&lent, &interruption) => return Err(Refusal::CallInterrupted),
        };
        if !abort::is_still_arriving(&response) {
            return Ok(response);
        }
        let over = async move { until_removed(&lent, &interruption).await };
        let own = abort::OwnEvents::default();
        Ok(abort::abort_when(over, (), response, call, own))
    }
}

/// Resolves when the connection has been removed, and marks the call as ended by the gate.
async fn until_removed(lent: &Lent, interruption: &Interruption) {
    // Most calls are over by then, and so never watch the store.
    sleep(FIRST_LOOK).await;
    Box::pin(lent.removed()).await;
    interruption.set("not-connected");
}
