//! Serves `/oauth/agents`, where a person makes a token for an agent, and the account page's list
//! of those tokens.

use std::time::Duration;

use askama::Template;
use http::{Response, StatusCode};
use serde_json::json;

use super::Endpoints;
use super::account::AccountView;
use super::callback::Errand;
use super::problem::Problem;
use super::request::Incoming;
use super::route::Route;
use super::session::Session;
use super::visitor::{Visitor, has_lapsed};
use crate::base::body::Body;
use crate::base::clock;
use crate::base::digest::sha256_half;
use crate::identity::actor::{Actor, check_tools};
use crate::identity::agents::{Delegation, Root};
use crate::mcp::refusal::Refusal;
use crate::pages::frame::{Frame, render};
use crate::pages::text::readable;
use crate::pages::time::{Moment, duration};
use crate::sign_in::Event;
use crate::sign_in::agent_tokens::AgentTerms;
use crate::sign_in::clients::Client;
use crate::sign_in::grant::{AccessToken, Code, Grant, LoginLink, VERSION};
use crate::sign_in::keys::{ACCESS, digest, encode, random};

const MOST_PER_PERSON: usize = 50;
const HOUR: u64 = 60 * 60;
const DAY: u64 = 24 * HOUR;
/// The lifetimes that the form offers where `max_ttl` allows them, in seconds.
const LIFETIMES: [u64; 5] = [HOUR, DAY, 7 * DAY, 30 * DAY, 90 * DAY];
const USUAL_LIFETIME: u64 = 30 * DAY;

/// The account page's section on agents.
pub(super) struct AgentsSection<'a> {
    pub tokens: Vec<ShownAgent<'a>>,
    /// The title and the URL of each server that the person may use.
    pub servers: Vec<(&'a str, &'a str)>,
}

pub(super) struct ShownAgent<'a> {
    pub id: String,
    pub name: String,
    pub server: String,
    pub tools: Vec<String>,
    pub made: Moment,
    pub last_used: Option<Moment>,
    pub ends: Moment,
    /// Says why the token does not work now, if it does not.
    pub state: Option<&'a str>,
}

#[derive(Template)]
#[template(path = "agent_form.html")]
struct FormPage<'a> {
    frame: Frame,
    form_key: String,
    owner: &'a str,
    /// Random text that names this form. However often it is sent, it makes one token.
    form_id: String,
    title: &'a str,
    resource: &'a str,
    /// Whether the person has to log in again first.
    needs_login: bool,
    mistake: Option<String>,
    name: &'a str,
    /// `None` if the server could not be asked.
    tools: Option<Vec<OfferedTool>>,
    patterns: &'a str,
    /// Each lifetime in seconds and in words, and whether it is selected.
    lifetimes: Vec<(u64, String, bool)>,
}

struct OfferedTool {
    name: String,
    description: Option<String>,
    is_read_only: bool,
    is_ticked: bool,
}

#[derive(Template)]
#[template(path = "agent_token.html")]
struct TokenPage<'a> {
    frame: Frame,
    name: &'a str,
    title: &'a str,
    resource: &'a str,
    tools: &'a [String],
    ends: Moment,
    token: &'a str,
    entry: String,
}

