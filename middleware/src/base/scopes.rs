//! A route's OAuth scopes: which imply others, how clients request them, and their syntax.

use std::collections::{BTreeMap, BTreeSet};

use super::error::ConfigError;

/// The scopes that clients request without a prefix at every provider.
const OPENID: [&str; 4] = ["openid", "profile", "email", "offline_access"];

#[derive(Clone, Debug, Default)]
pub(crate) struct RouteScopes {
    /// For each scope, all that it implies, directly or through others.
    implied: BTreeMap<String, BTreeSet<String>>,
    /// What clients are told to request, if that is not what tokens hold.
    advertised: Vec<String>,
    /// The text that a client must put before a scope to request it. At Entra ID, a client requests
    /// `api://app/read` to get a token with `read`.
    prefix: String,
}

impl RouteScopes {
    /// Records that `scope` implies each of `implied`. It fails if one of them is not a valid
    /// scope.
    pub fn add_checked(&mut self, scope: &str, implied: &[String]) -> Result<(), ConfigError> {
        check("implied_scopes", implied)?;
        check("implied_scopes", &[scope.to_owned()])?;
        for narrow in implied {
            self.add(scope.to_owned(), narrow.clone());
        }
        Ok(())
    }

    /// Records that `broad` implies `narrow`, and all that follows from that.
    fn add(&mut self, broad: String, narrow: String) {
        let mut gained = self.implied.get(&narrow).cloned().unwrap_or_default();
        gained.insert(narrow);
        self.implied.entry(broad.clone()).or_default();
        for (scope, implied) in &mut self.implied {
            if *scope == broad || implied.contains(&broad) {
                implied.extend(gained.iter().cloned());
            }
        }
    }

    pub fn implies(&self, held: &str, wanted: &str) -> bool {
        self.implied
            .get(held)
            .is_some_and(|implied| implied.contains(wanted))
    }

    pub fn is_empty(&self) -> bool {
        self.implied.is_empty() && self.advertised.is_empty()
    }

    /// Records the scopes that clients are told to request, and infers the prefix by comparing them
    /// with the `required` scopes that tokens hold.
    pub fn advertise(&mut self, advertised: &[String], required: &[String]) {
        let mut prefixes = advertised
            .iter()
            .flat_map(|full| required.iter().filter_map(|short| full.strip_suffix(short)));
        self.prefix = prefixes
            .find(|prefix| prefix.ends_with('/'))
            .unwrap_or_default()
            .to_owned();
        self.advertised = advertised.to_vec();
    }

    /// Returns the scopes that a client must request for its token to hold `scopes`.
    pub fn to_request<'a>(&self, scopes: impl Iterator<Item = &'a String>) -> Vec<String> {
        let mut request = self.advertised.clone();
        // `.default` stands for every scope that the client was granted, and Entra ID refuses a
        // request that has another scope beside it.
        if request.iter().any(|scope| scope.ends_with("/.default")) {
            return request;
        }
        for scope in scopes {
            let is_whole = scope.contains("://") || OPENID.contains(&scope.as_str());
            let spelled = if is_whole {
                scope.clone()
            } else {
                format!("{}{scope}", self.prefix)
            };
            if !request.contains(&spelled) {
                request.push(spelled);
            }
        }
        request
    }
}

/// Returns whether `text` is a `scope-token` of RFC 6749. Such text is safe inside a challenge's
/// quotes.
pub(crate) fn is_scope(text: &str) -> bool {
    !text.is_empty()
        && text
            .bytes()
            .all(|byte| byte.is_ascii_graphic() && !matches!(byte, b'"' | b'\\'))
}

/// Returns an error about `setting` if one of `scopes` is not a valid scope.
pub(crate) fn check(setting: &'static str, scopes: &[String]) -> Result<(), ConfigError> {
    for scope in scopes {
        if !is_scope(scope) {
            let fix = "give each scope as its own entry, without spaces or quotes";
            let message = format!("{scope:?} is not a scope: {fix}");
            return Err(ConfigError::new(setting, message));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn implication_is_transitive_in_any_order_and_never_upward() {
        for pairs in [
            [("admin", "write"), ("write", "read")],
            [("write", "read"), ("admin", "write")],
        ] {
            let mut table = RouteScopes::default();
            for (broad, narrow) in pairs {
                table.add(broad.into(), narrow.into());
            }
            assert!(table.implies("admin", "read"));
            assert!(!table.implies("read", "write"));
            assert!(!table.implies("write", "admin"));
        }
    }
}
