//! `[limits]`.

use std::num::NonZeroUsize;
use std::time::Duration;

use serde::Deserialize;

use super::{ByteSize, Context, HumanDuration, UsageError};

#[derive(Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    body: Option<ByteSize>,
    depth: Option<usize>,
    body_timeout: Option<HumanDuration>,
    buffered: Option<ByteSize>,
    pub expiry_grace: Option<HumanDuration>,
    pub connect_timeout: HumanDuration,
    pub response_timeout: HumanDuration,
    header_timeout: HumanDuration,
    idle_timeout: HumanDuration,
    connections: NonZeroUsize,
    shutdown_delay: HumanDuration,
    shutdown_timeout: HumanDuration,
}

/// The bounds that the listener enforces.
#[derive(Clone, Copy, Debug)]
pub struct ConnectionLimits {
    pub header_timeout: Duration,
    pub idle_timeout: Duration,
    pub connections: usize,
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
            expiry_grace: None,
            connect_timeout: seconds(5),
            response_timeout: seconds(600),
            header_timeout: seconds(10),
            // Longer than load balancers keep a connection idle, so that it is they who close it.
            idle_timeout: seconds(120),
            connections: const { NonZeroUsize::new(16_384).unwrap() },
            shutdown_delay: seconds(0),
            // Within the 30 s that Kubernetes allows by default.
            shutdown_timeout: seconds(20),
        }
    }
}

impl Limits {
    pub fn on_connections(&self) -> ConnectionLimits {
        ConnectionLimits {
            header_timeout: self.header_timeout.0,
            idle_timeout: self.idle_timeout.0,
            connections: self.connections.get(),
            shutdown_delay: self.shutdown_delay.0,
            shutdown_timeout: self.shutdown_timeout.0,
        }
    }

    /// The bounds that the library enforces. Every route draws on the same budget.
    pub fn on_bodies(&self, cx: &mut Context) -> Result<seatgate::Limits, UsageError> {
        let times = [
            ("body_timeout", self.body_timeout),
            ("connect_timeout", Some(self.connect_timeout)),
            ("header_timeout", Some(self.header_timeout)),
            ("idle_timeout", Some(self.idle_timeout)),
            ("response_timeout", Some(self.response_timeout)),
        ];
        if let Some((key, _)) = times.iter().find(|(_, span)| *span == Some(HumanDuration(Duration::ZERO))) {
            return Err(
                cx.error(&format!("limits.{key}"), format!("{key} would end every request: make it longer"))
            );
        }
        cx.reuse((self.body, self.depth, self.body_timeout, self.buffered), |cx| {
            let mut limits = seatgate::Limits::default();
            if let Some(ByteSize(bytes)) = self.body {
                limits = limits.body(bytes).map_err(|error| cx.locate_error("limits", error))?;
            }
            if let Some(levels) = self.depth {
                limits = limits.depth(levels).map_err(|error| cx.locate_error("limits", error))?;
            }
            if let Some(HumanDuration(timeout)) = self.body_timeout {
                limits = limits.body_timeout(timeout);
            }
            if let Some(ByteSize(bytes)) = self.buffered {
                limits = limits.buffered(bytes);
            }
            Ok(limits)
        })
    }
}
