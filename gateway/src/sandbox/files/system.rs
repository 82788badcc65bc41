//! The system's files that every server may use.

use std::path::{Path, PathBuf};

/// Files of the kernel's that runtimes read. Landlock keeps other processes' memory, environment and descriptors
/// in `/proc` closed.
pub(super) const KERNEL_READ: [&str; 7] = [
    "/proc",
    "/sys/devices/system/cpu",
    "/sys/devices/system/node",
    "/sys/fs/cgroup",
    "/sys/kernel/mm/transparent_hugepage",
    "/dev/random",
    "/dev/urandom",
];

/// Devices that keep nothing of what is written to them.
pub(super) const KERNEL_WRITE: [&str; 3] = ["/dev/null", "/dev/zero", "/dev/full"];

/// Programs, libraries, and what links in `/etc` lead to.
const FOLDERS: &[&str] = &[
    "/usr",
    "/bin",
    "/sbin",
    "/lib",
    "/lib64",
    "/nix/store",
    "/run/resolvconf",
    "/run/systemd/resolve",
    "/var/lib/ca-certificates",
];

/// The parts of `/etc` that runtimes need. The rest of it is where services keep their secrets.
const IN_ETC: &[&str] = &[
    // The loader, users and the system's name.
    "ld.so.cache",
    "ld.so.preload",
    "passwd",
    "group",
    "os-release",
    "lsb-release",
    "alpine-release",
    "debian_version",
    // Name resolution.
    "gai.conf",
    "host.conf",
    "hostname",
    "hosts",
    "nsswitch.conf",
    "protocols",
    "resolv.conf",
    "services",
    // Certificate authorities, but not the private keys beside them.
    "ca-certificates",
    "crypto-policies",
    "gnutls/config",
    "pki/ca-trust",
    "pki/tls/certs",
    "pki/tls/openssl.cnf",
    "ssl/ca-bundle.pem",
    "ssl/cert.pem",
    "ssl/certs",
    "ssl/openssl.cnf",
    // Time, text and file types. Python fails on a `mime.types` that exists and cannot be read.
    "fonts",
    "locale.alias",
    "localtime",
    "timezone",
    "magic",
    "mime.types",
    "apache2/mime.types",
    "httpd/conf/mime.types",
    // Tools and package managers. git fails in the same way.
    "gitattributes",
    "gitconfig",
    "npmrc",
    "pip.conf",
    "uv",
];

/// How further entries of `/etc` begin, whose names hold a version or an architecture.
const VERSIONED_IN_ETC: [&str; 4] = ["java", "ld-musl-", "perl", "python3"];

/// Returns the system's folders and files, whether or not this system has them.
pub(super) fn readable() -> Vec<PathBuf> {
    let etc = Path::new("/etc");
    let mut paths: Vec<PathBuf> = FOLDERS.iter().map(PathBuf::from).collect();
    paths.extend(IN_ETC.iter().map(|name| etc.join(name)));
    let Ok(entries) = etc.read_dir() else {
        return paths;
    };
    for entry in entries.flatten() {
        let name = entry.file_name();
        let name = name.to_string_lossy();
        if VERSIONED_IN_ETC.iter().any(|start| name.starts_with(start)) {
            paths.push(entry.path());
        }
    }
    paths
}
