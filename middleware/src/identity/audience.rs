//! Checks that an OAuth token was issued for this resource, and that it holds the required scopes.

use url::Url;

use super::Identity;
use super::principal::Credential;
use crate::base::error::ConfigError;
use crate::base::scopes;
use crate::base::trace::step;
use crate::mcp::refusal::Refusal;

/// The audiences and scopes that one route requires of an OAuth token.
#[derive(Clone, Debug)]
pub(crate) struct AudienceCheck {
    pub audiences: Audiences,
    /// The route's own URL. It is `None` for a layer that is mounted without a gate.
    pub resource: Option<String>,
    pub scopes: Vec<String>,
}

impl AudienceCheck {
    pub const STEP: &str = "audience";

    pub fn new(
        audiences: impl IntoIterator<Item = impl Into<String>>,
    ) -> Result<Self, ConfigError> {
        Ok(Self {
            audiences: Audiences::new(audiences)?,
            resource: None,
            scopes: Vec::new(),
        })
    }

    pub fn required_scopes(self, scopes: Vec<String>) -> Result<Self, ConfigError> {
        scopes::check("required_scopes", &scopes)?;
        Ok(Self { scopes, ..self })
    }

    /// Checks the caller's audience and scopes. Static credentials, such as seat tokens, are
    /// exempt.
    pub fn check(&self, identity: &Identity) -> Result<(), Refusal> {
        if let Some(derived) = identity.principal().derived() {
            self.check_route(&derived.resource)?;
        }
        match identity.principal().credential() {
            Credential::Static => return Ok(()),
            Credential::OAuth(received) => self.audiences.check(received)?,
            Credential::Granted(resource) => self.check_route(resource)?,
            Credential::Unspecified => {}
        }
        if self.scopes.iter().all(|scope| identity.has_scope(scope)) {
            return Ok(());
        }
        tracing::info!(expected = ?self.scopes, received = ?identity.scopes(), fix = "request the expected scopes", "a token lacks a required scope");
        Err(step_up(identity, &self.scopes))
    }

    /// Refuses a token that this gateway issued for another route than this one.
    fn check_route(&self, resource: &str) -> Result<(), Refusal> {
        match &self.resource {
            Some(own) if own == resource => Ok(()),
            Some(own) => {
                let fix = "sign in, or delegate, with this route's URL";
                tracing::debug!(
                    expected = own,
                    received = resource,
                    fix,
                    "a token is for another route"
                );
                Err(Refusal::WrongAudience)
            }
            None => self.audiences.check(&[resource.to_owned()]),
        }
    }
}

/// Returns the refusal that challenges a client to get the `needed` scopes.
///
/// The challenge also names the scopes that the token already holds, because some clients replace
/// their scopes with those of a challenge.
pub(crate) fn step_up(identity: &Identity, needed: &[String]) -> Refusal {
    let missing = needed.iter().filter(|scope| !identity.has_scope(scope));
    let scopes = identity
        .scopes()
        .iter()
        .filter(|scope| identity.principal().was_requested(scope))
        .chain(missing);
    Refusal::InsufficientScope(match &identity.0.route_scopes {
        Some(route) => route.to_request(scopes),
        None => scopes.cloned().collect(),
    })
}

/// One or more accepted audiences.
#[derive(Clone, Debug)]
pub(crate) struct Audiences(Vec<String>);

impl Audiences {
    pub fn new(
        audiences: impl IntoIterator<Item = impl Into<String>>,
    ) -> Result<Self, ConfigError> {
        let audiences: Vec<String> = audiences.into_iter().map(Into::into).collect();
        if audiences.is_empty() || audiences.iter().any(|audience| audience.trim().is_empty()) {
            let message =
                "an audience is needed, or any service's token would pass: give this server's URL";
            return Err(ConfigError::new("audiences", message));
        }
        Ok(Self(audiences))
    }

    /// Returns whether one of `received` is accepted.
    pub fn accepts(&self, received: &[String]) -> bool {
        let any = |same: fn(&str, &str) -> bool| {
            received
                .iter()
                .any(|theirs| self.0.iter().any(|ours| same(ours, theirs)))
        };
        any(|ours, theirs| ours == theirs) || any(same_url)
    }

    /// Refuses a token unless one of its `received` audiences is accepted, and logs the mismatch.
    pub fn check(&self, received: &[String]) -> Result<(), Refusal> {
        if self.accepts(received) {
            tracing::trace!(expected = ?self.0, ?received, "the audience fits");
            return Ok(());
        }
        // A verifier checks audiences too, before the route's own check begins.
        step(AudienceCheck::STEP);
        let fix = "have the provider put an expected value in `aud`, or add a received one to `audiences`";
        tracing::warn!(expected = ?self.0, ?received, fix, "a token has the wrong audience");
        Err(Refusal::WrongAudience)
    }
}

/// Compares two audiences as URLs. Scheme and host ignore case, and an empty path equals `/`. Any
/// other path must match exactly.
fn same_url(ours: &str, theirs: &str) -> bool {
    fn split(text: &str) -> Option<(url::Origin, &str)> {
        let authority = text.find("://")? + 3;
        let path = text[authority..]
            .find(['/', '?', '#'])
            .map_or(text.len(), |at| authority + at);
        let (site, path) = text.split_at(path);
        let is_plain = site
            .bytes()
            .all(|byte| byte.is_ascii_graphic() && !matches!(byte, b'@' | b'\\' | b'%'));
        if !is_plain {
            return None;
        }
        let origin = Url::parse(site).ok()?.origin();
        Some((origin, if path == "/" { "" } else { path }))
    }
    split(ours).is_some_and(|ours| Some(ours) == split(theirs))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_scheme_host_and_the_root_slash_are_compared_loosely() {
        for (ours, theirs, same) in [
            ("https://h", "https://h/", true),
            ("https://h/", "HTTPS://H", true),
            ("https://h/mcp", "https://H:443/mcp", true),
            ("https://h/mcp", "https://h/mcp/", false),
            ("https://h/mcp", "https://h/MCP", false),
            ("https://h/mcp", "https://h/x/../mcp", false),
            ("https://h/mcp", "https://h/mcp#a", false),
            ("https://h/mcp", "https://user@h/mcp", false),
            ("https://h/mcp", "http://h/mcp", false),
            ("https://h/mcp", "https://h", false),
            ("api://mcp", "api://mcp", true),
            ("api://mcp", "api://other", false),
            ("client", "Client", false),
        ] {
            let verdict = Audiences::new([ours]).unwrap().check(&[theirs.to_owned()]);
            assert_eq!(verdict.is_ok(), same, "{ours} against {theirs}");
        }
    }
}
