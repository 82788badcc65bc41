//! Moves a grant of format 1, which holds the provider's tokens itself, onto its person's login.
//!
//! A grant is migrated when its tokens are first needed. They become a token set of their own, so
//! the provider judges each such grant by its own tokens once more. After that the grant uses the
//! shared set. Nothing is revoked at the provider.

use super::Server;
use super::grant::{LoginLink, VERSION};
use super::grants::Loaded;
use super::login::TokenSet;
use super::recheck::{BUSY, PATIENCE};
use crate::base::clock;
use crate::identity::principal::stored::ProviderAnswer;
use crate::mcp::refusal::Refusal;
use crate::store::retry::Retry;

impl Server {
    /// Loads the grant `id` with the link to its login, and migrates it first if it has none.
    /// Returns `None` if the grant has ended.
    pub(super) async fn linked(&self, id: &str) -> Result<Option<(Loaded, LoginLink)>, Refusal> {
        let retry = Retry::within(PATIENCE);
        loop {
            let Some(loaded) = self.grants.load(id).await? else {
                return Ok(None);
            };
            if loaded.grant.provider != self.application.name() {
                return Ok(None);
            }
            if let Some(link) = loaded.grant.login.clone() {
                return Ok(Some((loaded, link)));
            }
            // A replica of the earlier release may be spending the grant's refresh token.
            if loaded.grant.checking_until > clock::unix() || !self.migrate(loaded).await? {
                retry.pause().await.map_err(|_| BUSY)?;
            }
        }
    }

    /// Moves the grant's tokens to the login in one write. Returns false after a conflict.
    async fn migrate(&self, mut loaded: Loaded) -> Result<bool, Refusal> {
        let grant = &mut loaded.grant;
        self.upgrade(grant).await;
        let link = LoginLink {
            owner: grant.owner(),
            // No scope has a quotation mark, so this is no shared set's name.
            set: format!("\"{}\"", grant.id),
        };
        let mut stored = self
            .grants
            .login_or_new(&link.owner, &grant.provider)
            .await?;
        // Without tokens the link leads nowhere, and the grant ends at its refresh.
        if let Some(tokens) = self.keys.open(&grant.seal_purpose(), &grant.tokens) {
            let answer = ProviderAnswer::of(grant.person.clone());
            let mut set = TokenSet::new(link.set.clone(), &self.keys, &tokens, answer);
            set.answered_at = 0;
            set.migrated_scopes = Some(grant.scopes.clone());
            stored.login.put(set);
        }
        stored.login.review_at = stored.login.review_at.min(grant.expires_at);
        grant.version = VERSION;
        grant.login = Some(link);
        grant.tokens.clear();
        grant.checking_until = 0;
        let swaps = vec![loaded.swap(), stored.swap()];
        Ok(self.grants.records().write_all_quietly(swaps).await?)
    }
}
