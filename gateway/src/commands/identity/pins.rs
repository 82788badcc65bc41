//! `seatgate identity pins`, `pin` and `unpin`.

use std::io::Read;
use std::path::{Path, PathBuf};

use seatgate::graph::Graph;
use seatgate::store::{ErrorKind, StoreError};
use seatgate::{PinnedAccount, UserPins};

use super::existing;
use crate::assemble::{graph, pins};
use crate::config::pins::{Place, place};
use crate::config::{ConfigFlag, Purpose};
use crate::error::UsageError;

const LONGEST_INPUT: u64 = 256 << 20;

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

pub async fn run(
    action: &Action,
    flag: &ConfigFlag,
    db: Option<&Path>,
) -> anyhow::Result<Vec<String>> {
    let lines = match action {
        Action::Pins { json } => list(&open(flag, db, Purpose::Check)?.0, *json).await,
        Action::Pin { file } => pin(&read(file)?, flag, db).await,
        Action::Unpin { login, issuer } => {
            // A store that is not there is a wrong path, and must not be made.
            open(flag, db, Purpose::Check)?
                .2
                .as_deref()
                .map(existing_store)
                .transpose()?;
            let (pins, graph, _) = open(flag, db, Purpose::Run)?;
            match issuer {
                Some(issuer) => unpin_issuer(&pins, issuer).await,
                None => unpin(&pins, graph, login.as_deref().unwrap_or_default()).await,
            }
        }
    };
    lines.map_err(|error| match error.downcast_ref().map(StoreError::kind) {
        Some(ErrorKind::Damaged | ErrorKind::InvalidInput) => {
            UsageError::new(error.to_string()).into()
        }
        _ => error,
    })
}

/// The pins, the graph if there is one, and the file that holds the pins if one does.
fn open(
    flag: &ConfigFlag,
    db: Option<&Path>,
    purpose: Purpose,
) -> anyhow::Result<(UserPins, Option<Graph>, Option<PathBuf>)> {
    if let Some(path) = db.map(existing).transpose()? {
        let graph = if purpose == Purpose::Run {
            Graph::open(path)
        } else {
            Graph::open_read_only(path)
        }?;
        return Ok((UserPins::in_graph(&graph), Some(graph), None));
    }
    let (config, mut cx) = flag.load(purpose)?;
    let graph = config
        .graph
        .as_ref()
        .map(|_| graph::open(&config, &mut cx))
        .transpose()?;
    let file = match place(&config, &cx)? {
        Place::File(path) => Some(path).filter(|_| graph.is_none()),
        Place::Graph | Place::Off => graph::path(&config, &cx).ok(),
        Place::Redis => None,
    };
    // A graph pins its nodes whatever `user_pins` says.
    let pins = pins::open(&config, &mut cx)?.or_else(|| graph.as_deref().map(UserPins::in_graph));
    let pins = pins.ok_or_else(|| {
        cx.error(
            "user_pins",
            "no user pins are kept: set user_pins to a file",
        )
    })?;
    Ok((pins, graph.as_deref().cloned(), file))
}

fn existing_store(path: &Path) -> Result<(), UsageError> {
    let missing = || {
        UsageError::new(format!(
            "there are no user pins at {}: check the path",
            path.display()
        ))
    };
    path.exists().then_some(()).ok_or_else(missing)
}

async fn list(pins: &UserPins, json: bool) -> anyhow::Result<Vec<String>> {
    let accounts = pins.accounts().await?;
    Ok(if json {
        vec![serde_json::to_string_pretty(&accounts)?]
    } else if accounts.is_empty() {
        vec!["no user id is pinned".to_owned()]
    } else {
        accounts.iter().map(describe).collect()
    })
}

async fn pin(
    accounts: &[PinnedAccount],
    flag: &ConfigFlag,
    db: Option<&Path>,
) -> anyhow::Result<Vec<String>> {
    let displaced = open(flag, db, Purpose::Run)?.0.pin(accounts).await?;
    Ok(vec![format!(
        "accounts pinned: {}; others that lost a user id: {displaced}",
        accounts.len()
    )])
}

async fn unpin(pins: &UserPins, graph: Option<Graph>, login: &str) -> anyhow::Result<Vec<String>> {
    match (pins.unpin(login).await?, graph) {
        // A node from Memory Core's own login has no pin, but an account id that stands in for one.
        (0, Some(graph)) => drop(graph.unpin(login).await?),
        (0, None) => return Err(not_pinned(&format!("{login:?}"))),
        _ => {}
    }
    Ok(vec![format!(
        "unpinned {login:?}: the next account with that name gets it, with all its data"
    )])
}

async fn unpin_issuer(pins: &UserPins, issuer: &str) -> anyhow::Result<Vec<String>> {
    match pins.unpin_issuer(issuer).await? {
        0 => Err(not_pinned(&format!("the issuer {issuer:?}"))),
        count => Ok(vec![format!(
            "accounts unpinned: {count}; the next with each name gets it, with all its data"
        )]),
    }
}

fn not_pinned(what: &str) -> anyhow::Error {
    UsageError::new(format!(
        "there is no pin for {what}: `seatgate identity pins` shows the exact spelling"
    ))
    .into()
}

fn read(file: &Path) -> Result<Vec<PinnedAccount>, UsageError> {
    let name = file.display();
    let mut text = String::new();
    let done = if file == Path::new("-") {
        std::io::stdin()
            .take(LONGEST_INPUT)
            .read_to_string(&mut text)
    } else {
        std::fs::File::open(file)
            .and_then(|file| file.take(LONGEST_INPUT).read_to_string(&mut text))
    };
    done.map_err(|error| UsageError::new(format!("cannot read {name} as UTF-8 text: {error}")))?;
    serde_json::from_str(text.trim_start_matches('\u{feff}')).map_err(|error| {
        UsageError::new(format!(
            "{name}: {error}; write a list as `seatgate identity pins --json` prints it"
        ))
    })
}

/// Callers choose their own names, so those are escaped on their way to a terminal.
fn describe(account: &PinnedAccount) -> String {
    let name = account
        .name
        .as_ref()
        .map_or_else(|| "(no user id)".to_owned(), |name| format!("{name:?}"));
    let lists = [
        ("also seen as", &account.aliases),
        ("reserves", &account.reserved),
    ];
    let lists = lists
        .iter()
        .filter(|(_, names)| !names.is_empty())
        .map(|(label, names)| format!("; {label} {names:?}"));
    format!(
        "{name}  {:?} at {:?}{}",
        account.subject,
        account.issuer,
        lists.collect::<String>()
    )
}
