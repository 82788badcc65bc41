//! Decides which redirect URIs may receive an authorization code. Anyone can register a client, so
//! allowing any URI would help phishing.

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
/// The start of ChatGPT's callbacks, which end in a connector's id.
const CHATGPT: &str = "https://chatgpt.com/connector/oauth/";
/// Schemes that a browser executes, or that load something other than a web page.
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

/// A redirect URI in normal form, so that the gateway and a browser read it alike.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Redirect(pub Url);

impl Redirect {
    /// Parses `text`. Returns `None` if it is too long, is not in normal form, has credentials or
    /// a fragment, has an unsafe scheme, or is plain http off loopback.
    pub fn parse(text: &str) -> Option<Self> {
        if text.len() > LONGEST
            || !text
                .bytes()
                .all(|byte| byte.is_ascii_graphic() && byte != b'\\')
        {
            return None;
        }
        let url = Url::parse(text).ok()?;
        let is_http = url.scheme() == "http";
        // The parser drops a default port, and gives an empty path a slash.
        let written = if is_http {
            text.replacen(":80/", "/", 1)
        } else {
            text.to_owned()
        };
        if url.as_str() != written && url.as_str().strip_suffix('/') != Some(&written) {
            return None;
        }
        if !url.username().is_empty() || url.password().is_some() || url.fragment().is_some() {
            return None;
        }
        if UNSAFE_SCHEMES.contains(&url.scheme()) || (is_http && !is_loopback(&url)) {
            return None;
        }
        Some(Self(url))
    }

    pub fn is_loopback(&self) -> bool {
        matches!(self.0.scheme(), "http" | "https") && is_loopback(&self.0)
    }

    /// Returns whether this URI equals `registered`. A loopback port is ignored, because a native
    /// client picks a new one each time.
    pub fn is(&self, registered: &str) -> bool {
        Self::parse(registered).is_some_and(|Self(mut registered)| {
            if self.is_loopback() {
                let _ = registered.set_port(self.0.port());
            }
            registered == self.0
        })
    }

    /// Returns where the URI leads, to show to a person.
    pub fn host(&self) -> String {
        match (self.0.scheme(), self.0.host_str()) {
            ("http" | "https", Some(host)) => host.to_owned(),
            (scheme, host) => format!("{scheme}://{}", host.unwrap_or_default()),
        }
    }
}

/// The redirect URIs that any client may use: loopback, the well-known clients' and
/// `allow_redirects`.
pub(super) struct Redirects {
    exact: Vec<String>,
    /// The entries that ended in `*`, without it.
    prefixes: Vec<String>,
}

impl Redirects {
    pub fn new(allowed: Vec<String>) -> Result<Self, ConfigError> {
        let mut exact = Vec::new();
        let mut prefixes = Vec::new();
        for uri in allowed {
            match uri.strip_suffix('*') {
                Some(prefix) if is_prefix(prefix) => prefixes.push(prefix.to_owned()),
                _ if uri.contains('*') => {
                    let fix =
                        "a wildcard can only end a path, as in https://app.example.com/callback/*";
                    let message = format!("{uri:?} cannot be a redirect URI: {fix}");
                    return Err(ConfigError::new("allow_redirects", message));
                }
                _ => exact.push(uri),
            }
        }
        check("allow_redirects", &exact)?;
        Ok(Self { exact, prefixes })
    }

    pub fn allow(&self, redirect: &Redirect) -> bool {
        let is_id = |id: &str| {
            !id.is_empty()
                && id
                    .bytes()
                    .all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
        };
        let begins_with = |prefix: &String| {
            let rest = redirect.0.as_str().strip_prefix(prefix.as_str());
            rest.is_some_and(stays_below)
        };
        redirect.is_loopback()
            || self.prefixes.iter().any(begins_with)
            || redirect.0.as_str().strip_prefix(CHATGPT).is_some_and(is_id)
            || WELL_KNOWN
                .into_iter()
                .chain(self.exact.iter().map(String::as_str))
                .any(|known| redirect.is(known))
    }
}

/// Returns whether `text` may stand before a final `*`. It needs a path, because a whole host is
/// likely to have some page that redirects anywhere.
fn is_prefix(text: &str) -> bool {
    !text.contains(['*', '?'])
        && Redirect::parse(text).is_some_and(|Redirect(url)| url.path().len() > 1)
}

/// Returns whether the `rest` of a URI after an allowed prefix is plain path segments. Servers
/// differ on `%2f`, `;` and `..`, which could lead out of the prefix.
fn stays_below(rest: &str) -> bool {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-._~/".contains(&byte);
    rest.bytes().all(is_plain) && !rest.contains("..")
}

/// Fails if one of the configured `uris` cannot be a redirect URI.
pub(super) fn check(setting: &'static str, uris: &[String]) -> Result<(), ConfigError> {
    for uri in uris {
        if Redirect::parse(uri).is_none() || uri.contains('*') {
            let fix = "write it whole, as in https://app.example.com/callback, with no wildcard or fragment";
            return Err(ConfigError::new(
                setting,
                format!("{uri:?} cannot be a redirect URI: {fix}"),
            ));
        }
    }
    Ok(())
}
