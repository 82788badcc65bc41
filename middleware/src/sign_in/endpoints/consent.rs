//! Turns a person's consent into a grant that hangs on their login.

use serde::{Deserialize, Serialize};

use super::Endpoints;
use super::route::Route;
use super::session::Session;
use crate::base::clock;
use crate::base::digest::sha256_half;
use crate::identity::principal::stored::Person;
use crate::mcp::refusal::Refusal;
use crate::sign_in::Event;
use crate::sign_in::clients::Client;
use crate::sign_in::grant::{Code, Grant, LoginLink, VERSION};
use crate::sign_in::keys::{CODE, GrantId, digest, encode};
use crate::sign_in::login::TokenSet;
use crate::sign_in::recheck::{BUSY, Purpose};
use crate::sign_in::storage::table_key;

/// How long an authorization code lasts, in seconds.
const CODE_LIFETIME: u64 = 60;
/// How long a grant is kept whose code is not redeemed, in seconds. Until then its consent form
/// could be sent again.
const UNREDEEMED_LIFETIME: u64 = 15 * 60;
/// For how many seconds the provider's answer at a visit serves the consent that led to the visit.
const VISIT_ANSWER_AGE: u64 = 60;
/// The most grants that one person can have. A further one ends the oldest.
const MOST_PER_PERSON: usize = 100;

/// A client's checked authorization request. The browser carries it, encrypted.
#[derive(Clone, Deserialize, Serialize)]
pub(super) struct Authorization {
    /// Random text that names this request. However often it is answered, it makes one grant.
    pub id: String,
    pub client: Client,
    pub redirect: String,
    pub state: Option<String>,
    pub challenge: String,
    pub resource: String,
    pub scopes: Vec<String>,
}

/// What came of a person's consent.
pub(super) enum Consented {
    /// The code to send to the client. A double click gets the same one.
    Code(String),
    /// The login cannot serve this request, so the browser has to visit the provider. Directly
    /// after a visit for the same scopes, this is never the answer.
    NeedsVisit,
    /// The route does not admit the person. The refusal has been recorded.
    NotAdmitted(Refusal),
    /// The request was answered before, and its code has been used or has expired.
    AlreadyAnswered,
}

impl Authorization {
    fn grant_id(&self) -> GrantId {
        sha256_half(format!("grant {}", self.id)).to_be_bytes()
    }
}

impl Endpoints {
    /// Grants `asked` in the name of the session's person, if the provider still vouches for them
    /// and the route admits them. The error is an outage, after which the person can try again, or
    /// [`Refusal::NotFound`] if the route is gone.
    pub(super) async fn consent(
        &self,
        session: &Session,
        asked: &Authorization,
    ) -> Result<Consented, Refusal> {
        let server = &self.server;
        if let Some(earlier) = self.earlier_answer(session, asked).await? {
            return Ok(earlier);
        }
        let mut routes = self.routes.iter();
        let route = routes.find(|route| route.resource == asked.resource);
        let route = route.ok_or(Refusal::NotFound)?;
        let name = server.set_name(&asked.scopes).await;
        let link = LoginLink {
            owner: session.stored.owner.clone(),
            set: name.map_err(|failure| server.refusal(failure))?,
        };
        let has_visited = session.stored.visited_for.as_ref() == Some(&asked.id);
        let is_enough = |set: &TokenSet| {
            has_visited
                && set.age() <= VISIT_ANSWER_AGE
                && server.person_at(set, &route.resource).is_some()
        };
        let set = match server.vouch(&link, Purpose::Other, is_enough).await {
            Ok(set) => set,
            Err(outage) if outage.status().is_server_error() => return Err(outage),
            Err(_) => return Ok(Consented::NeedsVisit),
        };
        if set.is_widened() && server.application.passes_tokens_on() {
            return Ok(Consented::NeedsVisit);
        }
        let person = server.person_at(&set, &route.resource).ok_or(BUSY)?;

        let mut grant = self.draft_grant(asked, route, person);
        grant.login = Some(link);
        grant.adopt(person, &set);
        let principal = server.principal(&grant, &asked.scopes);
        grant.keep_scopes(principal.scopes());
        // A refresh cannot add a scope that the provider has begun to give, and a visit can.
        if !has_visited && server.application.could_give_any(&grant.withheld) {
            return Ok(Consented::NeedsVisit);
        }
        let mut named = None;
        let verdict = route.admit(principal, &mut named).await;
        if let Some(identity) = named {
            grant.user = identity.user_id().to_owned();
        }
        let Err(refusal) = verdict else {
            return self.store_grant(session, asked, grant).await;
        };
        if refusal.status().is_server_error() {
            return Err(refusal);
        }
        // Some providers say less at a refresh than at a visit.
        if !has_visited && refusal == Refusal::NotAdmitted && person.has_unknown_facts() {
            return Ok(Consented::NeedsVisit);
        }
        let audit = server.audit.as_ref();
        let reason = Some(refusal.reason());
        server
            .grants
            .record(audit, Event::SignIn, false, reason, &grant);
        Ok(Consented::NotAdmitted(refusal))
    }

