//! Where a server may connect to.

pub mod hosts;
pub mod proxy;
mod resolve;

use std::sync::Arc;

use self::proxy::ProxySettings;
pub use self::resolve::Endpoint;

pub const DNS_PORT: u16 = 53;
/// The TCP ports of `network = "https"`. A resolver turns to TCP for a long answer.
pub const HTTPS_PORTS: [u16; 2] = [443, DNS_PORT];

/// A route's `network` setting.
#[derive(Clone, PartialEq)]
pub enum Network {
    None,
    Https,
    Any,
    /// Only these hosts, through a proxy in the gateway.
    Hosts(Arc<ProxySettings>),
}

/// What the kernel lets a process reach beside its list of TCP ports.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Reach {
    /// Nothing else.
    #[default]
    Ports,
    /// TCP port 443, and DNS.
    Https,
    /// Every TCP and UDP port.
    Any,
}

impl Reach {
    /// Returns the word for this value on the launcher's command line.
    pub fn flag_value(self) -> &'static str {
        match self {
            Self::Ports => "ports",
            Self::Https => "https",
            Self::Any => "any",
        }
    }
}
