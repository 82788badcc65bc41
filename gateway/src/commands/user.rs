//! `seatgate user`: blocks someone everywhere at once, lifts a block, and lists users.

use std::collections::{BTreeMap, HashMap};
use std::io::Write;
use std::process::ExitCode;

use anyhow::{Context as _, bail};
use jiff::Timestamp;
use seatgate::seat::SeatChange;
use seatgate::{Block, BlockChange, UserBlocks};
use serde_json::{Value, json};

use crate::assemble::{blocks, grants, records};
use crate::config::pins::has_provider;
use crate::config::{Config, ConfigFlag, Context, Purpose};
use crate::operator::changes::Changes;
use crate::operator::people::{People, Person, user_id};
use crate::operator::table::table;
use crate::operator::{connections, in_force, journal};

/// Similar names are suggested only for a command with at most this many names, since each is a full search.
const MOST_NAMES_WITH_HINTS: usize = 20;

/// The arguments of `seatgate user`.
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    config: ConfigFlag,
    #[command(subcommand)]
    command: Command,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Refuse every token of a user, end their streams and processes, and revoke their seat and grants
    Block {
        /// A user id, an earlier name, a subject or a seat's name
        #[arg(required = true, value_name = "USER")]
        users: Vec<String>,
        /// Block this user id as it is written, though nobody has called under it yet
        #[arg(long)]
        unseen: bool,
    },
    /// Lift a block. Their seat and grants stay revoked
    Unblock {
        /// As for `block`
        user: String,
    },
    /// Show everyone who has called or has a seat, and who is blocked
    List {
        /// Only those who are blocked
        #[arg(long)]
        blocked: bool,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
}

/// Runs `seatgate user`.
///
/// # Errors
///
/// Fails if blocks are off, or a store that the subcommand cannot do without is unavailable.
pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let (config, mut cx) = in_force::load(&args.config, Purpose::Check).await?;
    let store = blocks::open(&config, &mut cx)?
        .ok_or_else(|| cx.error("user_blocks", "blocks are off: drop this"))?;
    match args.command {
        Command::Block { users, unseen } => block(&users, unseen, &store, &config, &mut cx).await,
        Command::Unblock { user } => unblock(&user, &store, &config, &mut cx).await,
        Command::List { blocked, json } => {
            let people = People::load(&config, &mut cx).await?;
            list(&people, &store.list().await?, blocked, json)?;
            Ok(ExitCode::SUCCESS)
        }
    }
}

/// Blocks everyone whom `names` match, and then revokes their seats, grants and records. A name that matches nobody, or a
/// store that fails, does not stop the rest.
async fn block(
    names: &[String],
    unseen: bool,
    store: &UserBlocks,
    config: &Config,
    cx: &mut Context,
) -> anyhow::Result<ExitCode> {
    let (people, errors) = People::load_readable(config, cx).await;
    for error in errors {
        if !unseen {
            let message = "cannot tell who that is; --unseen blocks a user id as it is written";
            return Err(error.context(message));
        }
        // A store that is down must not stand in the way of a block by the exact name.
        eprintln!("Their accounts, seat and grants cannot be looked up: {error}");
    }
    let (_, mut cx) = cx.for_purpose(Purpose::Run).into_config()?;
    let mut changes = Changes::new(config, &cx);

    let mut chosen = BTreeMap::new();
    for name in names {
        let person = if unseen {
            let name = user_id(name);
            Ok(people.get(name).cloned().unwrap_or(Person::unseen(name)))
        } else {
            only_match(&people, name, names.len()).cloned()
        };
        match person {
            Ok(person) => _ = chosen.insert(person.name.clone(), person),
            Err(error) => changes.fail(error),
        }
    }
    if chosen.is_empty() {
        return Ok(changes.finish());
    }

    // All are shut out before anything else can fail.
    let mut blocks = Vec::new();
    for person in chosen.values() {
        blocks.push(BlockChange::Block {
            user: person.name.clone(),
            accounts: person.accounts.iter().cloned().collect(),
        });
    }
    changes.blocks(store, &blocks).await?;
    for person in chosen.values() {
        describe_block(person, config);
    }
    revoke_seats(chosen.values(), &mut changes, config, &mut cx).await;
    revoke_grants(chosen.values(), &mut changes, config, &mut cx).await;
    if let Err(error) = sign_out_browsers(&chosen, &mut changes, config, &mut cx).await {
        eprintln!("Their browsers are refused, but an unblock would let those in again: {error}");
    }
    // Whatever this leaves behind is deleted with the other records, which needs no secret.
    if let Err(error) = connections::remove_of(&chosen, &mut changes, config, &mut cx).await {
        eprintln!("Their tokens for third parties are not revoked there: {error}");
    }
    if let Err(error) = revoke_records(&chosen, &mut changes, config, &mut cx).await {
        changes.fail(format!(
            "the block is in force, but the user's records are not revoked, so run this again: {error}"
        ));
    }

    if names.len() <= MOST_NAMES_WITH_HINTS {
        for name in chosen.keys() {
            let mut others = people.resembling(name);
            others.retain(|other| !chosen.contains_key(*other));
            if !others.is_empty() {
                say!("  not blocked, though named alike: {others:?}");
            }
        }
    }
    Ok(changes.finish())
}

