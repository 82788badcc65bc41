//! Serves `/oauth/callback`, where the provider sends the browser after its login.

use http::Response;

use super::Endpoints;
use super::authorize::{Authorization, Flow};
use super::cookies::LIFETIME;
use super::pages::Problem;
use super::request::Incoming;
use crate::base::body::Body;
use crate::base::clock;
use crate::base::digest::sha256_half;
use crate::identity::principal::stored::Person;
use crate::mcp::refusal::Refusal;
use crate::outbound::tokens::ProviderTokens;
use crate::sign_in::Event;
use crate::sign_in::grant::{Code, Grant, VERSION};
use crate::sign_in::keys::{CODE, GrantId, digest, encode, is_same};
use crate::sign_in::provider::Occasion;

/// How long an authorization code lasts, in seconds.
const CODE_LIFETIME: u64 = 60;
/// The most grants that one person can have. A further one ends the oldest.
const MOST_PER_PERSON: usize = 100;

impl Endpoints {
    /// Finishes the flow that `state` names, and deletes its cookie.
    pub(super) async fn callback(&self, request: &Incoming) -> Result<Response<Body>, Problem> {
        let state = request.get("state").unwrap_or_default();
        let flow = self
            .cookie(request, &Flow::cookie(state))
            .filter(|flow: &Flow| is_same(&flow.state, state));
        let flow = flow.ok_or_else(Problem::other_browser)?;
        let mut response = match self.finish(request, &flow).await {
            Ok(response) => response,
            Err(mut problem) => {
                // The client is waiting, so the page links back to it with the error.
                if let Some(asked) = &flow.authorization {
                    let error = if problem.status.is_server_error() {
                        "temporarily_unavailable"
                    } else {
                        "access_denied"
                    };
                    problem.back = self.address_of(asked, &[("error", error)]).ok();
                }
                problem.page()
            }
        };
        self.set_cookie(&mut response, &Flow::cookie(state), None::<&()>);
        Ok(response)
    }

    /// Redeems the provider's code and identifies the person. Then it creates their grant, or opens
    /// their page of grants.
    async fn finish(&self, request: &Incoming, flow: &Flow) -> Result<Response<Body>, Problem> {
        let application = &self.server.application;
        let Some(code) = request.get("code") else {
            return match (
                &flow.authorization,
                request.get("error").unwrap_or_default(),
            ) {
                (Some(asked), "access_denied") => {
                    self.back_to(asked, &[("error", "access_denied")])
                }
                (_, error) => Err(Problem::provider_said(
                    error,
                    request.get("error_description").unwrap_or_default(),
                )),
            };
        };
        // Anyone can begin a flow and make up a code, so failures are rate limited by address.
        if application.junk.wait(request.address).is_some() {
            return Err(Refusal::OverShare("failed sign-ins").into());
        }
        // The grant's id follows from the state, so a second callback with that state finds it taken.
        let id = sha256_half(format!("grant {}", flow.state)).to_be_bytes();
        let ask = async {
            let is_new = matches!(self.server.grants.load(&encode(id)).await, Ok(None));
            if !is_new || !application.could_have_sent(request.get("iss")).await? {
                return Err(Refusal::InvalidToken(
                    "its answer was used before, or came from another provider".into(),
                )
                .into());
            }
            let tokens = application.redeem(code, &flow.verifier).await?;
            let asked = flow.authorization.as_ref();
            let audiences = asked.and_then(|asked| self.server.scopes.audiences(&asked.resource));
            let occasion = Occasion::SignIn {
                verifier: &flow.verifier,
            };
            let person = application.identify(&tokens, occasion, audiences).await?;
            Ok((person, tokens))
        };
        let (person, tokens) = application
            .for_stranger(request.address, ask)
            .await
            .map_err(|failure| {
                application.junk.spend(request.address);
                self.server.refusal(failure)
            })?;
        match &flow.authorization {
            Some(authorization) => self.grant(id, authorization, person, &tokens).await,
            None => Ok(self.open_account(&person)),
        }
    }

    /// Admits `person` as a request would be, stores their grant, and redirects to the client with
    /// a code.
    async fn grant(
        &self,
        id: GrantId,
        asked: &Authorization,
        person: Person,
        tokens: &ProviderTokens,
    ) -> Result<Response<Body>, Problem> {
        let server = &self.server;
        let now = clock::unix();
        let route = self
            .routes
            .iter()
            .find(|route| route.resource == asked.resource)
            .ok_or(Refusal::NotFound)?;
        let code = server.keys.mint(CODE, &id, now + CODE_LIFETIME);
        let mut grant = Grant {
            version: VERSION,
            id: encode(id),
            provider: server.application.name().to_owned(),
            person,
            source: route.source.name().to_owned(),
            client: asked.client.clone(),
            redirect: asked.redirect.clone(),
            resource: asked.resource.clone(),
            scopes: asked.scopes.clone(),
            created_at: now,
            // Until the code is redeemed, the grant lasts as long as its state could be replayed.
            expires_at: now + LIFETIME,
            code: Code {
                digest: digest(&code),
                challenge: asked.challenge.clone(),
                is_spent: false,
            },
            checked_at: now,
            ..Grant::default()
        };
        grant.tokens = server.keys.seal(&grant.seal_purpose(), tokens);

        let principal = server.principal(&grant, &asked.scopes);
        grant.keep_scopes(principal.scopes());
        let mut named = None;
        let verdict = route.admit(principal, &mut named).await;
        grant.user = match named {
            Some(identity) => identity.user_id().to_owned(),
            None => grant.person.login.clone(),
        };
        if let Err(refusal) = verdict {
            server.grants.record(
                server.audit.as_ref(),
                Event::SignIn,
                false,
                Some(refusal.reason()),
                &grant,
            );
            return Err(Problem::not_admitted(&grant.person.login, refusal));
        }
        let response = self.back_to(asked, &[("code", &code)])?;
        let earlier = server
            .grants
            .of(Some(Grant::owner(&grant.person)))
            .await
            .map_err(Refusal::from)?;
        for oldest in earlier.iter().rev().skip(MOST_PER_PERSON - 1) {
            server
                .grants
                .end(oldest, "too-many", server.audit.as_ref())
                .await
                .map_err(Refusal::from)?;
        }
        if !server.grants.insert(&grant).await.map_err(Refusal::from)? {
            return Err(Problem::expired());
        }
        server
            .grants
            .record(server.audit.as_ref(), Event::SignIn, true, None, &grant);
        Ok(response)
    }
}
