//! How an OAuth client identifies itself to a provider.

use secrecy::SecretString;

/// The id and secret of a client that is registered at a provider.
#[derive(Clone, Debug)]
pub struct ClientCredentials {
    /// The client id.
    pub id: String,
    /// The client secret. A public client has none.
    pub secret: Option<SecretString>,
}

/// The way in which a client sends its secret to a provider.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum ClientAuth {
    /// In the `Authorization` header, which OAuth calls `client_secret_basic`.
    Basic,
    /// In the request's form, which OAuth calls `client_secret_post`.
    Form,
}
