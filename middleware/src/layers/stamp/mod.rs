//! The identity as headers, for a service behind a proxy hop.

mod forwarded;
mod scrub;

use std::borrow::Cow;

use http::{HeaderMap, HeaderName, HeaderValue};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

pub use forwarded::{PeerAddress, TrustedProxies};

use self::forwarded::RequestOrigin;
use crate::base::resource::Resource;
use crate::identity::Identity;
use crate::identity::groups::ForwardGroups;
use crate::identity::names::Profile;
use crate::mcp::refusal::Refusal;
use crate::stage::{Call, Check, CheckResult, stage_layer};

const IN_VALUE: &AsciiSet = &CONTROLS.add(b' ').add(b'%');
const IN_LIST: &AsciiSet = &IN_VALUE.add(b',');

/// Removes the client's `Authorization` and every header that could pass for an identity, then writes the
/// caller's as `X-Auth-*` headers. It needs a credential layer outside it.
///
/// It also removes every header that could pass for the client's address, scheme, host or port, and writes
/// the address if the request has a [`PeerAddress`]. In a gate it writes the other three too.
#[derive(Clone, Debug, Default)]
pub struct StampLayer {
    profile: Option<Profile>,
    proxies: TrustedProxies,
    groups: ForwardGroups,
    site: Option<RequestOrigin>,
}

impl StampLayer {
    /// Also writes the headers of a backend's profile. The credential layer must have the same profile, or
    /// ids that it would have refused or mapped get a 500.
    pub fn new(profile: Profile) -> Self {
        Self { profile: Some(profile), ..Self::default() }
    }

    /// Believes what these proxies say of the client's address.
    #[must_use]
    pub fn trusted_proxies(self, proxies: TrustedProxies) -> Self {
        Self { proxies, ..self }
    }

    /// The layer as the gate of `resource` mounts it.
    pub(crate) fn of_gate(
        self,
        resource: &Resource,
        profile: Option<Profile>,
        groups: ForwardGroups,
    ) -> Self {
        Self { profile, groups, site: RequestOrigin::of(resource), ..self }
    }

    fn stamp(&self, identity: &Identity, headers: &mut HeaderMap) -> Result<(), Refusal> {
        if self.profile.is_some_and(|profile| !profile.has_named(identity)) {
            tracing::error!("StampLayer has a profile that the credential layer lacks: give both the same");
            return Err(Refusal::Misconfigured);
        }
        let (groups, partial) = self.groups.of(identity);
        headers.reserve(14);
        let mut put = |name: HeaderName, value: Option<HeaderValue>| {
            if let Some(value) = value {
                headers.insert(name, value);
            }
        };
        macro_rules! name {
            ($name:literal) => {
                const { HeaderName::from_static($name) }
            };
        }
        put(name!("x-auth-user"), value(identity.user_id()));
        put(name!("x-auth-name"), value(identity.display_name()));
        put(name!("x-auth-subject"), value(identity.subject()));
        put(name!("x-auth-issuer"), value(identity.issuer()));
        put(name!("x-auth-source"), value(identity.source()));
        put(name!("x-auth-scopes"), list(identity.scopes()));
        put(name!("x-auth-groups"), list(&groups));
        put(name!("x-auth-groups-partial"), partial.map(HeaderValue::from_static));
        put(name!("x-auth-client"), identity.client().and_then(value));
        put(name!("x-auth-agent"), identity.node_id().and_then(value));
        put(name!("x-auth-plane"), identity.plane().and_then(value));
        put(name!("x-auth-generation"), identity.generation().map(HeaderValue::from));
        put(name!("x-preferred-username"), self.profile.and_then(|_| value(identity.user_id())));
        Ok(())
    }
}

stage_layer!(StampLayer);

impl Check for StampLayer {
    const NAME: &'static str = "stamp";

    fn check(&self, call: &mut Call) -> CheckResult {
        let identity = call.verified_identity()?.clone();
        let forwarded = self.proxies.resolve(&call.request, self.site.as_ref());
        scrub::scrub(call.request.headers_mut());
        self.stamp(&identity, call.request.headers_mut())?;
        forwarded.write(call.request.headers_mut());
        Ok(None)
    }
}

fn value(text: &str) -> Option<HeaderValue> {
    // `fold` has no early exit, so the usual value is cleared in a few vector instructions.
    let is_plain = text.bytes().fold(true, |all, byte| all & byte.is_ascii_graphic() & (byte != b'%'));
    let encoded: Cow<'_, str> =
        if is_plain { text.into() } else { utf8_percent_encode(text, IN_VALUE).into() };
    HeaderValue::from_str(&encoded).ok().filter(|value| !value.is_empty())
}

fn list(items: &[String]) -> Option<HeaderValue> {
    let mut joined = String::with_capacity(items.iter().map(|item| item.len() + 1).sum());
    for item in items.iter().filter(|item| !item.is_empty()) {
        if !joined.is_empty() {
            joined.push(',');
        }
        joined.extend(utf8_percent_encode(item, IN_LIST));
    }
    HeaderValue::try_from(joined).ok().filter(|value| !value.is_empty())
}

/// Whether a backend could take the header `name` for one that a gate writes.
pub fn is_stamp(name: &HeaderName) -> bool {
    let name = name.as_str().replace(|char: char| !char.is_ascii_alphanumeric(), "-");
    ["x-auth-", "x-forwarded-"].iter().any(|family| name.starts_with(family))
        || ["forwarded", "x-preferred-username", "x-real-ip"].contains(&name.as_str())
}
