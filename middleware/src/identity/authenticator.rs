//! Turns a token into an [`Identity`] for one route: it verifies the token, names the caller, and
//! checks audience, blocks, admission and pins.
//!
//! A request passes through here once. An open stream passes again whenever its verdict may have
//! changed.

use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::select_all;
use http::HeaderName;

use super::agents::{self, Agents};
use super::audience::AudienceCheck;
use super::blocks::UserBlocks;
use super::deny_list::DenyList;
use super::names::{NamingRules, Profile};
use super::owner::SeatOwner;
use super::pins::{PinRequest, Record, UserPins};
use super::principal::Principal;
use super::source::{SAY_WHO_MAY_ENTER, Source, Sources};
use super::token::{Shape, Token};
use super::unknown::{ClaimKind, Unknown};
use super::verifier::Verdict;
use super::{Identity, IdentityInner};
use crate::base::error::ConfigError;
use crate::base::scopes::RouteScopes;
use crate::base::trace::step;
use crate::mcp::refusal::Refusal;

/// The sources that one route accepts, and the checks that it applies to their callers.
#[derive(Clone, Debug)]
pub(crate) struct Authenticator {
    sources: Vec<Source>,
    /// The only source that is asked about opaque tokens.
    opaque: Option<Source>,
    /// The token prefixes of the sources that this route does not accept.
    foreign: Vec<String>,
    /// Every source of the deployment. A seat's owner may come from one that this route does not accept.
    all_sources: Vec<Source>,
    denied: Arc<DenyList>,
    names: NamingRules,
    pins: Option<UserPins>,
    blocks: Option<UserBlocks>,
    shared_names: bool,
    pub agents: Option<Agents>,
    /// The headers that may carry a token, beside `Authorization`.
    pub token_headers: Vec<HeaderName>,
    pub audience: Option<AudienceCheck>,
    pub route_scopes: Option<Arc<RouteScopes>>,
}

impl Authenticator {
    pub fn new(sources: &Sources) -> Result<Self, ConfigError> {
        let accepted = sources.checked()?;
        let prefixes = sources
            .all
            .iter()
            .map(|source| source.prefix.clone())
            .filter(|prefix| !prefix.is_empty());
        let others = sources
            .all
            .iter()
            .filter(|source| accepted.iter().all(|ours| ours.name != source.name));
        Ok(Self {
            opaque: choose_opaque(sources, &accepted)?,
            foreign: others.flat_map(|source| source.reserved.clone()).collect(),
            sources: accepted,
            all_sources: sources.all.clone(),
            denied: Arc::new(DenyList::new(&sources.denied)),
            names: NamingRules {
                prefixes: prefixes.collect(),
                profile: None,
            },
            pins: sources.pins.clone(),
            blocks: sources.blocks.clone(),
            shared_names: sources.shared_names,
            agents: sources.agents.clone(),
            token_headers: Vec::new(),
            audience: None,
            route_scopes: None,
        })
    }

    pub fn set_profile(&mut self, profile: Option<Profile>) {
        self.names.profile = profile;
    }

    pub fn sources(&self) -> &[Source] {
        &self.sources
    }

    /// Resolves when a verdict may have changed, at a source, in the pins or among delegated tokens.
    pub async fn changed(&self) {
        let sources = self.sources.iter().map(|source| source.changed().boxed());
        let pins = self.pins.iter().map(|pins| pins.changed().boxed());
        let agents = self.agents.iter().map(|agents| agents.changed().boxed());
        select_all(sources.chain(pins).chain(agents)).await;
    }

    /// Verifies `token` and admits its holder. `proven` is set to the caller even if they are then
    /// refused, so that the audit trail can name them.
    pub async fn authenticate(
        &self,
        token: &Token,
        proven: &mut Option<Identity>,
    ) -> Result<Identity, Refusal> {
        let (source, principal) = match &self.agents {
            // Boxed, so that other tokens' requests do not carry its state.
            Some(agents) if token.expose().starts_with(agents::PREFIX) => {
                Box::pin(self.verify_delegated(agents, token)).await?
            }
            _ => self.verify_original(token).await?,
        };
        self.admit(source, principal, proven).await
    }

    /// Admits a `caller` again whose token has been replaced, as by a seat rotation. It uses what
    /// their source now knows of them.
    pub async fn authenticate_successor(&self, caller: &Identity) -> Result<Identity, Refusal> {
        let source = self
            .sources
            .iter()
            .find(|source| source.name() == caller.source_name())
            .ok_or(Refusal::RevokedToken)?;
        let principal = source
            .verifier
            .successor(caller.principal())
            .ok_or(Refusal::RevokedToken)?;
        self.admit(source, principal, &mut None).await
    }

