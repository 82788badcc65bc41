//! The tables of a route that describe its upstream, and which keys go together.

use std::collections::BTreeMap;
use std::num::{NonZeroU16, NonZeroUsize};
use std::path::PathBuf;

use schemars::JsonSchema;
use serde::Deserialize;

use super::{HumanDuration, Route};

/// The MCP transport of an HTTP upstream.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Transport {
    StreamableHttp,
    Sse,
}

/// How a route's stdio server is run.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Process {
    /// Variables to set. `{home}` is the caller's folder.
    pub env: BTreeMap<String, String>,
    /// The gateway's own variables to pass on.
    pub pass_env: Vec<String>,
    /// Variables whose values are read from files.
    pub secret_files: BTreeMap<String, PathBuf>,
    /// Where the program is looked for. Without `home`, it is also the working folder.
    pub dir: Option<PathBuf>,
    /// The folder below which each caller gets a lasting home. By default it is beside the other state.
    pub home: Option<PathBuf>,
    /// Whether the server is confined. By default it is.
    pub sandbox: Option<SandboxMode>,
    /// What the server may read, beside the system's folders and its own program.
    pub read: Vec<PathBuf>,
    /// What the server may write, beside its caller's home and its temporary folder.
    pub write: Vec<PathBuf>,
    /// Where the server may connect to: "https", "none", "any", or a list of hosts.
    pub network: Option<NetworkSetting>,
    /// Further TCP ports that the server may connect to directly.
    pub ports: Vec<NonZeroU16>,
    /// After how long an idle process ends.
    pub idle: Option<HumanDuration>,
    /// How many of the route's processes may run at once.
    pub max: Option<NonZeroUsize>,
    /// How many of the route's processes may be one caller's.
    pub max_per_caller: Option<NonZeroUsize>,
    /// What is added to the gateway's nice value for the server, from 0 to 19. By default it is 10.
    pub nice: Option<u8>,
    /// Whether each caller or each session has a process.
    pub per: Option<Per>,
    /// Whether the server is offered the client's roots.
    pub client_roots: Option<bool>,
}

/// Whether a stdio server is confined.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum SandboxMode {
    /// The route does not start where it cannot be confined.
    Required,
    /// The server can do whatever the gateway's user can.
    Off,
}

/// Where a stdio server may connect to.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(
    untagged,
    expecting = r#"network is "https", "none", "any", or a list of hosts such as ["api.example.com"]"#
)]
pub enum NetworkSetting {
    /// A named set of ports.
    Named(NetworkName),
    /// Only these hosts, through a proxy in the gateway.
    Hosts(Vec<String>),
}

/// A named set of ports that a stdio server may connect to.
#[derive(Clone, Copy, Debug, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum NetworkName {
    /// TCP port 443, and DNS.
    Https,
    /// No network.
    None,
    /// Every TCP and UDP port.
    Any,
}

/// What one process, or one connection to an SSE server, serves.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Per {
    /// All sessions and requests of one caller.
    Caller,
    /// One session.
    Session,
}

/// A header that the upstream always gets.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Header {
    /// The header's name.
    pub name: String,
    /// The header's value.
    pub value: Option<String>,
    /// The file that holds the header's value, if that is a secret.
    pub value_file: Option<PathBuf>,
    /// The variable that stands in for `value_file`.
    pub value_env: Option<String>,
}

/// The token with which the upstream acts as the caller.
#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Token {
    /// Where the token comes from.
    pub kind: TokenKind,
    /// The audience to request the token for.
    pub audience: Option<String>,
    /// The scopes to request for the token.
    #[serde(default)]
    pub scopes: Vec<String>,
    /// With `command`: the environment variable in which the server gets the token.
    pub env: Option<String>,
    /// For a key or OAuth: the header whose whole value is the credential, in place of a bearer token.
    pub header: Option<String>,
    /// For a key or OAuth: what pages call the key or the account.
    pub label: Option<String>,
    /// For a key or OAuth: the page at which people get their key, or learn about the account.
    pub help_url: Option<String>,
    /// For OAuth: the third party's authorization server. By default it is discovered from `upstream`.
    pub issuer: Option<String>,
    /// For OAuth: the authorization endpoint of a third party that publishes no metadata.
    pub authorization_endpoint: Option<String>,
    /// For OAuth: the token endpoint of a third party that publishes no metadata.
    pub token_endpoint: Option<String>,
    /// For OAuth: the gateway's application at the third party. Without one, the gateway registers itself.
    pub client_id: Option<String>,
    /// The file that holds the application's secret.
    pub client_secret_file: Option<PathBuf>,
    /// The variable that stands in for `client_secret_file`.
    pub client_secret_env: Option<String>,
}

