//! `seatgate seat list`: formats the seats as a table or as JSON.

use jiff::Timestamp;
use seatgate::seat::{Registry, Roster, Seat, SeatError};
use serde_json::{Value, json};

const WIDEST_NAME: usize = 128;

/// Returns the text that `seat list` prints.
///
/// # Errors
///
/// Fails if the registry cannot be read.
pub async fn report(registry: &Registry, as_json: bool) -> Result<String, SeatError> {
    let roster = registry.list().await?;
    Ok(if as_json {
        format!("{:#}\n", document(&roster, registry))
    } else {
        table(&roster)
    })
}

fn document(roster: &Roster, registry: &Registry) -> Value {
    let seat = |seat: &Seat| {
        json!({
            "name": seat.name,
            "status": status(seat),
            "generation": seat.generation,
            "mintedAt": seat.minted_at,
            "revokedAt": seat.revoked_at,
            "expiresAt": expiry(seat),
            "groups": seat.terms.groups(),
            "owner": seat.terms.owner().map(|owner| &owner.user),
            "tokenFile": registry.token_path(&seat.name).map(|path| path.display().to_string()),
        })
    };
    let seats: Vec<Value> = roster.seats.iter().map(seat).collect();
    json!({"plane": roster.plane, "generation": roster.generation, "revision": roster.revision, "seats": seats})
}

fn table(roster: &Roster) -> String {
    // Memory Core's registries can hold any text, terminal escapes included.
    let shown = |text: &str| text.escape_debug().to_string();
    let mut width = "SEAT".len();
    for seat in &roster.seats {
        width = shown(&seat.name).len().clamp(width, WIDEST_NAME);
    }
    let line = |name: &str, status: &str, generation: &str, since: &str| {
        format!("{name:width$}  {status:7}  {generation:10}  {since}\n")
    };
    let Roster {
        plane,
        generation,
        revision,
        ..
    } = roster;
    let mut text = format!("plane {plane}, generation {generation}, revision {revision}\n");
    text += &line("SEAT", "STATUS", "GENERATION", "SINCE");
    for seat in &roster.seats {
        let since = seat
            .revoked_at
            .as_deref()
            .or(seat.minted_at.as_deref())
            .unwrap_or("-");
        text += &line(
            &shown(&seat.name),
            status(seat),
            &seat.generation.to_string(),
            &(shown(since) + &terms(seat)),
        );
    }
    text
}

fn status(seat: &Seat) -> &'static str {
    if seat.revoked {
        "revoked"
    } else if seat.terms.is_expired() {
        "expired"
    } else {
        "active"
    }
}

fn expiry(seat: &Seat) -> Option<Timestamp> {
    Timestamp::try_from(seat.terms.expires_at()?).ok()
}

/// Describes the seat's expiry, groups and owner, for the end of its line.
fn terms(seat: &Seat) -> String {
    let mut text = String::new();
    if let Some(time) = expiry(seat) {
        text += &format!("  until {time:.0}");
    }
    if !seat.terms.groups().is_empty() {
        text += &format!("  groups {}", seat.terms.groups().join(",").escape_debug());
    }
    if let Some(owner) = seat.terms.owner() {
        text += &format!("  owner {}", owner.user.escape_debug());
    }
    text
}
