//! Visits to the provider, and the browser sessions that they begin.

use serde::{Deserialize, Serialize};
use url::Url;

use super::Endpoints;
use super::consent::Authorization;
use super::request::Incoming;
use super::route::Route;
use crate::base::clock;
use crate::base::share::Holder;
use crate::identity::Identity;
use crate::identity::principal::stored::ProviderAnswer;
use crate::mcp::refusal::Refusal;
use crate::outbound::tokens::ProviderTokens;
use crate::sign_in::Event;
use crate::sign_in::clients::Client;
use crate::sign_in::grant::{Grant, LoginLink, owner_of};
use crate::sign_in::keys::{digest, encode, random};
use crate::sign_in::login::{StoredSession, TokenSet};
use crate::sign_in::provider::TokenOrigin;
use crate::sign_in::recheck::Purpose;
use crate::sign_in::storage::{session_key, to_text};
use crate::store::StoreError;
use crate::store::backend::Swap;
use crate::store::retry::{REQUEST_PATIENCE, Retry};

/// The most browser sessions that one person can have. A further one ends the oldest.
const MOST_SESSIONS: usize = 20;
/// The most token sets that a login keeps although no grant uses them.
const MOST_SPARE_SETS: usize = 8;
/// By how many seconds `auth_time` may precede a visit, because the provider's clock is behind.
const CLOCK_ALLOWANCE: u64 = 2;

/// One visit to the provider's login. The browser carries it, encrypted, until the callback.
#[derive(Deserialize, Serialize)]
pub(super) struct Visit {
    /// The `state` that the provider sends back.
    pub state: String,
    /// The PKCE verifier.
    verifier: String,
    started_at: u64,
}

/// Names a browser's session. The browser carries it, encrypted, in a cookie.
#[derive(Clone, Deserialize, Serialize)]
pub(super) struct SessionKey {
    /// The id of the person's login, which is the same in all their sessions.
    pub owner: String,
    /// A secret, from which the session's CSRF token can be derived.
    pub id: String,
}

/// A browser's session that is in force.
pub(super) struct Session {
    pub key: SessionKey,
    /// The account's name at the provider, such as `alice`.
    pub account: String,
    pub display_name: Option<String>,
    /// When the session ends, in Unix seconds.
    pub expires_at: u64,
    pub stored: StoredSession,
    answer: ProviderAnswer,
}

/// A person who has come back from the provider.
pub(super) struct Arrival {
    pub session: Session,
    /// Whether `auth_time` shows that they logged in during this visit. If not, they have to
    /// confirm the account before a client is connected.
    pub has_just_logged_in: bool,
}

/// The reason why a visit began no session.
pub(super) enum VisitError {
    /// The provider named this account, and no route admits it. Nothing was stored.
    NotAdmitted { account: String, refusal: Refusal },
    /// The provider or the store is out, or the provider's answer is not valid.
    Failed(Refusal),
}

impl Session {
    fn new(key: SessionKey, stored: StoredSession, answer: ProviderAnswer) -> Self {
        Self {
            key,
            account: answer.person.account_name().to_owned(),
            display_name: answer.person.display_name.clone(),
            expires_at: stored.expires_at,
            stored,
            answer,
        }
    }
}

impl From<Refusal> for VisitError {
    fn from(refusal: Refusal) -> Self {
        Self::Failed(refusal)
    }
}

impl From<StoreError> for VisitError {
    fn from(error: StoreError) -> Self {
        Self::Failed(error.into())
    }
}

impl Endpoints {
    /// Begins a visit, and returns it with the URL of the provider's login.
    ///
    /// `scopes` are those that a client asks for, or `None` for the account page. With
    /// `another_account`, the provider is asked to let the person choose an account or log in anew.
    pub(super) async fn begin_visit(
        &self,
        address: Holder,
        scopes: Option<&[String]>,
        another_account: bool,
    ) -> Result<(Visit, Url), Refusal> {
        let server = &self.server;
        let visit = Visit {
            state: encode(random::<32>()),
            verifier: encode(random::<32>()),
            started_at: clock::unix(),
        };
        let url = async {
            let scopes = server.provider_scopes(&self.visit_scopes(scopes)).await?;
            server
                .application
                .login_url(&visit.state, &visit.verifier, &scopes, another_account)
                .await
        };
        let url = server.application.for_stranger(address, url).await;
        let url = url.map_err(|failure| server.refusal(failure))?;
        Ok((visit, url))
    }

