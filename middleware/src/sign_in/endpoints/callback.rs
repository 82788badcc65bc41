//! Sends a browser to the provider, and serves `/oauth/callback`, where it comes back.
//!
//! Each visit has a small cookie of its own, so that several tabs can log in at once. The client's
//! request travels encrypted in the `state`, so a page can offer the way on after the cookie is
//! gone.

use http::Response;
use serde::{Deserialize, Serialize};
use url::Url;

use super::Endpoints;
use super::account::AccountView;
use super::authorize::Pending;
use super::consent_page::Occasion;
use super::problem::Problem;
use super::request::Incoming;
use super::session::{Arrival, Session, Visit, VisitError};
use super::visitor::{LIFETIME, Visitor, has_lapsed};
use crate::base::body::Body;
use crate::base::clock;
use crate::pages::frame::redirect;
use crate::sign_in::keys::{digest, is_same};

const FLOW: &str = "flow-";
/// The most that the cookies of unfinished visits add to a request. The oldest give way.
const FLOW_BYTES: usize = 4096;
/// The longest `state` that is sent to a provider. A longer request travels in the cookie.
const LONGEST_STATE: usize = 1024;

/// The purpose of a visit to the provider.
pub(super) struct Errand {
    /// The client's request, or `None` for the account page.
    pending: Option<Pending>,
    terms: Terms,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
struct Terms {
    /// Whether the person has allowed the client.
    #[serde(rename = "c")]
    has_consented: bool,
    /// The person whom the consent page named, or whose account is being left for another.
    #[serde(rename = "o")]
    owner: Option<String>,
    #[serde(rename = "a")]
    wants_another_account: bool,
    #[serde(rename = "v")]
    view: AccountView,
    /// The call that waits for approval, if its link led here.
    #[serde(rename = "p", skip_serializing_if = "Option::is_none")]
    approval: Option<String>,
}

/// The content of a visit's cookie. The request is here only if it is too long for the `state`.
#[derive(Deserialize, Serialize)]
struct Flow(Visit, Terms, Option<Pending>);

/// The encrypted part of the `state` that the provider sends back.
#[derive(Deserialize, Serialize)]
struct State {
    browser: String,
    began_at: u64,
    pending: Option<Pending>,
}

impl Errand {
    /// Connects a client that the person has allowed on a page that named `owner`, or nobody.
    pub fn connect(pending: &Pending, owner: Option<String>) -> Self {
        Self {
            pending: Some(pending.clone()),
            terms: Terms {
                has_consented: true,
                owner,
                ..Terms::default()
            },
        }
    }

    /// Opens the account page.
    pub fn open_account(view: AccountView) -> Self {
        Self {
            pending: None,
            terms: Terms {
                view,
                ..Terms::default()
            },
        }
    }

    /// Makes the account page open at the call that `request` links to, if it names one.
    pub fn following_link(mut self, request: &Incoming) -> Self {
        if let Some(id) = request.get("approval")
            && id.len() == 32
            && id.bytes().all(|byte| byte.is_ascii_hexdigit())
        {
            self.terms.approval = Some(id.to_owned());
        }
        self
    }

    /// Logs in to another account than the browser's, and then shows the consent page for
    /// `pending`, or else the account page.
    pub fn switch(pending: Option<Pending>, visitor: &Visitor<'_>) -> Self {
        Self {
            pending,
            terms: Terms {
                owner: visitor.owner().map(str::to_owned),
                wants_another_account: true,
                ..Terms::default()
            },
        }
    }
}

impl Endpoints {
    /// Begins a visit, and redirects the browser to the provider's login.
    pub(super) async fn visit_provider(
        &self,
        request: &Incoming,
        visitor: &mut Visitor<'_>,
        errand: Errand,
    ) -> Result<Response<Body>, Problem> {
        let Errand { pending, terms } = errand;
        let scopes = pending.as_ref().map(|it| it.asked.scopes.as_slice());
        let another_account = terms.wants_another_account || visitor.has_signed_out();
        let begun = self.begin_visit(request.address, scopes, another_account);
        let (visit, url) = begun
            .await
            .map_err(|refusal| Problem::from(refusal).about(pending.as_ref()))?;

        let mut state = State {
            browser: visitor.browser(),
            began_at: clock::unix(),
            pending,
        };
        let mut text = self.state_text(&visit, &state);
        let mut in_cookie = None;
        if text.len() > LONGEST_STATE {
            in_cookie = state.pending.take();
            text = self.state_text(&visit, &state);
        }
        let name = flow_cookie_name(&visit.state, &state);
        let value = self.seal("flow", &Flow(visit, terms, in_cookie));
        visitor.jar.set(&name, &value, Some(LIFETIME));
        visitor.jar.trim(FLOW, FLOW_BYTES, &name);
        Ok(redirect(with_state(url, &text).as_str()))
    }

    /// Finishes the visit that `state` names, and deletes its cookie.
    pub(super) async fn callback(
        &self,
        request: &Incoming,
        visitor: &mut Visitor<'_>,
    ) -> Result<Response<Body>, Problem> {
        let text = request.get("state").unwrap_or_default();
        let (id, sealed) = text.rsplit_once('.').unwrap_or_default();
        let state = self.open::<State>(&format!("state {id}"), sealed);
        let state = state.ok_or_else(Problem::unreadable)?;

        let name = flow_cookie_name(id, &state);
        let flow = visitor
            .jar
            .all(&name)
            .find_map(|(_, value)| self.open::<Flow>("flow", value));
        visitor.jar.remove(&name);
        match flow {
            Some(Flow(visit, terms, in_cookie))
                if is_same(&visit.state, id) && !has_lapsed(state.began_at) =>
            {
                let pending = state.pending.or(in_cookie);
                let errand = Errand { pending, terms };
                self.finish(request, visitor, &visit, errand).await
            }
            _ => self.answer_stale_callback(visitor, state).await,
        }
    }

