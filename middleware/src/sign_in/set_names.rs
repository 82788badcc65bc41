//! Decides which scopes a visit asks of the provider, and so which token set serves a client.

use super::Server;
use super::login::WIDENED;
use crate::outbound::lookup::Failure;

impl Server {
    /// Returns whether one token set serves all of a person's clients.
    ///
    /// That is so at a provider that may keep one refresh token, where a second set would end the
    /// first. It is never so if a route passes the provider's tokens on, because such a token must
    /// not have the scopes of other clients.
    pub(super) async fn has_one_set(&self) -> Result<bool, Failure> {
        let application = &self.application;
        Ok(!application.passes_tokens_on() && application.ends_earlier_tokens().await?)
    }

    /// Returns the scopes to ask of the provider for a client with `scopes`.
    pub(super) async fn provider_scopes(&self, scopes: &[String]) -> Result<Vec<String>, Failure> {
        let mut wanted = scopes.to_vec();
        if self.has_one_set().await? {
            wanted.extend(self.scopes.all_offered());
        }
        self.scopes_to_ask(wanted).await
    }

    /// Returns the name of the token set that serves a client with `scopes`.
    pub(super) async fn set_name(&self, scopes: &[String]) -> Result<String, Failure> {
        let name = name_of(self.provider_scopes(scopes).await?);
        if self.has_one_set().await? && name != self.exact_set_name(&[]).await? {
            return Ok(format!("{WIDENED}{name}"));
        }
        Ok(name)
    }

    /// Returns the name of a token set that was asked for `scopes`, and for no other client's.
    pub(super) async fn exact_set_name(&self, scopes: &[String]) -> Result<String, Failure> {
        Ok(name_of(self.scopes_to_ask(scopes.to_vec()).await?))
    }

    async fn scopes_to_ask(&self, mut wanted: Vec<String>) -> Result<Vec<String>, Failure> {
        wanted.retain(|scope| !self.scopes.is_granted_by_person(scope));
        self.application.scopes_to_ask(&wanted).await
    }
}

fn name_of(mut scopes: Vec<String>) -> String {
    scopes.sort();
    scopes.join(" ")
}
