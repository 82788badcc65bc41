//! A gateway with one credential source and a route to every kind of upstream.

use std::time::Duration;

use rustix::process::Signal;
use serde_json::{Value, json};

use super::backend::Backend;
use super::credential::Credential;
use super::extensions;
use super::refusal::Refusal;
use super::sign_in::{Forge, sign_in};
use super::upstream::Upstream;
use crate::agents::delegate;
use crate::gateway::SEATS;
use crate::providers::stand_in::{Provider, SECRET};
use crate::sign_in::agents::{agent_form, filled, open_account, token_on};
use crate::sign_in::connections::set_key;
use crate::sign_in::provider::Provider as Login;
use crate::support::{Folder, Gateway, eventually, unix_time};

const AUDIENCE: &str = "api://mcp";
const LOCAL_TOKEN: &str = "a-local-bearer-token-of-alices";
/// The group that Alice is in, and Bob is not.
const GROUP: &str = "contractors";

pub struct Stage {
    pub gateway: Gateway,
    pub backend: Backend,
    setup: Setup,
}

/// What the configuration is written from.
struct Setup {
    credential: Credential,
    refusal: Refusal,
    /// The provider of JWTs, and of sign-ins by OIDC.
    login: Login,
    /// GitLab, GitHub and the introspecting issuer.
    api: Provider,
    forge: Forge,
}

impl Stage {
    pub async fn start(credential: Credential, refusal: Refusal) -> Self {
        let api = Provider::start().await;
        let setup = Setup {
            credential,
            refusal,
            login: Login::start().await,
            forge: Forge::start(&api).await,
            api,
        };
        let folder = Folder::new();
        let backend = Backend::start(&folder).await;
        folder.write("client.secret", SECRET);
        folder.write("sign-in.secret", "hush");
        folder.write("local.token", LOCAL_TOKEN);
        folder.configure(&setup.config(&backend, false));
        if matches!(credential, Credential::Seat | Credential::Delegated) {
            folder.mint("alice").await;
            folder.mint("bob").await;
        }
        if credential == Credential::ClientKey {
            // The gateway needs a registry at its start.
            folder.mint("first").await;
        }
        if refusal == Refusal::Disconnection {
            for upstream in Upstream::ALL {
                for user in ["alice", "bob"] {
                    set_key(&folder, &upstream.path(), user, &format!("key-of-{user}")).await;
                }
            }
        }
        Self {
            gateway: folder.serve().await,
            backend,
            setup,
        }
    }

    /// Returns `user`'s token for each of `Upstream::ALL`. With a `lifetime`, they expire after it.
    pub async fn tokens(&self, user: &str, lifetime: Option<Duration>) -> Vec<String> {
        let setup = &self.setup;
        let is_alice = user == "alice";
        let opaque = format!("token-of-{user}");
        let scope = if is_alice { "mcp read-only" } else { "mcp" };
        let mut facts = json!({
            "id": if is_alice { 1 } else { 2 },
            "groups": [if is_alice { GROUP } else { "staff" }],
            "preferred_username": user,
        });
        // GitHub tells a token's scopes and application in headers.
        let mut headers =
            json!({"x-oauth-scopes": if is_alice { "read:org, gist" } else { "read:org" }});
        if setup.credential == Credential::GitHubSignIn {
            headers["x-oauth-client-id"] = "gateway".into();
        }
        facts["headers"] = headers;
        let token = match setup.credential {
            Credential::Seat => {
                let file = format!("tokens/{user}.token");
                self.gateway.folder.read(&file).trim().to_owned()
            }
            Credential::Delegated => return self.delegate_everywhere(user, lifetime).await,
            Credential::ClientKey => {
                let ttl = format!("{}s", lifetime.map_or(3600, |time| time.as_secs()));
                let group = if is_alice { GROUP } else { "staff" };
                self.run(&["seat", "mint", user, "--ttl", &ttl, "--group", group])
                    .await;
                return extensions::by_key(&self.gateway, &setup.login.issuer, user).await;
            }
            Credential::IdentityAssertion => {
                self.set_token_ttl(lifetime).await;
                facts["scope"] = scope.into();
                let issuer = &setup.login.issuer;
                return extensions::by_assertion(&self.gateway, issuer, user, facts).await;
            }
            Credential::Jwt => {
                describe_grant(&mut facts, scope, lifetime);
                setup.login.issuer.token_with(user, AUDIENCE, facts)
            }
            Credential::Introspected => {
                describe_grant(&mut facts, scope, lifetime);
                setup.api.issue(&opaque, user, facts);
                opaque
            }
            Credential::GitLab | Credential::GitHub => {
                setup.api.issue(&opaque, user, facts);
                opaque
            }
            Credential::LocalBearer | Credential::AnonymousBearer => LOCAL_TOKEN.to_owned(),
            Credential::OidcSignIn | Credential::AgentToken => {
                {
                    let mut provider = setup.login.state();
                    provider.user = user.to_owned();
                    facts["aud"] = AUDIENCE.into();
                    provider.access_claims = Some(facts);
                    provider.withheld = vec!["admin", if is_alice { "" } else { "read-only" }];
                }
                if setup.credential == Credential::AgentToken {
                    return self.make_agents_everywhere(lifetime).await;
                }
                return self.sign_in_everywhere(lifetime).await;
            }
            Credential::GitLabSignIn | Credential::GitHubSignIn => {
                setup.api.issue(&opaque, user, facts);
                setup.forge.log_in_with(&opaque);
                return self.sign_in_everywhere(lifetime).await;
            }
        };
        vec![token; Upstream::ALL.len()]
    }

