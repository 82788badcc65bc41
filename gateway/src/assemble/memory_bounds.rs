//! Divides memory among the routes, so that the default bounds together fit the chart's limit of 512 MiB.

use crate::config::Config;

/// How many connections all SSE routes may have together.
const SSE_CONNECTIONS: usize = 1024;
/// The same beside stdio routes, whose processes and proxies need most of that memory.
const SSE_CONNECTIONS_BESIDE_STDIO: usize = 256;

/// Returns the default `process.max` of each SSE route of `config`.
pub(super) fn sse_connections(config: &Config) -> usize {
    let mut total = SSE_CONNECTIONS;
    let mut sse_routes = 0;
    for route in &config.route {
        if route.command.is_some() {
            total = SSE_CONNECTIONS_BESIDE_STDIO;
        } else if route.is_bridged() {
            sse_routes += 1;
        }
    }
    (total / usize::max(sse_routes, 1)).max(1)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::process::descriptors;
    use crate::process::memory::MemoryLimit;
    use crate::sandbox::network::proxy;
    use crate::upstream::bridge;

    const MIB: usize = 1 << 20;
    /// What stays free for the gateway's code and caches.
    const RESERVE: usize = 24 * MIB;
    /// The library's default for `buffered`, and its audit queue.
    const MESSAGES_AND_AUDIT: usize = (64 + 8) * MIB;
    /// An unanswered call with the longest request id.
    const OPEN_CALL: usize = 1536;
    /// The buffers of one connection to an SSE server.
    const SSE_BUFFERS: usize = 72 << 10;

    /// Returns the gateway's memory limit in the chart's values.
    fn charts_limit() -> usize {
        let values = include_str!("../../../deploy/helm/seatgate/values.yaml");
        let (_, gateway) = values.split_once("\ngateway:").unwrap();
        let (_, limit) = gateway.split_once("limits: {memory: ").unwrap();
        limit.split_once("Mi").unwrap().0.parse::<usize>().unwrap() * MIB
    }

    /// Adds up every bound that callers can fill, with this many routes and no `[limits]`.
    fn sum(stdio_routes: usize, sse_routes: usize) -> usize {
        let stdio = "[[route]]\npath = '/'\ncommand = ['a']\n".repeat(stdio_routes);
        let sse = "[[route]]\npath = '/'\ntransport = 'sse'\n".repeat(sse_routes);
        let config: Config = toml::from_str(&(stdio + &sse)).unwrap();
        let mut sum = config.limits.on_connections().memory + MESSAGES_AND_AUDIT;
        if stdio_routes + sse_routes > 0 {
            sum += bridge::SESSION_BYTES + bridge::TOTAL_OPEN_CALLS * OPEN_CALL;
        }
        let each = bridge::LARGEST_KEPT_HEADERS + SSE_BUFFERS;
        sum += sse_routes * sse_connections(&config) * each;
        if stdio_routes > 0 {
            sum += 2 * descriptors::spare() * 2 * proxy::BUFFER;
            sum += MemoryLimit::RestOf(charts_limit()).bytes(sum + RESERVE);
        }
        sum
    }

    #[test]
    fn the_default_bounds_fit_the_charts_memory_limit_with_any_mix_of_routes() {
        for stdio_routes in [0, 1, 20] {
            for sse_routes in [0, 1, 2, 3, 100] {
                let sum = sum(stdio_routes, sse_routes);
                assert!(
                    sum + RESERVE <= charts_limit(),
                    "{} MiB with {stdio_routes} stdio and {sse_routes} SSE routes",
                    sum / MIB
                );
            }
        }
    }
}