impl Endpoints {
    /// Returns the section for the account page, or `None` if people cannot make agents' tokens.
    pub(super) async fn agents_section(
        &self,
        session: &Session,
    ) -> Result<Option<AgentsSection<'_>>, Refusal> {
        if self.server.agent_ttl.is_none() {
            return Ok(None);
        }
        let routes = self.routes_of(session).await?;
        let mut tokens = Vec::new();
        for grant in self.agents_of(session).await?.into_iter().rev() {
            let Some(terms) = grant.agent else {
                continue;
            };
            let route = routes.iter().find(|it| it.resource == grant.resource);
            tokens.push(ShownAgent {
                id: grant.id,
                name: terms.name,
                server: route.map_or(grant.resource, |it| it.title().to_owned()),
                tools: terms.tools,
                made: Moment::at(grant.created_at),
                last_used: grant.last_used_at.map(Moment::at),
                ends: Moment::at(grant.expires_at),
                state: route
                    .is_none()
                    .then_some("You may not use this server now, so neither may the agent."),
            });
        }
        let servers = routes.iter().map(|it| (it.title(), it.resource.as_str()));
        Ok(Some(AgentsSection {
            tokens,
            servers: servers.collect(),
        }))
    }

    /// Shows the form for a new token on the server that the query names.
    pub(super) async fn show_agent_form(
        &self,
        request: &Incoming,
        visitor: &mut Visitor<'_>,
    ) -> Result<Response<Body>, Problem> {
        if visitor.session.is_none() && !visitor.has_signed_out() {
            let errand = Errand::open_account(AccountView::Whole);
            return self.visit_provider(request, visitor, errand).await;
        }
        self.agent_form(request, visitor, None).await
    }

    /// Makes or revokes a token. Only a browser's session can, and never a bearer token.
    pub(super) async fn take_agent_form(
        &self,
        request: &Incoming,
        visitor: &mut Visitor<'_>,
    ) -> Result<Response<Body>, Problem> {
        if !visitor.has_form_key(request.get("key").unwrap_or_default()) {
            return Err(Problem::no_cookie());
        }
        let frame = visitor.frame(None);
        let session = visitor
            .session
            .as_ref()
            .ok_or_else(Problem::session_ended)?;
        let tell = |text: String| Ok(self.to_account(AccountView::Whole, visitor, Some(text)));
        if request.get("owner") != Some(&session.stored.owner) {
            let account = session.label();
            return tell(format!(
                "Nothing was changed, because this browser is now signed in as {account}."
            ));
        }
        if let Some(id) = request.get("revoke") {
            let ended = self.end_grant(session, id).await?;
            let name = ended.and_then(|grant| grant.agent).map(|terms| terms.name);
            let name = name.unwrap_or_else(|| "that agent".to_owned());
            return tell(format!("The token of {name} is revoked."));
        }
        let route = self.route_in(request, session).await?;
        let Some(route) = route.filter(|_| !has_lapsed(session.stored.began_at)) else {
            return self.agent_form(request, visitor, None).await;
        };
        let (terms, lifetime) = match self.read_agent_form(request) {
            Ok(asked) => asked,
            Err(mistake) => return self.agent_form(request, visitor, Some(mistake)).await,
        };
        if self.agents_of(session).await?.len() >= MOST_PER_PERSON {
            return tell(format!(
                "You have {MOST_PER_PERSON} agents' tokens, which is the limit. Revoke one first."
            ));
        }
        let Some(mut grant) = self.draft_for_agent(session, route).await? else {
            let title = route.title();
            return tell(format!(
                "{title} needs a scope that this login lacks, or admits only certain applications. Connect an application to it once, and try again."
            ));
        };

        let server = &self.server;
        let form_id = request.get("form").unwrap_or_default();
        let id = sha256_half(
            server
                .keys
                .sign("agent", &format!("{} {form_id}", session.key.id)),
        );
        let id = id.to_be_bytes();
        grant.id = encode(id);
        grant.expires_at = grant.created_at + lifetime;
        let token = server.keys.mint(ACCESS, &id, grant.expires_at);
        grant.access.push(AccessToken {
            digest: digest(&token),
            expires_at: grant.expires_at,
            scopes: grant.scopes.clone(),
        });
        grant.client.name.clone_from(&terms.name);
        grant.agent = Some(terms.clone());
        let is_new = server.grants.insert(&grant).await.map_err(Refusal::from)?;
        let stored = server.grants.load(&grant.id).await.map_err(Refusal::from)?;
        if !is_new || stored.is_none() {
            return tell("That form has made its token, which is shown only once. If you missed it, revoke it and make another.".to_owned());
        }
        let audit = server.audit.as_ref();
        server
            .grants
            .record(audit, Event::SignIn, true, None, &grant);

        let headers = json!({"Authorization": format!("Bearer {token}")});
        let entry = json!({"type": "http", "url": route.resource, "headers": headers});
        let page = TokenPage {
            frame,
            name: &terms.name,
            title: route.title(),
            resource: &route.resource,
            tools: &terms.tools,
            ends: Moment::at(grant.expires_at),
            token: &token,
            entry: format!("{:#}", json!({"mcpServers": {"seatgate": entry}})),
        };
        Ok(render(StatusCode::OK, &page))
    }

    /// Renders the form, with what `request` has filled in and the `mistake` in that.
    async fn agent_form(
        &self,
        request: &Incoming,
        visitor: &mut Visitor<'_>,
        mistake: Option<String>,
    ) -> Result<Response<Body>, Problem> {
        let frame = visitor.frame(None);
        let form_key = visitor.form_key();
        let session = visitor
            .session
            .as_ref()
            .ok_or_else(Problem::session_ended)?;
        let Some(route) = self.route_in(request, session).await? else {
            let notice = "Choose one of your servers for the agent.".to_owned();
            return Ok(self.to_account(AccountView::Whole, visitor, Some(notice)));
        };
        let needs_login = has_lapsed(session.stored.began_at);
        let mut tools = None;
        if !needs_login {
            tools = self
                .offered_tools(session, route, request.all("tool"))
                .await;
        }

        let longest = self.server.agent_ttl.unwrap_or_default();
        let chosen = request.get("expires_in").and_then(|it| it.parse().ok());
        let chosen = chosen.unwrap_or(USUAL_LIFETIME).min(longest);
        let shorter = LIFETIMES.into_iter().filter(|seconds| *seconds < longest);
        let mut status = StatusCode::OK;
        if mistake.is_some() {
            status = StatusCode::BAD_REQUEST;
        } else if needs_login && request.method == http::Method::POST {
            status = StatusCode::FORBIDDEN;
        }
        let page = FormPage {
            frame,
            form_key,
            owner: &session.stored.owner,
            form_id: encode(random::<12>()),
            title: route.title(),
            resource: &route.resource,
            needs_login,
            mistake,
            name: request.get("name").unwrap_or_default(),
            tools,
            patterns: request.get("patterns").unwrap_or_default(),
            lifetimes: shorter
                .chain([longest])
                .map(|it| (it, duration(it), it == chosen))
                .collect(),
        };
        Ok(render(status, &page))
    }

    /// Reads what the form asks for, with the lifetime in seconds. The error is for the person.
    fn read_agent_form(&self, request: &Incoming) -> Result<(AgentTerms, u64), String> {
        let name = request.get("name").unwrap_or_default().trim();
        Actor::new(name, None).map_err(|error| format!("Change the name: {error}."))?;
        let mut tools = request.all("tool").to_vec();
        let patterns = request.get("patterns").unwrap_or_default();
        for pattern in patterns.split([' ', ',']) {
            if !pattern.is_empty() && !tools.iter().any(|tool| tool == pattern) {
                tools.push(pattern.to_owned());
            }
        }
        if tools.is_empty() {
            return Err("Choose at least one tool.".to_owned());
        }
        check_tools(&tools).map_err(|why| format!("Change the tools: {why}."))?;
        let longest = self.server.agent_ttl.unwrap_or_default();
        match request.get("expires_in").map(str::parse) {
            Some(Ok(lifetime)) if (1..=longest).contains(&lifetime) => {
                let name = name.to_owned();
                Ok((AgentTerms { name, tools }, lifetime))
            }
            _ => Err(format!(
                "Choose an expiry of at most {}.",
                duration(longest)
            )),
        }
    }

    /// Returns the route that the request names, if it admits the session's person.
    async fn route_in(
        &self,
        request: &Incoming,
        session: &Session,
    ) -> Result<Option<&Route>, Refusal> {
        let url = request.get("resource").unwrap_or_default();
        let routes = self.routes_of(session).await?;
        Ok(routes.into_iter().find(|route| route.is_at(url)))
    }

    /// Returns the grants of the person's agents, oldest first.
    async fn agents_of(&self, session: &Session) -> Result<Vec<Grant>, Refusal> {
        let dependents = self.server.grants.dependents(&session.stored.owner).await?;
        let mut grants = dependents.grants;
        grants.retain(|grant| grant.agent.is_some());
        Ok(grants)
    }

    /// Returns a grant without id, tokens or terms, on the person's token set that has the most of
    /// the route's scopes. Returns `None` if the route admits them with none of their sets.
    async fn draft_for_agent(
        &self,
        session: &Session,
        route: &Route,
    ) -> Result<Option<Grant>, Refusal> {
        let server = &self.server;
        let owner = &session.stored.owner;
        let login = server.grants.login(owner).await?;
        let mut sets = login.map(|it| it.login.sets).unwrap_or_default();
        sets.retain(|set| set.migrated_scopes.is_none() && !server.has_lapsed(set));
        sets.sort_by_key(|set| set.answered_at);
        // The agent is none of the person's clients, so it gets no right that rests on one of those.
        let client = Client {
            id: server.application.credentials.id.clone(),
            ..Client::default()
        };
        let mut offered = [
            route.required.clone(),
            route.optional_beside(&route.required),
        ]
        .concat();
        offered.sort();
        offered.dedup();

        let mut best: Option<Grant> = None;
        for set in &sets {
            let Some(person) = server.person_at(set, &route.resource) else {
                continue;
            };
            let mut grant = Grant {
                version: VERSION,
                provider: server.application.name().to_owned(),
                source: route.source.name().to_owned(),
                client: client.clone(),
                resource: route.resource.clone(),
                created_at: clock::unix(),
                code: Code {
                    is_spent: true,
                    ..Code::default()
                },
                login: Some(LoginLink {
                    owner: owner.clone(),
                    set: set.name.clone(),
                }),
                ..Grant::default()
            };
            grant.adopt(person, set);
            let identity = match route
                .admit(server.principal(&grant, &offered), &mut None)
                .await
            {
                Ok(identity) => identity,
                Err(outage) if outage.status().is_server_error() => return Err(outage),
                Err(_) => continue,
            };
            grant.user = identity.user_id().to_owned();
            grant.scopes = identity.scopes().to_vec();
            if best
                .as_ref()
                .is_none_or(|best| best.scopes.len() <= grant.scopes.len())
            {
                best = Some(grant);
            }
        }
        Ok(best)
    }

    /// Asks the route which tools the person may use. The token for that never leaves the process.
    async fn offered_tools(
        &self,
        session: &Session,
        route: &Route,
        ticked: &[String],
    ) -> Option<Vec<OfferedTool>> {
        let service = route.listing.service.as_ref()?;
        let grant = self.draft_for_agent(session, route).await.ok()??;
        let root = Root::Person {
            source: grant.source,
            person: Box::new(grant.person),
            scopes: grant.scopes,
            client: grant.client.known_id().map(str::to_owned),
            application: self.server.application.credentials.id.clone(),
        };
        let terms = Delegation::unnamed().ttl(Duration::from_secs(30));
        let token = route.gate.issue(root, &terms).await.ok()?;
        let host = route.resource.split('/').nth(2)?;
        let mut offered = Vec::new();
        for tool in service
            .tools(host, route.gate.path(), token.expose())
            .await?
        {
            // The server chose the name, which must not widen the list as a glob.
            if tool.name.contains(['*', '?'])
                || check_tools(std::slice::from_ref(&tool.name)).is_err()
            {
                continue;
            }
            offered.push(OfferedTool {
                is_ticked: ticked.contains(&tool.name),
                description: readable(&tool.description, 160),
                is_read_only: tool.is_read_only,
                name: tool.name,
            });
        }
        Some(offered)
    }
}