/// How the gateway gets a token for the upstream.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum TokenKind {
    Provider,
    Exchange,
    OnBehalfOf,
    Key,
    Oauth,
}

impl Token {
    /// Whether the token is each caller's own credential at a third party.
    pub fn is_connection(&self) -> bool {
        matches!(self.kind, TokenKind::Key | TokenKind::Oauth)
    }

    /// Returns the first key that does not go with `kind` or with the others, and why.
    fn mistake(&self, is_process: bool) -> Option<(&'static str, String)> {
        let is_oauth = self.kind == TokenKind::Oauth;
        let is_connection = self.is_connection();
        let keys = [
            (
                "upstream_token.audience",
                self.audience.is_some(),
                !is_connection,
            ),
            (
                "upstream_token.scopes",
                !self.scopes.is_empty(),
                self.kind != TokenKind::Key,
            ),
            (
                "upstream_token.header",
                self.header.is_some(),
                is_connection,
            ),
            ("upstream_token.label", self.label.is_some(), is_connection),
            (
                "upstream_token.help_url",
                self.help_url.is_some(),
                is_connection,
            ),
            ("upstream_token.issuer", self.issuer.is_some(), is_oauth),
            (
                "upstream_token.authorization_endpoint",
                self.authorization_endpoint.is_some(),
                is_oauth,
            ),
            (
                "upstream_token.token_endpoint",
                self.token_endpoint.is_some(),
                is_oauth,
            ),
            (
                "upstream_token.client_id",
                self.client_id.is_some(),
                is_oauth,
            ),
            (
                "upstream_token.client_secret_file",
                self.client_secret_file.is_some(),
                is_oauth,
            ),
            (
                "upstream_token.client_secret_env",
                self.client_secret_env.is_some(),
                is_oauth,
            ),
        ];
        for (place, is_set, fits) in keys {
            if is_set && !fits {
                let key = place.trim_start_matches("upstream_token.");
                return Some((
                    place,
                    format!("`{key}` does not go with this `kind`: drop it, or change the kind"),
                ));
            }
        }
        if self.header.is_some() && is_process {
            let message =
                "`header` is for a server that speaks HTTP: with `command`, set only `env`";
            return Some(("upstream_token.header", message.to_owned()));
        }
        let has_secret = self.client_secret_file.is_some() || self.client_secret_env.is_some();
        if has_secret && self.client_id.is_none() {
            let message = "the secret belongs to no application: add client_id";
            return Some(("upstream_token.client_id", message.to_owned()));
        }
        None
    }

    /// Whether the token is sent in the `Authorization` header.
    fn is_authorization(&self) -> bool {
        let header = self.header.as_ref();
        header.is_none_or(|name| name.trim().eq_ignore_ascii_case("authorization"))
    }
}

impl Route {
    /// Whether each session or caller has a process or a connection to itself.
    pub fn is_bridged(&self) -> bool {
        self.command.is_some() || self.transport == Some(Transport::Sse)
    }

