//! All that one version of the configuration decides. A reload replaces it whole.

use seatgate::AuditLog;
use tokio_rustls::TlsAcceptor;

use super::routes::Routes;
use super::{audit, program, tls};
use crate::config::{Config, ConnectionLimits, Context};
use crate::error::UsageError;

pub struct Setup {
    pub routes: Routes,
    pub tls: Option<TlsAcceptor>,
    pub limits: ConnectionLimits,
    pub audit: Option<AuditLog>,
    /// The configuration's text, for commands that find the file on disk broken.
    pub config_text: String,
}

impl Setup {
    pub fn build(config: &Config, cx: &mut Context) -> Result<Self, UsageError> {
        let routes = Routes::build(config, cx)?;
        program::check_machine(config, cx)?;
        Ok(Self {
            routes,
            tls: config
                .tls
                .as_ref()
                .map(|table| tls::acceptor(table, cx))
                .transpose()?,
            limits: config.limits.on_connections(),
            audit: audit::audit_log(config, cx)?,
            config_text: cx.source().to_owned(),
        })
    }
}