/// Returns the one person whom `text`, one of `count` names, matches. The error says whom else it matches, if anyone.
fn only_match<'a>(people: &'a People, text: &str, count: usize) -> anyhow::Result<&'a Person> {
    let text = user_id(text);
    let matches = people.find(text);
    if let [person] = matches[..] {
        return Ok(person);
    }
    let effect = if count == 1 {
        "nobody was blocked"
    } else {
        "nobody was blocked by that name"
    };
    if !matches.is_empty() {
        let names: Vec<&str> = matches.iter().map(|it| it.name.as_str()).collect();
        bail!("{text:?} matches {names:?}, so {effect}: give their user ids");
    }
    let mut hint = String::new();
    if count <= MOST_NAMES_WITH_HINTS {
        let alike = people.resembling(text);
        if !alike.is_empty() {
            hint = format!(" Named alike: {alike:?}.");
        }
    }
    bail!(
        "{text:?} matches nobody, so {effect}.{hint} `seatgate user list` shows the user \
         ids, and --unseen blocks one that has never called"
    )
}

fn describe_block(person: &Person, config: &Config) {
    say!("Blocked {:?}.", person.name);
    for (issuer, subject) in &person.accounts {
        say!("  under any name: {subject:?} at {issuer:?}");
    }
    if person.accounts.is_empty() && has_provider(config) {
        say!("  by name alone, and with it any token that lacks the claim of its user id");
    }
}

async fn revoke_seats(
    people: impl Iterator<Item = &Person>,
    changes: &mut Changes,
    config: &Config,
    cx: &mut Context,
) {
    let mut seats = Vec::new();
    for person in people {
        if let Some((seat, false)) = &person.seat {
            seats.push(seat.clone());
        }
        seats.extend_from_slice(&person.owned_seats);
    }
    if seats.is_empty() {
        return;
    }
    let change = SeatChange::Revoke(seats.clone());
    match changes.seats(change, config, cx).await {
        Ok(outcome) => {
            for seat in outcome.revoked {
                say!("  revoked the seat {seat:?}");
            }
        }
        // The registry may be read-only, as a Kubernetes Secret is. The block keeps the seat out all the same.
        Err(error) => {
            for seat in seats {
                say!(
                    "  the seat {seat:?} is blocked, but revoke it too where the registry is made: {error}"
                );
            }
        }
    }
}

/// Ends the people's browser sessions, which someone can have without any grant.
async fn sign_out_browsers(
    people: &BTreeMap<String, Person>,
    changes: &mut Changes,
    config: &Config,
    cx: &mut Context,
) -> anyhow::Result<()> {
    if config.sign_in.is_some() {
        let users: Vec<&str> = people.keys().map(String::as_str).collect();
        let store = grants::grants(config, cx)?;
        let written = store.sign_out_browsers(&users).await?;
        changes.commit(written, Vec::new()).await;
    }
    Ok(())
}

async fn revoke_grants(
    people: impl Iterator<Item = &Person>,
    changes: &mut Changes,
    config: &Config,
    cx: &mut Context,
) {
    let grants = people.flat_map(|person| &person.grants);
    let ids: Vec<String> = grants.map(|grant| grant.id.clone()).collect();
    if ids.is_empty() {
        return;
    }
    match changes.revoke_grants(&ids, config, cx).await {
        Ok(revoked) => {
            for grant in revoked {
                say!(
                    "  revoked the grant of {:?} for {:?}",
                    grant.user,
                    grant.client_name
                );
            }
        }
        Err(error) => changes.fail(format!(
            "the block is in force, but the grants are not revoked, so run this again: {error}"
        )),
    }
}

