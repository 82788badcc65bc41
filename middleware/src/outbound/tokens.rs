//! What a provider's token endpoint answers.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::client::{Outage, Reply};
use super::lookup::Failure;
use crate::base::clock;
use crate::mcp::refusal::Refusal;

/// These are about the person or their grant. Any other is about the gateway's client, or passing.
const REFUSALS: [&str; 8] = [
    "access_denied",
    "bad_refresh_token",
    "bad_verification_code",
    "consent_required",
    "interaction_required",
    "invalid_grant",
    "login_required",
    "unverified_user_email",
];

/// It has no `Debug`, because of the tokens.
#[derive(Clone, Default, Deserialize, Serialize)]
pub(crate) struct ProviderTokens {
    pub access: String,
    pub refresh: Option<String>,
    /// Of the access token, in Unix time.
    pub expires_at: Option<u64>,
    /// What the provider says it granted. Saying nothing means all that was asked for.
    pub scopes: Option<Vec<String>>,
    #[serde(skip)]
    pub id_token: Option<String>,
}

impl ProviderTokens {
    /// Reads only the members that are used, in the forms that providers give them.
    pub fn of(reply: &Reply) -> Result<Self, Failure> {
        let error = reply.member("error");
        if REFUSALS.contains(&error.as_str()) {
            return Err(
                Refusal::InvalidToken("the provider does not accept this sign-in".into()).into(),
            );
        }
        if !error.is_empty() && !reply.status.is_server_error() && reply.status != 429 {
            let code = error_code(reply);
            let fix = match code.as_str() {
                // Keycloak's word for it.
                "not_allowed" => {
                    "give people the role offline_access, or leave that out of `scopes`"
                }
                _ => {
                    "check client_id, client_secret_file, scopes and the application's redirect URI"
                }
            };
            let outage = Outage::new(
                format!("the provider refused the gateway's application: {code}"),
                fix,
            );
            return Err(Outage {
                is_lasting: true,
                ..outage
            }
            .into());
        }
        let body: Value = reply.json()?;
        let text = |name: &str| {
            body[name]
                .as_str()
                .filter(|text| !text.is_empty())
                .map(str::to_owned)
        };
        let lifetime = body["expires_in"]
            .as_u64()
            .or_else(|| text("expires_in")?.parse().ok());
        Ok(Self {
            access: text("access_token")
                .ok_or_else(|| Outage::new("the provider sent no token", "check the provider"))?,
            refresh: text("refresh_token"),
            expires_at: lifetime
                .filter(|seconds| *seconds > 0)
                .map(|seconds| clock::unix().saturating_add(seconds)),
            scopes: body["scope"]
                .as_str()
                .map(|list| list.split([' ', ',']).map(str::to_owned).collect()),
            id_token: text("id_token"),
        })
    }
}

/// The reply's `error`, fit for a log or a caller.
pub(crate) fn error_code(reply: &Reply) -> String {
    reply
        .member("error")
        .chars()
        .filter(|char| char.is_ascii_alphabetic() || *char == '_')
        .take(40)
        .collect()
}
