//! Each caller's own account at a third party: a key that they paste, or OAuth tokens that the
//! gateway keeps fresh.
//!
//! A [`Connector`] describes one route's third party. With it, a gate gives the service an
//! [`UpstreamToken`](crate::upstream_token::UpstreamToken) for each request, and forwards nothing
//! for a caller who has not connected. The pages of [sign-in](crate::sign_in) let people connect.
//!
//! ```no_run
//! use seatgate::connections::Connector;
//! use seatgate::store::RecordStore;
//! use seatgate::{Gate, LocalBearerVerifier, Source};
//!
//! # let secret = [7; 32];
//! # let source = Source::new("local", LocalBearerVerifier::new("0123456789abcdef")?);
//! let store = RecordStore::open("records.sqlite")?.secret(&secret, None)?;
//! let tracker = Connector::key("/tracker", "https://tracker.example.com")
//!     .label("Tracker API key")
//!     .build(&store)?;
//! let gate = Gate::builder("https://mcp.example.com/tracker", source).connection(tracker).build()?;
//! # Ok::<(), seatgate::ConfigError>(())
//! ```

mod attempt;
mod builder;
mod discovery;
mod lending;
mod reach;
mod record;
mod renewal;
#[cfg(test)]
mod tests;
pub(crate) mod unconnected;

use std::fmt;
use std::sync::Arc;

use http::HeaderName;
use serde_json::Value;
use url::Url;

pub(crate) use self::attempt::{AttemptError, Callback};
pub use self::builder::{ConnectorBuilder, OAuthSettings};
use self::discovery::ThirdParty;
pub(crate) use self::lending::{Lent, Lookup};
use self::record::Stored;
pub use self::record::{Connection, ConnectionState, InvalidKey, Key, Owner};
use crate::base::status::Finding;
use crate::mcp::refusal::Refusal;
use crate::outbound::oauth::OAuthError;
use crate::store::retry::{REQUEST_PATIENCE, Retry};
use crate::store::{Collection, ErrorKind, RecordStore, StoreError, Versioned, Written};

/// The start of the path of a route's page and form. The route's own path follows.
pub(crate) const PAGE_PATH: &str = "/oauth/connect";
/// The start of the path of a route's redirect URI. Each route has its own, so that one third party
/// cannot be given another's code.
pub(crate) const CALLBACK_PATH: &str = "/oauth/connected";
/// The start of the path of a route's client ID metadata document.
pub(crate) const DOCUMENT_PATH: &str = "/oauth/client";

/// One route's third party, and its callers' connections to it. Clones share their state.
#[derive(Clone)]
pub struct Connector(Arc<Settings>);

struct Settings {
    /// The route's path, without a final slash.
    route: String,
    /// A digest of where credentials go. A connection that was made under another one is not used.
    binding: String,
    title: String,
    label: Option<String>,
    help_url: Option<Url>,
    header: Option<HeaderName>,
    /// The URL under which sign-in's pages are served, if they are.
    public_url: Option<String>,
    /// `None` if people paste a key.
    oauth: Option<ThirdParty>,
    /// What a caller without a connection is listed.
    tools: Vec<Value>,
    is_read_only: bool,
    store: RecordStore,
    records: Collection<Stored>,
}

impl Connector {
    /// Starts a connector whose callers each paste their own key.
    ///
    /// `route` is the route's path. `target` names where the keys go, such as the upstream's origin
    /// or its command. If either changes, everyone has to connect again.
    pub fn key(route: &str, target: &str) -> ConnectorBuilder {
        ConnectorBuilder::new(route, target, None)
    }

    /// Starts a connector whose callers each authorize the gateway at the third party. `route` and
    /// `target` are as for [`key`](Self::key).
    pub fn oauth(route: &str, target: &str, settings: OAuthSettings) -> ConnectorBuilder {
        ConnectorBuilder::new(route, target, Some(settings))
    }

    /// Returns the redirect URI to register at the third party, or `None` if people paste a key.
    pub fn redirect_uri(&self) -> Option<&str> {
        Some(&self.0.oauth.as_ref()?.redirect_uri)
    }

    /// Returns the connection of `owner`, if they have one for this route as it is set up now.
    ///
    /// # Errors
    ///
    /// Fails if the store cannot be read.
    pub async fn connection(&self, owner: Owner<'_>) -> Result<Option<Connection>, StoreError> {
        let id = owner.record_key(&self.0.route);
        let read = self.read(&id).await?;
        Ok(read.map(|read| Connection::new(id, read.record)))
    }

