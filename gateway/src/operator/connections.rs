//! What operators' commands share about callers' accounts at third parties.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use anyhow::{Context as _, bail};
use futures_util::{StreamExt, stream};
use seatgate::connections::{Connection, Connector, Owner};
use seatgate::{Identity, Refusal};
use serde::Serialize;
use serde_json::json;

use super::changes::Changes;
use super::journal::Event;
use super::people::{People, Person, roster, user_id};
use crate::assemble::{connections, records};
use crate::config::{Config, Context, Purpose};

/// The start of the issuer of every seat. Its plane follows.
const SEAT_ISSUER: &str = "urn:seatgate:plane:";
/// The most revocations that are sent to third parties at once.
const MOST_REVOCATIONS: usize = 8;

/// Returns the one person or seat whom an operator means by `user`.
///
/// # Errors
///
/// Fails if the stores cannot be read, or if `user` does not name exactly one caller with an account.
pub async fn person(user: &str, config: &Config, cx: &mut Context) -> anyhow::Result<Person> {
    let people = People::load(config, cx).await?;
    let person = match people.find(user)[..] {
        [person] => person.clone(),
        [] => bail!(
            "{user:?} matches nobody: mint their seat, or have them call once. `seatgate user list` shows the user ids"
        ),
        _ => bail!("{user:?} matches several users: give the user id from `seatgate user list`"),
    };
    match person.accounts.len() {
        0 => bail!("{user:?} has no account that a connection could belong to: use a seat"),
        1 => Ok(person),
        _ if config.shared_names => Ok(person),
        _ => {
            bail!("several accounts have called as {user:?}: have them connect on the account page")
        }
    }
}

/// Returns `person` as the owner of connections, once for each of their accounts.
pub fn owners(person: &Person) -> impl Iterator<Item = Owner<'_>> {
    let accounts = person.accounts.iter();
    accounts.map(|(issuer, subject)| Owner::new(issuer, subject, &person.name))
}

/// Whether `connection` is that of `person`, under any name that they have had.
pub fn belongs_to(connection: &Connection, person: &Person) -> bool {
    let mut accounts = person.accounts.iter();
    connection.user() == person.name
        || accounts.any(|(issuer, subject)| connection.account() == (&**issuer, &**subject))
}

/// Lists all connections, and creates no store for that.
///
/// # Errors
///
/// Fails if the store or the secret cannot be read.
pub async fn list(config: &Config, cx: &mut Context) -> anyhow::Result<Vec<Connection>> {
    if !records::exist(config, cx) {
        return Ok(Vec::new());
    }
    Ok(Connection::list(&records::open(config, cx)?).await?)
}

/// Builds the connectors of all routes that have one.
///
/// # Errors
///
/// Fails on a mistake in the configuration.
pub fn connectors(config: &Config, cx: &mut Context) -> anyhow::Result<Vec<Connector>> {
    let mut all = Vec::new();
    for index in 0..config.route.len() {
        all.extend(connections::connector(config, index, cx)?);
    }
    Ok(all)
}

/// Returns the audit event `name` for an operator's change to `connection`.
pub fn event(name: &'static str, connection: &Connection) -> Event {
    let details = json!({
        "caller": connection.user(),
        "subject": connection.account().1,
        "route": connection.route(),
        "kind": Connection::KIND,
        "grant": connection.id(),
        "verdict": "allow",
        "reason": "by-operator",
    });
    Event::new(name, details)
}

/// Removes the connections of `people` and of the revoked seats that they own, as [`remove`] does.
///
/// # Errors
///
/// Fails as [`remove`] does.
pub async fn remove_of(
    people: &BTreeMap<String, Person>,
    changes: &mut Changes,
    config: &Config,
    cx: &mut Context,
) -> anyhow::Result<()> {
    if !are_used(config) {
        return Ok(());
    }
    let mut theirs = list(config, cx).await?;
    theirs.retain(|it| people.values().any(|person| belongs_to(it, person)));
    remove(theirs, changes, config, cx).await?;
    let owned = people.values().flat_map(|person| &person.owned_seats);
    remove_of_ended_seats(&Vec::from_iter(owned.cloned()), changes, config, cx).await
}

/// Removes the keys of those of the seats `names` that are revoked, have expired or do not exist.
/// A seat's account is its name, so the next seat of that name would otherwise act with them.
///
/// # Errors
///
/// Fails if the registry cannot be read, or as [`remove`] does.
pub async fn remove_of_ended_seats(
    names: &[String],
    changes: &mut Changes,
    config: &Config,
    cx: &mut Context,
) -> anyhow::Result<()> {
    if names.is_empty() || !are_used(config) {
        return Ok(());
    }
    let mut ended: BTreeSet<&str> = names.iter().map(|name| user_id(name)).collect();
    let mut own_issuer = None;
    if let Some(roster) = roster(config, cx).await? {
        own_issuer = Some(roster.issuer);
        for seat in roster.seats {
            if !seat.revoked && !seat.terms.is_expired() {
                ended.remove(seat.name.as_str());
            }
        }
    }
    let mut theirs = list(config, cx).await?;
    theirs.retain(|it| {
        let (issuer, name) = it.account();
        // A registry that was deleted has left the keys of all its seats.
        let is_seat = match &own_issuer {
            Some(own) => issuer == own,
            None => issuer.starts_with(SEAT_ISSUER),
        };
        is_seat && ended.contains(name)
    });
    delete(&mut theirs, changes, config, cx).await?;
    // Not on stdout, where `seat mint --print` writes only the token.
    for connection in &theirs {
        eprintln!("{}", revoke(connection, &[]).await);
    }
    Ok(())
}

