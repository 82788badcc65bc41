//! Defines [`Visitor`]: the browser behind a request for a page, with its cookies and its session.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Endpoints;
use super::cookies::Jar;
use super::request::Incoming;
use super::session::{Session, SessionKey};
use crate::base::clock;
use crate::mcp::refusal::Refusal;
use crate::pages::frame::{AccountMenu, Frame};
use crate::pages::text::readable;
use crate::sign_in::keys::{digest, encode, random};

/// How long a person has to read a consent page or to log in, in seconds.
pub(super) const LIFETIME: u64 = 15 * 60;
pub(super) const LONGEST_NAME: usize = 80;

/// The start of the names of the cookies that tell one browser from another. Tabs that open at the
/// same moment each set one, so the names differ and none replaces another.
const BROWSER: &str = "browser-";
/// Room for about 16 such cookies.
const BROWSER_BYTES: usize = 1100;
/// How long a browser remembers a sign-out, in seconds.
const SIGNED_OUT_LIFETIME: u64 = 30 * 24 * 60 * 60;
/// The value of the session's cookie after a sign-out.
const SIGNED_OUT: &str = "signed-out";

pub(super) struct Visitor<'a> {
    endpoints: &'a Endpoints,
    pub jar: Jar,
    pub session: Option<Session>,
    /// Whether the browser names a session that an outage keeps the gateway from checking.
    is_unchecked: bool,
}

impl<'a> Visitor<'a> {
    pub fn new(endpoints: &'a Endpoints, request: &Incoming) -> Self {
        let is_https = endpoints.server.url.url().starts_with("https:");
        Self {
            endpoints,
            jar: Jar::read(&request.headers, is_https),
            session: None,
            is_unchecked: false,
        }
    }

    /// Loads the browser's session, if it has one that is in force.
    pub async fn load_session(&mut self) -> Result<(), Refusal> {
        if let Some(key) = self.session_key() {
            let loaded = self.endpoints.session(&key).await;
            self.is_unchecked = loaded.is_err();
            self.session = loaded?;
        }
        Ok(())
    }

    /// Gives the browser `session` in place of the one that it had.
    pub async fn replace_session(&mut self, session: Session) {
        self.end_session().await;
        let value = self.endpoints.seal("session", &session.key);
        let lifetime = session.expires_at.saturating_sub(clock::unix());
        self.jar.set(&self.session_cookie(), &value, Some(lifetime));
        self.session = Some(session);
    }

    /// Ends the browser's session, and has the browser remember that.
    pub async fn sign_out(&mut self) {
        self.end_session().await;
        let name = self.session_cookie();
        self.jar.set(&name, SIGNED_OUT, Some(SIGNED_OUT_LIFETIME));
    }

    /// Returns whether someone signed out in this browser, and nobody has logged in since. The
    /// provider may still have a session for them, which the next person must not slip into.
    pub fn has_signed_out(&self) -> bool {
        let name = self.session_cookie();
        self.jar.all(&name).any(|(_, value)| value == SIGNED_OUT)
    }

    /// Returns the lasting id of the session's person.
    pub fn owner(&self) -> Option<&str> {
        Some(&self.session.as_ref()?.stored.owner)
    }

    /// Returns the id of this browser, and gives it one if it has none. Ids are no secrets.
    pub fn browser(&mut self) -> String {
        if let Some(id) = self.browsers().next() {
            return id;
        }
        let secret = encode(random::<16>());
        let name = format!("{BROWSER}{}", encode(random::<3>()));
        self.jar.set(&name, &secret, None);
        browser_id(&secret)
    }

    /// Deletes the ids that a browser has in excess, after very many tabs opened at once.
    pub fn trim_browsers(&mut self) {
        let first = self.jar.all(BROWSER).next();
        if let Some(first) = first.map(|(name, _)| name.to_owned()) {
            self.jar.trim(BROWSER, BROWSER_BYTES, &first);
        }
    }

