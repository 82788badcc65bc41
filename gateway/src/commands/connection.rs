//! `seatgate connection`: stores, lists and removes callers' credentials for third parties.

use std::io::{BufRead, IsTerminal, Read, Write, stdin};
use std::process::ExitCode;

use anyhow::ensure;
use jiff::Timestamp;
use seatgate::connections::{Connection, Connector, Key};
use serde_json::{Value, json};

use crate::assemble::connections::connector;
use crate::config::route::choose_routes;
use crate::config::{Config, ConfigFlag, Context, Purpose};
use crate::error::UsageError;
use crate::operator::changes::Changes;
use crate::operator::people::{People, user_id};
use crate::operator::table::table;
use crate::operator::{connections, in_force};

/// More than any key, so that a longer input is refused and not cut.
const LONGEST_INPUT: u64 = 64 << 10;

/// The arguments of `seatgate connection`.
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    config: ConfigFlag,
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Store the key on stdin for a seat or a person, in place of any that they have
    Set {
        /// The route whose upstream gets the key
        #[arg(long, value_name = "PATH")]
        route: String,
        /// A seat's name or a user id
        #[arg(long, value_name = "USER")]
        user: String,
    },
    /// Show who has connected an account, without any key or token
    List {
        /// Only this route's
        #[arg(long, value_name = "PATH")]
        route: Option<String>,
        /// Only this user's
        #[arg(long, value_name = "USER")]
        user: Option<String>,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Delete connections, and revoke them at the third party where it offers that
    #[command(group = clap::ArgGroup::new("which").required(true).multiple(true))]
    Remove {
        /// Only this route's
        #[arg(long, value_name = "PATH", group = "which")]
        route: Option<String>,
        /// Only this user's
        #[arg(long, value_name = "USER", group = "which")]
        user: Option<String>,
    },
}

/// Runs `seatgate connection`.
///
/// # Errors
///
/// Fails if the store is unavailable, the route or the user is unknown, or stdin holds no key.
pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let (config, mut cx) = in_force::load(&args.config, Purpose::Check).await?;
    match args.command {
        Command::Set { route, user } => set(&route, &user, &config, &mut cx).await,
        Command::List { route, user, json } => {
            let chosen = choose(route.as_deref(), user.as_deref(), &config, &mut cx).await?;
            let connectors = connections::connectors(&config, &mut cx)?;
            let text = if json {
                let all: Vec<Value> = chosen.iter().map(|it| document(it, &connectors)).collect();
                format!("{:#}\n", json!({"connections": all}))
            } else {
                let headings = ["USER", "ROUTE", "KIND", "STATUS", "SINCE"];
                table(headings, chosen.iter().map(|it| row(it, &connectors)))
            };
            std::io::stdout().write_all(text.as_bytes())?;
            Ok(ExitCode::SUCCESS)
        }
        Command::Remove { route, user } => {
            let chosen = choose(route.as_deref(), user.as_deref(), &config, &mut cx).await?;
            ensure!(
                !chosen.is_empty(),
                "no connection matches: `seatgate connection list` shows users and routes"
            );
            let (_, mut cx) = cx.for_purpose(Purpose::Run).into_config()?;
            let mut changes = Changes::new(&config, &cx);
            connections::remove(chosen, &mut changes, &config, &mut cx).await?;
            Ok(changes.finish())
        }
    }
}

async fn set(
    path: &str,
    user: &str,
    config: &Config,
    cx: &mut Context,
) -> anyhow::Result<ExitCode> {
    let (index, route) = choose_routes(config.route.iter().enumerate(), Some(path))?[0];
    let person = connections::person(user, config, cx).await?;
    let (_, mut cx) = cx.for_purpose(Purpose::Run).into_config()?;
    let Some(connector) = connector(config, index, &mut cx)? else {
        let message = r#"this route takes no key from its callers: add [route.upstream_token] with kind = "key""#;
        return Err(cx.error(&format!("route.{index}"), message).into());
    };
    let key = read_key()?;
    let mut changes = Changes::new(config, &cx);
    for owner in connections::owners(&person) {
        let written = connector.set_key(owner, &key).await?;
        let event = connections::event("connection", &written.value);
        changes.commit(written, vec![event]).await;
    }
    say!("Stored the key of {:?} for {}.", person.name, route.path);
    Ok(changes.finish())
}

fn read_key() -> Result<Key, UsageError> {
    let mut input = stdin().lock().take(LONGEST_INPUT);
    let mut text = String::new();
    let read = if stdin().is_terminal() {
        eprintln!("Paste the key, then press Enter.");
        input.read_line(&mut text)
    } else {
        input.read_to_string(&mut text)
    };
    read.map_err(|error| {
        UsageError::new(format!(
            "cannot read a key on stdin: {error}; give it as UTF-8 text"
        ))
    })?;
    Key::parse(&text).map_err(|error| UsageError::new(format!("stdin must hold the key. {error}")))
}

/// Lists the connections of `route` and `user`. The route need not be in the configuration any more.
async fn choose(
    route: Option<&str>,
    user: Option<&str>,
    config: &Config,
    cx: &mut Context,
) -> anyhow::Result<Vec<Connection>> {
    let mut all = connections::list(config, cx).await?;
    if let Some(path) = route {
        all.retain(|it| it.route().trim_end_matches('/') == path.trim_end_matches('/'));
    }
    if let Some(user) = user {
        let (people, _) = People::load_readable(config, cx).await;
        match people.find(user)[..] {
            [person] => all.retain(|it| connections::belongs_to(it, person)),
            _ => all.retain(|it| it.user() == user_id(user)),
        }
    }
    Ok(all)
}

/// Returns the connection's state, or `unused` if its route is gone or leads somewhere else now.
fn status(connection: &Connection, connectors: &[Connector]) -> &'static str {
    if connectors.iter().any(|it| it.serves(connection)) {
        connection.state().name()
    } else {
        "unused"
    }
}

fn since(connection: &Connection) -> String {
    let time = Timestamp::try_from(connection.connected_at());
    time.unwrap_or_default().to_string()
}

fn document(connection: &Connection, connectors: &[Connector]) -> Value {
    let (issuer, subject) = connection.account();
    json!({
        "user": connection.user(),
        "issuer": issuer,
        "subject": subject,
        "route": connection.route(),
        "kind": connection.kind(),
        "status": status(connection, connectors),
        "connectedAt": since(connection),
    })
}

fn row(connection: &Connection, connectors: &[Connector]) -> [String; 5] {
    [
        connection.user().to_owned(),
        connection.route().to_owned(),
        connection.kind().to_owned(),
        status(connection, connectors).to_owned(),
        since(connection),
    ]
}
