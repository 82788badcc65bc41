//! Resolves a host for the proxy, and judges the addresses.
//!
//! The proxy connects only to addresses that passed here. It never looks the name up a second time, when the
//! answer could be another.

use std::io;
use std::net::{IpAddr, SocketAddr, ToSocketAddrs, UdpSocket};

use seatgate::util::is_public;
use url::Host;

use super::hosts::Listed;

/// A host and a TCP port.
#[derive(Clone, Debug, PartialEq)]
pub struct Endpoint {
    pub host: Host,
    pub port: u16,
}

/// What the addresses of a listed host turned out to be.
pub(super) enum Verdict {
    /// The addresses to try. Never empty.
    Allowed(Vec<SocketAddr>),
    /// A wildcard names the host, and none of its addresses is public.
    Internal,
    /// It is one of the gateway's own ports, its Redis or one of its upstreams.
    Closed,
}

impl Endpoint {
    /// Looks up this endpoint and judges it. This blocks the thread.
    ///
    /// # Errors
    ///
    /// Fails if the name cannot be resolved.
    pub(super) fn judge(&self, listed: Listed, closed: &[Endpoint]) -> io::Result<Verdict> {
        let mut addresses = self.addresses()?;
        if listed == Listed::ByWildcard {
            addresses.retain(|address| is_public(address.ip()));
        }
        if addresses.is_empty() {
            return Ok(Verdict::Internal);
        }
        for other in closed {
            if other.port == self.port && (other.host == self.host || other.is_at(&addresses)) {
                return Ok(Verdict::Closed);
            }
        }
        Ok(Verdict::Allowed(addresses))
    }

    fn addresses(&self) -> io::Result<Vec<SocketAddr>> {
        match &self.host {
            Host::Domain(name) => Ok((name.as_str(), self.port).to_socket_addrs()?.collect()),
            Host::Ipv4(address) => Ok(vec![(*address, self.port).into()]),
            Host::Ipv6(address) => Ok(vec![(*address, self.port).into()]),
        }
    }

    /// Whether one of `addresses` may lead to this endpoint's machine.
    fn is_at(&self, addresses: &[SocketAddr]) -> bool {
        let Ok(own_addresses) = self.addresses() else {
            // Any internal address could be its own.
            return addresses.iter().any(|address| !is_public(address.ip()));
        };
        let is_own = |address: &SocketAddr| {
            let mut own = own_addresses.iter();
            own.any(|own| is_same_machine(own.ip(), address.ip()))
        };
        addresses.iter().any(is_own)
    }
}

/// A server on this machine may listen on all of its addresses, the public ones too.
fn is_same_machine(one: IpAddr, other: IpAddr) -> bool {
    let is_local = |address: IpAddr| UdpSocket::bind((address.to_canonical(), 0)).is_ok();
    one.to_canonical() == other.to_canonical() || (is_local(one) && is_local(other))
}
