//! The layer that writes the caller's identity into request headers, for a service behind a proxy
//! hop. Those headers are called the stamp.

mod forwarded;
mod scrub;
mod writer;

use http::HeaderName;

pub use forwarded::{PeerAddress, TrustedProxies};

use self::forwarded::RequestOrigin;
use self::writer::Writer;
use crate::base::error::ConfigError;
use crate::base::resource::Resource;
use crate::identity::Identity;
use crate::identity::groups::ForwardGroups;
use crate::identity::names::Profile;
use crate::mcp::refusal::Refusal;
use crate::stage::{Call, Check, CheckResult, stage_layer};

const USER: HeaderName = HeaderName::from_static("x-auth-user");
const NAME: HeaderName = HeaderName::from_static("x-auth-name");
const SUBJECT: HeaderName = HeaderName::from_static("x-auth-subject");
const ISSUER: HeaderName = HeaderName::from_static("x-auth-issuer");
const SOURCE: HeaderName = HeaderName::from_static("x-auth-source");
const SCOPES: HeaderName = HeaderName::from_static("x-auth-scopes");
const GROUPS: HeaderName = HeaderName::from_static("x-auth-groups");
const GROUPS_PARTIAL: HeaderName = HeaderName::from_static("x-auth-groups-partial");
const CLIENT: HeaderName = HeaderName::from_static("x-auth-client");
const ACTOR: HeaderName = HeaderName::from_static("x-auth-actor");
const AGENT: HeaderName = HeaderName::from_static("x-auth-agent");
const PLANE: HeaderName = HeaderName::from_static("x-auth-plane");
const GENERATION: HeaderName = HeaderName::from_static("x-auth-generation");
const PREFERRED_USERNAME: HeaderName = HeaderName::from_static("x-preferred-username");

/// Removes the client's `Authorization` and every header that could pass for an identity, then
/// writes the caller's as `X-Auth-*` headers. It needs a credential layer outside it.
///
/// It also removes every header that could pass for the client's address, scheme, host or port, and
/// writes the address if the request has a [`PeerAddress`]. With a
/// [`public_url`](Self::public_url), and in a gate, it writes the other three too.
#[derive(Clone, Debug, Default)]
pub struct StampLayer {
    profile: Option<Profile>,
    proxies: TrustedProxies,
    groups: ForwardGroups,
    site: Option<RequestOrigin>,
}

impl StampLayer {
    /// Creates a layer that also writes the headers which the backend of `profile` reads.
    ///
    /// The credential layer must have the same profile. Otherwise a caller whose id that profile
    /// would have refused or changed gets a 500.
    pub fn new(profile: Profile) -> Self {
        Self {
            profile: Some(profile),
            ..Self::default()
        }
    }

    /// Takes the client's address from the headers of these proxies.
    #[must_use]
    pub fn trusted_proxies(self, proxies: TrustedProxies) -> Self {
        Self { proxies, ..self }
    }

    /// Also writes the scheme, host and port that the client called. They are those of `url`,
    /// unless a trusted proxy reports others.
    ///
    /// # Errors
    ///
    /// Fails unless `url` is an `http` or `https` URL without credentials, query or fragment.
    pub fn public_url(mut self, url: &str) -> Result<Self, ConfigError> {
        self.site = RequestOrigin::of(&Resource::parse(url)?);
        Ok(self)
    }

    /// Writes only the groups that match `globs`, however many those are. By default the layer
    /// writes as many groups as fit in 4 KiB.
    #[must_use]
    pub fn forward_groups(mut self, globs: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        self.groups = ForwardGroups::matching(globs);
        self
    }

    /// Returns the layer with the settings of the gate for `resource`.
    pub(crate) fn of_gate(
        self,
        resource: &Resource,
        profile: Option<Profile>,
        groups: ForwardGroups,
    ) -> Self {
        Self {
            profile,
            groups,
            site: RequestOrigin::of(resource),
            ..self
        }
    }

    fn stamp(&self, identity: &Identity, stamp: &mut Writer<'_>) -> Result<(), Refusal> {
        if self
            .profile
            .is_some_and(|profile| !profile.has_named(identity))
        {
            tracing::error!(
                "StampLayer has a profile that the credential layer lacks: give both the same"
            );
            return Err(Refusal::Misconfigured);
        }
        let (groups, partial) = self.groups.of(identity);
        stamp.put(USER, identity.user_id());
        stamp.put(NAME, identity.display_name());
        stamp.put(SUBJECT, identity.subject());
        stamp.put(ISSUER, identity.issuer());
        stamp.put(SOURCE, identity.source());
        stamp.put_list(SCOPES, identity.scopes());
        stamp.put_list(GROUPS, &groups);
        stamp.put(GROUPS_PARTIAL, partial.unwrap_or_default());
        stamp.put(CLIENT, identity.client().unwrap_or_default());
        if let Some(actor) = identity.actor() {
            stamp.put(ACTOR, actor.name());
        }
        stamp.put(AGENT, identity.node_id().unwrap_or_default());
        stamp.put(PLANE, identity.plane().unwrap_or_default());
        if let Some(generation) = identity.generation() {
            stamp.put(GENERATION, &generation.to_string());
        }
        if self.profile.is_some() {
            stamp.put(PREFERRED_USERNAME, identity.user_id());
        }
        Ok(())
    }
}

stage_layer!(StampLayer, Stamp);

impl Check for StampLayer {
    const NAME: &'static str = "stamp";

    fn check(&self, call: &mut Call) -> CheckResult {
        let identity = call.verified_identity()?.clone();
        let forwarded = self.proxies.resolve(
            call.request.headers(),
            forwarded::peer_of_call(call),
            self.site.as_ref(),
        );
        scrub::scrub(call.request.headers_mut());
        let mut stamp = Writer::new(call.request.headers_mut());
        self.stamp(&identity, &mut stamp)?;
        forwarded.write(&mut stamp, call.connection.as_deref());
        Ok(None)
    }
}

/// Returns whether a backend could take the header `name` for one that a gate writes.
pub fn is_stamp(name: &HeaderName) -> bool {
    let name = name
        .as_str()
        .replace(|char: char| !char.is_ascii_alphanumeric(), "-");
    ["x-auth-", "x-forwarded-"]
        .iter()
        .any(|family| name.starts_with(family))
        || ["forwarded", "x-preferred-username", "x-real-ip"].contains(&name.as_str())
}
