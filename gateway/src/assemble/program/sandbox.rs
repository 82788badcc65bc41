//! Builds a stdio route's [`Sandbox`], and refuses settings that would open it to the gateway's own things.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;

use url::Host;

use super::unguarded::{self, Unguarded};
use super::{CERTIFICATE_VARIABLES, absolute, private};
use crate::assemble::audit::audit_log;
use crate::config::upstream::{NetworkName, NetworkSetting};
use crate::config::{Config, Context};
use crate::error::UsageError;
use crate::sandbox::Sandbox;
use crate::sandbox::files::{FileAccess, Invocation, Private, Writable};
use crate::sandbox::network::hosts::HostList;
use crate::sandbox::network::proxy::ProxySettings;
use crate::sandbox::network::{Endpoint, Network};
use crate::upstream::stdio::Program;

/// Variables that tell a runtime where packages and libraries are.
const SEARCH_PATH_VARIABLES: [&str; 4] =
    ["PYTHONPATH", "NODE_PATH", "LD_LIBRARY_PATH", "CLASSPATH"];

/// Builds the sandbox in which `config.route[index]` runs `program`.
pub(super) fn build(
    config: &Config,
    index: usize,
    program: &Program,
    cx: &mut Context,
) -> Result<Sandbox, UsageError> {
    let route = &config.route[index];
    let place = &format!("route.{index}.process");
    let table = route.process.clone().unwrap_or_default();

    let private = private::collect(config, route, cx)?;
    let all_write = write_of_all_routes(config, cx)?;
    let writable = Writable::new(&all_write);
    let read = granted_paths(&table.read, "read", &private, &writable, place, cx)?;
    let write = granted_paths(&table.write, "write", &private, &writable, place, cx)?;
    let unguarded = unguarded::collect(config, cx)?;
    let network = match &table.network {
        None | Some(NetworkSetting::Named(NetworkName::Https)) => Network::Https,
        Some(NetworkSetting::Named(NetworkName::None)) => Network::None,
        Some(NetworkSetting::Named(NetworkName::Any)) => Network::Any,
        Some(NetworkSetting::Hosts(entries)) => {
            let hosts = HostList::parse(entries)
                .map_err(|error| cx.error(&format!("{place}.network"), error))?;
            Network::Hosts(Arc::new(ProxySettings {
                route: route.path.clone(),
                hosts,
                closed: closed_to_the_proxy(config, &unguarded),
                audit: audit_log(config, cx)?,
                audit_path: config.audit.as_ref().map(|audit| audit.path.clone()),
            }))
        }
    };
    let sandbox = Sandbox {
        files: FileAccess::new(invocation(program), read, write, all_write, private),
        network,
        ports: table.ports.iter().map(|port| port.get()).collect(),
    };
    check_ports(&sandbox, &unguarded, place, cx)?;
    Ok(sandbox)
}

/// Returns the entries of `write` on every route, made absolute.
fn write_of_all_routes(config: &Config, cx: &Context) -> Result<BTreeSet<PathBuf>, UsageError> {
    let mut paths = BTreeSet::new();
    for route in &config.route {
        if let Some(table) = &route.process {
            for entry in &table.write {
                paths.insert(absolute(entry, cx)?);
            }
        }
    }
    Ok(paths)
}

/// Makes the entries of `read` or `write` absolute, and refuses one that overlaps something private.
fn granted_paths(
    entries: &[PathBuf],
    key: &str,
    private: &Private,
    writable: &Writable,
    place: &str,
    cx: &Context,
) -> Result<Vec<PathBuf>, UsageError> {
    let place = &format!("{place}.{key}");
    let mut paths = Vec::new();
    for entry in entries {
        let text = entry.to_string_lossy();
        if text.contains("{home}") || text.starts_with('~') {
            let message = format!(
                "`{key}` expands neither {{home}} nor ~: write the full path; the caller's home is always open"
            );
            return Err(cx.error(place, message));
        }
        let path = absolute(entry, cx)?;
        // A server's link opens nothing, and must not keep the gateway from starting.
        if writable.link_in(&path).is_none()
            && let Some(held) = private.overlap(&path)
        {
            let message = format!(
                "`{key}` has {entry:?}, which would open {} to the server. No server gets the configuration, a \
                 secret, a store, the audit trail or other callers' folders: name a folder apart from those",
                held.display()
            );
            return Err(cx.error(place, message));
        }
        paths.push(path);
    }
    Ok(paths)
}

/// Refuses a sandbox that lets a process connect to a server which would believe whatever it says.
fn check_ports(
    sandbox: &Sandbox,
    unguarded: &[Unguarded],
    place: &str,
    cx: &Context,
) -> Result<(), UsageError> {
    for server in unguarded {
        let port = server.endpoint.port;
        if !sandbox.reaches(port) {
            continue;
        }
        let (key, close_it) = if sandbox.ports.contains(&port) {
            ("ports", "take the port out of `ports`")
        } else {
            (
                "network",
                "set `network` in [route.process] to a list of hosts or to \"none\"",
            )
        };
        let message = format!(
            "this route's server could connect to port {port} of {}, which takes no credential: {close_it}, or {}",
            server.name, server.fix
        );
        return Err(cx.error(&format!("{place}.{key}"), message));
    }
    Ok(())
}

/// Returns what the proxy refuses even if the route's list names its host.
fn closed_to_the_proxy(config: &Config, unguarded: &[Unguarded]) -> Vec<Endpoint> {
    let mut closed: Vec<Endpoint> = unguarded.iter().map(|it| it.endpoint.clone()).collect();
    for address in [config.listen].into_iter().chain(config.admin_listen) {
        closed.push(Endpoint {
            host: Host::Ipv4(std::net::Ipv4Addr::LOCALHOST),
            port: address.port(),
        });
    }
    closed
}

fn invocation(program: &Program) -> Invocation {
    let mut named_by_variables = Vec::new();
    for name in CERTIFICATE_VARIABLES.iter().chain(&SEARCH_PATH_VARIABLES) {
        let value = variable(program, name).unwrap_or_default();
        let paths = std::env::split_paths(&value);
        named_by_variables.extend(paths.filter(|path| path.is_absolute()));
    }
    Invocation {
        program: program.path.clone(),
        arguments: program.arguments.clone(),
        search_path: variable(program, "PATH").unwrap_or_else(|| "/bin:/usr/bin".into()),
        working_folder: program.working_folder.clone(),
        named_by_variables,
    }
}

/// Returns the value that the processes of `program` get for the variable `name`, with `{home}` left as it is.
fn variable(program: &Program, name: &str) -> Option<OsString> {
    if let Some(value) = program.variables.get(name) {
        return Some(value.into());
    }
    let (_, value) = program.inherited.iter().find(|(known, _)| known == name)?;
    Some(value.clone())
}
