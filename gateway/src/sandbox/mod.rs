//! Confinement of stdio servers: what a process may read, write and connect to.
//!
//! The gateway works out a process's [`Rights`] and starts a second `seatgate`, the [`launcher`]. That one
//! restricts itself with Landlock and a seccomp filter, and then replaces itself with the server.

pub mod files;
mod hints;
pub mod homes;
pub mod kernel;
pub mod launcher;
#[cfg(target_os = "linux")]
mod linux;
pub mod network;
pub mod temporary;

use std::io;
use std::path::PathBuf;

use self::files::FileAccess;
use self::network::proxy::{Proxy, ProxyUser};
use self::network::{Network, Reach};

/// How the processes of one route are confined.
#[derive(Clone, PartialEq)]
pub struct Sandbox {
    pub files: FileAccess,
    pub network: Network,
    /// TCP ports that are open beside those of `network`.
    pub ports: Vec<u16>,
}

/// Everything that one process may touch. The launcher receives it as flags.
#[derive(Debug, Default, clap::Args)]
pub struct Rights {
    /// Files and folders to read and execute.
    #[arg(long)]
    pub read: Vec<PathBuf>,
    /// Files and folders to read, execute and change.
    #[arg(long)]
    pub write: Vec<PathBuf>,
    /// Folders whose names may be listed, though not all of their files may be read.
    #[arg(long)]
    pub list: Vec<PathBuf>,
    /// TCP ports to connect to.
    #[arg(long = "port")]
    pub ports: Vec<u16>,
    /// What is open beside `ports`.
    #[arg(long)]
    pub reach: Reach,
}

impl Sandbox {
    /// Returns the rights of a new process that owns `own_folders`, and its proxy if the route lists hosts.
    ///
    /// # Errors
    ///
    /// Fails if the proxy cannot listen.
    pub async fn prepare(
        &self,
        own_folders: Vec<PathBuf>,
        user: ProxyUser,
    ) -> io::Result<(Rights, Option<Proxy>)> {
        // Links are resolved at each start, because an upgrade or a rotated secret moves their targets.
        let files = self.files.clone();
        let mut rights = tokio::task::spawn_blocking(move || files.rights(&own_folders)).await?;
        rights.ports.clone_from(&self.ports);
        let mut proxy = None;
        match &self.network {
            Network::None => {}
            Network::Https => rights.reach = Reach::Https,
            Network::Any => rights.reach = Reach::Any,
            Network::Hosts(settings) => {
                let started = Proxy::start(settings.clone(), user).await?;
                rights.ports.push(started.port());
                proxy = Some(started);
            }
        }
        Ok((rights, proxy))
    }

    /// Whether the route needs Landlock's rules for TCP ports.
    pub fn filters_ports(&self) -> bool {
        match self.network {
            Network::None => !self.ports.is_empty(),
            Network::Https | Network::Hosts(_) => true,
            Network::Any => false,
        }
    }

    /// Whether a process can connect to the TCP port `port` without the proxy.
    pub fn reaches(&self, port: u16) -> bool {
        match self.network {
            Network::Any => true,
            Network::Https if network::HTTPS_PORTS.contains(&port) => true,
            _ => self.ports.contains(&port),
        }
    }
}
