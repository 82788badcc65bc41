//! The tools that run beside an agent: `seat config`, `connect`, `login` and `stdio`.

mod connect;
mod connect_leases;
mod connect_networks;
mod connect_streams;
mod login;
mod login_providers;
mod peer;
mod provider;
mod seat_config;
mod stdio;
#[cfg(target_os = "linux")]
mod stdio_children;
mod stored_login;