    /// Returns whether `id` is one of this browser's.
    pub fn is_browser(&self, id: &str) -> bool {
        self.browsers().any(|own| own == id)
    }

    /// Returns the CSRF token for the forms that post to the account page.
    pub fn form_key(&mut self) -> String {
        let browser = self.browser();
        self.endpoints.server.keys.sign("form", &browser)
    }

    /// Returns whether `key` is a CSRF token that this browser was given.
    pub fn has_form_key(&self, key: &str) -> bool {
        let keys = &self.endpoints.server.keys;
        self.browsers().any(|id| keys.has_signed("form", &id, key))
    }

    /// Returns the header of a page. `resume` is the encrypted request that the page is about.
    pub fn frame(&mut self, resume: Option<String>) -> Frame {
        let mut frame = Frame::new(&self.endpoints.server.url);
        let mut name = self.session.as_ref().map(Session::label);
        if self.is_unchecked {
            name = Some("an account that cannot be checked now".to_owned());
        }
        if let Some(name) = name {
            let key = self.form_key();
            frame.account = Some(AccountMenu { name, key, resume });
        }
        frame
    }

    /// Ends the stored session, before its cookie is replaced. An outage of the store is only
    /// logged, because a person who leaves a shared computer must lose the cookie all the same.
    async fn end_session(&mut self) {
        if let Some(key) = self.session_key()
            && let Err(refusal) = self.endpoints.sign_out(&key).await
        {
            tracing::warn!(%refusal, "a browser's session stays in the store until it expires");
        }
        self.session = None;
        self.is_unchecked = false;
    }

    fn browsers(&self) -> impl Iterator<Item = String> {
        self.jar.all(BROWSER).map(|(_, secret)| browser_id(secret))
    }

    fn session_key(&self) -> Option<SessionKey> {
        let name = self.session_cookie();
        let mut cookies = self.jar.all(&name);
        cookies.find_map(|(_, value)| self.endpoints.open("session", value))
    }

    /// Returns the name of the session's cookie, which differs for each gateway under a host.
    fn session_cookie(&self) -> String {
        format!("session-{}", &digest(self.endpoints.server.url.url())[..8])
    }
}

impl Session {
    /// Returns the account as pages name it, such as `Alice Liddell (alice)`.
    pub(super) fn label(&self) -> String {
        let account = account_name(&self.account);
        let full_name = self.display_name.as_deref().unwrap_or_default();
        match readable(full_name, LONGEST_NAME) {
            Some(name) if !name.eq_ignore_ascii_case(&account) => format!("{name} ({account})"),
            _ => account,
        }
    }
}

impl Endpoints {
    /// Encrypts `value` for a browser to carry. Only this gateway can open it, even if another one
    /// has the same secret.
    pub(super) fn seal(&self, purpose: &str, value: &impl Serialize) -> String {
        let purpose = format!("{purpose} {}", self.server.url.url());
        self.server.keys.seal(&purpose, value)
    }

    /// Decrypts what [`seal`](Self::seal) encrypted.
    pub(super) fn open<T: DeserializeOwned>(&self, purpose: &str, sealed: &str) -> Option<T> {
        let purpose = format!("{purpose} {}", self.server.url.url());
        self.server.keys.open(&purpose, sealed)
    }

    /// Returns the host at which people log in.
    pub(super) fn provider_host(&self) -> &str {
        let url = self.server.application.name();
        let host = url.split('/').nth(2).unwrap_or(url);
        match host {
            "api.github.com" => "github.com",
            host => host,
        }
    }
}

/// Returns a provider's name for an account in a form that a page can show.
pub(super) fn account_name(account: &str) -> String {
    readable(account, LONGEST_NAME).unwrap_or_else(|| "an unnamed account".to_owned())
}

/// Returns whether more than [`LIFETIME`] has passed since `time`.
pub(super) fn has_lapsed(time: u64) -> bool {
    clock::unix() > time + LIFETIME
}

fn browser_id(secret: &str) -> String {
    digest(secret)[..22].to_owned()
}