    /// Returns the first of the route's upstream keys that does not go with the others, and why.
    pub(super) fn upstream_mistake(&self) -> Option<(&'static str, String)> {
        let is_process = self.command.is_some();
        let token = self.upstream_token.as_ref();
        let has_bearer = self.upstream_bearer_file.is_some() || self.upstream_bearer_env.is_some();
        let has_credentials = self.upstream_proxy_credentials_file.is_some()
            || self.upstream_proxy_credentials_env.is_some();
        let for_http = [
            ("upstream", !self.upstream.is_empty()),
            ("transport", self.transport.is_some()),
            ("assertion", self.assertion),
            ("upstream_bearer_file", has_bearer),
            ("upstream_ca_file", self.upstream_ca_file.is_some()),
            ("upstream_cert_file", self.upstream_cert_file.is_some()),
            ("upstream_socket", self.upstream_socket.is_some()),
            ("upstream_proxy", self.upstream_proxy.is_some()),
            ("share_connections", self.share_connections),
            ("upstream_header", !self.upstream_header.is_empty()),
        ];
        if let Some((key, _)) = for_http
            .into_iter()
            .find(|(_, is_set)| is_process && *is_set)
        {
            return Some((
                key,
                format!("`{key}` is for a server that speaks HTTP: drop it, or `command`"),
            ));
        }
        if let Some(mistake) = token.and_then(|token| token.mistake(is_process)) {
            return Some(mistake);
        }
        let process = self.process.clone().unwrap_or_default();
        let opens_the_sandbox = !process.read.is_empty()
            || !process.write.is_empty()
            || !process.ports.is_empty()
            || process.network.is_some();
        let limits_the_network = !matches!(
            process.network,
            None | Some(NetworkSetting::Named(NetworkName::Any))
        );
        let sets_up_a_process = opens_the_sandbox
            || process.sandbox.is_some()
            || !process.secret_files.is_empty()
            || !process.env.is_empty()
            || !process.pass_env.is_empty()
            || process.home.is_some()
            || process.dir.is_some();
        let authorizations = self
            .upstream_header
            .iter()
            .filter(|header| header.name.trim().eq_ignore_ascii_case("authorization"));
        let mistakes = [
            (
                !is_process && self.upstream.is_empty(),
                "path",
                "the route leads nowhere: add `upstream` or `command`",
            ),
            (
                self.command.as_ref().is_some_and(|words| {
                    words
                        .first()
                        .is_none_or(|program| program.trim().is_empty())
                }),
                "command",
                r#"give the program and each argument, as in ["npx", "-y", "some-server"]"#,
            ),
            (
                !is_process
                    && (sets_up_a_process || (self.process.is_some() && !self.is_bridged())),
                "process",
                "there is no process: add `command`, or drop this",
            ),
            (
                process.idle.is_some_and(|idle| idle.0.is_zero()),
                "process.idle",
                "idle would end every server at once: make it longer",
            ),
            (
                process.sandbox == Some(SandboxMode::Off) && limits_the_network,
                "process.network",
                r#"nothing limits the network with sandbox = "off": drop one of the two"#,
            ),
            (
                self.command
                    .iter()
                    .flatten()
                    .any(|word| word.contains("{home}")),
                "command",
                r#"{home} works only in `env`: the home is the working folder, so write ".""#,
            ),
            (
                self.upstream_cert_file.is_some() != self.upstream_key_file.is_some(),
                "upstream_cert_file",
                "give both upstream_cert_file and upstream_key_file",
            ),
            (
                self.upstream_socket.is_some() && self.upstream_proxy.is_some(),
                "upstream_proxy",
                "keep only one of upstream_socket and upstream_proxy",
            ),
            (
                has_credentials && self.upstream_proxy.is_none(),
                "upstream_proxy_credentials_file",
                "there is no proxy: add upstream_proxy",
            ),
            (
                usize::from(has_bearer)
                    + usize::from(token.is_some_and(Token::is_authorization))
                    + authorizations.count()
                    > 1,
                "upstream_token",
                "keep only one of upstream_bearer_file, upstream_token and an Authorization header",
            ),
            (
                token.is_some_and(|token| token.env.is_some() != is_process),
                "upstream_token.env",
                "`env` names the token's variable: set it with `command`, and only then",
            ),
            (
                token.is_some_and(|token| {
                    token.kind == TokenKind::Provider
                        && (token.audience.is_some() || !token.scopes.is_empty())
                }),
                "upstream_token.kind",
                "the provider's token has the `scopes` of [sign_in]: drop audience and scopes here",
            ),
        ];
        mistakes
            .into_iter()
            .find(|(is_made, ..)| *is_made)
            .map(|(_, key, message)| (key, message.to_owned()))
    }
}