    /// Redeems the provider's `code` from the callback `request`, stores the person's login, and
    /// begins a session. The caller has compared `state`, and ends the browser's earlier session.
    ///
    /// `asked` is the client's request, if there is one. A refusal is recorded under it.
    pub(super) async fn finish_visit(
        &self,
        request: &Incoming,
        visit: &Visit,
        code: &str,
        asked: Option<&Authorization>,
    ) -> Result<Arrival, VisitError> {
        let server = &self.server;
        server.start_reviews();
        // The id follows from the state, so a second callback with that state finds it taken.
        let id = server.keys.sign("session", &visit.state);
        let (tokens, answer) = self.redeem_visit(request, visit, code, &id).await?;
        let owner = owner_of(&answer.person);
        let mut stored = StoredSession::new(owner.clone(), clock::unix() + server.session_ttl);
        let key = SessionKey { owner, id };
        stored.visited_for = asked.map(|asked| asked.id.clone());
        let mut named = None;
        let admitted = self.admit_visitor(&answer, &key.owner, asked, &mut named);
        stored.client = admitted.await?;
        if let Some(identity) = named {
            stored.user = identity.user_id().to_owned();
        }

        let scopes = self.visit_scopes(asked.map(|asked| asked.scopes.as_slice()));
        let name = server.set_name(&scopes).await;
        let name = name.map_err(|failure| server.refusal(failure))?;
        server.check_earlier_login(&stored.owner, &name).await?;
        let mut set = TokenSet::new(name, &server.keys, &tokens, answer.clone());
        set.application = Some(server.application.credentials.id.clone());
        self.store_visit(&key, &stored, set).await?;
        let has_just_logged_in = answer
            .auth_time
            .is_some_and(|time| time.saturating_add(CLOCK_ALLOWANCE) >= visit.started_at);
        Ok(Arrival {
            session: Session::new(key, stored, answer),
            has_just_logged_in,
        })
    }

    /// Returns the session of `key`, or `None` after its expiry, a sign-out, a block or the
    /// provider's refusal. It asks the provider again if the last answer is older than `token_ttl`.
    pub(super) async fn session(&self, key: &SessionKey) -> Result<Option<Session>, Refusal> {
        let server = &self.server;
        let Some(stored) = server.grants.session(&digest(&key.id)).await? else {
            return Ok(None);
        };
        match self.judge_session(&stored).await {
            Ok(answer) => Ok(Some(Session::new(key.clone(), stored, answer))),
            Err(outage) if outage.status().is_server_error() => Err(outage),
            Err(_) => {
                self.sign_out(key).await?;
                Ok(None)
            }
        }
    }

    /// Ends a session on every replica. The person's clients stay connected.
    pub(super) async fn sign_out(&self, key: &SessionKey) -> Result<(), Refusal> {
        let id = digest(&key.id);
        let grants = &self.server.grants;
        if let Some(stored) = grants.session(&id).await? {
            grants.end_sessions([id.as_str()]).await?;
            self.server.review_soon(stored.owner);
        }
        Ok(())
    }

    /// Returns the routes that admit the session's person.
    pub(super) async fn routes_of(&self, session: &Session) -> Result<Vec<&Route>, Refusal> {
        let client = session.stored.client.as_ref();
        let mut routes = Vec::new();
        for route in &self.routes {
            match self
                .admit_at(route, &session.answer, client, &mut None)
                .await
            {
                Ok(()) => routes.push(route),
                Err(outage) if outage.status().is_server_error() => return Err(outage),
                Err(_) => {}
            }
        }
        Ok(routes)
    }

    /// Returns who the session's person is at `route`, or `None` if it does not admit them with
    /// `client`, or else with the session's client. The error is an outage.
    pub(super) async fn identity_at(
        &self,
        route: &Route,
        session: &Session,
        client: Option<&Client>,
    ) -> Result<Option<Identity>, Refusal> {
        let client = client.or(session.stored.client.as_ref());
        let mut named = None;
        let verdict = self.admit_at(route, &session.answer, client, &mut named);
        match verdict.await {
            Ok(()) => Ok(named),
            Err(outage) if outage.status().is_server_error() => Err(outage),
            Err(_) => Ok(None),
        }
    }

