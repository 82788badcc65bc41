//! Restores the seat registry, and withdraws again the tokens that the audit trail has as withdrawn.

use std::collections::HashSet;

use jiff::Timestamp;
use seatgate::seat::{Registry, Restored, Seat, SeatBackup, SeatChange, SeatError};
use seatgate::store::Written;

use super::history::History;
use crate::operator::changes::Changes;

/// Restores `backup`, which was made at `made_at`, and returns the registry's revision afterwards. `blocked` are the
/// seats of blocked users, which are revoked too.
pub(super) async fn restore(
    registry: &Registry,
    backup: &SeatBackup,
    made_at: Timestamp,
    history: &History,
    blocked: &HashSet<&str>,
    changes: &mut Changes,
) -> anyhow::Result<u64> {
    // Events have times in whole milliseconds.
    let since = Timestamp::from_millisecond(made_at.as_millisecond())?;
    let mut revoked = Vec::new();
    for (name, seat) in &history.seats {
        if seat.revoked_at.is_some_and(|time| time >= since) {
            revoked.push(name.clone());
        }
    }
    let was_rotated = |name: &str| history.rotations_of(name).any(|it| it.recorded_at >= since);
    let mut with_blocked = revoked.clone();
    with_blocked.extend(blocked.iter().map(ToString::to_string));

    let mut outcome = registry.restore(backup, &with_blocked, was_rotated).await;
    // The registry may be read-only, as a Kubernetes Secret is. The blocks keep their seats out all the same.
    if let Err(error) = &outcome
        && let Ok(unchanged) = registry.restore(backup, &revoked, was_rotated).await
    {
        let mut names: Vec<String> = active_seats(registry).await?.map(|it| it.name).collect();
        names.retain(|name| blocked.contains(name.as_str()));
        say!(
            "{names:?} are blocked, but revoke their seats too where the registry is made: {error}"
        );
        outcome = Ok(unchanged);
    }
    let restored = outcome.map_err(|error| {
        anyhow::anyhow!("{error}. If it is made elsewhere, revoke {with_blocked:?} there.")
    })?;
    describe(&restored);
    commit(restored, changes).await;
    withdraw_again(registry, history, changes).await?;
    Ok(registry.list().await?.revision)
}

/// Repairs the live registry when the backup has none, as when it was made before the first mint.
pub(super) async fn repair(
    registry: &Registry,
    history: &History,
    changes: &mut Changes,
) -> Result<(), SeatError> {
    withdraw_again(registry, history, changes).await?;
    // Restoring the registry over itself lets gateways that saw a rollback trust it again.
    if let Some(live) = registry.backup().await? {
        commit(registry.restore(&live, &[], |_| false).await?, changes).await;
    }
    Ok(())
}

/// Withdraws every token that was minted before the trail's latest revocation or rotation of its seat.
///
/// This finds what the backup cannot show: a registry that was rolled back to before or after the backup.
async fn withdraw_again(
    registry: &Registry,
    history: &History,
    changes: &mut Changes,
) -> Result<(), SeatError> {
    let mut to_revoke = Vec::new();
    let mut to_rotate = Vec::new();
    let mut active = 0;
    for seat in active_seats(registry).await? {
        let minted_at: Option<Timestamp> = seat.minted_at.and_then(|time| time.parse().ok());
        let minted_at = minted_at.unwrap_or(Timestamp::MIN);
        let revoked_at = history.seats.get(&seat.name).and_then(|it| it.revoked_at);
        if revoked_at.is_some_and(|time| minted_at <= time) {
            to_revoke.push(seat.name);
            continue;
        }
        active += 1;
        let is_replaced = history
            .rotations_of(&seat.name)
            .any(|it| it.withdraws_before.is_some_and(|time| minted_at < time));
        if is_replaced {
            to_rotate.push(seat.name);
        }
    }

    if to_revoke.is_empty() && to_rotate.is_empty() {
        return Ok(());
    }
    // The trail has the events of these changes already.
    if !to_revoke.is_empty() {
        let written = registry
            .apply(SeatChange::Revoke(to_revoke.clone()))
            .await?;
        changes.commit(written, Vec::new()).await;
    }
    if active > 1 && to_rotate.len() == active {
        let written = registry.apply(SeatChange::RotateAll).await?;
        changes.commit(written, Vec::new()).await;
    } else if !to_rotate.is_empty()
        && let Some(live) = registry.backup().await?
    {
        // Restoring the registry over itself rotates any number of seats in one write.
        let names: HashSet<&str> = to_rotate.iter().map(String::as_str).collect();
        let restored = registry
            .restore(&live, &[], |name| names.contains(name))
            .await?;
        commit(restored, changes).await;
    }
    say!("seat registry: revoked again: {to_revoke:?}; given a new token again: {to_rotate:?}");
    Ok(())
}

/// Passes on the warning of a restore that a replica did not confirm.
async fn commit(restored: Restored, changes: &mut Changes) {
    let written = Written {
        value: (),
        unconfirmed: restored.unconfirmed,
    };
    changes.commit(written, Vec::new()).await;
}

/// Lists the seats that are not revoked. Without a registry there are none.
async fn active_seats(registry: &Registry) -> Result<impl Iterator<Item = Seat>, SeatError> {
    let seats = match registry.list().await {
        Ok(roster) => roster.seats,
        Err(SeatError::NoRegistry(_)) => Vec::new(),
        Err(error) => return Err(error),
    };
    Ok(seats.into_iter().filter(|seat| !seat.revoked))
}

fn describe(restored: &Restored) {
    let verb = if restored.registry {
        "restored"
    } else {
        "kept, since it is no older"
    };
    let files = &restored.token_files;
    say!("seat registry: {verb}; token files written: {files:?}");
    if !restored.missing.is_empty() {
        say!(
            "  it was begun anew, and lacks the seats {:?}; for the backup's, remove the registry and restore again",
            restored.missing
        );
    }
}
