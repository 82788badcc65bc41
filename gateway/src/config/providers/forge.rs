//! `[gitlab]` and `[github]`.

use super::common::provider_table;
use super::oidc::ClaimNames;

provider_table! {
    pub struct Forge {
        url: Option<String>,
        #[serde(default)]
        token_prefixes: Vec<String>,
        #[serde(default)]
        read_groups: bool,
        user_claim: Option<ClaimNames>,
    }
}
