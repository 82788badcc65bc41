//! Finds faults that the configuration alone does not show: in the stores, the audit trail and the running gateway.

use seatgate::Finding;

use super::journal;
use super::people::{People, roster, user_id};
use crate::assemble::{blocks, grants, graph, pins, records};
use crate::config::{Config, Context};
use crate::control::{self, Health, Question};
use crate::error::UsageError;

/// The fix for a route that has rules, and no allow rule.
pub const ALLOW_THE_REST: &str = r#"to allow the rest, add a rule that has only effect = "allow""#;
/// The fix for a server that differs from its tool lock.
pub const REVIEW_THE_LOCK: &str =
    "review it with `seatgate tools diff`, and accept it with `seatgate tools lock`";
/// The most items that one finding names.
const MOST_NAMED: usize = 10;
/// For how many unmatched entries of `deny_users` a similar name is sought.
const MOST_SEARCHES: usize = 20;

/// Asks the gateways that run here with this configuration what goes wrong in them. Returns `None` if none runs.
/// With a `route`, only that route's failed calls count.
pub async fn running(cx: &Context, route: Option<&str>) -> Option<Vec<Finding>> {
    let all: Vec<Health> = control::ask(&cx.identity(), &Question::Health).await.ok()?;
    if all.is_empty() {
        return None;
    }
    let mut findings = Vec::new();
    for health in all {
        for (detail, fix) in faults(health, route) {
            findings.push(Finding::fail("running gateway", detail, fix));
        }
    }
    Some(findings)
}

/// Checks the graph, the pins, the blocks and the records of every kind, and compares the stores with the audit
/// trail. The seat registry and the grants are also checked with their sources.
///
/// # Errors
///
/// Fails if the configuration of a store is wrong.
pub async fn stores(config: &Config, cx: &mut Context) -> Result<Vec<Finding>, UsageError> {
    let mut findings = graph::diagnose(config, cx);
    findings.extend(pins::diagnose(config, cx).await?);
    if let Some(store) = blocks::open(config, cx)? {
        findings.extend(store.diagnose().await);
        if let Ok(blocks) = store.list().await {
            let lost = journal::lost_blocks(config, cx, &blocks);
            if !lost.is_empty() {
                findings.push(Finding::fail(
                    "user blocks",
                    format!("the store has lost the blocks of {lost:?}, so a restart lets them in"),
                    "run `seatgate restore`, or block or unblock each again",
                ));
            }
        }
    }
    findings.extend(records::diagnose(config, cx).await?);
    findings.extend(older_registry(config, cx).await);
    findings.extend(revived_grants(config, cx).await);
    Ok(findings)
}

/// Reports a seat registry that is older than the audit trail says. A gateway that has just started cannot tell.
pub async fn older_registry(config: &Config, cx: &mut Context) -> Option<Finding> {
    let revision = roster(config, cx).await.ok()??.revision;
    let recorded = journal::seat_revision(config, cx)?;
    if recorded <= revision {
        return None;
    }
    Some(Finding::fail(
        "seat registry",
        format!(
            "it has revision {revision} after {recorded} was recorded, so it is an older copy and may revive seats"
        ),
        "put the newest copy back or run `seatgate restore`; or revoke and rotate again what `seatgate audit` shows",
    ))
}

/// Describes each entry of `deny_users` that matches nobody who is known.
pub async fn idle_denials(config: &Config, cx: &mut Context) -> Vec<String> {
    let mut notes = Vec::new();
    if config.deny_users.is_empty() {
        return notes;
    }
    let Ok(people) = People::load(config, cx).await else {
        return notes;
    };
    for entry in &config.deny_users {
        let name = user_id(entry);
        if people.has_name(name) {
            continue;
        }
        let mut meant = people.find(name).first().map(|it| it.name.as_str());
        if meant.is_none() && notes.len() < MOST_SEARCHES {
            meant = people.resembling(name).first().copied();
        }
        let mut note = format!("{name:?} in deny_users is nobody who has called or has a seat");
        if let Some(user) = meant {
            note += &format!("; for {user:?}, write that user id");
        }
        notes.push(note);
    }
    notes
}

/// Joins the first few of `items`, and counts the rest.
pub fn some_of(items: &[String]) -> String {
    let named = items[..items.len().min(MOST_NAMED)].join(", ");
    match items.len().saturating_sub(MOST_NAMED) {
        0 => named,
        rest => format!("{named}, and {rest} more"),
    }
}

/// Reports grants that are in force although the audit trail has them as revoked.
async fn revived_grants(config: &Config, cx: &mut Context) -> Option<Finding> {
    let in_force = grants::grants(config, cx).ok()?.list().await.ok()?;
    let revoked = journal::revoked_grants(config, cx);
    let revived = in_force.iter().filter(|grant| revoked.contains(&grant.id));
    match revived.count() {
        0 => None,
        count => Some(Finding::fail(
            "grants",
            format!("{count} that were revoked are in force again, so the store is an older copy"),
            "put the newest copy back, or run `seatgate restore`",
        )),
    }
}

/// Lists what is wrong in one gateway, each with its fix.
fn faults(health: Health, route: Option<&str>) -> Vec<(String, &'static str)> {
    let mut faults = Vec::new();
    if health.is_leaving {
        faults.push((
            "it is not ready, because it was drained or is shutting down".to_owned(),
            "restart it",
        ));
    }
    for source in health.unready_sources {
        faults.push((
            format!("its source {source} can check no token"),
            "its log says why; it refuses a seat registry that is older than one that it has seen",
        ));
    }
    if let Some(error) = health.reload_error {
        faults.push((
            format!("it keeps an older configuration: {error}"),
            "correct that, and save the file again",
        ));
    }
    let lost = health.audit_lines_lost;
    if lost > 0 {
        faults.push((
            format!("it has lost {lost} audit line(s) since it started"),
            "check what the trail is written to, then restart it",
        ));
    }
    for (path, changes) in health.tool_changes {
        if route.is_none_or(|route| route == path) {
            let changes = some_of(&changes);
            faults.push((
                format!("in the last 15 minutes {path} differed from its tool lock: {changes}"),
                REVIEW_THE_LOCK,
            ));
        }
    }
    for (path, reason, count) in health.failures {
        if route.is_none_or(|route| route == path) {
            faults.push((
                format!("the latest {count} call(s) on {path} failed with {reason}"),
                "its log says why",
            ));
        }
    }
    faults
}