    /// Shuts Alice out, if the refusal is one that does. It need not have taken effect on return.
    pub async fn shut_out(&self) {
        match self.setup.refusal {
            Refusal::DeniedUser
            | Refusal::DeniedGroup
            | Refusal::DeniedScope
            | Refusal::MissingScope
            | Refusal::Guard
            | Refusal::Unapproved
            | Refusal::Expiry => {}
            Refusal::Revocation => self.revoke().await,
            Refusal::Disconnection => self.run(&["connection", "remove", "--user", "alice"]).await,
            Refusal::Block => self.run(&["user", "block", "alice"]).await,
            Refusal::ReloadDeniesTools
            | Refusal::ReloadDeniesUser
            | Refusal::ReloadRequiresScope
            | Refusal::ReloadRemovesRoute => {
                self.reload(&self.setup.config(&self.backend, true)).await;
            }
        }
    }

    async fn revoke(&self) {
        match self.setup.credential {
            Credential::Seat | Credential::Delegated | Credential::ClientKey => {
                self.run(&["seat", "revoke", "alice"]).await
            }
            Credential::Jwt | Credential::IdentityAssertion => {
                unreachable!("its traits say that it cannot be revoked")
            }
            Credential::Introspected | Credential::GitLab | Credential::GitHub => {
                self.setup.api.revoke("token-of-alice");
            }
            Credential::LocalBearer | Credential::AnonymousBearer => {
                let folder = &self.gateway.folder;
                folder.write("local.token", "another-local-bearer-token");
                self.gateway.signal(Signal::HUP);
            }
            Credential::OidcSignIn
            | Credential::GitLabSignIn
            | Credential::GitHubSignIn
            | Credential::AgentToken => {
                self.run(&["grant", "revoke", "--user", "alice"]).await;
            }
        }
    }

    async fn set_token_ttl(&self, lifetime: Option<Duration>) {
        if let Some(lifetime) = lifetime {
            // The configuration ends in `[sign_in]`.
            let config = self.setup.config(&self.backend, false);
            self.reload(&format!("{config}token_ttl = '{}s'", lifetime.as_secs()))
                .await;
        }
    }

    /// Signs in once for each route. The client asks for `admin`, which no provider here gives.
    async fn sign_in_everywhere(&self, lifetime: Option<Duration>) -> Vec<String> {
        self.set_token_ttl(lifetime).await;
        let mut tokens = Vec::new();
        for upstream in Upstream::ALL {
            tokens.push(sign_in(&self.gateway, &upstream.path(), "admin").await);
        }
        tokens
    }

    /// Makes a grandchild of `user`'s seat for each route. The `lifetime` is that of its parent.
    async fn delegate_everywhere(&self, user: &str, lifetime: Option<Duration>) -> Vec<String> {
        let gateway = &self.gateway;
        let seat = gateway.folder.read(&format!("tokens/{user}.token"));
        let seconds = lifetime.map_or(3600, |time| time.as_secs()).to_string();
        let mut tokens = Vec::new();
        for upstream in Upstream::ALL {
            let resource = format!("{}{}", gateway.url, upstream.path());
            let form = [
                ("resource", &*resource),
                ("tool", "*"),
                ("expires_in", &*seconds),
            ];
            let parent = delegate(gateway, seat.trim(), &form).await;
            tokens.push(delegate(gateway, &parent, &form[..1]).await);
        }
        tokens
    }

    /// Logs in on the account page, and makes an agent's token for each route.
    async fn make_agents_everywhere(&self, lifetime: Option<Duration>) -> Vec<String> {
        let gateway = &self.gateway;
        let mut browser = open_account(gateway, &gateway.url).await;
        let seconds = lifetime.map_or(3600, |time| time.as_secs()).to_string();
        let mut tokens = Vec::new();
        for upstream in Upstream::ALL {
            let resource = format!("{}{}", gateway.url, upstream.path());
            let form = agent_form(gateway, &mut browser, &resource).await;
            let fields = [
                ("name", "nightly"),
                ("patterns", "*"),
                ("expires_in", &*seconds),
            ];
            tokens.push(token_on(
                &browser.send(filled(gateway, &form, &fields)).await,
            ));
        }
        tokens
    }

    async fn reload(&self, config: &str) {
        let reloads = || self.gateway.events("reloaded").len();
        let before = reloads();
        self.gateway.folder.configure(config);
        self.gateway.signal(Signal::HUP);
        eventually("it has reloaded", async || reloads() > before).await;
    }

    async fn run(&self, command: &[&str]) {
        let output = self.gateway.folder.run(command).await;
        assert_eq!(output.status, Some(0), "{command:?}: {output:?}");
    }
}

