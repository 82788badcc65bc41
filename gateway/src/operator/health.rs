//! What the stores, the audit trail and the running gateway say, beyond what the configuration does.

use seatgate::Finding;

use super::journal;
use super::people::{People, roster};
use crate::config::{Config, Context};
use crate::control::{self, Health, Question};

pub const ALLOWS_NOTHING: &str =
    "its rules only deny, so every call is refused and every list is empty";
pub const ALLOW_THE_REST: &str = r#"to allow the rest, add a rule that has only effect = "allow""#;

/// What goes wrong in the gateways that run here with this configuration, or `None` if none does. With a `route`, only
/// that one's calls count.
pub async fn running(cx: &Context, route: Option<&str>) -> Option<Vec<Finding>> {
    const CHECK: &str = "running gateway";
    let all: Vec<Health> = control::ask(&cx.identity(), &Question::Health)
        .await
        .ok()
        .filter(|all| !all.is_empty())?;
    let mut findings = Vec::new();
    for health in all {
        let mut fail = |detail: String, fix: &str| findings.push(Finding::fail(CHECK, detail, fix));
        for source in health.unready_sources {
            let fix = "its log says why; it refuses a seat registry that is older than one that it has seen";
            fail(format!("its source {source} can check no token"), fix);
        }
        if let Some(error) = health.reload_error {
            fail(
                format!("it keeps an older configuration: {error}"),
                "mend that, and save the file again",
            );
        }
        if health.audit_lines_lost > 0 {
            let detail = format!(
                "it has lost {} audit line(s) since it started",
                health.audit_lines_lost
            );
            fail(
                detail,
                "check what the trail is written to, then restart it",
            );
        }
        for (path, reason, count) in health
            .failures
            .iter()
            .filter(|(path, ..)| route.is_none_or(|own| own == path))
        {
            fail(
                format!("the latest {count} call(s) on {path} failed with {reason}"),
                "its log says why",
            );
        }
    }
    Some(findings)
}

/// A gateway that starts anew cannot tell a restored registry, but the audit trail can.
pub async fn older_registry(config: &Config, cx: &mut Context) -> Option<Finding> {
    let revision = roster(config, cx).await.ok()??.revision;
    let recorded = journal::seat_revision(config, cx).filter(|recorded| *recorded > revision)?;
    Some(Finding::fail(
        "seat registry",
        format!(
            "it has revision {revision} after {recorded} was recorded, so it is an older copy and may revive seats"
        ),
        "put the newest copy back or run `seatgate restore`; or revoke and rotate again what `seatgate audit` shows",
    ))
}

/// Entries of `deny_users` that stand for nobody who is known.
pub async fn idle_denials(config: &Config, cx: &mut Context) -> Vec<String> {
    let people = if config.deny_users.is_empty() {
        None
    } else {
        People::load(config, cx).await.ok()
    };
    let note = |entry: &String| {
        let people = people.as_ref()?;
        let name = entry.trim().trim_start_matches('@');
        let meant = people.find(name).first().map(|person| person.name.as_str());
        let meant = meant.or(people.resembling(name).first().copied());
        let fix = meant
            .map(|user| format!("; for {user:?}, write that user id"))
            .unwrap_or_default();
        let is_idle = !people.all().any(|person| person.is_called(name));
        is_idle
            .then(|| format!("{name:?} in deny_users is nobody who has called or has a seat{fix}"))
    };
    config.deny_users.iter().filter_map(note).collect()
}
