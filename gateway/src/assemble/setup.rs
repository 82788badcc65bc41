//! Builds everything that one version of the configuration decides.

use seatgate::AuditLog;
use tokio_rustls::TlsAcceptor;

use super::routes::Routes;
use super::{audit, program, tls};
use crate::config::{Config, ConnectionLimits, Context};
use crate::error::UsageError;

/// Everything that one version of the configuration decides. A reload replaces it as a whole.
pub struct Setup {
    pub routes: Routes,
    pub tls: Option<TlsAcceptor>,
    pub limits: ConnectionLimits,
    pub audit: Option<AuditLog>,
    /// The configuration's text, for commands that find the file on disk broken.
    pub config_text: String,
}

impl Setup {
    /// Builds the setup for `config`.
    ///
    /// # Errors
    ///
    /// Fails on the first mistake in the configuration, or if this machine cannot run its stdio
    /// servers.
    pub fn build(config: &Config, cx: &mut Context) -> Result<Self, UsageError> {
        let routes = Routes::build(config, cx)?;
        program::check_machine(config, cx)?;
        let mut tls = None;
        if let Some(table) = &config.tls {
            tls = Some(tls::acceptor(table, cx)?);
        }
        Ok(Self {
            routes,
            tls,
            limits: config.limits.on_connections(),
            audit: audit::audit_log(config, cx)?,
            config_text: cx.source().to_owned(),
        })
    }
}
