//! The keys of `[gitlab]` and `[github]`.

use super::common::provider_table;
use super::oidc::ClaimNames;

provider_table! {
    pub struct Forge {
        /// The instance's URL.
        url: Option<String>,
        /// Further prefixes that the instance's tokens have.
        #[serde(default)]
        token_prefixes: Vec<String>,
        /// Reads every caller's groups.
        #[serde(default)]
        read_groups: bool,
        /// What the user id is made from: "username" or "id".
        user_claim: Option<ClaimNames>,
    }
}
