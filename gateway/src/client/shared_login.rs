//! Lets the routes of one gateway share a stored login, where they accept the same token.
//!
//! They share the login's file too, so that no refresh token is spent twice.

use secrecy::ExposeSecret;

use super::endpoint::Endpoint;
use super::login::{LoginDir, LoginStore};
use super::renewal::Renewer;
use super::whoami::{self, Whoami};
use crate::error::UsageError;

/// How many other routes' logins are tried.
const MOST_TRIED: usize = 8;

/// Returns the store of `route`'s own login. If it has none and another route's login fits, returns
/// that one's.
///
/// # Errors
///
/// Fails if there is no folder for logins.
pub async fn store_for(dir: &LoginDir, route: &Endpoint) -> Result<LoginStore, UsageError> {
    let other = route_with_usable_login(dir, route).await;
    dir.store(other.as_ref().unwrap_or(route))
}

/// Finds another route whose login `route` accepts. Returns `None` if `route` has a login of its
/// own.
pub async fn route_with_usable_login(dir: &LoginDir, route: &Endpoint) -> Option<Endpoint> {
    let own = dir.store(route).ok()?;
    if own.path().exists() {
        return None;
    }
    for other in own.others_of_same_origin().into_iter().take(MOST_TRIED) {
        let renewer = Renewer::new(dir.store(&other).ok()?);
        let token = renewer.access_token(None).await;
        renewer.settle().await;
        let Ok(token) = token else { continue };
        let token = token.expose_secret();
        // Another server may share the origin. So the token goes to `route` only after its own
        // gateway claims that URL.
        if serves_too(&other, token, route).await
            && matches!(whoami::ask(route, token).await, Whoami::Accepted(_))
        {
            return Some(other);
        }
    }
    None
}

/// Returns whether the gateway of `known`, asked with `token`, lists `route` among its other
/// routes.
async fn serves_too(known: &Endpoint, token: &str, route: &Endpoint) -> bool {
    let Whoami::Accepted(answer) = whoami::ask(known, token).await else {
        return false;
    };
    answer["otherRoutes"]
        .as_array()
        .is_some_and(|routes| routes.contains(&route.resource().into()))
}
