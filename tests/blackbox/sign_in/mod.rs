//! Signing in through the gateway's own authorization server.

pub mod agents;
mod approvals;
mod browsers;
pub mod client_assertions;
mod client_credentials;
mod clients;
pub mod connections;
mod consent;
mod escalation;
mod forges;
mod identity_assertions;
mod login;
mod one_refresh_token;
mod operating;
mod owners;
pub mod provider;
mod renewal;
mod rights;
mod rights_property;
mod tokens;

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering};

use serde_json::json;

use self::provider::{Form, Provider, challenge, form};
use crate::support::*;

pub const PUBLIC: &str = "https://mcp.example.com";
pub const RESOURCE: &str = "https://mcp.example.com/mcp";
const REDIRECT: &str = "http://127.0.0.1:7/callback";
const VERIFIER: &str = "a-verifier-that-has-at-least-forty-three-characters";

/// Numbers authorization requests, so that none repeats another.
static REQUESTS: AtomicUsize = AtomicUsize::new(0);

/// Names and values, where an empty value leaves a parameter out.
type Changes<'a> = &'a [(&'a str, &'a str)];

/// A gateway at `PUBLIC`, and a client that has registered there.
pub struct Site {
    pub gateway: Gateway,
    pub provider: Provider,
    pub upstream: Upstream,
    client: String,
}

#[derive(Clone, Default)]
pub struct Browser(BTreeMap<String, String>);

impl Site {
    /// With more keys for the route, the issuer and `[sign_in]`.
    pub async fn start(route: &str, oidc: &str, sign_in: &str) -> Self {
        Self::start_with(|upstream| upstream.route() + route, oidc, sign_in, "").await
    }

    /// The gateway trusts only the certificates in `roots`.
    pub async fn start_with(
        route: impl FnOnce(&Upstream) -> String,
        oidc: &str,
        sign_in: &str,
        roots: &str,
    ) -> Self {
        Self::start_at(Provider::start().await, route, oidc, sign_in, roots).await
    }

    /// Starts in front of a `provider` that the test has prepared.
    pub async fn start_at(
        provider: Provider,
        route: impl FnOnce(&Upstream) -> String,
        oidc: &str,
        sign_in: &str,
        roots: &str,
    ) -> Self {
        let upstream = Upstream::start().await;
        let folder = Folder::with_config(&format!(
            "public_url = '{PUBLIC}'\nallowed_hosts = ['127.0.0.1']\nadmin_listen = '127.0.0.1:0'\n[audit]\npath = 'audit.log'\n\
             {}\n{}{oidc}\n[sign_in]\nclient_id = 'gateway'\nclient_secret_file = 'client.secret'\n{sign_in}",
            route(&upstream),
            provider.issuer.table(),
        ));
        folder.write("client.secret", "\u{feff}hush\r\n");
        folder.write("roots.pem", roots);
        let gateway = folder
            .start(
                folder
                    .command(&["serve"])
                    .env("SSL_CERT_FILE", folder.path("roots.pem")),
            )
            .await;
        let mut site = Self {
            gateway,
            provider,
            upstream,
            client: String::new(),
        };
        site.client = site
            .register(json!({"client_name": "Notes", "redirect_uris": [REDIRECT]}))
            .await
            .text("client_id");
        site
    }

    /// The access and refresh token of a new grant.
    pub async fn sign_in(&self, changes: Changes<'_>) -> [String; 2] {
        let code = &self.authorize(changes).await.parameters()["code"];
        self.redeem(code, &[]).await.pair()
    }

    /// Replaces `from` with `to` in the configuration, and waits for the reload.
    async fn reconfigure(&self, from: &str, to: &str) {
        let reloads = || self.gateway.events("reloaded the configuration").len();
        let before = reloads();
        let folder = &self.gateway.folder;
        let config = folder.read("seatgate.toml");
        assert!(config.contains(from), "{config}");
        folder.write("seatgate.toml", config.replace(from, to));
        eventually("it has reloaded", async || reloads() > before).await;
    }

    /// Connects a client in `browser`, by way of the provider if need be, and returns its tokens.
    async fn connect(&self, browser: &mut Browser, changes: Changes<'_>) -> [String; 2] {
        let state = format!("request {}", REQUESTS.fetch_add(1, Ordering::Relaxed));
        let changes = [changes, &[("state", &state)]].concat();
        let page = self.consent_page(browser, &changes).await;
        let mut reply = browser.send(self.decision(&page, "allow")).await;
        if !reply.header("location").starts_with(REDIRECT) {
            reply = self.arrive(browser, &self.callback(&reply).await).await;
        }
        self.redeem(&reply.parameters()["code"], &[]).await.pair()
    }

    fn url(&self, url: &str) -> String {
        if url.starts_with('/') {
            self.gateway.url.clone() + url
        } else {
            url.replacen(
                PUBLIC,
                &self.gateway.url,
                usize::from(url.starts_with(PUBLIC)),
            )
        }
    }

    async fn register(&self, metadata: serde_json::Value) -> Reply {
        send(post(&self.url("/oauth/register"), metadata)).await
    }