    /// Returns the session's person as the first route that admits them knows them.
    pub(super) async fn identity_of(&self, session: &Session) -> Result<Identity, Refusal> {
        let client = session.stored.client.as_ref();
        let mut named = None;
        self.admit_anywhere(&session.answer, client, &mut named)
            .await?;
        named.ok_or(Refusal::NotAdmitted)
    }

    /// Returns the grants of the person's connected clients, newest first.
    pub(super) async fn grants_of(&self, session: &Session) -> Result<Vec<Grant>, Refusal> {
        let owner = &session.stored.owner;
        let mut grants = self.server.grants.dependents(owner).await?.grants;
        grants.retain(|grant| grant.code.is_spent && grant.agent.is_none());
        grants.reverse();
        Ok(grants)
    }

    /// Ends the person's grant `id`, and returns it. Returns `None` if they have no such grant.
    pub(super) async fn end_grant(
        &self,
        session: &Session,
        id: &str,
    ) -> Result<Option<Grant>, Refusal> {
        let Some(loaded) = self.server.grants.load(id).await? else {
            return Ok(None);
        };
        if loaded.grant.owner() != session.stored.owner {
            return Ok(None);
        }
        self.server.end(&loaded.grant, "by-person").await?;
        Ok(Some(loaded.grant))
    }

    /// Returns a client's `scopes`, and those that every route requires. With them, a visit for the
    /// account page can serve a client afterwards.
    fn visit_scopes(&self, scopes: Option<&[String]>) -> Vec<String> {
        let mut all = self.routes[0].required.clone();
        for route in &self.routes {
            all.retain(|scope| route.required.contains(scope));
        }
        all.extend_from_slice(scopes.unwrap_or_default());
        all
    }

    /// Exchanges the provider's `code` for tokens, and returns them with the person whom they name.
    async fn redeem_visit(
        &self,
        request: &Incoming,
        visit: &Visit,
        code: &str,
        session_id: &str,
    ) -> Result<(ProviderTokens, ProviderAnswer), Refusal> {
        let server = &self.server;
        let application = &server.application;
        // Anyone can begin a visit and make up a code, so failures are rate limited by address.
        if application.junk.wait(request.address).is_some() {
            return Err(Refusal::OverShare("failed sign-ins"));
        }
        let ask = async {
            let earlier = server.grants.session(&digest(session_id)).await;
            let is_used = earlier.map_err(Refusal::from)?.is_some();
            if is_used || !application.could_have_sent(request.get("iss")).await? {
                return Err(used_answer().into());
            }
            let tokens = application.redeem(code, &visit.verifier).await?;
            let origin = TokenOrigin::SignIn {
                verifier: &visit.verifier,
            };
            let routes = server.scopes.all_audiences();
            let answer = application.identify(&tokens, origin, routes).await?;
            Ok((tokens, answer))
        };
        let outcome = application.for_stranger(request.address, ask).await;
        outcome.map_err(|failure| {
            application.junk.spend(request.address);
            server.refusal(failure)
        })
    }

    /// Checks that some route admits the visitor, so that a stranger cannot fill the store. Returns
    /// the client with which they were admitted, since `allow_clients` may admit them with no
    /// other. `named` is set to their identity.
    async fn admit_visitor(
        &self,
        answer: &ProviderAnswer,
        owner: &str,
        asked: Option<&Authorization>,
        named: &mut Option<Identity>,
    ) -> Result<Option<Client>, VisitError> {
        let server = &self.server;
        let refusal = match self.admit_anywhere(answer, None, named).await {
            Ok(()) => return Ok(None),
            Err(outage) if outage.status().is_server_error() => return Err(outage.into()),
            Err(refusal) => refusal,
        };
        let mut clients = Vec::from_iter(asked.map(|asked| asked.client.clone()));
        for grant in server.grants.dependents(owner).await?.grants {
            clients.push(grant.client);
        }
        for client in clients {
            match self.admit_anywhere(answer, Some(&client), named).await {
                Ok(()) => return Ok(Some(client)),
                Err(outage) if outage.status().is_server_error() => return Err(outage.into()),
                Err(_) => {}
            }
        }
        if let Some(asked) = asked {
            let mut grant = self.draft_grant(asked, &self.routes[0], &answer.person);
            if let Some(identity) = named {
                grant.user = identity.user_id().to_owned();
            }
            let audit = server.audit.as_ref();
            let reason = Some(refusal.reason());
            server
                .grants
                .record(audit, Event::SignIn, false, reason, &grant);
        }
        Err(VisitError::NotAdmitted {
            account: answer.person.account_name().to_owned(),
            refusal,
        })
    }

