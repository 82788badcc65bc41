//! A request to an endpoint, read within bounds.

use std::collections::HashMap;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bytes::Bytes;
use http::header::{AUTHORIZATION, ORIGIN};
use http::{HeaderMap, Method, Request};
use http_body_util::{BodyExt, Limited};
use url::form_urlencoded;

use crate::base::body::Body;
use crate::base::scheduler::{SHORT, Scheduler};
use crate::base::share::Holder;
use crate::mcp::refusal::Refusal;
use crate::store::StoreError;

const LARGEST: usize = 16 << 10;
const PATIENCE: Duration = Duration::from_secs(10);

pub(super) struct Incoming {
    pub method: Method,
    pub headers: HeaderMap,
    pub address: Holder,
    pub body: Bytes,
    /// A POST's form, or else the query. `None` for one that is sent twice with different values.
    parameters: HashMap<String, Option<String>>,
}

impl Incoming {
    pub async fn read(
        request: Request<Body>,
        address: Holder,
        scheduler: &Scheduler,
    ) -> Result<Self, Refusal> {
        let (head, body) = request.into_parts();
        let body = tokio::time::timeout(PATIENCE, Limited::new(body, LARGEST).collect()).await;
        let body = body
            .map_err(|_| Refusal::RequestTimeout)?
            .map_err(|_| Refusal::TooLarge(LARGEST))?
            .to_bytes();
        let encoded = if head.method == Method::POST {
            &body[..]
        } else {
            head.uri.query().unwrap_or_default().as_bytes()
        };
        if encoded.len() > LARGEST {
            return Err(Refusal::TooLarge(LARGEST));
        }
        // Behind the calls of those who have signed in.
        scheduler.turn(address, SHORT).await;
        let mut parameters = HashMap::new();
        // RFC 6749 has an empty parameter count as absent.
        for (name, value) in form_urlencoded::parse(encoded)
            .into_owned()
            .filter(|(_, value)| !value.is_empty())
        {
            parameters
                .entry(name)
                .or_insert_with(|| Some(value.clone()))
                .take_if(|earlier| *earlier != value);
        }
        Ok(Self {
            method: head.method,
            headers: head.headers,
            address,
            body,
            parameters,
        })
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.parameters.get(name)?.as_deref()
    }

    pub fn is_repeated(&self, name: &str) -> bool {
        self.parameters.get(name) == Some(&None)
    }

    /// Whether a form can have come from a page at `origin`. A browser always says; other programs have no cookie.
    pub fn is_from(&self, origin: &str) -> bool {
        self.headers
            .get_all(ORIGIN)
            .iter()
            .all(|value| value == origin)
    }

    /// The client's id and secret, from Basic authentication or else the form.
    pub fn client(&self) -> Option<(String, Option<String>)> {
        let basic = self
            .headers
            .get(AUTHORIZATION)
            .and_then(|value| value.to_str().ok()?.split_once(' '));
        let Some((_, encoded)) = basic.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("basic"))
        else {
            return Some((
                self.get("client_id")?.to_owned(),
                self.get("client_secret").map(str::to_owned),
            ));
        };
        let text = String::from_utf8(STANDARD.decode(encoded.trim()).ok()?).ok()?;
        // Many clients do not encode the two, so a `+` stays what it is.
        let decoded = |text: &str| {
            percent_encoding::percent_decode_str(text)
                .decode_utf8_lossy()
                .into_owned()
        };
        let (id, secret) = text
            .rsplit_once(':')
            .filter(|_| text.starts_with("https:"))
            .or(text.split_once(':'))?;
        Some((decoded(id), Some(decoded(secret))))
            .filter(|(id, _)| self.get("client_id").is_none_or(|named| named == id))
    }
}

impl From<StoreError> for Refusal {
    fn from(error: StoreError) -> Self {
        tracing::error!(%error, fix = "check `store` in [sign_in]", "a sign-in request failed");
        Self::StoreUnavailable
    }
}