/// Whether any route acts with its callers' own accounts.
fn are_used(config: &Config) -> bool {
    let mut tables = config.route.iter().flat_map(|route| &route.upstream_token);
    tables.any(|table| table.is_connection())
}

/// Deletes `chosen` from the store, and leaves in it those that still existed.
async fn delete(
    chosen: &mut Vec<Connection>,
    changes: &mut Changes,
    config: &Config,
    cx: &mut Context,
) -> anyhow::Result<()> {
    if chosen.is_empty() {
        return Ok(());
    }
    let written = Connection::remove(&records::open(config, cx)?, chosen).await?;
    let removed: BTreeSet<&str> = written.value.iter().map(String::as_str).collect();
    chosen.retain(|it| removed.contains(it.id()));
    let events = chosen.iter().map(|it| event("revocation", it)).collect();
    changes.commit(written, events).await;
    Ok(())
}

/// Deletes `chosen`, then asks each third party to revoke its tokens, and says what came of each.
///
/// # Errors
///
/// Fails if the store cannot be written, or the routes cannot be built. A third party that does not revoke a token is
/// only reported.
pub async fn remove(
    mut chosen: Vec<Connection>,
    changes: &mut Changes,
    config: &Config,
    cx: &mut Context,
) -> anyhow::Result<()> {
    delete(&mut chosen, changes, config, cx).await?;
    if chosen.is_empty() {
        return Ok(());
    }
    let connectors =
        connectors(config, cx).context("the connections are deleted, but not revoked")?;
    let mut revocations = stream::iter(&chosen)
        .map(|connection| revoke(connection, &connectors))
        .buffered(MOST_REVOCATIONS);
    while let Some(line) = revocations.next().await {
        say!("{line}");
    }
    Ok(())
}

/// Has the third party revoke a deleted connection, and returns what to tell the operator.
async fn revoke(connection: &Connection, connectors: &[Connector]) -> String {
    let outcome = match connectors.iter().find(|it| it.serves(connection)) {
        Some(connector) => connector.revoke(connection).await,
        None => Ok(false),
    };
    let there = match outcome {
        Ok(true) => "and the third party has revoked it".to_owned(),
        Ok(false) => "which stays valid at the third party until it is revoked there".to_owned(),
        Err(error) => format!("which the third party did not revoke: {error}"),
    };
    let (user, route) = (connection.user(), connection.route());
    format!("  removed the connection of {user:?} to {route}, {there}")
}

/// Says, for `explain`, whether `caller` has connected an account for `config.route[index]`, and which redirect URI to
/// register. Returns `None` if the route needs no account.
///
/// # Errors
///
/// Fails on a mistake in the configuration, or if the store cannot be read.
pub async fn explain(
    index: usize,
    caller: Option<&Identity>,
    cx: &Context,
) -> anyhow::Result<Option<Explained>> {
    // A simulation has taken `upstream_token` out of its configuration.
    let (config, mut cx) = cx.for_purpose(Purpose::Check).into_config()?;
    let Some(connector) = connections::connector(&config, index, &mut cx)? else {
        return Ok(None);
    };
    let mut status = None;
    let mut refusal = None;
    if let Some(caller) = caller {
        let owner = Owner::of(caller);
        let own = connector.connection(owner).await?;
        status = Some(own.map_or("not-connected", |it| it.state().name()));
        let is_seat = caller.issuer().starts_with(SEAT_ISSUER);
        refusal = connector.check(owner, is_seat).await.err();
    }
    Ok(Some(Explained {
        route: config.route[index].path.clone(),
        status,
        refusal,
        redirect_uri: connector.redirect_uri().map(str::to_owned),
    }))
}

/// What `explain` says about a route that acts with its caller's own account.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Explained {
    route: String,
    /// `None` if the caller is not known.
    status: Option<&'static str>,
    /// What a call gets that everything else lets through.
    #[serde(skip)]
    pub refusal: Option<Refusal>,
    redirect_uri: Option<String>,
}

impl fmt::Display for Explained {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} acts with the caller's own account at a third party.",
            self.route
        )?;
        match self.status {
            Some("connected") => f.write_str(" They have connected one.")?,
            Some("not-connected") => {
                f.write_str(" They have connected none, so their calls get not-connected.")?
            }
            Some(status) => write!(
                f,
                " Their connection is {status}, so they have to connect again."
            )?,
            None => {}
        }
        match &self.redirect_uri {
            Some(uri) => write!(f, " The redirect URI to register there is {uri}"),
            None => Ok(()),
        }
    }
}