    /// Gives a user id to a `principal` that `source` has verified, and runs every check on them.
    /// `proven` is set as in [`authenticate`](Self::authenticate).
    pub async fn admit(
        &self,
        source: &Source,
        principal: Principal,
        proven: &mut Option<Identity>,
    ) -> Result<Identity, Refusal> {
        if principal.is_expired() {
            return Err(Refusal::ExpiredToken);
        }
        let identity = proven.insert(self.name(source, principal)?).clone();
        if let Some(audience) = &self.audience {
            step(AudienceCheck::STEP);
            audience.check(&identity)?;
        }
        step("admit");
        if source.is_open_to_strangers() {
            tracing::warn!(
                source = source.name(),
                fix = SAY_WHO_MAY_ENTER,
                "anyone can sign up at this issuer, so the source admits nobody"
            );
            return Err(Refusal::NotAdmitted);
        }
        self.check_blocks(&identity).await?;
        if let Some(owner) = identity.owner() {
            Box::pin(self.check_owner(owner)).await?;
        }
        let pins = if identity.is_anonymous() {
            None
        } else {
            self.pins.as_ref()
        };
        if pins.is_some() {
            require_subject(identity.principal())?;
        }
        let is_denied = self.denied.may_name(&identity);
        if is_denied && pins.is_none() {
            return Err(denied(&identity));
        }
        // Before the pins, so that a stranger can neither take a name nor fill the store.
        if let Some(admission) = &source.admission
            && let Err(refusal) = admission.admit(identity.principal()).await
        {
            return Err(if is_denied {
                denied(&identity)
            } else {
                refusal
            });
        }
        self.names
            .check_reserved(&identity, || source.names_outright(identity.principal()))?;
        let Some(pins) = pins else {
            return Ok(identity);
        };
        if is_denied {
            // The pin makes the denial outlast a rename. The caller is denied even if it cannot be stored.
            drop(pins.settle(self.claim(&identity), |_| true).await);
            return Err(denied(&identity));
        }
        step("pin");
        let Some(pinned) = self.pin(pins, source, &identity).await? else {
            return Ok(identity);
        };
        *proven = Some(pinned.clone());
        self.check_blocks(&pinned).await?;
        Ok(pinned)
    }

    /// Returns whom `token` was issued to, if `refusal` says that it is expired, replaced or
    /// revoked. This is for the audit trail, and admits nobody.
    pub fn former_holder(&self, token: &Token, refusal: &Refusal) -> Option<Identity> {
        if !matches!(
            refusal,
            Refusal::ExpiredToken | Refusal::StaleGeneration | Refusal::RevokedToken
        ) {
            return None;
        }
        if let Some((source, holder)) = self.former_delegate(token) {
            return self.name(source, holder).ok();
        }
        for source in &self.sources {
            if let Some(holder) = source
                .verifiers()
                .find_map(|verifier| verifier.former_holder(token))
                && let Ok(identity) = self.name(source, holder)
            {
                return Some(identity);
            }
        }
        None
    }

    /// Resolves once `caller` is blocked, whatever has become of their token.
    pub async fn until_blocked(&self, caller: &Identity) {
        match &self.blocks {
            Some(blocks) => blocks.until_blocked(caller).await,
            None => std::future::pending().await,
        }
    }

    /// Returns whether the person with this user id and account is blocked, or is in `deny_users`.
    pub fn is_blocked_or_denied(&self, name: &str, issuer: &str, subject: &str) -> bool {
        if let Some(blocks) = &self.blocks
            && blocks.has_account(name, issuer, subject)
        {
            return true;
        }
        let names = self.names.with_ids([name.to_owned()].iter());
        self.denied.has_any(&names)
    }

    async fn check_blocks(&self, caller: &Identity) -> Result<(), Refusal> {
        let Some(blocks) = &self.blocks else {
            return Ok(());
        };
        blocks.check(caller).await
    }

