//! Opens the audit log.

use std::path::{Path, PathBuf};

use seatgate::AuditLog;

use crate::config::stores::Audit;
use crate::config::{Config, Context, Purpose};
use crate::error::UsageError;

/// Opens the log that every route writes to. Returns `None` without `[audit]`, and under
/// [`Purpose::Check`]. A reload keeps the log while its path stays the same.
///
/// # Errors
///
/// Fails if the path names no file, or the file cannot be opened.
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
        // This is only a warning, because a configuration is often checked on another machine.
        if let Some(folder) = file.as_deref().and_then(Path::parent)
            && !folder.join(".").is_dir()
        {
            let message = "this file's folder does not exist: create it before serving";
            tracing::warn!("{}", cx.error("audit.path", message));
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

/// Returns the audit file, or `None` if there is no trail or it goes to stdout.
pub fn audit_file(config: &Config, cx: &Context) -> Option<PathBuf> {
    let path = &config.audit.as_ref()?.path;
    if path == Path::new("-") {
        return None;
    }
    Some(cx.path(path))
}
