//! Makes and revokes delegated tokens.

use std::fmt;
use std::time::{Duration, UNIX_EPOCH};

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;

use super::Agents;
use super::envelope::{Envelope, Link, PREFIX, Root};
use super::verify::{OpenedRoot, unavailable};
use crate::base::clock;
use crate::base::digest::sha256;
use crate::identity::Identity;
use crate::identity::actor::{Actor, check_tools};
use crate::identity::authenticator::Authenticator;
use crate::identity::token::Token;
use crate::mcp::refusal::Refusal;

/// In seconds, like [`LONGEST_TTL`].
const USUAL_TTL: u64 = 15 * 60;
pub(super) const LONGEST_TTL: u64 = 24 * 60 * 60;
/// For how long a running call can outlast its token, and so still be ended by a revocation.
const LONGEST_GRACE: u64 = 24 * 60 * 60;
const DEEPEST: usize = 3;
/// A token has to fit into a request's headers, and into the form that makes its child.
const LONGEST_TOKEN: usize = 12 << 10;

/// What a delegated token is asked for. Its parent's limits apply too, whatever is asked.
#[derive(Clone, Debug)]
#[must_use]
pub struct Delegation {
    name: Option<String>,
    tools: Option<Vec<String>>,
    scopes: Option<Vec<String>>,
    ttl: u64,
}

/// A new delegated token. `Debug` does not show it.
pub struct DelegatedToken {
    token: Token,
    identity: Identity,
    lifetime: Duration,
}

/// The reason why no delegated token was made.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum DelegationError {
    /// The gate's sources have no [`Agents`].
    #[error("Delegation is off here. Ask the operator to add [agents].")]
    Off,
    /// The gate refuses the parent, or cannot check it now.
    #[error(transparent)]
    Refused(#[from] Refusal),
    /// The parent lacks a scope that was asked for, or the route requires one that was left out.
    #[error("A delegated token needs the route's required scopes, and can have only its parent's.")]
    InvalidScope,
    /// The name, the tools or the lifetime cannot be used, or the chain is too long. Holds why.
    #[error("Cannot delegate: {0}.")]
    Invalid(String),
}

impl Delegation {
    /// Asks for a token for the agent `name`, with all of its parent's rights, for 15 minutes. See
    /// [`Actor::new`] for the form of a name.
    pub fn new(name: impl Into<String>) -> Self {
        Self {
            name: Some(name.into()),
            ..Self::unnamed()
        }
    }

    /// Limits the token to the tools that match one of `globs`, as [`Actor::with_tools`] does.
    pub fn tools(mut self, globs: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.tools = Some(globs.into_iter().map(Into::into).collect());
        self
    }

    /// Limits the token to these of its parent's scopes.
    pub fn scopes(mut self, scopes: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.scopes = Some(scopes.into_iter().map(Into::into).collect());
        self
    }

    /// Sets the token's lifetime. It gets at most a day, and never outlasts its parent.
    pub fn ttl(mut self, ttl: Duration) -> Self {
        self.ttl = ttl.as_secs();
        self
    }

    /// Asks for a token without an actor, which the holder of its root uses themselves.
    pub(crate) fn unnamed() -> Self {
        Self {
            name: None,
            tools: None,
            scopes: None,
            ttl: USUAL_TTL,
        }
    }

    /// Checks what is asked of a child of `parent`, and returns the child's link.
    fn link(&self, parent: &Identity) -> Result<Link, DelegationError> {
        let invalid = |why: &str| DelegationError::Invalid(why.to_owned());
        if parent.is_anonymous() {
            return Err(invalid("this token names no user for an agent to act for"));
        }
        if self.ttl == 0 {
            return Err(invalid("ask for a lifetime of at least a second"));
        }
        match &self.name {
            Some(name) => drop(Actor::new(name, None).map_err(|it| invalid(&it.to_string()))?),
            None if self.tools.is_some() || self.scopes.is_some() => {
                return Err(invalid("a token with limits needs a name"));
            }
            None => {}
        }
        if let Some(tools) = &self.tools {
            check_tools(tools).map_err(invalid)?;
        }
        let mut scopes = self.scopes.iter().flatten();
        if !scopes.all(|scope| parent.scopes().contains(scope)) {
            return Err(DelegationError::InvalidScope);
        }
        let mut id = [0; 12];
        getrandom::fill(&mut id).map_err(|_| Refusal::Misconfigured)?;
        Ok(Link {
            id: id.iter().map(|byte| format!("{byte:02x}")).collect(),
            name: self.name.clone(),
            tools: self.tools.clone(),
            scopes: self.scopes.clone(),
        })
    }
}

impl DelegatedToken {
    /// Returns the secret token. Keep it out of logs and command lines.
    pub fn expose(&self) -> &str {
        self.token.expose()
    }

    /// Returns whom the token stands for.
    pub fn identity(&self) -> &Identity {
        &self.identity
    }

    /// Returns how long the token lasts from when it was made.
    pub fn lifetime(&self) -> Duration {
        self.lifetime
    }
}

impl fmt::Debug for DelegatedToken {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DelegatedToken")
            .field("actor", &self.identity.actor())
            .finish_non_exhaustive()
    }
}