    /// Refuses a seat whose owner is in `deny_users`, or is refused by their provider.
    async fn check_owner(&self, owner: &SeatOwner) -> Result<(), Refusal> {
        let names = self.names.with_ids([&owner.user].into_iter());
        if self.denied.has_any(&names) {
            let fix = "take the name off deny_users, or mint a seat with another owner";
            tracing::info!(received = ?owner.user, fix, "a seat's owner is denied");
            return Err(Refusal::NotAdmitted);
        }
        for source in &self.all_sources {
            let login = owner.user.strip_prefix(source.prefix());
            for verifier in source.verifiers() {
                verifier.check_owner(owner, login).await?;
            }
        }
        Ok(())
    }

    /// Checks the caller against the user pins. Returns them under their pinned name if their
    /// account has had another name, and `None` if nothing changes.
    async fn pin(
        &self,
        pins: &UserPins,
        source: &Source,
        caller: &Identity,
    ) -> Result<Option<Identity>, Refusal> {
        let known = |record: &Record| {
            self.names
                .with_ids(record.name.iter().chain(&record.aliases))
        };
        let denies =
            |record: &Record| !self.denied.is_empty() && self.denied.has_any(&known(record));
        let record = pins.settle(self.claim(caller), denies).await?;
        if record.aliases.is_empty() && record.name.as_deref() == Some(caller.name()) {
            return Ok(None);
        }
        let names = known(&record);
        let Some(name) = record.name.clone() else {
            return Err(denied(caller));
        };
        if self.denied.has_any(&names) {
            return Err(denied(caller));
        }
        tracing::debug!(pinned = ?name, received = ?caller.name(), "the account keeps its first user id");
        let mapped = self.names.assign_pinned(&source.prefix, &name)?;
        Ok(Some(caller.pinned(name, mapped, names)))
    }

    fn claim<'a>(&self, caller: &'a Identity) -> PinRequest<'a> {
        let issuer = caller.issuer();
        let subject = caller.subject();
        let name = caller.name();
        PinRequest {
            issuer,
            subject,
            name,
            shared_names: self.shared_names,
        }
    }

    /// Finds the source that owns `token`, and returns it with the token's holder. Caches are asked
    /// first, then each verifier, and last the source of opaque tokens.
    pub(super) async fn verify_original(
        &self,
        token: &Token,
    ) -> Result<(&Source, Principal), Refusal> {
        for source in &self.sources {
            for verifier in source.verifiers() {
                if let Some(principal) = verifier.recall(token) {
                    return Ok((source, principal));
                }
            }
        }
        for source in &self.sources {
            for verifier in source.verifiers() {
                if let Some(principal) = decided(verifier.verify(token).await)? {
                    return Ok((source, principal));
                }
            }
        }
        if self
            .foreign
            .iter()
            .any(|prefix| token.expose().starts_with(prefix))
            && token.is_opaque()
        {
            return Err(Refusal::InvalidToken(
                "this route takes no tokens with its prefix".into(),
            ));
        }
        if token.is_opaque()
            && let Some(source) = &self.opaque
            && let Some(principal) = decided(source.verifier.verify_opaque(token).await)?
        {
            return Ok((source, principal));
        }
        Err(self.unclaimed(token))
    }

    /// Returns the refusal for a token that no source took as its own, and logs what it looks like.
    fn unclaimed(&self, token: &Token) -> Refusal {
        let has_seats = self
            .sources
            .iter()
            .any(|source| source.verifier.kind() == "seat-token");
        let invalid = |cause: &'static str| Refusal::InvalidToken(cause.into());
        let issuers: Vec<String> = self
            .sources
            .iter()
            .flat_map(Source::authorization_servers)
            .collect();
        let (received, refusal) = match token.shape() {
            Shape::Bare if has_seats => (
                "a seat token that is not in the registry",
                Refusal::UnknownToken,
            ),
            Shape::Bare | Shape::Unknown => ("a token of no known shape", Refusal::MalformedToken),
            Shape::Mistyped => (
                "a placeholder, or a token with something around it",
                invalid("it holds a stray quote, a label or a variable that was not filled in"),
            ),
            Shape::Seat => (
                "a seat token, for [seats]",
                invalid("this route takes no seat tokens"),
            ),
            Shape::Access => (
                "a token from signing in",
                invalid("nobody signs in for this route"),
            ),
            Shape::Delegated => (
                "a delegated token, for [agents]",
                invalid("delegation is off here"),
            ),
            Shape::Refresh => ("a refresh token", invalid("it is not an access token")),
            Shape::GitLab => (
                "a GitLab token, for [gitlab]",
                invalid("this route takes no such GitLab tokens"),
            ),
            Shape::GitHub => (
                "a GitHub token, for [github]",
                invalid("this route takes no such GitHub tokens"),
            ),
            Shape::Jwt { .. } if issuers.is_empty() => {
                ("a JWT, for [[oidc]]", invalid("this route takes no JWTs"))
            }
            Shape::Jwt { issuer } => {
                let received: String = issuer
                    .iter()
                    .flat_map(|issuer| issuer.chars())
                    .take(200)
                    .collect();
                let fix = "set `issuer` to the token's `iss` exactly, a final slash included";
                tracing::debug!(expected = ?issuers, ?received, fix, "a token names an unknown issuer");
                return invalid("this route does not trust its issuer");
            }
        };
        let expected: Vec<&str> = self.sources.iter().map(Source::name).collect();
        let fix = "copy the token whole and without quotes, or add its source and list it in the route's `accept`";
        tracing::debug!(
            ?expected,
            received,
            fix,
            "no source of this route takes the token"
        );
        refusal
    }

    /// Builds the identity of `principal`, with the source's prefix and the profile's mapping
    /// applied to the user id.
    fn name(&self, source: &Source, principal: Principal) -> Result<Identity, Refusal> {
        if !principal.names_someone() {
            return Err(Refusal::InvalidToken("it names nobody".into()));
        }
        let login = principal.login();
        let prefixed = if source.prefix.is_empty() || login.is_empty() {
            None
        } else {
            Some([&source.prefix, login].concat())
        };
        let mapped = self
            .names
            .assign(&source.prefix, prefixed.as_deref().unwrap_or(login))?;
        Ok(Identity::new(IdentityInner {
            principal,
            source: source.verifier.kind(),
            source_name: Arc::clone(&source.name),
            prefixed,
            mapped,
            node_id: None,
            route_scopes: self.route_scopes.clone(),
        }))
    }
}

