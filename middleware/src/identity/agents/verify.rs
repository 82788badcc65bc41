//! Verifies a delegated token: it decrypts the token once, and judges its root on every request.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use super::Agents;
use super::envelope::{Envelope, Link, Root};
use crate::identity::actor::{Actor, list_size};
use crate::identity::authenticator::Authenticator;
use crate::identity::principal::Principal;
use crate::identity::source::Source;
use crate::identity::token::Token;
use crate::mcp::refusal::Refusal;
use crate::store::StoreError;

/// The bytes that a cached token takes beyond its length and its links.
const OVERHEAD: usize = 400;
const LINK_OVERHEAD: usize = 300;

/// What a delegated token changes about the principal of its root.
#[derive(Clone, Debug)]
pub(crate) struct Derived {
    pub actor: Option<Actor>,
    /// The URL of the one route that takes the token.
    pub resource: Arc<str>,
    pub expires_at: SystemTime,
    /// The token at the root of the chain, if there is one.
    pub root: Option<Arc<Token>>,
}

/// A decrypted token.
pub(super) struct Opened {
    root: OpenedRoot,
    user: String,
    resource: Arc<str>,
    began_at: u64,
    store: String,
    expires_at: u64,
    links: Box<[Link]>,
    /// The root's own actor when the token was first verified, and what was derived from it.
    derived: OnceLock<(Option<Actor>, Arc<Derived>)>,
    /// An estimate of the memory that this takes, in bytes.
    pub size: usize,
}

pub(super) enum OpenedRoot {
    Token(Arc<Token>),
    /// A source's name, and a principal that has only the name of one of its seats.
    Seat(String, Principal),
    /// A source's name, and the holder.
    #[cfg(feature = "sign-in")]
    Person(String, Principal),
}

impl OpenedRoot {
    /// Prepares `root` for the route `resource`. `sent` is the token that holds it, if one does.
    pub fn of(root: &Root, resource: &str, sent: Option<&Token>) -> Self {
        #[cfg(not(feature = "sign-in"))]
        let _ = resource;
        match root {
            Root::Token(text) => Self::Token(Arc::new(Token::new(text).sent_with(sent))),
            Root::Seat { source, name } => {
                Self::Seat(source.clone(), Principal::new("", name, name))
            }
            #[cfg(feature = "sign-in")]
            Root::Person {
                source,
                person,
                scopes,
                client,
                application,
            } => {
                use crate::identity::principal::stored::ProviderScopes;

                let provider = person.scopes.clone();
                let mut provider = provider.unwrap_or_else(ProviderScopes::unrecorded);
                for scope in scopes {
                    if !provider.held.contains(scope) {
                        provider.held.push(scope.clone());
                    }
                }
                let mut holder = person
                    .principal(resource, scopes.clone(), client.as_deref(), application)
                    .with_provider_scopes(provider.held);
                if let Some([cause, fix]) = provider.unknown {
                    holder = holder.with_unknown_scopes(cause, fix);
                }
                Self::Person(source.clone(), holder)
            }
        }
    }
}

impl Opened {
    fn new(envelope: Envelope, token: &Token) -> Self {
        let mut size = OVERHEAD + token.expose().len();
        for link in &envelope.links {
            // A list is held by the link and by its actor.
            let lists = link.tools.iter().chain(&link.scopes);
            size += LINK_OVERHEAD + 2 * lists.map(|list| list_size(list)).sum::<usize>();
        }
        Self {
            root: OpenedRoot::of(&envelope.root, &envelope.resource, Some(token)),
            user: envelope.user,
            resource: envelope.resource.into(),
            began_at: envelope.began_at,
            store: envelope.store,
            expires_at: envelope.expires_at,
            links: envelope.links.into(),
            derived: OnceLock::new(),
            size,
        }
    }

    /// Returns the holder of this token, given the holder of its root.
    fn holder(&self, root: Principal) -> Principal {
        let (root_actor, derived) = self
            .derived
            .get_or_init(|| (root.actor().cloned(), self.derive(root.actor())));
        let derived = if root_actor.as_ref() == root.actor() {
            Arc::clone(derived)
        } else {
            self.derive(root.actor())
        };
        root.with_derived(derived)
    }

