//! Works out where a request came from: the client's address, and the scheme, host and port that it
//! called.

mod chain;
mod site;
#[cfg(test)]
mod tests;

use std::borrow::Cow;
use std::net::IpAddr;
use std::sync::Arc;

use http::header::FORWARDED;
use http::{HeaderMap, HeaderName, Request};
use ipnet::{IpNet, Ipv4Net};

use self::chain::ForwardedHop;
pub(super) use self::site::RequestOrigin;
use super::writer::Writer;
use crate::base::error::ConfigError;
use crate::stage::Call;
use crate::stage::connection::ClientConnection;

const X_FOR: HeaderName = HeaderName::from_static("x-forwarded-for");
const X_HOST: HeaderName = HeaderName::from_static("x-forwarded-host");
const X_PORT: HeaderName = HeaderName::from_static("x-forwarded-port");
const X_PROTO: HeaderName = HeaderName::from_static("x-forwarded-proto");
const X_REAL_IP: HeaderName = HeaderName::from_static("x-real-ip");

/// The address at the other end of a request's connection. Put it in the request's extensions,
/// outside the gate. Without it no proxy is trusted, and the service is told no address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PeerAddress(pub IpAddr);

/// The peers whose `Forwarded` and `X-Forwarded-*` headers are believed. By default there are none.
///
/// ```
/// use seatgate::{PeerAddress, TrustedProxies};
///
/// let request = http::Request::builder()
///     .extension(PeerAddress([10, 0, 0, 1].into()))
///     .header("x-forwarded-for", "192.0.2.66, 203.0.113.7")
///     .body(())?;
/// let proxies = TrustedProxies::new(["10.0.0.0/8"])?;
/// assert_eq!(proxies.client_address(&request), Some([203, 0, 113, 7].into()));
/// # Ok::<_, Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct TrustedProxies {
    networks: Arc<[IpNet]>,
    hosts: Arc<[String]>,
}

impl TrustedProxies {
    /// Trusts the proxies at `networks`, each of which is an address or a network such as
    /// `10.0.0.0/8`.
    ///
    /// # Errors
    ///
    /// Fails if an entry is neither, has host bits set as `10.0.0.1/8` does, or covers every
    /// address.
    pub fn new(networks: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Self, ConfigError> {
        let networks = networks
            .into_iter()
            .map(|text| network(text.as_ref().trim()));
        Ok(Self {
            networks: networks.collect::<Result<_, _>>()?,
            hosts: Arc::default(),
        })
    }

    /// Sets the host names that a proxy may report, besides that of the gate's URL. No other is
    /// believed, because most proxies pass on a client's `X-Forwarded-Host`.
    #[must_use]
    pub fn allowed_hosts(mut self, hosts: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        let name = |host: &str| Some(chain::split_port(host.trim())?.0.to_ascii_lowercase());
        self.hosts = hosts
            .into_iter()
            .filter_map(|host| name(host.as_ref()))
            .collect();
        self
    }

    /// Returns the client's address, or `None` if `request` has no [`PeerAddress`].
    ///
    /// It is the nearest address in the forwarding headers that is not a trusted proxy's. If the
    /// headers do not tell, it is that of the last proxy. The answer is the same before and after
    /// the stamp is written.
    pub fn client_address<B>(&self, request: &Request<B>) -> Option<IpAddr> {
        self.report(request.headers(), peer_of(request))
            .map(|report| report.address)
    }

    pub(crate) fn client_of(&self, call: &Call) -> Option<IpAddr> {
        self.report(call.request.headers(), peer_of_call(call))
            .map(|report| report.address)
    }

    /// Returns the address, scheme, host and port to tell the service. Whatever no trusted proxy
    /// has reported comes from `public`.
    pub(super) fn resolve<'a>(
        &self,
        headers: &HeaderMap,
        peer: Option<IpAddr>,
        public: Option<&'a RequestOrigin>,
    ) -> Forwarded<'a> {
        let report = self.report(headers, peer);
        Forwarded {
            address: report.map(|report| report.address),
            site: public.map(|site| site.amended(report.as_ref(), &self.hosts)),
        }
    }

    /// Returns what is known of the client: what `peer` reports if it is trusted, or else `peer`
    /// itself.
    fn report<'a>(&self, headers: &'a HeaderMap, peer: Option<IpAddr>) -> Option<ForwardedHop<'a>> {
        let trusts = |address: IpAddr| {
            self.networks
                .iter()
                .any(|network| network.contains(&address))
        };
        peer.map(|peer| {
            if trusts(peer) {
                ForwardedHop::read(headers, peer, trusts)
            } else {
                ForwardedHop::of(peer)
            }
        })
    }
}

