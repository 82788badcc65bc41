//! Serves `/oauth/grants`, the page on which a person sees and disconnects their clients.

use http::Response;
use serde::{Deserialize, Serialize};

use super::Endpoints;
use super::pages::{self, Connected, ConnectedClient, Problem};
use super::request::Incoming;
use crate::base::body::Body;
use crate::identity::principal::stored::Person;
use crate::mcp::refusal::Refusal;
use crate::sign_in::grant::Grant;
use crate::sign_in::keys::{encode, is_same, random};
use crate::sign_in::redirects::Redirect;

const COOKIE: &str = "account";

/// The person who has logged in at the provider in this browser. It is kept in an encrypted cookie.
#[derive(Deserialize, Serialize)]
struct Account {
    owner: String,
    login: String,
    /// The CSRF token, which every form on the page carries.
    form_key: String,
}

impl Endpoints {
    /// Sets the account cookie for `person`, and redirects to their page.
    pub(super) fn open_account(&self, person: &Person) -> Response<Body> {
        let account = Account {
            owner: Grant::owner(person),
            login: person.login.clone(),
            form_key: encode(random::<16>()),
        };
        let mut response = self.to_grants();
        self.set_cookie(&mut response, COOKIE, Some(&account));
        response
    }

    /// Lists the person's connected clients. Without the cookie, it sends the browser to the
    /// provider first.
    pub(super) async fn show_grants(&self, request: &Incoming) -> Result<Response<Body>, Problem> {
        let Some(account) = self.cookie::<Account>(request, COOKIE) else {
            return self.visit_provider(request, None).await;
        };
        let date = |seconds: u64| {
            jiff::Timestamp::from_second(seconds as i64)
                .unwrap_or_default()
                .strftime("%-d %b %Y")
                .to_string()
        };
        let shown = |grant: Grant| ConnectedClient {
            host: Redirect::parse(&grant.redirect)
                .map(|redirect| redirect.host())
                .unwrap_or_default(),
            since: date(grant.created_at),
            until: date(grant.expires_at),
            id: grant.id,
            name: grant.client.name,
            resource: grant.resource,
            scopes: grant.scopes.join(", "),
        };
        let grants = self
            .server
            .grants
            .of(Some(account.owner))
            .await
            .map_err(Refusal::from)?;
        let clients = grants
            .into_iter()
            .rev()
            .filter(|grant| grant.code.is_spent)
            .map(shown)
            .collect();
        Ok(pages::render(&Connected {
            base: self.server.url.url(),
            login: &account.login,
            form_key: &account.form_key,
            clients,
        }))
    }

    /// Ends the grant that the form names, if it belongs to the person in the cookie.
    pub(super) async fn disconnect(&self, request: &Incoming) -> Result<Response<Body>, Problem> {
        let Some(account) = self.cookie::<Account>(request, COOKIE) else {
            return Ok(self.to_grants());
        };
        if !is_same(&account.form_key, request.get("key").unwrap_or_default()) {
            return Err(Problem::other_browser());
        }
        let server = &self.server;
        let loaded = server
            .grants
            .load(request.get("grant").unwrap_or_default())
            .await
            .map_err(Refusal::from)?;
        if let Some(loaded) = loaded
            && Grant::owner(&loaded.grant.person) == account.owner
        {
            server
                .grants
                .end(&loaded.grant, "by-person", server.audit.as_ref())
                .await
                .map_err(Refusal::from)?;
        }
        Ok(self.to_grants())
    }

    fn to_grants(&self) -> Response<Body> {
        pages::redirect(&format!("{}/oauth/grants", self.server.url.url()))
    }
}
