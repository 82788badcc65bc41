//! The stage that answers `<endpoint>/whoami` with the caller's identity.

use std::sync::Arc;

use http::HeaderValue;
use http::header::CACHE_CONTROL;
use serde_json::{Value, json};

use super::paths::Paths;
use crate::identity::Identity;
use crate::identity::actor::Actor;
use crate::layers::metadata::publish;
use crate::stage::{Call, Check, CheckResult};

pub(super) struct Whoami {
    pub paths: Arc<Paths>,
    pub other_routes: Vec<String>,
    /// The route's URL, if its callers can delegate.
    pub delegated_resource: Option<String>,
}

impl Check for Whoami {
    const NAME: &'static str = "whoami";

    fn check(&self, call: &mut Call) -> CheckResult {
        if !self.paths.is_whoami(call.request.uri().path()) {
            return Ok(None);
        }
        let mut answer = describe(call.identity()?);
        if !self.other_routes.is_empty() {
            answer["otherRoutes"] = json!(self.other_routes);
        }
        if let Some(resource) = &self.delegated_resource {
            answer["delegation"] = json!({"resource": resource, "path": self.paths.endpoint()});
        }
        let mut response = publish(&call.method, || format!("{answer}\n"))?;
        response
            .headers_mut()
            .insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
        Ok(Some(response))
    }
}

fn describe(caller: &Identity) -> Value {
    let named = |text| {
        if caller.is_anonymous() {
            None
        } else {
            Some(text)
        }
    };
    let mut answer = json!({
        "userId": named(caller.user_id()),
        "username": named(caller.display_name()),
        "identity": {"source": caller.source(), "bound": caller.node_id().is_some(), "nodeId": caller.node_id()},
        "subject": named(caller.subject()),
        "issuer": caller.issuer(),
        "scopes": caller.scopes(),
        "groups": caller.groups(),
    });
    let account = caller.provider();
    let details = [
        ("client", json!(caller.client())),
        ("actor", json!(caller.actor().map(Actor::name))),
        ("plane", json!(caller.plane())),
        ("generation", json!(caller.generation())),
        (
            "authProvider",
            json!(account.map(|account| account.provider)),
        ),
        ("authSource", json!(account.map(|_| caller.source()))),
        (
            "providerBaseUrl",
            json!(account.map(|account| &account.base_url)),
        ),
        (
            "providerUserId",
            json!(account.map(|account| &account.user_id)),
        ),
        (
            "providerUsername",
            json!(account.map(|account| &account.username)),
        ),
        (
            "providerDisplayName",
            json!(account.map(|account| &account.display_name)),
        ),
    ];
    for (key, value) in details {
        if !value.is_null() {
            answer[key] = value;
        }
    }
    answer
}
