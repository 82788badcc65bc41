//! The keys of `[limits]`.

use std::num::NonZeroUsize;
use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;

use super::{ByteSize, HumanDuration};
use crate::process::descriptors;

/// What each of `connections` adds to their total memory. It is about what an idle stream over TLS takes.
const MEMORY_PER_CONNECTION: usize = 64 << 10;
/// A low `connections` still leaves this much, so that those few can all carry large transfers.
const LEAST_CONNECTION_MEMORY: usize = 32 << 20;

/// Bounds on requests and connections.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    /// The largest request body.
    pub body: Option<ByteSize>,
    /// The deepest nesting of JSON.
    pub depth: Option<usize>,
    /// How long a body may take to arrive.
    pub body_timeout: Option<HumanDuration>,
    /// The memory for requests and replies in flight.
    pub buffered: Option<ByteSize>,
    /// The memory for all stdio servers together.
    pub process_memory: Option<ByteSize>,
    /// How long a running call outlives its token.
    pub expiry_grace: Option<HumanDuration>,
    /// The silence after which a stream gets a comment.
    pub keep_alive: Option<HumanDuration>,
    /// How long connecting to an upstream may take.
    pub connect_timeout: HumanDuration,
    /// How long an upstream may take to begin its reply.
    pub response_timeout: HumanDuration,
    /// How long a request's headers may take to arrive.
    pub header_timeout: HumanDuration,
    /// How long a client's connection may stay idle.
    pub idle_timeout: HumanDuration,
    /// How many connections and requests may be open. Their buffers get 64 KiB for each, in all.
    pub connections: NonZeroUsize,
    /// One caller's open requests and streams on a route.
    pub requests_per_caller: Option<NonZeroUsize>,
    /// How long to go on accepting after SIGTERM.
    pub shutdown_delay: HumanDuration,
    /// How long running calls may take once the gateway has stopped accepting.
    pub shutdown_timeout: HumanDuration,
}

/// The bounds that the listener enforces.
#[derive(Clone, Copy, Debug)]
pub struct ConnectionLimits {
    pub header_timeout: Duration,
    pub idle_timeout: Duration,
    pub connections: usize,
    /// The bytes that all connections and their buffers may hold together.
    pub memory: usize,
    pub shutdown_delay: Duration,
    pub shutdown_timeout: Duration,
}

impl Default for Limits {
    fn default() -> Self {
        let seconds = |count| HumanDuration(Duration::from_secs(count));
        Self {
            body: None,
            depth: None,
            body_timeout: None,
            buffered: None,
            process_memory: None,
            expiry_grace: None,
            keep_alive: None,
            requests_per_caller: None,
            connect_timeout: seconds(5),
            response_timeout: seconds(600),
            header_timeout: seconds(10),
            // Longer than load balancers keep a connection idle, so that it is they who close it.
            idle_timeout: seconds(120),
            connections: const { NonZeroUsize::new(4096).unwrap() },
            shutdown_delay: seconds(0),
            // Within the 30 s that Kubernetes allows by default.
            shutdown_timeout: seconds(20),
        }
    }
}

impl Limits {
    /// Returns the bounds that the listener enforces.
    pub fn on_connections(&self) -> ConnectionLimits {
        ConnectionLimits {
            header_timeout: self.header_timeout.0,
            idle_timeout: self.idle_timeout.0,
            connections: self.connections.get().min(descriptors::most_connections()),
            memory: self
                .connections
                .get()
                .saturating_mul(MEMORY_PER_CONNECTION)
                .max(LEAST_CONNECTION_MEMORY),
            shutdown_delay: self.shutdown_delay.0,
            shutdown_timeout: self.shutdown_timeout.0,
        }
    }
}