    /// Says that the provider has named the account that the person wanted to leave.
    pub(super) fn same_account_notice(&self, session: &Session) -> String {
        format!(
            "{provider} signed you in as {} again. To use another account, first sign out at \
             {provider}.",
            session.label(),
            provider = self.provider_host(),
        )
    }

    /// Redeems the provider's code, and gives the browser its new session.
    async fn finish(
        &self,
        request: &Incoming,
        visitor: &mut Visitor<'_>,
        visit: &Visit,
        errand: Errand,
    ) -> Result<Response<Body>, Problem> {
        let pending = errand.pending.as_ref();
        let asked = pending.map(|pending| &pending.asked);
        let Some(code) = request.get("code") else {
            let error = request.get("error").unwrap_or_default();
            if let Some(asked) = asked
                && errand.terms.has_consented
                && error == "access_denied"
            {
                return self.back_to(asked, &[("error", "access_denied")]);
            }
            let description = request.get("error_description").unwrap_or_default();
            return Err(Problem::provider_said(error, description).about(pending));
        };
        let routed = asked.filter(|asked| !asked.resource.is_empty());
        let Arrival {
            session,
            has_just_logged_in,
        } = match self.finish_visit(request, visit, code, routed).await {
            Ok(arrival) => arrival,
            Err(VisitError::Failed(refusal)) => return Err(Problem::from(refusal).about(pending)),
            Err(VisitError::NotAdmitted { account, refusal }) => {
                // Someone else is at this browser now, and must not find the earlier session.
                if !refusal.status().is_server_error() {
                    visitor.sign_out().await;
                }
                return Err(Problem::not_admitted(&account, refusal).about(pending));
            }
        };
        visitor.replace_session(session).await;
        self.go_on(visitor, errand, has_just_logged_in).await
    }

    /// Does what the visit was for. A client is connected only to an account that the person has
    /// seen on the consent page, or has just logged in to.
    ///
    /// `has_just_logged_in` is true only if the provider's `auth_time` falls within this visit. A
    /// provider that still has a session sends the browser back without asking the person anything.
    async fn go_on(
        &self,
        visitor: &mut Visitor<'_>,
        errand: Errand,
        has_just_logged_in: bool,
    ) -> Result<Response<Body>, Problem> {
        let Errand { pending, terms } = errand;
        let is_same_account = visitor.owner() == terms.owner.as_deref();
        let could_not_switch =
            terms.wants_another_account && is_same_account && !has_just_logged_in;
        let Some(pending) = pending else {
            if let Some(id) = &terms.approval {
                let base = self.server.url.url();
                return Ok(redirect(&format!("{base}/oauth/account?approval={id}")));
            }
            let notice = match &visitor.session {
                Some(session) if could_not_switch => Some(self.same_account_notice(session)),
                Some(session) if terms.wants_another_account => {
                    Some(format!("You are now signed in as {}.", session.label()))
                }
                _ => None,
            };
            return Ok(self.to_account(terms.view, visitor, notice));
        };
        if terms.has_consented && (is_same_account || has_just_logged_in) {
            let response = self.connect(visitor, &pending).await?;
            return response.ok_or_else(|| Problem::interrupted().about(&pending));
        }
        let occasion = if could_not_switch {
            Occasion::SameAccount
        } else {
            Occasion::Confirm
        };
        self.show_consent(visitor, pending, occasion).await
    }

    /// Answers a callback whose visit is over or is not this browser's, as after Back or a reload.
    /// The provider's code is not used, since a provider ends a login whose code comes twice.
    async fn answer_stale_callback(
        &self,
        visitor: &mut Visitor<'_>,
        state: State,
    ) -> Result<Response<Body>, Problem> {
        // The request may be a stranger's, so the page does not offer to start it here.
        if !visitor.is_browser(&state.browser) {
            return Err(Problem::other_browser());
        }
        if let Some(pending) = &state.pending {
            self.check_unanswered(pending).await?;
        }
        if has_lapsed(state.began_at) {
            return Err(Problem::expired().about(state.pending.as_ref()));
        }
        match state.pending {
            Some(pending) if visitor.session.is_some() => {
                self.show_consent(visitor, pending, Occasion::Resumed).await
            }
            pending => Err(Problem::interrupted().about(pending.as_ref())),
        }
    }

    fn state_text(&self, visit: &Visit, state: &State) -> String {
        let id = &visit.state;
        format!("{id}.{}", self.seal(&format!("state {id}"), state))
    }
}

/// Returns the name of a visit's cookie. Names sort by age, across all gateways under a host.
fn flow_cookie_name(id: &str, state: &State) -> String {
    format!("{FLOW}{:09x}-{}", state.began_at, &digest(id)[..8])
}

/// Returns `url` with another `state`.
fn with_state(mut url: Url, state: &str) -> Url {
    let pairs: Vec<(String, String)> = url.query_pairs().into_owned().collect();
    url.query_pairs_mut()
        .clear()
        .extend_pairs(pairs.iter().filter(|(name, _)| name != "state"))
        .append_pair("state", state);
    url
}
