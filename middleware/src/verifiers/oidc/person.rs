//! Reads who a person is, and what they may do, from the tokens that a provider returns at a
//! sign-in or a refresh.
//!
//! If the route would accept the provider's access token, the person is exactly the holder of that
//! token. Otherwise they are put together from the access token, the ID token and userinfo, without
//! the claims that belong to another API.

use serde_json::{Map, Value, json};

use super::OidcVerifier;
use super::claims::{check_times, display_name};
use super::jwt::Jwt;
use super::values::{each, find, text};
use super::well_known::is_auth0;
use crate::identity::audience::Audiences;
use crate::identity::principal::Principal;
use crate::identity::principal::stored::{Person, ProviderAnswer, ProviderScopes};
use crate::identity::unknown::{ClaimKind, Unknown};
use crate::mcp::refusal::Refusal;
use crate::outbound::client::Outage;
use crate::outbound::lookup::Failure;
use crate::outbound::tokens::ProviderTokens;
use crate::verifiers::remote::invalid;

/// The claims that say what the holder may do at the API in the token's audience, and nowhere
/// else. Keycloak's `realm_access` and `resource_access` mean the same in every token.
const API_CLAIMS: [&str; 5] = [
    "permissions",
    "roles",
    "entitlements",
    "authorization",
    "authorization_details",
];
/// The claims that hold OAuth scopes.
const SCOPE_CLAIMS: [&str; 2] = ["scope", "scp"];
const NOT_OUR_AUDIENCE: &str = "the provider's access token is not for this route's audience";
const ADD_AUDIENCE: &str =
    "have the provider put the route's audience into the tokens of the gateway's application";

/// What the gateway knows when it reads a provider's tokens.
pub(crate) struct PersonQuery<'a> {
    /// The gateway's application at the provider.
    pub client_id: &'a str,
    /// The nonce of a new sign-in, which needs an ID token.
    pub nonce: Option<String>,
    /// At a refresh, what the provider said before.
    pub previous: Option<&'a ProviderAnswer>,
    /// The audiences of each route that the tokens may serve.
    pub routes: Vec<Audiences>,
    /// The scopes that the operator has named as the provider's.
    pub named_scopes: &'a [String],
}

impl PersonQuery<'_> {
    /// Returns what it means that a new token fails a check. At a refresh the provider has just
    /// vouched for the person, so a clock that differs or an unknown key is only an outage.
    fn unreadable(&self, failure: Failure) -> Failure {
        match failure {
            Failure::Rejected(refusal) if self.previous.is_some() => Outage::new(
                format!("a token from a refresh cannot be used: {refusal}"),
                "check the provider's clock and its published keys",
            )
            .into(),
            failure => failure,
        }
    }
}

impl OidcVerifier {
    /// Returns the person whom `tokens` name, as the provider describes them now.
    pub(crate) async fn person(
        &self,
        tokens: &ProviderTokens,
        query: &PersonQuery<'_>,
    ) -> Result<ProviderAnswer, Failure> {
        let id_token = match (&tokens.id_token, query.nonce.as_deref()) {
            (Some(token), nonce) => {
                let claims = self.id_token(token, query.client_id, nonce).await;
                Some(claims.map_err(|failure| query.unreadable(failure))?)
            }
            (None, Some(_)) => {
                return Err(
                    invalid("the provider sent no ID token", "put openid in `scopes`").into(),
                );
            }
            (None, None) => None,
        };
        let id_token = id_token.as_ref();
        let access = self.access_claims(&tokens.access, query).await?;
        let has_jwt = access.is_some() && self.unverified_claims(&tokens.access).is_some();
        let access = access.unwrap_or_default();
        check_times(&access).map_err(|refusal| query.unreadable(refusal.into()))?;

        let received = self.0.rules.audiences_in(&access);
        let is_for_a_route = self.is_for_route(&access, query);
        let is_for_all = is_for_a_route && query.routes.iter().all(|it| it.accepts(&received));
        let mut pieced = None;
        if !is_for_all {
            let claims = self
                .personal_claims(&tokens.access, id_token, has_jwt)
                .await?;
            pieced = Some(self.piece_together(claims, &access, tokens, query)?);
        }
        let mut answer = match pieced {
            Some(person) if !is_for_a_route => ProviderAnswer::of(person),
            elsewhere => ProviderAnswer {
                audiences: Some(received),
                elsewhere,
                ..ProviderAnswer::of(self.token_holder(&access, id_token)?)
            },
        };
        answer.has_jwt = has_jwt;
        answer.auth_time = id_token.and_then(|claims| claims["auth_time"].as_u64());
        Ok(answer)
    }