    /// Returns whether `connection` was made for this route as it is set up now.
    pub fn serves(&self, connection: &Connection) -> bool {
        connection.stored.route == self.0.route && connection.stored.binding == self.0.binding
    }

    /// Stores `key` as the credential of `owner`, in place of any that they had.
    ///
    /// # Errors
    ///
    /// Fails if the store cannot be written.
    pub async fn set_key(
        &self,
        owner: Owner<'_>,
        key: &Key,
    ) -> Result<Written<Connection>, StoreError> {
        self.put(Stored::new(owner, &self.0, key.expose().to_owned()))
            .await
    }

    /// Asks the third party to revoke the tokens of `connection`, which has been
    /// [removed](Connection::remove). Returns false for a key, and if the third party has no
    /// revocation endpoint.
    ///
    /// # Errors
    ///
    /// Fails if the third party refuses or does not answer.
    pub async fn revoke(&self, connection: &Connection) -> Result<bool, OAuthError> {
        if !self.serves(connection) {
            return Ok(false);
        }
        self.revoke_tokens(&connection.stored).await
    }

    /// Checks that people could connect, without registering or storing anything.
    pub async fn diagnose(&self) -> Vec<Finding> {
        match &self.0.oauth {
            Some(third_party) => third_party.diagnose().await,
            None => {
                let mut detail =
                    "each caller needs a key, from `seatgate connection set`".to_owned();
                if let Some(page) = self.account_page() {
                    detail += &format!(" or from {page}");
                }
                vec![Finding::pass("connections", detail)]
            }
        }
    }

    pub(crate) fn route(&self) -> &str {
        &self.0.route
    }

    pub(crate) fn label(&self) -> Option<&str> {
        self.0.label.as_deref()
    }

    pub(crate) fn help_url(&self) -> Option<&str> {
        self.0.help_url.as_ref().map(Url::as_str)
    }

    /// Returns the route's client ID metadata document, if it may use one.
    pub(crate) fn client_document(&self) -> Option<Value> {
        self.0.oauth.as_ref()?.client_document()
    }

    fn account_page(&self) -> Option<String> {
        Some(format!("{}/oauth/account", self.0.public_url.as_ref()?))
    }

    /// Reads a connection from the store itself. One that cannot be decrypted, or that was made for
    /// another target, counts as absent.
    async fn read(&self, key: &str) -> Result<Option<Versioned<Stored>>, StoreError> {
        match self.0.records.get(key).await {
            Ok(Some(read)) if read.record.binding == self.0.binding => Ok(Some(read)),
            Err(error) if error.kind() != ErrorKind::Damaged => Err(error),
            _ => Ok(None),
        }
    }

    /// Stores a new connection. The one that it replaces is not revoked, because some third parties
    /// would end the new tokens with it.
    async fn put(&self, stored: Stored) -> Result<Written<Connection>, StoreError> {
        let records = &self.0.records;
        let key = stored.record_key();
        let retry = Retry::within(REQUEST_PATIENCE);
        loop {
            let written = match records.get(&key).await {
                Ok(Some(mut read)) => {
                    read.record = stored.clone();
                    records.replace(&read).await?
                }
                Ok(None) => Written {
                    value: records.insert(&key, &stored).await?,
                    unconfirmed: None,
                },
                Err(error) if error.kind() == ErrorKind::Damaged => {
                    records.revoke([&key]).await?.map(|_| false)
                }
                Err(error) => return Err(error),
            };
            if written.value {
                return Ok(written.map(|_| Connection::new(key, stored)));
            }
            retry.pause().await?;
        }
    }

    /// Deletes the connection of `owner`, and returns it if they had one.
    pub(crate) async fn remove(&self, owner: Owner<'_>) -> Result<Option<Connection>, StoreError> {
        let connection = self.connection(owner).await?;
        let key = owner.record_key(&self.0.route);
        self.0.records.revoke([key]).await?.log_warning();
        Ok(connection)
    }
}

impl fmt::Debug for Connector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connector")
            .field("route", &self.0.route)
            .finish_non_exhaustive()
    }
}

/// Returns the 503 for a store that fails. The store's follower warns of the outage, once.
fn store_failed(error: StoreError) -> Refusal {
    tracing::debug!(%error, "a connection could not be read or written");
    Refusal::StoreUnavailable
}