/// Refuses a person's token that has no subject. Pins follow the subject, so such a token would
/// look like a new account that nobody has denied.
fn require_subject(principal: &Principal) -> Result<(), Refusal> {
    match principal.unknown(ClaimKind::Subject) {
        Some(Unknown { cause, fix, .. }) if !principal.subject().starts_with("client_id:") => {
            tracing::warn!(received = &**cause, fix = &**fix, "a token has no subject");
            Err(Refusal::InvalidToken(
                "it lacks the claim that holds its subject".into(),
            ))
        }
        _ => Ok(()),
    }
}

/// Logs that `deny_users` names the caller, and returns the refusal.
fn denied(caller: &Identity) -> Refusal {
    let fix =
        "take the name off deny_users; `seatgate identity pins` shows an account's earlier names";
    tracing::info!(received = ?caller.name(), fix, "a caller is denied");
    Refusal::NotAdmitted
}

/// Converts a verdict to a result, in which `None` means that the token is not the verifier's.
fn decided(verdict: Verdict) -> Result<Option<Principal>, Refusal> {
    match verdict {
        Verdict::NotMine => Ok(None),
        Verdict::Valid(principal) => Ok(Some(principal)),
        Verdict::Invalid(refusal) | Verdict::Unavailable(refusal) => Err(refusal),
    }
}

/// Picks the source that verifies opaque tokens. There is at most one, because trying providers in
/// turn would show each of them the others' tokens.
fn choose_opaque(sources: &Sources, accepted: &[Source]) -> Result<Option<Source>, ConfigError> {
    let takers: Vec<&Source> = accepted
        .iter()
        .filter(|source| source.verifier.takes_opaque_tokens())
        .collect();
    let is_chosen = |source: &Source| sources.opaque.as_deref() == Some(source.name());
    if let Some(unfit) = sources
        .all
        .iter()
        .find(|source| is_chosen(source) && !source.verifier.takes_opaque_tokens())
    {
        let fix = "name a source that introspects, or GitLab or GitHub";
        return Err(ConfigError::new(
            "opaque_tokens",
            format!("{:?} cannot check opaque tokens: {fix}", unfit.name()),
        ));
    }
    if let Some(chosen) = takers.iter().find(|source| is_chosen(source)) {
        return Ok(Some((*chosen).clone()));
    }
    match takers.as_slice() {
        [] => Ok(None),
        [only] => Ok(Some((*only).clone())),
        several => {
            let names: Vec<&str> = several.iter().map(|source| source.name()).collect();
            let message = format!(
                "{names:?} could each take a token of no known shape: set opaque_tokens to one of them"
            );
            Err(ConfigError::new("opaque_tokens", message))
        }
    }
}
