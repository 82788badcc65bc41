//! Serves the `client_credentials` grant, with which a client gets a short-lived token of a seat.

use http::Response;

use super::client_auth::has_assertion;
use super::exchange::{Exchange, sent};
use super::request::Incoming;
use super::{Endpoints, OAuthError};
use crate::base::body::Body;
use crate::gate::Gate;
use crate::identity::agents::{Delegation, DelegationError, Root};
use crate::identity::source::Source;
use crate::identity::verifier::Verdict;
use crate::sign_in::clients::Assurance;

pub(super) const CLIENT_CREDENTIALS: &str = "client_credentials";

impl Endpoints {
    /// Serves a listed client that has keys as the seat of its id, and any other as
    /// [`Exchange::client_credentials`] does.
    pub(super) async fn client_credentials(
        &self,
        request: &Incoming,
    ) -> Result<Response<Body>, OAuthError> {
        let client = match self.client(request).await {
            Ok(client) if client.assurance >= Assurance::Secret => client,
            Err(error) if has_assertion(request) => return Err(error),
            _ => return self.exchange.client_credentials(request).await,
        };
        // Only the operator may say whose keys stand for a seat.
        if client.assurance != Assurance::Key || !self.server.clients.is_listed(&client.id) {
            return Err(OAuthError(
                "unauthorized_client",
                "Client credentials are for a seat's name and token, or for a listed client with keys.".into(),
            ));
        }
        let (gate, seats) = self.exchange.gate_of_seats(request)?;
        let root = Root::Seat {
            source: seats.name().to_owned(),
            name: client.id,
        };
        self.exchange.issue(gate, root, "unauthorized_client").await
    }
}

impl Exchange {
    /// Returns whether some route takes seats, so that client credentials are of use.
    pub fn has_seats(&self) -> bool {
        self.gates.iter().any(|gate| seats_at(gate).is_some())
    }

    /// Serves a client whose id is a seat's name, and whose secret is that seat's token.
    pub async fn client_credentials(
        &self,
        request: &Incoming,
    ) -> Result<Response<Body>, OAuthError> {
        let unknown = || {
            let why = "Send a seat's name as the client's id, and its current token as the secret.";
            OAuthError("invalid_client", why.into())
        };
        let Some((name, Some(secret))) = request.client() else {
            return Err(unknown());
        };
        if has_assertion(request) {
            return Err(unknown());
        }
        let (gate, seats) = self.gate_of_seats(request)?;
        // Only the seats' verifier is asked, so that no provider is sent a client's secret.
        let token = sent(&secret, gate, request).map_err(|_| unknown())?;
        match seats.verify(&token).await {
            Verdict::Valid(seat) if seat.subject() == name => {}
            Verdict::Unavailable(outage) => return Err(outage.into()),
            _ => return Err(unknown()),
        }
        self.issue(gate, Root::Token(secret), "invalid_client")
            .await
    }

    /// Returns the gate that the request names, with its source of seats. Some clients name none,
    /// which will do where only one route takes seats.
    fn gate_of_seats(&self, request: &Incoming) -> Result<(&Gate, &Source), OAuthError> {
        let with_seats = |gate| Some((gate, seats_at(gate)?));
        let mut all = self.gates.iter().filter_map(with_seats);
        if request.all("resource").is_empty()
            && request.all("audience").is_empty()
            && let (Some(only), None) = (all.next(), all.next())
        {
            return Ok(only);
        }
        with_seats(self.gate_for(request)?)
            .ok_or_else(|| OAuthError("invalid_target", "That resource takes no seats.".into()))
    }

    /// Replies with a token of the seat `root`, or with the error `code` if `gate` refuses the seat.
    async fn issue(
        &self,
        gate: &Gate,
        root: Root,
        code: &'static str,
    ) -> Result<Response<Body>, OAuthError> {
        match gate.issue(root, &Delegation::unnamed()).await {
            Ok(token) => Ok(self.reply(gate, &token)),
            Err(DelegationError::Refused(refusal)) if !refusal.status().is_server_error() => {
                let reason = refusal.reason();
                let why = format!(
                    "The client has no seat that may enter ({reason}). Ask the operator to check `seatgate seat list`."
                );
                Err(OAuthError(code, why))
            }
            Err(error) => Err(error.into()),
        }
    }
}

fn seats_at(gate: &Gate) -> Option<&Source> {
    let mut sources = gate.auth.authenticator.sources().iter();
    sources.find(|source| source.kind() == "seat-token")
}
