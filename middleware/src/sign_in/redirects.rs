//! Where a code may be sent. Anyone can register a client, so an open list would be a phishing service.

use url::Url;

use crate::base::error::ConfigError;
use crate::base::resource::is_loopback;

const LONGEST: usize = 512;
const WELL_KNOWN: [&str; 7] = [
    "cursor://anysphere.cursor-mcp/oauth/callback",
    "https://chatgpt.com/connector_platform_oauth_redirect",
    "https://claude.ai/api/mcp/auth_callback",
    "https://claude.com/api/mcp/auth_callback",
    "https://insiders.vscode.dev/redirect",
    "https://vscode.dev/redirect",
    "https://www.cursor.com/agents/mcp/oauth/callback",
];
/// A connector's id follows.
const CHATGPT: &str = "https://chatgpt.com/connector/oauth/";
/// A browser runs these, or reads them from somewhere else.
const UNSAFE_SCHEMES: [&str; 9] = [
    "about",
    "blob",
    "data",
    "file",
    "ftp",
    "javascript",
    "vbscript",
    "ws",
    "wss",
];

/// A URI that is written as a browser would write it, so that both read it alike.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Redirect(pub Url);

impl Redirect {
    pub fn parse(text: &str) -> Option<Self> {
        let url = Url::parse(text).ok().filter(|_| text.len() <= LONGEST)?;
        // The parser drops a default port, and gives an empty path a slash.
        let written = text.replacen(":80/", "/", usize::from(url.scheme() == "http"));
        let is_plain = [
            url.as_str(),
            url.as_str().strip_suffix('/').unwrap_or_default(),
        ]
        .contains(&written.as_str())
            && text
                .bytes()
                .all(|byte| byte.is_ascii_graphic() && byte != b'\\')
            && url.username().is_empty()
            && url.password().is_none()
            && url.fragment().is_none();
        let is_safe = !UNSAFE_SCHEMES.contains(&url.scheme())
            && (url.scheme() != "http" || is_loopback(&url));
        (is_plain && is_safe).then_some(Self(url))
    }

    pub fn is_loopback(&self) -> bool {
        matches!(self.0.scheme(), "http" | "https") && is_loopback(&self.0)
    }

    /// Exactly, but for a loopback port, which a native client picks anew each time.
    pub fn is(&self, registered: &str) -> bool {
        Self::parse(registered).is_some_and(|Self(mut registered)| {
            if self.is_loopback() {
                let _ = registered.set_port(self.0.port());
            }
            registered == self.0
        })
    }

    /// Where it leads, for a person.
    pub fn host(&self) -> String {
        match (self.0.scheme(), self.0.host_str()) {
            ("http" | "https", Some(host)) => host.to_owned(),
            (scheme, host) => format!("{scheme}://{}", host.unwrap_or_default()),
        }
    }
}

/// Those that a client may name for itself.
pub(super) struct Redirects(Vec<String>);

impl Redirects {
    pub fn new(allowed: Vec<String>) -> Result<Self, ConfigError> {
        check("allow_redirects", &allowed).map(|()| Self(allowed))
    }

    pub fn allow(&self, redirect: &Redirect) -> bool {
        let is_id = |id: &str| {
            !id.is_empty()
                && id
                    .bytes()
                    .all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
        };
        redirect.is_loopback()
            || redirect.0.as_str().strip_prefix(CHATGPT).is_some_and(is_id)
            || WELL_KNOWN
                .into_iter()
                .chain(self.0.iter().map(String::as_str))
                .any(|known| redirect.is(known))
    }
}

pub(super) fn check(setting: &'static str, uris: &[String]) -> Result<(), ConfigError> {
    uris.iter().find(|uri| Redirect::parse(uri).is_none() || uri.contains('*')).map_or(Ok(()), |uri| {
        let fix = "write it whole, as in https://app.example.com/callback, with no wildcard or fragment";
        Err(ConfigError::new(setting, format!("{uri:?} cannot be a redirect URI: {fix}")))
    })
}
