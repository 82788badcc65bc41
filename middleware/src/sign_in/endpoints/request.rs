//! Reads a request to a sign-in endpoint, within limits on size and time.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;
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
use crate::base::share::{Holder, Pool, Share};
use crate::gate::Gate;
use crate::mcp::refusal::Refusal;
use crate::store::StoreError;

const LARGEST: usize = 16 << 10;
const PATIENCE: Duration = Duration::from_secs(10);

/// A request with its body read and its parameters parsed.
pub(super) struct Incoming {
    pub method: Method,
    pub headers: HeaderMap,
    pub address: Holder,
    pub ip: Option<IpAddr>,
    pub body: Bytes,
    /// The form of a POST, or else the query. Each parameter has its different values.
    parameters: HashMap<String, Vec<String>>,
}

impl Incoming {
    /// Counts `request` against its address in `pool`, and reads it. `gate` says which proxies are
    /// trusted.
    pub async fn admit(
        request: Request<Body>,
        gate: &Gate,
        pool: &Arc<Pool>,
    ) -> Result<(Self, Share), Refusal> {
        let ip = gate.auth.proxies.client_address(&request);
        let address = Holder::of_address(ip);
        let share = pool.take_one(address, usize::MAX);
        let share = share.ok_or(Refusal::OverShare("sign-in requests"))?;
        let request = Self::read(request, address, gate.auth.limits.shared_scheduler()).await?;
        Ok((Self { ip, ..request }, share))
    }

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
        // Strangers' requests wait behind the calls of people who have signed in.
        scheduler.turn(address, SHORT).await;
        let mut parameters: HashMap<String, Vec<String>> = HashMap::new();
        // RFC 6749 has an empty parameter count as absent.
        for (name, value) in form_urlencoded::parse(encoded).into_owned() {
            if value.is_empty() {
                continue;
            }
            let values = parameters.entry(name).or_default();
            if !values.contains(&value) {
                values.push(value);
            }
        }
        Ok(Self {
            method: head.method,
            headers: head.headers,
            address,
            ip: None,
            body,
            parameters,
        })
    }

    /// Returns the value of a parameter, unless it was sent with several.
    pub fn get(&self, name: &str) -> Option<&str> {
        match self.all(name) {
            [value] => Some(value),
            _ => None,
        }
    }

    /// Returns the different values with which a parameter was sent.
    pub fn all(&self, name: &str) -> &[String] {
        self.parameters.get(name).map_or(&[], Vec::as_slice)
    }

    pub fn is_repeated(&self, name: &str) -> bool {
        self.all(name).len() > 1
    }

    /// Returns whether a form could have come from a page at `origin`. A request without `Origin`
    /// passes, because browsers always send it and other programs lack the cookie.
    pub fn is_from(&self, origin: &str) -> bool {
        self.headers
            .get_all(ORIGIN)
            .iter()
            .all(|value| value == origin)
    }

    /// Returns the client's id and secret, from Basic authentication or else from the form.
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
        // Many clients do not form-encode the id and secret, so a `+` is not read as a space.
        let decoded = |text: &str| {
            percent_encoding::percent_decode_str(text)
                .decode_utf8_lossy()
                .into_owned()
        };
        // An id that is an unencoded URL has colons of its own.
        let (id, secret) = if text.starts_with("https:") {
            text.rsplit_once(':')?
        } else {
            text.split_once(':')?
        };
        let id = decoded(id);
        if self.get("client_id").is_some_and(|named| named != id) {
            return None;
        }
        Some((id, Some(decoded(secret))))
    }
}

impl From<StoreError> for Refusal {
    fn from(error: StoreError) -> Self {
        tracing::error!(%error, fix = "check `store` in [sign_in]", "a sign-in request failed");
        Self::StoreUnavailable
    }
}
