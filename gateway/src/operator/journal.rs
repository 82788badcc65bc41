//! What operators have done: writing it into the audit trail, and reading it back.

use seatgate::Block;
use seatgate::seat::Registry;
use seatgate::sign_in::GrantSummary;
use serde_json::json;
use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use seatgate::AuditLog;
use serde_json::Value;

use crate::assemble::audit::audit_file;
use crate::config::{Config, Context};
use crate::control::{self, Question};
use crate::trail;

/// The configured trail with its rotated files, oldest first.
pub fn files(config: &Config, cx: &Context) -> Vec<PathBuf> {
    audit_file(config, cx)
        .map(|path| trail::with_rotated(&path))
        .unwrap_or_default()
}

/// Adds a line, if there is a trail. The action has been done by now, so a failure is only a warning.
pub async fn record(config: &Config, cx: &Context, event: &str, details: Value) {
    let (Some(_), Value::Object(mut details)) = (&config.audit, details) else {
        return;
    };
    let user = ["SEATGATE_OPERATOR", "SUDO_USER", "USER"]
        .into_iter()
        .find_map(|name| std::env::var(name).ok());
    details.insert(
        "operator".into(),
        user.unwrap_or(format!("uid {}", rustix::process::getuid().as_raw()))
            .into(),
    );
    let log = match audit_file(config, cx) {
        Some(path) => {
            let is_new = !path.exists();
            let log = AuditLog::open(&path);
            // A file that root has made must still open for the gateway.
            if let Some(folder) = path.with_file_name(".").metadata().ok().filter(|_| is_new) {
                drop(std::os::unix::fs::lchown(&path, Some(folder.uid()), None));
            }
            log
        }
        // The trail is the running gateway's stdout, and not this command's.
        None => match control::ask::<bool>(
            &cx.identity(),
            &Question::Record(event.into(), details.clone()),
        )
        .await
        {
            Ok(answers) if answers.contains(&true) => return,
            _ => AuditLog::new(std::io::stderr()),
        },
    };
    match log {
        Ok(log) => {
            log.record(event, &details);
            log.flush().await;
        }
        Err(error) => tracing::warn!(%error, "this is done, but is not in the audit trail"),
    }
}

/// The same for a change to the seats `names`, or without any to all.
pub async fn record_seats(
    config: &Config,
    cx: &Context,
    registry: &Registry,
    event: &str,
    names: &[&str],
) {
    let Some(table) = config.seats.as_ref().filter(|_| config.audit.is_some()) else {
        return;
    };
    let revision = registry.list().await.ok().map(|roster| roster.revision);
    let names = names
        .iter()
        .map(|name| Some(name.trim().trim_start_matches('@')))
        .chain(names.is_empty().then_some(None));
    for name in names {
        let caller = name.map(|name| format!("{}{name}", table.user_prefix));
        record(
            config,
            cx,
            event,
            json!({"caller": caller, "seat": name, "revision": revision}),
        )
        .await;
    }
}

/// The same for a grant, in the form that the gateway gives a revocation.
pub async fn record_revocation(config: &Config, cx: &Context, grant: &GrantSummary) {
    let details = json!({
        "caller": grant.user,
        "source": config.sign_in.as_ref().and_then(|table| table.source(config, cx).ok()),
        "subject": grant.subject,
        "resource": grant.resource,
        "client": grant.client,
        "client_name": grant.client_name,
        "grant": grant.id,
        "verdict": "allow",
        "reason": "by-operator",
    });
    record(config, cx, "revocation", details).await;
}

/// The revision that the latest action in the trail left the seat registry at.
pub fn seat_revision(config: &Config, cx: &Context) -> Option<u64> {
    let mut latest = None;
    let read = trail::read(&files(config, cx), "\"revision\":", |line, _| {
        latest = line.revision.filter(|_| line.operator.is_some()).or(latest);
        Ok(())
    });
    read.ok().and(latest)
}

/// The users whom the trail has as blocked, and of whom `blocks` have no word at all.
pub fn lost_blocks(config: &Config, cx: &Context, blocks: &[Block]) -> BTreeSet<String> {
    let mut users = BTreeSet::new();
    drop(trail::read(
        &files(config, cx),
        r#""event":"user-"#,
        |line, _| {
            match &*line.event {
                "user-block" => users.insert(line.caller.to_string()),
                "user-unblock" => users.remove(&*line.caller),
                _ => false,
            };
            Ok(())
        },
    ));
    users.retain(|user| blocks.iter().all(|block| block.user != *user));
    users
}
