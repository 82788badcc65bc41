//! Tells public addresses from those of this machine, its network and its cloud.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::sync::LazyLock;

use ipnet::{Ipv4Net, Ipv6Net};

/// The IPv4 ranges that do not lead to the public internet.
static INTERNAL_V4: LazyLock<Vec<Ipv4Net>> = LazyLock::new(|| {
    let range = |address: [u8; 4], length| Ipv4Net::new_assert(address.into(), length);
    vec![
        range([0, 0, 0, 0], 8),        // this host
        range([10, 0, 0, 0], 8),       // private
        range([100, 64, 0, 0], 10),    // carrier-grade NAT, which clusters also use
        range([127, 0, 0, 0], 8),      // loopback
        range([168, 63, 129, 16], 32), // Azure's platform services
        range([169, 254, 0, 0], 16),   // link-local, with the metadata services
        range([172, 16, 0, 0], 12),    // private
        range([192, 0, 0, 0], 24),     // protocol assignments
        range([192, 168, 0, 0], 16),   // private
        range([198, 18, 0, 0], 15),    // benchmarking
        range([224, 0, 0, 0], 3),      // multicast, reserved and broadcast
    ]
});

const GLOBAL_UNICAST: Ipv6Net = Ipv6Net::new_assert(Ipv6Addr::new(0x2000, 0, 0, 0, 0, 0, 0, 0), 3);
const TEREDO: Ipv6Net = Ipv6Net::new_assert(Ipv6Addr::new(0x2001, 0, 0, 0, 0, 0, 0, 0), 32);
const SIX_TO_FOUR: Ipv6Net = Ipv6Net::new_assert(Ipv6Addr::new(0x2002, 0, 0, 0, 0, 0, 0, 0), 16);
const NAT64: Ipv6Net = Ipv6Net::new_assert(Ipv6Addr::new(0x64, 0xff9b, 0, 0, 0, 0, 0, 0), 96);

/// Whether `address` leads to the public internet, and not to this machine, its network or its cloud.
pub fn is_public(address: IpAddr) -> bool {
    match address.to_canonical() {
        IpAddr::V4(address) => !INTERNAL_V4.iter().any(|range| range.contains(&address)),
        // An IPv6-only network reaches IPv4 through these addresses, which end in the IPv4 one.
        IpAddr::V6(address) if NAT64.contains(&address) => {
            is_public(Ipv4Addr::from_bits(address.to_bits() as u32).into())
        }
        IpAddr::V6(address) => {
            GLOBAL_UNICAST.contains(&address)
                && !TEREDO.contains(&address)
                && !SIX_TO_FOUR.contains(&address)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn internal_addresses_are_not_public_in_any_form() {
        let internal = "0.0.0.0 10.1.2.3 100.100.100.200 127.0.0.2 168.63.129.16 169.254.169.254 172.31.255.255 \
                        192.0.0.192 192.168.0.1 198.19.0.1 224.0.0.1 255.255.255.255 :: ::1 ::127.0.0.1 \
                        ::ffff:169.254.169.254 64:ff9b::10.0.0.1 64:ff9b:1::1 2002:7f00:1::1 2001::1 \
                        fd00:ec2::254 fe80::1 fec0::1 ff02::1";
        for address in internal.split(' ') {
            assert!(!is_public(address.parse().unwrap()), "{address}");
        }
        let public = "9.255.255.255 100.128.0.0 172.32.0.0 203.0.113.1 ::ffff:203.0.113.1 \
                      64:ff9b::203.0.113.1 2001:db8::1";
        for address in public.split(' ') {
            assert!(is_public(address.parse().unwrap()), "{address}");
        }
    }
}
