//! Reading each store as the gateway would at its start.

use anyhow::bail;
use seatgate::seat::SeatError;
use seatgate::store::{ErrorKind, StoreError};

use crate::assemble::{blocks, grants, left_behind, pins};
use crate::config::{Config, Context};
use crate::operator::{health, people};

/// A line for each. One that is damaged is an error. One that cannot be reached is not, since a configuration is often
/// checked on another machine than it runs on.
pub async fn read(config: &Config, cx: &mut Context) -> anyhow::Result<Vec<String>> {
    left_behind::check(config, cx).await?;
    let mut readings: Vec<(&str, anyhow::Result<String>)> = Vec::new();
    if config.seats.is_some() {
        let describe = |roster: Option<seatgate::seat::Roster>| match roster {
            Some(roster) => format!(
                "{} seat(s), revision {}",
                roster.seats.len(),
                roster.revision
            ),
            None => "none yet, so no seat can enter until `seatgate seat mint`".to_owned(),
        };
        readings.push((
            "seat registry",
            people::roster(config, cx).await.map(describe),
        ));
    }
    if let Some(pins) = pins::open(config, cx)? {
        let accounts = pins
            .accounts()
            .await
            .map(|accounts| format!("{} account(s)", accounts.len()));
        readings.push(("user pins", accounts.map_err(Into::into)));
    }
    if let Some(blocks) = blocks::open(config, cx)? {
        let count = blocks
            .list()
            .await
            .map(|blocks| blocks.iter().filter(|block| block.in_force).count());
        if count != Ok(0) {
            readings.push((
                "user blocks",
                count
                    .map(|count| format!("{count} in force"))
                    .map_err(Into::into),
            ));
        }
    }
    if config.sign_in.is_some() {
        let grants = grants::grants(config, cx)?.list().await;
        readings.push((
            "grants",
            grants
                .map(|grants| format!("{} in force", grants.len()))
                .map_err(Into::into),
        ));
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
        let older = health::older_registry(config, cx)
            .await
            .map(|finding| format!("seat registry: {}", finding.detail));
        let warnings = older
            .into_iter()
            .chain(health::idle_denials(config, cx).await);
        lines.extend(warnings.map(|warning| format!("warning: {warning}")));
    }
    Ok(lines)
}

fn is_damage(error: &anyhow::Error) -> bool {
    matches!(
        error.downcast_ref(),
        Some(SeatError::Unusable(_) | SeatError::WrongPlane(..))
    ) || error.downcast_ref().map(StoreError::kind) == Some(ErrorKind::Damaged)
}