    fn derive(&self, root_actor: Option<&Actor>) -> Arc<Derived> {
        let mut actor = root_actor.cloned();
        for link in &self.links {
            let Some(name) = &link.name else {
                continue;
            };
            let mut next = Actor::named(name, actor).with_id(&link.id);
            if let Some(tools) = &link.tools {
                next = next.with_tools(tools);
            }
            if let Some(scopes) = &link.scopes {
                next = next.with_scopes(scopes);
            }
            actor = Some(next);
        }
        let root = match &self.root {
            OpenedRoot::Token(token) => Some(Arc::clone(token)),
            _ => None,
        };
        let expires_at = UNIX_EPOCH.checked_add(Duration::from_secs(self.expires_at));
        Arc::new(Derived {
            actor,
            resource: Arc::clone(&self.resource),
            expires_at: expires_at.unwrap_or(UNIX_EPOCH),
            root,
        })
    }
}

impl Agents {
    /// Decrypts `token`, or finds it in the cache.
    fn open(&self, token: &Token) -> Result<Arc<Opened>, Refusal> {
        if let Some(opened) = self.opened.get(token.digest()) {
            return Ok(opened);
        }
        let opened = Arc::new(Opened::new(self.envelope(token)?, token));
        self.opened.insert(*token.digest(), Arc::clone(&opened));
        Ok(opened)
    }

    pub(super) fn envelope(&self, token: &Token) -> Result<Envelope, Refusal> {
        self.keys.open(token.expose()).ok_or_else(|| {
            let fix = "copy it whole, and give every replica the same secret_file";
            tracing::debug!(fix, "a delegated token cannot be decrypted");
            Refusal::InvalidToken("it was not issued here".into())
        })
    }
}

impl Authenticator {
    /// Returns the source and the holder of a delegated token. Its expiry and its route are checked
    /// when the holder is admitted.
    pub(in crate::identity) async fn verify_delegated(
        &self,
        agents: &Agents,
        token: &Token,
    ) -> Result<(&Source, Principal), Refusal> {
        let opened = agents.open(token)?;
        match &agents.revocations {
            Some(revocations) => {
                let is_revoked =
                    revocations.has(&opened.store, &opened.user, opened.began_at, &opened.links);
                if is_revoked.await.map_err(unavailable)? {
                    return Err(Refusal::RevokedToken);
                }
            }
            None if opened.links.iter().any(|link| link.name.is_some()) => {
                return Err(Refusal::InvalidToken("delegation is off here".into()));
            }
            None => {}
        }
        let (source, root) = self.verify_root(&opened.root).await?;
        let mut scopes = opened.links.iter().flat_map(|link| &link.scopes).flatten();
        if !scopes.all(|scope| root.scopes().contains(scope)) {
            let cause = "its parent has lost one of its scopes";
            return Err(Refusal::InvalidToken(cause.into()));
        }
        Ok((source, opened.holder(root)))
    }

    /// Returns the source and the holder of the root of a chain, as they are now.
    pub(super) async fn verify_root(
        &self,
        root: &OpenedRoot,
    ) -> Result<(&Source, Principal), Refusal> {
        let source_named = |name: &str| {
            let source = self.sources().iter().find(|source| source.name() == name);
            source.ok_or(Refusal::NotAdmitted)
        };
        match root {
            OpenedRoot::Token(token) => self.verify_original(token).await,
            OpenedRoot::Seat(source, named) => {
                let source = source_named(source)?;
                match source.verifier.successor(named) {
                    Some(seat) => Ok((source, seat)),
                    None if source.status().ready => Err(Refusal::RevokedToken),
                    None => Err(Refusal::StoreUnavailable),
                }
            }
            #[cfg(feature = "sign-in")]
            OpenedRoot::Person(source, holder) => {
                let source = source_named(source)?;
                if !source.verifier.may_trust(holder.issuer()) {
                    let cause = "this route no longer trusts its issuer";
                    return Err(Refusal::InvalidToken(cause.into()));
                }
                Ok((source, holder.clone()))
            }
        }
    }

    /// Returns whom a delegated token that has been refused was issued to, for the audit trail.
    pub(in crate::identity) fn former_delegate(
        &self,
        token: &Token,
    ) -> Option<(&Source, Principal)> {
        let opened = self.agents.as_ref()?.opened.get(token.digest())?;
        let OpenedRoot::Token(root) = &opened.root else {
            return None;
        };
        for source in self.sources() {
            for verifier in source.verifiers() {
                let holder = verifier.recall(root);
                if let Some(holder) = holder.or_else(|| verifier.former_holder(root)) {
                    return Some((source, opened.holder(holder)));
                }
            }
        }
        None
    }
}

pub(super) fn unavailable(error: StoreError) -> Refusal {
    let fix = "check `state`, or run `seatgate doctor`";
    tracing::debug!(received = %error, fix, "the revoked delegated tokens cannot be reached");
    Refusal::StoreUnavailable
}