    /// Returns whether `asked` has made a grant whose code has been used or has expired.
    pub(super) async fn is_answered(&self, asked: &Authorization) -> Result<bool, Refusal> {
        let id = encode(asked.grant_id());
        Ok(match self.server.grants.load(&id).await? {
            Some(loaded) => !has_usable_code(&loaded.grant),
            None => self.was_revoked(&id),
        })
    }

    /// Returns the grant that `asked` would make for `person`, without a login.
    pub(super) fn draft_grant(
        &self,
        asked: &Authorization,
        route: &Route,
        person: &Person,
    ) -> Grant {
        let now = clock::unix();
        Grant {
            version: VERSION,
            id: encode(asked.grant_id()),
            provider: self.server.application.name().to_owned(),
            person: person.clone(),
            user: person.login.clone(),
            source: route.source.name().to_owned(),
            client: asked.client.clone(),
            redirect: asked.redirect.clone(),
            resource: asked.resource.clone(),
            scopes: asked.scopes.clone(),
            unasked: route.optional_beside(&asked.scopes),
            created_at: now,
            expires_at: now + UNREDEEMED_LIFETIME,
            code: Code {
                digest: digest(&self.code(asked, now)),
                challenge: asked.challenge.clone(),
                is_spent: false,
            },
            ..Grant::default()
        }
    }

    /// Stores a new grant, and returns its code.
    async fn store_grant(
        &self,
        session: &Session,
        asked: &Authorization,
        grant: Grant,
    ) -> Result<Consented, Refusal> {
        let server = &self.server;
        let mut earlier = server.grants.dependents(&grant.owner()).await?.grants;
        earlier.retain(|grant| grant.agent.is_none());
        if !server.grants.insert(&grant).await? {
            let answer = self.earlier_answer(session, asked).await?;
            return Ok(answer.unwrap_or(Consented::AlreadyAnswered));
        }
        let audit = server.audit.as_ref();
        server
            .grants
            .record(audit, Event::SignIn, true, None, &grant);
        for oldest in earlier.iter().rev().skip(MOST_PER_PERSON - 1) {
            server.end(oldest, "too-many").await?;
        }
        Ok(Consented::Code(self.code(asked, grant.created_at)))
    }

    /// Returns the answer to a request that has made a grant before, or `None` if it has not.
    async fn earlier_answer(
        &self,
        session: &Session,
        asked: &Authorization,
    ) -> Result<Option<Consented>, Refusal> {
        let id = encode(asked.grant_id());
        if self.was_revoked(&id) {
            return Ok(Some(Consented::AlreadyAnswered));
        }
        let Some(loaded) = self.server.grants.load(&id).await? else {
            return Ok(None);
        };
        let grant = loaded.grant;
        let code = self.code(asked, grant.created_at);
        let is_usable = grant.owner() == session.stored.owner
            && has_usable_code(&grant)
            && grant.code.digest == digest(&code);
        if is_usable {
            return Ok(Some(Consented::Code(code)));
        }
        Ok(Some(Consented::AlreadyAnswered))
    }

    fn was_revoked(&self, id: &str) -> bool {
        let view = self.server.grants.follower().view();
        view.revoked.contains_key(&table_key(id))
    }

    /// Derives the code of the grant that `asked` made at `created_at`, alike on every replica.
    fn code(&self, asked: &Authorization, created_at: u64) -> String {
        let expires_at = created_at + CODE_LIFETIME;
        let seed = format!("code {} {} {expires_at}", asked.id, asked.challenge);
        let id = asked.grant_id();
        self.server.keys.derive(CODE, &id, expires_at, &seed)
    }
}

fn has_usable_code(grant: &Grant) -> bool {
    !grant.code.is_spent && clock::unix() < grant.created_at + CODE_LIFETIME
}
