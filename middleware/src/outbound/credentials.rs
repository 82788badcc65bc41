//! The gateway's own client at a provider.

use http::Method;
use http::header::ACCEPT;
use secrecy::{ExposeSecret, SecretString};
use url::Url;
use url::form_urlencoded::byte_serialize;

use super::client::{Client, Outage, Reply};

pub(crate) struct ClientCredentials {
    pub id: String,
    pub secret: Option<SecretString>,
}

impl ClientCredentials {
    /// Posts `form`, with the secret in a header if `basic`, and otherwise in the form. Never in both.
    pub async fn post(
        &self,
        client: &Client,
        url: &Url,
        basic: bool,
        form: &[(&str, &str)],
    ) -> Result<Reply, Outage> {
        let reply = client.call(Method::POST, url, |mut request| {
            let mut form = form.to_vec();
            match self.secret.as_ref().map(ExposeSecret::expose_secret) {
                Some(secret) if basic => {
                    // RFC 6749 has both form-encoded before they are joined.
                    let encoded = |text: &str| byte_serialize(text.as_bytes()).collect::<String>();
                    request = request.basic_auth(encoded(&self.id), Some(encoded(secret)));
                }
                Some(secret) => form.extend([("client_id", &*self.id), ("client_secret", secret)]),
                None => form.push(("client_id", &self.id)),
            }
            request.header(ACCEPT, "application/json").form(&form)
        });
        reply.await
    }
}