    async fn consent_page(&self, browser: &mut Browser, changes: Changes<'_>) -> Reply {
        let challenge = challenge(VERIFIER);
        let usual = [
            ("response_type", "code"),
            ("client_id", &self.client),
            ("redirect_uri", REDIRECT),
            ("state", "s 1"),
            ("code_challenge", &challenge),
            ("code_challenge_method", "S256"),
            ("resource", RESOURCE),
        ];
        browser
            .send(
                http()
                    .get(self.url("/oauth/authorize"))
                    .query(&changed(&usual, changes)),
            )
            .await
    }

    fn decision(&self, page: &Reply, decision: &str) -> reqwest::RequestBuilder {
        http()
            .post(self.url("/oauth/authorize"))
            .form(&[("request", page.field("request")), ("decision", decision)])
    }

    /// Where the provider sends back a browser that `reply` has sent there.
    async fn callback(&self, reply: &Reply) -> String {
        self.url(
            send(http().get(self.url(reply.header("location"))))
                .await
                .header("location"),
        )
    }

    async fn allow(&self, browser: &mut Browser, changes: Changes<'_>) -> String {
        let page = self.consent_page(browser, changes).await;
        self.callback(&browser.send(self.decision(&page, "allow")).await)
            .await
    }

    /// The last answer, after all steps in one browser.
    async fn authorize(&self, changes: Changes<'_>) -> Reply {
        let browser = &mut Browser::default();
        let callback = self.allow(browser, changes).await;
        self.arrive(browser, &callback).await
    }

    /// Opens the `callback`, and confirms the account if the page asks for that.
    async fn arrive(&self, browser: &mut Browser, callback: &str) -> Reply {
        let reply = browser.send(http().get(callback)).await;
        if reply.status != 200 {
            return reply;
        }
        browser.send(self.decision(&reply, "allow")).await
    }

    async fn redeem(&self, code: &str, changes: Changes<'_>) -> Reply {
        let usual = [
            ("grant_type", "authorization_code"),
            ("code", code),
            ("code_verifier", VERIFIER),
            ("redirect_uri", REDIRECT),
        ];
        self.post("/oauth/token", &usual, changes).await
    }

    async fn refresh(&self, token: &str, changes: Changes<'_>) -> Reply {
        self.post(
            "/oauth/token",
            &[("grant_type", "refresh_token"), ("refresh_token", token)],
            changes,
        )
        .await
    }

    async fn post(&self, path: &str, usual: Changes<'_>, changes: Changes<'_>) -> Reply {
        let usual = [usual, &[("client_id", &self.client)]].concat();
        send(http().post(self.url(path)).form(&changed(&usual, changes))).await
    }

    /// Why `token` does not reach the upstream.
    async fn refusal(&self, token: &str) -> String {
        let before = self.upstream.count();
        let reply = self.gateway.ping(token).await;
        assert_eq!(
            (reply.status, self.upstream.count()),
            (401, before),
            "{reply:?}"
        );
        reply.verdict().1.to_owned()
    }
}

/// Declares a scope that anyone who is admitted may consent to. It goes last in `[sign_in]`.
pub fn by_person(scope: &str) -> String {
    format!("[[sign_in.scope]]\nname = '{scope}'\ngranted_by = 'person'\n")
}

fn changed<'a>(usual: Changes<'a>, changes: Changes<'a>) -> BTreeMap<&'a str, &'a str> {
    let mut all: BTreeMap<_, _> = usual.iter().chain(changes).copied().collect();
    all.retain(|_, value| !value.is_empty());
    all
}

impl Browser {
    pub async fn send(&mut self, request: reqwest::RequestBuilder) -> Reply {
        let reply = send(request.header("cookie", self.cookies())).await;
        for line in reply.headers.get_all("set-cookie") {
            let (name, value) = line
                .to_str()
                .unwrap()
                .split(';')
                .next()
                .unwrap()
                .split_once('=')
                .unwrap();
            if value.is_empty() {
                self.0.remove(name);
            } else {
                self.0.insert(name.to_owned(), value.to_owned());
            }
        }
        reply
    }

    fn cookies(&self) -> String {
        self.0
            .iter()
            .map(|(name, value)| format!("{name}={value}"))
            .collect::<Vec<_>>()
            .join("; ")
    }
}

impl Reply {
    pub fn text(&self, member: &str) -> String {
        self.json()[member]
            .as_str()
            .unwrap_or_else(|| panic!("no {member}: {self:?}"))
            .to_owned()
    }

    fn pair(&self) -> [String; 2] {
        ["access_token", "refresh_token"].map(|member| self.text(member))
    }

    /// Those of the address that it redirects to.
    pub fn parameters(&self) -> Form {
        form(
            self.header("location")
                .split_once('?')
                .unwrap_or_else(|| panic!("no redirect: {self:?}"))
                .1,
        )
    }

    pub fn field(&self, name: &str) -> &str {
        let start = format!("name=\"{name}\" value=\"");
        self.text
            .split_once(&start)
            .unwrap_or_else(|| panic!("no {name}: {self:?}"))
            .1
            .split('"')
            .next()
            .unwrap()
    }

    /// An error for the person, which leads nowhere.
    fn is_error_page(&self) -> bool {
        self.status >= 400
            && self.header("location").is_empty()
            && self.header("content-type").starts_with("text/html")
    }
}