    /// Stores the new session, and puts `set` into its person's login, in one write.
    async fn store_visit(
        &self,
        key: &SessionKey,
        session: &StoredSession,
        set: TokenSet,
    ) -> Result<(), Refusal> {
        let server = &self.server;
        let grants = &server.grants;
        let id = digest(&key.id);
        let has_one_set = server.has_one_set().await;
        let has_one_set = has_one_set.map_err(|failure| server.refusal(failure))?;
        let retry = Retry::within(REQUEST_PATIENCE);
        loop {
            let provider = server.application.name();
            let mut loaded = grants.login_or_new(&session.owner, provider).await?;
            let dependents = grants.dependents(&session.owner).await?;
            if dependents.sessions.iter().any(|(other, _)| *other == id) {
                return Err(used_answer());
            }
            let is_replaced = loaded.login.put(set.clone());
            if has_one_set {
                loaded.login.merge_all_into(&set.name);
            }
            loaded.login.prune(&dependents.set_names(), MOST_SPARE_SETS);
            loaded.login.review_at = session.expires_at;
            let insertion = Swap {
                key: session_key(&id),
                old: None,
                new: Some(to_text(session)),
            };
            let swaps = vec![loaded.swap(), insertion];
            grants.records().table.begin_log().await?;
            if grants.records().write_all_quietly(swaps).await? {
                if is_replaced && server.application.lends_forge_tokens() {
                    grants.announce_login(&session.owner).await?;
                }
                let mut oldest = Vec::new();
                for (id, _) in dependents.sessions.iter().rev().skip(MOST_SESSIONS - 1) {
                    oldest.push(id.as_str());
                }
                return Ok(grants.end_sessions(oldest).await?);
            }
            retry.pause().await?;
        }
    }

    /// Returns what the provider says about a session's person, if they are still admitted.
    async fn judge_session(&self, stored: &StoredSession) -> Result<ProviderAnswer, Refusal> {
        let server = &self.server;
        let loaded = server.grants.login(&stored.owner).await?;
        let login = loaded.ok_or(Refusal::RevokedToken)?.login;
        let mut set = match login.freshest_set() {
            Some(set) if login.provider == server.application.name() => set.clone(),
            _ => return Err(Refusal::RevokedToken),
        };
        if set.age() > server.token_ttl {
            let link = LoginLink {
                owner: login.owner,
                set: set.name,
            };
            set = server.vouch(&link, Purpose::Other, |_| false).await?;
        }
        let client = stored.client.as_ref();
        self.admit_anywhere(&set.answer, client, &mut None).await?;
        Ok(set.answer)
    }

    /// Checks that at least one route admits the person in `answer`.
    async fn admit_anywhere(
        &self,
        answer: &ProviderAnswer,
        client: Option<&Client>,
        named: &mut Option<Identity>,
    ) -> Result<(), Refusal> {
        let mut verdict = Err(Refusal::NotAdmitted);
        for route in &self.routes {
            verdict = self.admit_at(route, answer, client, named).await;
            match &verdict {
                Err(refusal) if !refusal.status().is_server_error() => {}
                _ => break,
            }
        }
        verdict
    }

    /// Checks that `route` admits the person in `answer`, supposing that they get its required
    /// scopes. Only a visit for that route can show whether they do.
    async fn admit_at(
        &self,
        route: &Route,
        answer: &ProviderAnswer,
        client: Option<&Client>,
        named: &mut Option<Identity>,
    ) -> Result<(), Refusal> {
        let audiences = self.server.scopes.audiences(&route.resource);
        let person = answer.at(audiences.as_ref()).unwrap_or(&answer.person);
        let application = &self.server.application.credentials.id;
        let client = client.map_or(Some(application.as_str()), Client::known_id);
        let scopes = route.required.clone();
        let principal = person.principal(&route.resource, scopes, client, application);
        route.admit(principal, named).await?;
        Ok(())
    }
}

fn used_answer() -> Refusal {
    Refusal::InvalidToken("its answer was used before, or came from another provider".into())
}