pub(super) fn peer_of_call(call: &Call) -> Option<IpAddr> {
    call.connection
        .as_ref()
        .map(|connection| connection.peer)
        .or_else(|| peer_of(&call.request))
}

/// Returns the peer's address in canonical form, since a listener on `[::]` sees IPv4 peers as
/// `::ffff:a.b.c.d`.
fn peer_of<B>(request: &Request<B>) -> Option<IpAddr> {
    let extensions = request.extensions();
    if let Some(connection) = extensions.get::<Arc<ClientConnection>>() {
        return Some(connection.peer);
    }
    Some(extensions.get::<PeerAddress>()?.0.to_canonical())
}

pub(super) struct Forwarded<'a> {
    address: Option<IpAddr>,
    site: Option<Cow<'a, RequestOrigin>>,
}

impl Forwarded<'_> {
    /// Writes the forwarding headers. Each gets one value, so it does not matter which end of a
    /// chain the service reads.
    pub fn write(self, stamp: &mut Writer<'_>, connection: Option<&ClientConnection>) {
        let mut parameters = "";
        if let Some(site) = &self.site {
            site.write(stamp);
            parameters = &site.parameters;
        }
        let Some(address) = self.address else {
            stamp.put_plain(FORWARDED, &[parameters]);
            return;
        };
        let text = match connection {
            Some(connection) if connection.peer == address => Cow::from(&connection.peer_text),
            _ => Cow::from(address.to_string()),
        };
        stamp.put_plain(X_FOR, &[&text]);
        stamp.put_plain(X_REAL_IP, &[&text]);
        let separator = if parameters.is_empty() { "" } else { ";" };
        if address.is_ipv6() {
            stamp.put_plain(FORWARDED, &["for=\"[", &text, "]\"", separator, parameters]);
        } else {
            stamp.put_plain(FORWARDED, &["for=", &text, separator, parameters]);
        }
    }
}

/// Parses one entry of `trusted_proxies`. An IPv4-mapped network becomes the IPv4 network.
fn network(text: &str) -> Result<IpNet, ConfigError> {
    let refuse = |why: &str| ConfigError::new("trusted_proxies", format!("{text:?} {why}"));
    let parsed = match text.parse::<IpAddr>() {
        Ok(address) => Ok(IpNet::from(address)),
        Err(_) => text.parse::<IpNet>(),
    };
    let mut network = parsed.map_err(|error| {
        refuse(r#"is not an IP address or network: write it like "10.0.0.0/8""#).caused_by(error)
    })?;
    if network != network.trunc() {
        let one = network.addr();
        let all = network.trunc();
        return Err(refuse(&format!(
            r#"could mean one address or many: write "{one}" or "{all}""#
        )));
    }
    if let (IpNet::V6(_), IpAddr::V4(address)) = (network, network.addr().to_canonical()) {
        network = Ipv4Net::new(address, network.prefix_len().saturating_sub(96))
            .map_or(network, IpNet::V4);
    }
    if network.prefix_len() == 0 {
        return Err(refuse(
            "would let every client choose its own address: list only the proxies' networks",
        ));
    }
    Ok(network)
}
