//! What the running kernel can enforce.

use super::Sandbox;
use super::network::Network;

/// The version of Landlock that a kernel offers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Kernel {
    /// Landlock's ABI version, or 0 where there is no Landlock.
    pub landlock: u8,
}

impl Kernel {
    /// Asks the running kernel.
    pub fn running() -> Self {
        #[cfg(target_os = "linux")]
        let landlock = super::linux::landlock_version();
        #[cfg(not(target_os = "linux"))]
        let landlock = 0;
        Self { landlock }
    }

    /// Linux 5.19: Landlock can allow moving a file to another folder.
    pub fn allows_moves(self) -> bool {
        self.landlock >= 2
    }

    /// Linux 6.2: Landlock governs truncation.
    pub fn limits_truncation(self) -> bool {
        self.landlock >= 3
    }

    /// Linux 6.7: Landlock governs TCP ports.
    pub fn limits_tcp(self) -> bool {
        self.landlock >= 4
    }

    /// Linux 6.12: Landlock keeps signals inside a sandbox.
    pub fn limits_signals(self) -> bool {
        self.landlock >= 6
    }

    /// Linux 7.1: Landlock governs Unix sockets that have a path.
    pub fn limits_unix_sockets(self) -> bool {
        self.landlock >= 9
    }

    /// Linux 7.2: Landlock governs UDP ports.
    pub fn limits_udp(self) -> bool {
        self.landlock >= 10
    }

    /// Says why this kernel cannot enforce `sandbox`, and what to do. `None` if it can.
    pub fn shortfall(self, sandbox: &Sandbox) -> Option<&'static str> {
        if self.landlock == 0 {
            return Some(
                "this system has no Landlock, so the server cannot be confined: use Linux 5.13 or later with \
                 Landlock enabled, or set sandbox = \"off\" in [route.process] to run it unconfined",
            );
        }
        if sandbox.filters_ports() && !self.limits_tcp() {
            return Some(
                "this kernel cannot limit TCP ports, which takes Linux 6.7: in [route.process], set \
                 network = \"none\" without `ports`, or network = \"any\"",
            );
        }
        None
    }

    /// Describes, for `doctor`, what this kernel enforces of `sandbox` and what it costs the server.
    pub fn describe(self, sandbox: &Sandbox) -> String {
        let mut network = match &sandbox.network {
            Network::None if sandbox.ports.is_empty() => "closed",
            Network::None => "closed, DNS included",
            Network::Https => "limited to TCP port 443 and DNS",
            Network::Hosts(_) => "limited to the listed hosts, through the gateway's proxy",
            Network::Any => "open",
        }
        .to_owned();
        if !sandbox.ports.is_empty() {
            network += &format!(", and the TCP ports {:?} are open", sandbox.ports);
        }
        let mut text = format!(
            "Landlock version {} and a seccomp filter confine files, signals, tracing and Unix sockets. \
             The network is {network}.",
            self.landlock
        );
        if sandbox.network == Network::Https && !self.limits_udp() {
            text += " Before Linux 7.2, DNS opens all UDP.";
        }
        if !self.limits_unix_sockets() {
            text += " Before Linux 7.1, a server has no Unix sockets but pairs.";
        }
        if !self.limits_signals() {
            text += " Before Linux 6.12, it cannot signal its own children.";
        }
        if !self.limits_truncation() {
            text += " Before Linux 6.2, it can truncate only a file that it opens for writing.";
        }
        if !self.allows_moves() {
            text += " Before Linux 5.19, it cannot move a file to another folder.";
        }
        text
    }
}