/// Revokes the records of every kind whose owner is one of `people`.
async fn revoke_records(
    people: &BTreeMap<String, Person>,
    changes: &mut Changes,
    config: &Config,
    cx: &mut Context,
) -> anyhow::Result<()> {
    if !records::exist(config, cx) {
        return Ok(());
    }
    let store = records::open_without_secret(config, cx)?;
    let is_theirs =
        |_: &str, _: &str, owner: Option<&str>| owner.is_some_and(|it| people.contains_key(it));
    for record in changes.revoke_records(&store, is_theirs).await? {
        let owner = record.owner.unwrap_or_default();
        say!("  revoked the {} of {owner:?}", record.kind);
    }
    Ok(())
}

async fn unblock(
    text: &str,
    store: &UserBlocks,
    config: &Config,
    cx: &mut Context,
) -> anyhow::Result<ExitCode> {
    let blocks = store.list().await?;
    // A running gateway still applies a block that the store has lost, so that one can be lifted too.
    let mut blocked = journal::lost_blocks(config, cx, &blocks);
    for block in blocks.into_iter().filter(|block| block.in_force) {
        blocked.insert(block.user);
    }
    let (people, _) = People::load_readable(config, cx).await;
    let mut names = vec![user_id(text)];
    names.extend(people.find(text).iter().map(|it| it.name.as_str()));
    let name = names
        .into_iter()
        .find(|name| blocked.contains(*name))
        .with_context(|| format!("{text:?} is not blocked: see `seatgate user list`"))?;

    let mut changes = Changes::new(config, cx);
    let change = BlockChange::Unblock { user: name.into() };
    changes.blocks(store, &[change]).await?;
    say!("Unblocked {name:?}. A revoked seat or grant stays revoked.");
    Ok(changes.finish())
}

fn list(
    people: &People,
    blocks: &[Block],
    only_blocked: bool,
    as_json: bool,
) -> std::io::Result<()> {
    let mut by_name = HashMap::new();
    let mut by_account = HashMap::new();
    let mut unseen = Vec::new();
    for block in blocks.iter().filter(|block| block.in_force) {
        let time = Timestamp::try_from(block.changed_at()).unwrap_or_default();
        by_name.insert(&block.user, time);
        for account in &block.accounts {
            by_account.insert(account, time);
        }
        if people.get(&block.user).is_none() {
            unseen.push(Person::unseen(&block.user));
        }
    }

    let mut users = Vec::new();
    for person in people.all().chain(&unseen) {
        let blocked_at = by_name
            .get(&person.name)
            .or_else(|| person.accounts.iter().find_map(|it| by_account.get(it)));
        if blocked_at.is_some() || !only_blocked {
            users.push(ListedUser {
                person,
                blocked_at: blocked_at.copied(),
            });
        }
    }
    let text = if as_json {
        let users: Vec<Value> = users.iter().map(ListedUser::to_json).collect();
        format!("{:#}\n", json!({"users": users}))
    } else {
        let headings = ["USER", "STATUS", "SEAT", "GRANTS", "SUBJECTS"];
        table(headings, users.iter().map(ListedUser::to_row))
    };
    std::io::stdout().write_all(text.as_bytes())
}

/// One entry of `user list`.
struct ListedUser<'a> {
    person: &'a Person,
    blocked_at: Option<Timestamp>,
}

impl ListedUser<'_> {
    fn seat_status(&self) -> Option<&'static str> {
        let (_, is_revoked) = self.person.seat.as_ref()?;
        Some(if *is_revoked { "revoked" } else { "active" })
    }

    fn to_json(&self) -> Value {
        let mut accounts = Vec::new();
        for (issuer, subject) in &self.person.accounts {
            accounts.push(json!({"issuer": issuer, "subject": subject}));
        }
        json!({
            "user": self.person.name,
            "blocked": self.blocked_at.is_some(),
            "blockedAt": self.blocked_at,
            "accounts": accounts,
            "seat": self.seat_status(),
            "grants": self.person.grants.len(),
        })
    }

    fn to_row(&self) -> [String; 5] {
        let status = match self.blocked_at {
            Some(time) => format!("blocked since {time:.0}"),
            None => "active".to_owned(),
        };
        let accounts = self.person.accounts.iter();
        let subjects: Vec<&str> = accounts.map(|(_, subject)| subject.as_str()).collect();
        [
            self.person.name.clone(),
            status,
            self.seat_status().unwrap_or("-").to_owned(),
            self.person.grants.len().to_string(),
            subjects.join(", "),
        ]
    }
}
