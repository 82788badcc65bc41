//! The audit log.

use std::path::{Path, PathBuf};

use seatgate::AuditLog;

use crate::config::stores::Audit;
use crate::config::{Config, Context, Purpose};
use crate::error::UsageError;

/// The log that every route writes to. A reload keeps it while its path stays the same.
pub fn audit_log(config: &Config, cx: &mut Context) -> Result<Option<AuditLog>, UsageError> {
    let Some(Audit { path, .. }) = &config.audit else {
        return Ok(None);
    };
    let file = audit_file(config, cx);
    if path.as_os_str().is_empty() || file.as_deref().is_some_and(Path::is_dir) {
        return Err(cx.error(
            "audit.path",
            r#"the audit path must name a file, or be "-" for stdout"#,
        ));
    }
    if cx.purpose == Purpose::Check {
        // Only a warning: a configuration is often checked on another machine than it runs on.
        if file
            .as_deref()
            .and_then(Path::parent)
            .is_some_and(|folder| !folder.join(".").is_dir())
        {
            tracing::warn!(
                "{}",
                cx.error(
                    "audit.path",
                    "this file's folder does not exist: create it before serving"
                )
            );
        }
        return Ok(None);
    }
    let log = cx.parts.reuse(file, |file| match file {
        Some(file) => AuditLog::open(file),
        None => AuditLog::new(std::io::stdout()),
    });
    let log = log.map_err(|error| cx.locate_error("audit", error))?;
    Ok(Some(log.get()))
}

/// `None` without a trail, and for one on stdout.
pub fn audit_file(config: &Config, cx: &Context) -> Option<PathBuf> {
    config
        .audit
        .as_ref()
        .filter(|table| table.path != Path::new("-"))
        .map(|table| cx.path(&table.path))
}