    /// Returns the holder of an `access` token that a route would accept. The ID token adds only a
    /// name to show.
    fn token_holder(&self, access: &Value, id_token: Option<&Value>) -> Result<Person, Refusal> {
        let issuer = &self.0.issuer;
        let rules = &self.0.rules;
        let mut principal = rules.principal(&issuer.name(), access, issuer.sends_usernames())?;
        if access["name"].is_null()
            && let Some(name) = id_token.and_then(display_name)
        {
            principal = principal.with_display_name(name);
        }
        Ok(Person::of(&principal))
    }

    /// Returns the person for a route that would not accept the `access` token, from their personal
    /// `claims` and from what counts of that token.
    fn piece_together(
        &self,
        mut claims: Value,
        access: &Value,
        tokens: &ProviderTokens,
        query: &PersonQuery<'_>,
    ) -> Result<Person, Refusal> {
        let issuer = &self.0.issuer;
        let rules = &self.0.rules;
        let scopes = self.add_access_claims(&mut claims, access, tokens, query);
        let named = match query.previous {
            Some(previous) if tokens.id_token.is_none() => {
                let previous = previous.elsewhere.as_ref().unwrap_or(&previous.person);
                self.name_again(previous, &claims)?
            }
            _ => rules
                .naming
                .principal(&issuer.name(), &claims, issuer.sends_usernames())?,
        };
        let mut person = Person::of(&rules.describe(named, &claims));
        person.scopes = Some(scopes);
        Ok(person)
    }

    /// Applies the same rules to a person whom an earlier release stored, from the stored `tokens`
    /// and without the network.
    pub(crate) fn reread(
        &self,
        mut person: Person,
        tokens: &ProviderTokens,
        query: &PersonQuery<'_>,
    ) -> Result<Person, Refusal> {
        let rules = &self.0.rules;
        // The token came from the token endpoint and was stored encrypted. Its key may be gone by now.
        let access = self.unverified_claims(&tokens.access).unwrap_or_default();
        if self.is_for_route(&access, query) {
            let holder = rules.holder(&person.issuer, &access, self.0.issuer.sends_usernames())?;
            return Ok(Person::of(&holder));
        }
        let mut claims = json!({});
        person.scopes = Some(self.add_access_claims(&mut claims, &access, tokens, query));
        let is_left_out = |name: &str| {
            find(&access, name).is_some() && find(&access, name) != find(&claims, name)
        };
        if rules.groups.claims.iter().any(|name| is_left_out(name)) {
            person.forget_groups(&Unknown::new(
                ClaimKind::Groups,
                NOT_OUR_AUDIENCE,
                ADD_AUDIENCE,
            ));
        }
        person.forget_claims(is_left_out);
        Ok(person)
    }

    /// Returns the claims of the access token as this source would read them from a caller: by
    /// introspection where it introspects such a token, and otherwise from the JWT.
    async fn access_claims(
        &self,
        token: &str,
        query: &PersonQuery<'_>,
    ) -> Result<Option<Value>, Failure> {
        let jwt = match self.claims(token).await {
            Ok(claims) if self.is_issuer_of(&claims) => Some(claims),
            Err(outage @ Refusal::ProviderUnavailable(_)) => return Err(outage.into()),
            // The last token could be verified, so this one probably has a key that is not
            // published yet.
            Err(refusal)
                if query.previous.is_some_and(|previous| previous.has_jwt)
                    && self.unverified_claims(token).is_some() =>
            {
                return Err(query.unreadable(refusal.into()));
            }
            _ => None,
        };
        let Some(introspection) = &self.0.introspection else {
            return Ok(jwt);
        };
        if jwt.is_some() && self.0.checks_signatures {
            return Ok(jwt);
        }
        match introspection.active_claims(&self.0.issuer, token).await {
            Ok(claims) => Ok(Some(claims)),
            // Providers also call a token inactive when it is for another audience.
            Err(Failure::Rejected(_))
                if !jwt
                    .as_ref()
                    .is_some_and(|jwt| self.is_for_route(jwt, query)) =>
            {
                Ok(jwt)
            }
            Err(failure) => Err(failure),
        }
    }

    /// Returns what the ID token says about the person, and for an opaque access token also what
    /// userinfo says.
    async fn personal_claims(
        &self,
        access_token: &str,
        id_token: Option<&Value>,
        is_jwt: bool,
    ) -> Result<Value, Failure> {
        let mut claims = Map::new();
        if !is_jwt
            && let Some(Value::Object(profile)) = self.user_info(access_token).await?
            && id_token.is_none_or(|id_token| Some(&id_token["sub"]) == profile.get("sub"))
        {
            claims = profile;
        }
        if let Some(Value::Object(id_token)) = id_token {
            claims.extend(id_token.clone());
        }
        // Okta's ID tokens have in `sub` what its access tokens have in `uid`.
        if self.0.rules.naming.subject.as_deref() == Some("uid")
            && let Some(subject) = claims.get("sub").cloned()
        {
            claims.entry("uid").or_insert(subject);
        }
        Ok(Value::Object(claims))
    }

