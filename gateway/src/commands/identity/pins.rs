//! `seatgate identity pins`, `pin` and `unpin`.

use std::io::Read;
use std::path::{Path, PathBuf};

use seatgate::graph::Graph;
use seatgate::{PinChange, PinnedAccount, UserPins};
use serde_json::json;

use super::{Target, require_graph};
use crate::assemble::{graph, pins};
use crate::config::pins::{Place, place};
use crate::config::{Purpose, state};
use crate::error::UsageError;
use crate::operator::changes::Changes;
use crate::operator::journal::Event;

const LONGEST_INPUT: u64 = 256 << 20;

/// The subcommands that work on user pins.
#[derive(clap::Subcommand)]
pub enum Action {
    /// List the accounts, the user ids pinned to them, and their other names
    Pins {
        /// Print a JSON array, which `identity pin` reads
        #[arg(long)]
        json: bool,
    },
    /// Give user ids, with all their data, to the accounts that a file lists
    Pin {
        /// A JSON array as `identity pins --json` prints it, or - for stdin
        file: PathBuf,
    },
    /// Hand a user id, with all its data, to the next account that signs in with it
    Unpin {
        /// The user id
        #[arg(required_unless_present = "issuer", conflicts_with = "issuer")]
        login: Option<String>,
        /// Free every user id that an account at this issuer holds
        #[arg(long, value_name = "URL")]
        issuer: Option<String>,
    },
}

/// The pins, and the graph if there is one.
struct OpenPins {
    pins: UserPins,
    graph: Option<Graph>,
}

/// Runs one of these subcommands, and returns the lines to print.
pub(super) async fn run(
    action: &Action,
    target: &Target,
    changes: &mut Changes,
) -> anyhow::Result<Vec<String>> {
    let line = match action {
        Action::Pins { json } => return list(&open(target, Purpose::Check)?.pins, *json).await,
        Action::Pin { file } => pin(&read(file)?, target, changes).await?,
        Action::Unpin { login, issuer } => {
            require_store(target)?;
            let store = open(target, Purpose::Run)?;
            let event = Event::new("identity-unpin", json!({"caller": login, "issuer": issuer}));
            match issuer {
                Some(issuer) => unpin_issuer(&store, issuer, event, changes).await?,
                None => unpin(&store, login.as_deref().unwrap_or_default(), event, changes).await?,
            }
        }
    };
    Ok(vec![line])
}

fn open(target: &Target, purpose: Purpose) -> anyhow::Result<OpenPins> {
    let cx = match target {
        Target::Configured(_, cx) => cx,
        Target::File(path) => {
            require_graph(path)?;
            let graph = match purpose {
                Purpose::Run => Graph::open(path)?,
                Purpose::Check => Graph::open_read_only(path)?,
            };
            return Ok(OpenPins {
                pins: UserPins::in_graph(&graph),
                graph: Some(graph),
            });
        }
    };
    let (config, mut cx) = cx.for_purpose(purpose).into_config()?;
    let mut graph = None;
    if config.graph.is_some() {
        graph = Some(graph::open(&config, &mut cx)?.get());
    }
    // A graph pins its nodes whatever `user_pins` says.
    let pins = pins::open(&config, &mut cx)?.or_else(|| graph.as_ref().map(UserPins::in_graph));
    let Some(pins) = pins else {
        let message = "no user pins are kept: set user_pins to a file";
        return Err(cx.error("user_pins", message).into());
    };
    Ok(OpenPins { pins, graph })
}

/// Refuses a file of pins that does not exist. That is a wrong path, and `unpin` must not create it.
fn require_store(target: &Target) -> Result<(), UsageError> {
    let Target::Configured(config, cx) = target else {
        return Ok(());
    };
    let file = match place(config, cx)? {
        Place::File(path) if config.graph.is_none() => Some(path),
        Place::Graph | Place::Off => state::graph(config, cx),
        Place::File(_) | Place::Redis => None,
    };
    match file {
        Some(path) if !path.exists() => Err(UsageError::new(format!(
            "there are no user pins at {}: check the path",
            path.display()
        ))),
        _ => Ok(()),
    }
}

