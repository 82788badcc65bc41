//! Reads each store as the gateway would at its start.

use anyhow::bail;
use seatgate::seat::{Roster, SeatError};
use seatgate::store::{ErrorKind, StoreError};

use crate::assemble::{blocks, grants, left_behind, pins};
use crate::config::{Config, Context};
use crate::operator::{health, people};

/// Returns a line about each store. One that cannot be reached gets a warning, since a
/// configuration is often checked on another machine than it runs on.
///
/// # Errors
///
/// Fails if a store is damaged, or if `state` would leave data behind.
pub async fn read(config: &Config, cx: &mut Context) -> anyhow::Result<Vec<String>> {
    left_behind::check(config, cx).await?;
    let mut readings: Vec<(&str, anyhow::Result<String>)> = Vec::new();
    if config.seats.is_some() {
        let reading = people::roster(config, cx).await.map(describe_roster);
        readings.push(("seat registry", reading));
    }
    if let Some(pins) = pins::open(config, cx)? {
        let accounts = pins.accounts().await;
        let reading = accounts.map(|accounts| format!("{} account(s)", accounts.len()));
        readings.push(("user pins", reading.map_err(Into::into)));
    }
    if let Some(blocks) = blocks::open(config, cx)? {
        match blocks.list().await {
            Ok(blocks) => {
                let count = blocks.iter().filter(|block| block.in_force).count();
                if count > 0 {
                    readings.push(("user blocks", Ok(format!("{count} in force"))));
                }
            }
            Err(error) => readings.push(("user blocks", Err(error.into()))),
        }
    }
    if config.sign_in.is_some() {
        let grants = grants::grants(config, cx)?.list().await;
        let reading = grants.map(|grants| format!("{} in force", grants.len()));
        readings.push(("grants", reading.map_err(Into::into)));
    }

    let mut lines = Vec::new();
    let mut are_all_read = true;
    for (store, reading) in readings {
        match reading {
            Ok(text) => lines.push(format!("{store}: {text}")),
            Err(error) if is_damage(&error) => bail!("{} is valid, but {error}", cx.name()),
            Err(error) => {
                lines.push(format!("warning: {store}: not read from here: {error}"));
                are_all_read = false;
            }
        }
    }
    if are_all_read {
        if let Some(finding) = health::older_registry(config, cx).await {
            lines.push(format!("warning: seat registry: {}", finding.detail));
        }
        for note in health::idle_denials(config, cx).await {
            lines.push(format!("warning: {note}"));
        }
    }
    Ok(lines)
}

fn describe_roster(roster: Option<Roster>) -> String {
    match roster {
        Some(roster) => format!(
            "{} seat(s), revision {}",
            roster.seats.len(),
            roster.revision
        ),
        None => "none yet, so no seat can enter until `seatgate seat mint`".to_owned(),
    }
}

fn is_damage(error: &anyhow::Error) -> bool {
    matches!(
        error.downcast_ref(),
        Some(SeatError::Unusable(_) | SeatError::WrongPlane(..))
    ) || error.downcast_ref().map(StoreError::kind) == Some(ErrorKind::Damaged)
}
