//! Reads the JSON that OAuth endpoints answer with.
//!
//! Most providers depart from the standard in some member. So only the members that are used are
//! read, and a member of an unexpected type counts as absent.

use std::time::Duration;

use serde_json::Value;

use super::{ErrorResponse, OAuthError};
use crate::base::clock;
use crate::outbound::outage::Outage;
use crate::outbound::reply::Reply;
use crate::outbound::tokens::ProviderTokens;

/// The JSON object of a response that is not an error.
pub(super) struct Success(Value);

impl Success {
    /// Returns the body of `reply`, or the error that it reports.
    pub fn of(reply: &Reply) -> Result<Self, OAuthError> {
        let body = Self(serde_json::from_slice(&reply.body).unwrap_or_default());
        if let Some(code) = body.text("error") {
            let response = ErrorResponse {
                status: reply.status,
                code,
                description: body.text("error_description"),
                claims: body.text("claims"),
            };
            if !response.is_temporary() {
                return Err(OAuthError::Refused(response));
            }
        }
        if !reply.status.is_success() {
            return Err(reply.outage().into());
        }
        if !body.0.is_object() {
            return Err(reply.not_json().into());
        }
        Ok(body)
    }

    /// Returns the member `name` if it is a string that is not empty.
    pub fn text(&self, name: &str) -> Option<String> {
        let text = self.0[name].as_str()?;
        (!text.is_empty()).then(|| text.to_owned())
    }

    /// Returns the string member `name`, or an error that names it.
    pub fn required(&self, name: &str) -> Result<String, Outage> {
        self.text(name).ok_or_else(|| {
            Outage::new(format!("the provider sent no {name}"), "check the provider")
        })
    }

    /// Returns the member `name` as whole seconds. Entra ID sends such numbers as strings.
    pub fn seconds(&self, name: &str) -> Option<Duration> {
        let seconds: f64 = match &self.0[name] {
            Value::String(text) => text.trim().parse().ok()?,
            number => number.as_f64()?,
        };
        Some(Duration::from_secs(seconds as u64))
    }

    /// Returns `expires_in`. Some providers send zero for a token that does not expire.
    pub fn lifetime(&self) -> Option<Duration> {
        self.seconds("expires_in").filter(|time| !time.is_zero())
    }

    /// Reads the response of a token endpoint.
    pub fn tokens(&self) -> Result<ProviderTokens, OAuthError> {
        let lifetime = self.lifetime();
        // GitHub separates scopes with commas.
        let scopes = self.0["scope"]
            .as_str()
            .map(|list| list.split([' ', ',']).map(str::to_owned).collect());
        // The first is Keycloak's name, and the second GitHub's. Keycloak sends zero for an offline
        // token.
        let refresh_lifetime = self
            .seconds("refresh_expires_in")
            .or_else(|| self.seconds("refresh_token_expires_in"))
            .filter(|time| !time.is_zero());
        Ok(ProviderTokens {
            access: self.required("access_token")?,
            refresh: self.text("refresh_token"),
            expires_at: lifetime.map(|time| clock::unix().saturating_add(time.as_secs())),
            scopes,
            id_token: self.text("id_token"),
            lifetime,
            refresh_lifetime,
        })
    }
}
