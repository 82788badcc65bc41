//! A small authorization server, so that a person can sign in from any MCP client with only the
//! URL.
//!
//! Toward the provider it is one registered application, and toward MCP it takes any number of
//! clients. It keeps no passwords and no users: the provider says who someone is, and the source's
//! admission who may enter.
//!
//! ```no_run
//! use seatgate::sign_in::{Grants, SignIn};
//! use seatgate::{Gate, OidcVerifier, Source};
//! use tower::Layer;
//!
//! # let (secret, client_secret, mcp) = ([7; 32], "", tower::service_fn(async |()| Ok::<_, ()>(())));
//! let url = "https://mcp.example.com/mcp";
//! let oidc = OidcVerifier::builder("https://auth.example.com", [url]).build()?;
//! let sign_in = SignIn::builder("https://mcp.example.com", &oidc, "seatgate")
//!     .client_secret(client_secret)
//!     .build(Grants::open("grants.sqlite")?, &secret)?;
//! let gate = Gate::builder(url, Source::new("oidc", oidc).also(sign_in.clone())).build()?;
//! let service = sign_in.endpoints([&gate])?.layer(gate.layer(mcp));
//! # Ok::<(), seatgate::ConfigError>(())
//! ```

mod agent_tokens;
mod assertion;
mod backup;
mod builder;
mod client_keys;
mod clients;
mod ending;
mod endpoints;
mod events;
mod grant;
mod grants;
mod keys;
mod lending;
mod login;
mod logins;
mod migrate;
mod owners;
mod pacing;
mod provider;
mod recheck;
mod redirects;
mod replay;
mod scopes;
mod set_names;
mod storage;
#[cfg(test)]
mod tests;
mod usage;
mod verifier;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, Once};

use parking_lot::RwLock;

pub use self::backup::GrantBackup;
pub use self::builder::SignInBuilder;
pub use self::client_keys::ClientKeys;
use self::clients::Clients;
pub use self::endpoints::{SignInLayer, TokenExchangeLayer};
pub use self::events::Event;
pub use self::grants::{GrantSummary, Grants};
use self::keys::Keys;
use self::owners::OwnerVerdicts;
use self::provider::Application;
pub use self::provider::Provider;
use self::scopes::ScopeRules;
pub use self::scopes::{GrantedBy, Scope};
use crate::base::error::ConfigError;
use crate::base::resource::Resource;
use crate::gate::Gate;
use crate::layers::audit::AuditLog;
use crate::pages::Listing;
use crate::verifiers::oidc::OidcVerifier;

/// Issues tokens, and is the [`Verifier`](crate::Verifier) for them. Give it to the provider's
/// source with [`Source::also`](crate::Source::also).
#[derive(Clone)]
pub struct SignIn(Arc<Server>);

struct Server {
    url: Resource,
    application: Application,
    clients: Clients,
    /// The issuers whose identity assertions are accepted, by the name of their source.
    asserting_issuers: RwLock<BTreeMap<String, OidcVerifier>>,
    scopes: ScopeRules,
    grants: Grants,
    owners: OwnerVerdicts,
    keys: Keys,
    keys_fingerprint: u128,
    /// This and the other times are in seconds.
    token_ttl: u64,
    grant_ttl: u64,
    session_ttl: u64,
    refresh_grace: u64,
    /// The longest lifetime of an agent's token, or `None` if people cannot make any.
    agent_ttl: Option<u64>,
    audit: Option<AuditLog>,
    /// Starts the task that reviews logins.
    reviews: Once,
}

impl SignIn {
    /// For the server at `public_url`, which is registered at `provider` as `client_id`, with the
    /// redirect URI `<public_url>/oauth/callback`.
    pub fn builder(
        public_url: &str,
        provider: impl Into<Provider>,
        client_id: &str,
    ) -> SignInBuilder {
        SignInBuilder::new(public_url, provider.into(), client_id)
    }

    /// Returns the layer that answers `/oauth/*` and the metadata, for those of `gates` that take
    /// this server's tokens. Mount it outside them.
    ///
    /// # Errors
    ///
    /// Fails if none of the gates takes this server's tokens.
    pub fn endpoints<'a>(
        &self,
        gates: impl IntoIterator<Item = &'a Gate>,
    ) -> Result<SignInLayer, ConfigError> {
        self.listed_endpoints(gates.into_iter().map(|gate| (gate, Listing::default())))
    }

    /// Returns the same layer as [`endpoints`](Self::endpoints), whose pages show each gate's route
    /// with the title, description and client entries of its listing.
    ///
    /// # Errors
    ///
    /// Fails if none of the gates takes this server's tokens.
    pub fn listed_endpoints<'a>(
        &self,
        gates: impl IntoIterator<Item = (&'a Gate, Listing)>,
    ) -> Result<SignInLayer, ConfigError> {
        SignInLayer::new(Arc::clone(&self.0), gates)
    }

    /// Accepts the identity assertions (ID-JAG) of `issuer`, the verifier of the source named
    /// `source`, at the token endpoint. They work at the gates that accept that source, and whose
    /// sources have [`Agents`](crate::Agents).
    ///
    /// # Errors
    ///
    /// Fails if `issuer` only introspects, and so has no keys to check an assertion with.
    pub fn accept_identity_assertions(
        &self,
        source: &str,
        issuer: &OidcVerifier,
    ) -> Result<(), ConfigError> {
        if !issuer.checks_signatures() {
            let message = r#"an identity assertion is checked by its signature: drop validate = "introspect""#;
            return Err(ConfigError::new("identity_assertions", message));
        }
        let mut issuers = self.0.asserting_issuers.write();
        issuers.insert(source.to_owned(), issuer.clone());
        Ok(())
    }

    /// Returns the store that holds this server's grants.
    pub fn grants(&self) -> &Grants {
        &self.0.grants
    }
}

impl fmt::Debug for SignIn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SignIn")
            .field("url", &self.0.url.url())
            .finish_non_exhaustive()
    }
}