    /// Adds to `claims` those of an `access` token that is not for the route, as far as they count
    /// here, and returns the person's scopes. `access` is null for an opaque token.
    fn add_access_claims(
        &self,
        claims: &mut Value,
        access: &Value,
        tokens: &ProviderTokens,
        query: &PersonQuery<'_>,
    ) -> ProviderScopes {
        for (name, value) in access.as_object().into_iter().flatten() {
            if !API_CLAIMS.contains(&name.as_str()) {
                claims[name] = value.clone();
            }
        }
        let reader = &self.0.rules.scopes;
        let is_scope_claim = |name: &&String| SCOPE_CLAIMS.contains(&name.as_str());
        if SCOPE_CLAIMS.iter().all(|name| access[name].is_null())
            && let Some(granted) = &tokens.scopes
            && let Some(name) = reader.claims.iter().find(is_scope_claim)
        {
            claims[name] = granted.join(" ").into();
        }
        let (held, unknown) = reader.read(claims);

        // A scope in the discovery document is the issuer's own, and means the same at every API.
        let is_for_another_api = self.is_for_another_api(access);
        let counts = |scope: &&str| {
            self.offers(scope)
                || (!is_for_another_api && query.named_scopes.iter().any(|named| named == scope))
        };
        for name in SCOPE_CLAIMS {
            let words: Vec<String> = each(&claims[name]).iter().filter_map(text).collect();
            if !words.is_empty() {
                claims[name] = words
                    .join(" ")
                    .split_ascii_whitespace()
                    .filter(counts)
                    .collect();
            }
        }
        let unknown =
            if is_for_another_api && reader.claims.iter().any(|name| is_scope_claim(&name)) {
                Some([NOT_OUR_AUDIENCE, ADD_AUDIENCE].map(str::to_owned))
            } else {
                unknown.map(|it| [it.cause.into_owned(), it.fix.into_owned()])
            };
        ProviderScopes {
            held,
            grantable: reader.read(claims).0,
            unknown,
        }
    }

    /// Names the person at a refresh that brought no ID token. Where `claims` lack the user or the
    /// subject, the person keeps their names, and nothing else.
    fn name_again(&self, previous: &Person, claims: &Value) -> Result<Principal, Refusal> {
        let naming = &self.0.rules.naming;
        let issuer = &self.0.issuer;
        let subject = find(claims, naming.subject.as_deref().unwrap_or("sub")).and_then(text);
        let has_user = naming
            .user
            .first()
            .is_some_and(|claim| find(claims, claim).is_some());
        match subject {
            Some(subject) if has_user || subject != previous.subject => {
                naming.principal(&issuer.name(), claims, issuer.sends_usernames())
            }
            _ => Ok(previous.names()),
        }
    }

    /// Returns whether some route would accept a token with the claims `access`.
    fn is_for_route(&self, access: &Value, query: &PersonQuery<'_>) -> bool {
        let received = self.0.rules.audiences_in(access);
        let routes = &query.routes;
        self.0.rules.audiences.accepts(&received)
            && (routes.is_empty() || routes.iter().any(|route| route.accepts(&received)))
    }

    /// Returns whether the scopes of a token that is not for the route were defined by another API.
    /// They always are at Auth0 and Entra ID. Elsewhere, an API shows as a URI in the audience.
    fn is_for_another_api(&self, access: &Value) -> bool {
        let issuer = &self.0.issuer;
        let Some(document) = issuer.document.load_full() else {
            return true;
        };
        let names_api =
            |audience: &String| audience.contains(':') && !audience.starts_with(document.issuer());
        is_auth0(&document)
            || document.is_entra()
            || self.0.rules.audiences_in(access).iter().any(names_api)
    }

    /// Returns the claims of `token` if it is a JWT that names this issuer, without checking its signature.
    fn unverified_claims(&self, token: &str) -> Option<Value> {
        let claims = Jwt::parse(token).ok()?.unverified().ok()?;
        self.is_issuer_of(&claims).then_some(claims)
    }

    fn is_issuer_of(&self, claims: &Value) -> bool {
        claims["iss"]
            .as_str()
            .is_some_and(|name| self.0.issuer.is_called(name))
    }
}
