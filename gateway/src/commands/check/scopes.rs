//! Finds the scopes that a route asks for, and that people who sign in have no way to get.

use std::collections::BTreeSet;

use crate::config::rule::Effect;
use crate::config::sign_in::SignIn;
use crate::config::{Config, Context, Route};

/// The scopes that the gateway asks of a provider unless `scopes` is set.
const USUAL_OIDC: [&str; 4] = ["openid", "profile", "email", "offline_access"];

/// Returns a warning for each scope of `route` that no setting gives to people who sign in.
///
/// `check` calls no provider, so it cannot see what an issuer offers or gives unasked.
pub fn warnings(config: &Config, cx: &Context, route: &Route) -> Vec<String> {
    let Some(sign_in) = &config.sign_in else {
        return Vec::new();
    };
    let Ok(source) = sign_in.source(config, cx) else {
        return Vec::new();
    };
    if !route.accepts(source) {
        return Vec::new();
    }
    let is_oidc = config.oidc.iter().any(|table| table.name == source);
    let available = available(sign_in, route, is_oidc);
    let unless = if is_oidc {
        ", unless the issuer lists it in scopes_supported or puts it into tokens unasked"
    } else {
        ""
    };
    let mut warnings = Vec::new();
    for scope in needed(route).difference(&available) {
        warnings.push(format!(
            "nobody who signs in can get the scope {scope:?}{unless}; declare it in \
             [[sign_in.scope]], with granted_by = \"person\" if anyone who is admitted may \
             consent to it"
        ));
    }
    warnings
}

/// Returns the route's required scopes, and those of its allow rules.
fn needed(route: &Route) -> BTreeSet<&str> {
    let mut needed: BTreeSet<&str> = route.required_scopes.iter().map(|it| it.trim()).collect();
    for rule in &route.rule {
        if rule.effect == Effect::Allow {
            needed.extend(rule.scopes.iter().flatten().map(|scope| scope.trim()));
        }
    }
    needed
}

/// Returns the scopes that are declared or asked of the provider, and all that those imply.
fn available<'a>(sign_in: &'a SignIn, route: &'a Route, is_oidc: bool) -> BTreeSet<&'a str> {
    let mut pending: Vec<&str> = sign_in.scope.iter().map(|it| it.name.trim()).collect();
    match &sign_in.scopes {
        Some(asked) => {
            for scope in asked {
                pending.push(scope);
                // Entra ID is asked for `<application URI>/<name>`, and its tokens hold the name.
                if scope.contains("://") {
                    pending.extend(scope.rsplit('/').next());
                }
            }
        }
        None if is_oidc => pending.extend(USUAL_OIDC),
        None => {}
    }
    let mut available = BTreeSet::new();
    while let Some(scope) = pending.pop() {
        if available.insert(scope)
            && let Some(implied) = route.implied_scopes.get(scope)
        {
            pending.extend(implied.iter().map(String::as_str));
        }
    }
    available
}