fn describe_grant(facts: &mut Value, scope: &str, lifetime: Option<Duration>) {
    facts["scope"] = scope.into();
    facts["exp"] = (unix_time() + lifetime.map_or(3600, |time| time.as_secs())).into();
}

impl Setup {
    /// Returns the configuration before the reload that shuts Alice out, or after it.
    fn config(&self, backend: &Backend, is_reloaded: bool) -> String {
        let reload = is_reloaded.then_some(self.refusal);
        let mut config = String::new();
        if reload == Some(Refusal::ReloadDeniesUser) {
            config += "deny_users = ['alice']\n";
        }
        config += "[limits]\nexpiry_grace = '1s'\n";
        for &upstream in Upstream::ALL {
            let mut path = upstream.path();
            if reload == Some(Refusal::ReloadRemovesRoute) {
                path += "-moved";
            }
            config += &format!("[[route]]\npath = '{path}'\naudiences = ['{AUDIENCE}']\n");
            if reload == Some(Refusal::ReloadRequiresScope) {
                config += "required_scopes = ['admin']\n";
            }
            config += &format!("{}\n", backend.route_keys(upstream));
            if self.refusal == Refusal::Disconnection {
                let env = if upstream.reached_by() == "Program" {
                    ", env = 'KEY'"
                } else {
                    ""
                };
                config += &format!("upstream_token = {{ kind = 'key'{env} }}\n");
            }
            config += &format!("rule = [{}]\n", self.rules(is_reloaded));
        }
        config + &self.source()
    }

    /// Returns the rules of each route. Those that refuse one call refuse the tool `after`.
    fn rules(&self, is_reloaded: bool) -> String {
        let allow_all_but =
            |keys: &str| format!("{{ effect = 'allow' }}, {{ effect = 'deny', {keys} }}");
        match self.refusal {
            Refusal::DeniedUser => allow_all_but("tools = ['after'], users = ['alice']"),
            Refusal::DeniedGroup => {
                allow_all_but(&format!("tools = ['after'], groups = ['{GROUP}']"))
            }
            // Alice has `gist` at GitHub, and `read-only` elsewhere.
            Refusal::DeniedScope => "{ effect = 'allow' }, \
                 { effect = 'deny', tools = ['after'], scopes = ['read-only'] }, \
                 { effect = 'deny', tools = ['after'], scopes = ['gist'] }"
                .to_owned(),
            Refusal::MissingScope => "{ effect = 'allow', tools = ['quick', 'slow'] }, \
                 { effect = 'allow', users = ['bob'] }, \
                 { effect = 'allow', tools = ['after'], scopes = ['admin'] }"
                .to_owned(),
            Refusal::Unapproved => "{ effect = 'allow' }, \
                 { effect = 'approve', tools = ['after'], users = ['alice'], approvers.users = ['lea'] }"
                .to_owned(),
            Refusal::ReloadDeniesTools if is_reloaded => {
                allow_all_but("tools = ['*'], users = ['alice']")
            }
            _ => String::new(),
        }
    }

    fn source(&self) -> String {
        let forge = &self.forge.served.url;
        let admission = "allow_anyone = true\nread_groups = true\ncache_ttl = '1s'";
        let gitlab = format!("[gitlab]\nurl = '{forge}/gitlab'\n{admission}\n");
        let github = format!("[github]\nurl = '{forge}/api/v3'\n{admission}\n");
        let oidc = self.login.issuer.table();
        let local = "[local_bearer]\ntoken_file = 'local.token'\n";
        let sign_in = "[sign_in]\nclient_id = 'gateway'\nclient_secret_file = 'sign-in.secret'\n";
        match self.credential {
            Credential::Seat => SEATS.to_owned(),
            Credential::Delegated => format!("[agents]\n{SEATS}"),
            Credential::AgentToken => {
                format!(
                    "[agents]\n{oidc}{sign_in}scopes = ['openid', 'offline_access', 'read-only']\n"
                )
            }
            Credential::ClientKey => {
                let keys = format!("jwks_url = '{}/jwks'", self.login.issuer.url());
                let clients = format!("[{{ id = 'alice', {keys} }}, {{ id = 'bob', {keys} }}]");
                format!("{SEATS}{oidc}user_prefix = 'person:'\n{sign_in}client = {clients}\n")
            }
            Credential::IdentityAssertion => {
                let clients = "[{ id = 'editor', secret_file = 'sign-in.secret' }]";
                format!("{oidc}identity_assertions = true\n{sign_in}client = {clients}\n")
            }
            Credential::Jwt => oidc,
            Credential::Introspected => self.api.oidc("neo") + "cache_ttl = '1s'\n",
            Credential::GitLab => gitlab,
            Credential::GitHub => github,
            Credential::LocalBearer => format!("{local}user = 'alice'\n"),
            Credential::AnonymousBearer => local.to_owned(),
            Credential::OidcSignIn => {
                format!("{oidc}{sign_in}scopes = ['openid', 'offline_access', 'read-only']\n")
            }
            Credential::GitLabSignIn => gitlab + sign_in,
            Credential::GitHubSignIn => github + sign_in,
        }
    }
}