impl Authenticator {
    /// Makes a child of `parent`, which this route must admit.
    pub(crate) async fn delegate(
        &self,
        parent: &Token,
        terms: &Delegation,
    ) -> Result<DelegatedToken, DelegationError> {
        let agents = self.agents_for(terms)?;
        let holder = self.authenticate(parent, &mut None).await?;
        let envelope = if parent.expose().starts_with(PREFIX) {
            agents.envelope(parent)?
        } else {
            self.begin(Root::Token(parent.expose().to_owned()), &holder)
        };
        self.extend(envelope, &holder, terms, Some(parent)).await
    }

    /// Makes the first token of a chain from `root`, which this route must admit.
    pub(crate) async fn issue(
        &self,
        root: Root,
        terms: &Delegation,
    ) -> Result<DelegatedToken, DelegationError> {
        if let Root::Token(text) = &root {
            return self.delegate(&Token::parse(text.as_bytes())?, terms).await;
        }
        self.agents_for(terms)?;
        let opened = OpenedRoot::of(&root, self.resource(), None);
        let (source, principal) = self.verify_root(&opened).await?;
        let holder = self.admit(source, principal, &mut None).await?;
        self.extend(self.begin(root, &holder), &holder, terms, None)
            .await
    }

    /// Revokes a delegated token and its descendants. Returns false if it was revoked already,
    /// expired long ago, or is not this gateway's.
    pub(crate) async fn revoke_delegated(&self, token: &Token) -> Result<bool, Refusal> {
        if let Some(agents) = &self.agents
            && let Some(revocations) = &agents.revocations
            && let Ok(envelope) = agents.envelope(token)
            && envelope.expires_at.saturating_add(LONGEST_GRACE) > clock::unix()
        {
            return revocations.add(&envelope).await.map_err(unavailable);
        }
        Ok(false)
    }

    /// Returns the URL of the route for which the delegated `token` was made.
    pub(crate) fn route_of_delegated(&self, token: &Token) -> Option<String> {
        Some(self.agents.as_ref()?.envelope(token).ok()?.resource)
    }

    /// Returns the route's URL. It is empty for a layer that is mounted without a gate.
    pub(crate) fn resource(&self) -> &str {
        let audience = self.audience.as_ref();
        audience
            .and_then(|it| it.resource.as_deref())
            .unwrap_or_default()
    }

    fn agents_for(&self, terms: &Delegation) -> Result<&Agents, DelegationError> {
        match &self.agents {
            Some(agents) if agents.allows_delegation() || terms.name.is_none() => Ok(agents),
            _ => Err(DelegationError::Off),
        }
    }

    /// Returns the envelope of a chain that has no link yet.
    fn begin(&self, root: Root, holder: &Identity) -> Envelope {
        let user = sha256([holder.issuer(), "\0", holder.subject()].concat());
        Envelope {
            root,
            user: URL_SAFE_NO_PAD.encode(&user[..16]),
            resource: self.resource().to_owned(),
            began_at: clock::unix(),
            store: String::new(),
            expires_at: u64::MAX,
            links: Vec::new(),
        }
    }

    /// Adds a link to the chain in `envelope`, whose last token `parent` holds.
    async fn extend(
        &self,
        mut envelope: Envelope,
        parent: &Identity,
        terms: &Delegation,
        sent: Option<&Token>,
    ) -> Result<DelegatedToken, DelegationError> {
        let agents = self.agents_for(terms)?;
        if envelope.links.is_empty()
            && let Some(revocations) = &agents.revocations
        {
            envelope.store = revocations.store_id().await.map_err(unavailable)?;
        }
        envelope.links.push(terms.link(parent)?);
        if envelope.links.iter().filter(|it| it.name.is_some()).count() > DEEPEST {
            let why = format!("a chain has at most {DEEPEST} delegated tokens, so use an ancestor");
            return Err(DelegationError::Invalid(why));
        }
        let now = clock::unix();
        let ttl = terms.ttl.min(LONGEST_TTL);
        // `now` is rounded down, and a client counts the whole lifetime from here.
        envelope.expires_at = now + ttl + 1;
        if let Some(time) = parent.expires_at() {
            let time = time.duration_since(UNIX_EPOCH).unwrap_or_default();
            envelope.expires_at = envelope.expires_at.min(time.as_secs());
        }

        let text = agents.keys.seal(&envelope).ok_or(Refusal::Misconfigured)?;
        if text.len() > LONGEST_TOKEN {
            let why = "the token would be over 12 KiB, so name fewer tools or use a shorter parent";
            return Err(DelegationError::Invalid(why.to_owned()));
        }
        let token = Token::new(&text).sent_with(sent);
        let identity = match self.authenticate(&token, &mut None).await {
            Err(Refusal::InsufficientScope(_)) => return Err(DelegationError::InvalidScope),
            verdict => verdict?,
        };
        let lifetime = envelope.expires_at.saturating_sub(now + 1).max(1);
        Ok(DelegatedToken {
            token,
            identity,
            lifetime: Duration::from_secs(lifetime),
        })
    }
}
