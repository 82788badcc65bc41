//! One stored login for every route of a gateway that takes its token. They share its file, so that no refresh token is
//! spent twice.

use secrecy::ExposeSecret;
use serde_json::Value;

use super::endpoint::{Endpoint, body_of};
use super::login::{LoginDir, LoginStore};
use super::provider::{LARGEST_ANSWER, TIMEOUT};
use super::renewal::Renewer;
use crate::error::UsageError;

const MOST_TRIED: usize = 8;

/// The route's own, unless it has none and that of another fits.
pub async fn store_for(dir: &LoginDir, route: &Endpoint) -> Result<LoginStore, UsageError> {
    dir.store(lender(dir, route).await.as_ref().unwrap_or(route))
}

/// For a route without a login: the one whose login it takes.
pub async fn lender(dir: &LoginDir, route: &Endpoint) -> Option<Endpoint> {
    let own = dir
        .store(route)
        .ok()
        .filter(|store| !store.path().exists())?;
    for other in own.neighbours().into_iter().take(MOST_TRIED) {
        let renewer = Renewer::new(dir.store(&other).ok()?);
        let token = renewer.access_token(None).await;
        renewer.settle().await;
        let Ok(token) = token else { continue };
        // Another server may share the origin, so the token goes only where its own gateway says that it answers too.
        let vouches = |answer: Value| {
            answer["otherRoutes"]
                .as_array()
                .is_some_and(|all| all.contains(&route.resource().into()))
        };
        if whoami(&other, token.expose_secret())
            .await
            .is_some_and(vouches)
            && whoami(route, token.expose_secret()).await.is_some()
        {
            return Some(other);
        }
    }
    None
}

async fn whoami(route: &Endpoint, token: &str) -> Option<Value> {
    let request = route
        .client()
        .ok()?
        .get(format!("{route}/whoami"))
        .bearer_auth(token)
        .timeout(TIMEOUT);
    let response = request
        .send()
        .await
        .ok()
        .filter(|response| response.status().is_success())?;
    serde_json::from_slice(&body_of(response, LARGEST_ANSWER).await.ok()?).ok()
}