async fn list(pins: &UserPins, as_json: bool) -> anyhow::Result<Vec<String>> {
    let accounts = pins.accounts().await?;
    Ok(if as_json {
        vec![serde_json::to_string_pretty(&accounts)?]
    } else if accounts.is_empty() {
        vec!["no user id is pinned".to_owned()]
    } else {
        accounts.iter().map(describe).collect()
    })
}

async fn pin(
    accounts: &[PinnedAccount],
    target: &Target,
    changes: &mut Changes,
) -> anyhow::Result<String> {
    let store = open(target, Purpose::Run)?;
    let written = store.pins.apply(PinChange::Pin(accounts)).await?;
    let event = Event::new("identity-pin", json!({}));
    let displaced = changes.commit(written, vec![event]).await;
    Ok(format!(
        "accounts pinned: {}; others that lost a user id: {displaced}",
        accounts.len()
    ))
}

async fn unpin(
    store: &OpenPins,
    login: &str,
    event: Event,
    changes: &mut Changes,
) -> anyhow::Result<String> {
    let written = store.pins.apply(PinChange::Unpin(login)).await?;
    if written.value == 0 {
        let Some(graph) = &store.graph else {
            return Err(not_pinned(&format!("{login:?}")));
        };
        // A node from Memory Core's own login has no pin, but an account id that stands in for one.
        graph.unpin(login).await?;
    }
    changes.commit(written, vec![event]).await;
    Ok(format!(
        "unpinned {login:?}: the next account with that name gets it, with all its data"
    ))
}

async fn unpin_issuer(
    store: &OpenPins,
    issuer: &str,
    event: Event,
    changes: &mut Changes,
) -> anyhow::Result<String> {
    let written = store.pins.apply(PinChange::UnpinIssuer(issuer)).await?;
    if written.value == 0 {
        return Err(not_pinned(&format!("the issuer {issuer:?}")));
    }
    let count = changes.commit(written, vec![event]).await;
    Ok(format!(
        "accounts unpinned: {count}; the next with each name gets it, with all its data"
    ))
}

fn not_pinned(what: &str) -> anyhow::Error {
    UsageError::new(format!(
        "there is no pin for {what}: `seatgate identity pins` shows the exact spelling"
    ))
    .into()
}

/// Reads the accounts that `identity pin` is given, from a file or from stdin.
fn read(file: &Path) -> Result<Vec<PinnedAccount>, UsageError> {
    let name = file.display();
    let mut text = String::new();
    let outcome = if file == Path::new("-") {
        std::io::stdin()
            .take(LONGEST_INPUT)
            .read_to_string(&mut text)
    } else {
        std::fs::File::open(file)
            .and_then(|file| file.take(LONGEST_INPUT).read_to_string(&mut text))
    };
    outcome
        .map_err(|error| UsageError::new(format!("cannot read {name} as UTF-8 text: {error}")))?;
    serde_json::from_str(text.trim_start_matches('\u{feff}')).map_err(|error| {
        UsageError::new(format!(
            "{name}: {error}; write a list as `seatgate identity pins --json` prints it"
        ))
    })
}

/// Returns an account's line for `pins`. Callers choose their own names, so those are escaped for the terminal.
fn describe(account: &PinnedAccount) -> String {
    let name = match &account.name {
        Some(name) => format!("{name:?}"),
        None => "(no user id)".to_owned(),
    };
    let mut line = format!("{name}  {:?} at {:?}", account.subject, account.issuer);
    if !account.aliases.is_empty() {
        line += &format!("; also seen as {:?}", account.aliases);
    }
    if !account.reserved.is_empty() {
        line += &format!("; reserves {:?}", account.reserved);
    }
    line
}
