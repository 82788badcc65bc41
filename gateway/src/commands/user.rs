//! `seatgate user`: off-boarding someone everywhere at once.

use crate::config::pins::has_provider;
use std::io::Write;
use std::process::ExitCode;

use anyhow::{Context as _, bail};
use jiff::Timestamp;
use seatgate::{Block, UserBlocks};
use serde_json::json;

use crate::assemble::{blocks, seats, sign_in};
use crate::config::{Config, ConfigFlag, Context, Purpose};
use crate::operator::people::{People, Person};
use crate::operator::table::table;
use crate::operator::{in_force, journal};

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

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let (config, mut cx) = in_force::load(&args.config, Purpose::Check).await?;
    let store = blocks::open(&config, &mut cx)?
        .ok_or_else(|| cx.error("user_blocks", "blocks are off: drop this"))?;
    let people = People::load(&config, &mut cx).await;
    match args.command {
        Command::Block { users, unseen } => {
            // A store that is down must not stand in the way of a block by the exact name.
            let people = match people {
                Err(error) if unseen => {
                    eprintln!("Their accounts, seat and grants cannot be looked up: {error:#}");
                    People::default()
                }
                people => people.context(
                    "cannot tell who that is; --unseen blocks a user id as it is written",
                )?,
            };
            let strangers: Vec<Person> = users.iter().map(|user| stranger(user)).collect();
            let chosen = strangers.iter().map(|stranger| {
                match people.all().find(|it| it.name == stranger.name) {
                    known if unseen => Ok(known.unwrap_or(stranger)),
                    _ => only(&people, &stranger.name),
                }
            });
            let chosen = chosen.collect::<anyhow::Result<Vec<_>>>()?;
            let (_, mut cx) = cx.for_purpose(Purpose::Run).into_config()?;
            // All are shut out before anything else can fail.
            for person in &chosen {
                block(person, &store, &config, &cx).await?;
            }
            for person in &chosen {
                revoke(person, &config, &mut cx).await?;
                let mut others = people.resembling(&person.name);
                others.retain(|name| chosen.iter().all(|person| person.name != *name));
                if !others.is_empty() {
                    say!("  not blocked, though named alike: {others:?}");
                }
            }
        }
        Command::Unblock { user } => {
            let blocks = store.list().await?;
            let people = people.unwrap_or_default();
            let names = [stranger(&user).name]
                .into_iter()
                .chain(people.find(&user).into_iter().map(|it| it.name.clone()));
            let lost = journal::lost_blocks(&config, &cx, &blocks);
            let mut blocked = names.filter(|name| {
                lost.contains(name)
                    || blocks
                        .iter()
                        .any(|block| block.in_force && block.user == *name)
            });
            let name = blocked
                .next()
                .with_context(|| format!("{user:?} is not blocked: see `seatgate user list`"))?;
            store.unblock(&name).await?;
            journal::record(&config, &cx, "user-unblock", json!({"caller": name})).await;
            say!("Unblocked {name:?}. A revoked seat or grant stays revoked.");
        }
        Command::List { blocked, json } => list(&people?, &store.list().await?, blocked, json)?,
    }
    Ok(ExitCode::SUCCESS)
}

fn stranger(user: &str) -> Person {
    Person {
        name: user.trim().trim_start_matches('@').to_owned(),
        ..Person::default()
    }
}

fn only<'a>(people: &'a People, text: &str) -> anyhow::Result<&'a Person> {
    match (people.find(text).as_slice(), people.resembling(text)) {
        ([person], _) => Ok(person),
        ([], alike) => {
            let hint = if alike.is_empty() {
                String::new()
            } else {
                format!(" Named alike: {alike:?}.")
            };
            let fix = "`seatgate user list` shows the user ids, and --unseen blocks one that has never called";
            bail!("{text:?} matches nobody, so nobody was blocked.{hint} {fix}")
        }
        (several, _) => {
            let names: Vec<&str> = several.iter().map(|person| person.name.as_str()).collect();
            bail!("{text:?} matches {names:?}, so nobody was blocked: give their user ids")
        }
    }
}

async fn block(
    person: &Person,
    store: &UserBlocks,
    config: &Config,
    cx: &Context,
) -> anyhow::Result<()> {
    let accounts: Vec<_> = person.accounts.iter().cloned().collect();
    store.block(&person.name, &accounts).await?;
    journal::record(
        config,
        cx,
        "user-block",
        json!({"caller": person.name, "accounts": accounts}),
    )
    .await;
    say!("Blocked {:?}.", person.name);
    accounts
        .iter()
        .for_each(|(issuer, subject)| say!("  under any name: {subject:?} at {issuer:?}"));
    if accounts.is_empty() && has_provider(config) {
        say!("  by name alone, and with it any token that lacks the claim of its user id");
    }
    Ok(())
}

async fn revoke(person: &Person, config: &Config, cx: &mut Context) -> anyhow::Result<()> {
    let unfinished = || {
        format!(
            "{:?} is blocked, but not all of theirs is revoked: run this again",
            person.name
        )
    };
    if let Some((seat, false)) = &person.seat {
        let registry = seats::registry(config, cx)?;
        match registry.revoke(seat).await {
            Ok(()) => {
                journal::record_seats(config, cx, &registry, "seat-revoke", &[seat]).await;
                say!("  revoked the seat {seat:?}");
            }
            // Such as a Kubernetes Secret. The block keeps the seat out all the same.
            Err(error) => {
                say!(
                    "  the seat {seat:?} is blocked, but revoke it too where the registry is made: {error}"
                )
            }
        }
    }
    for grant in &person.grants {
        sign_in::grants(config, cx)?
            .revoke(&grant.id, None)
            .await
            .with_context(unfinished)?;
        journal::record_revocation(config, cx, grant).await;
        say!(
            "  revoked the grant of {:?} for {:?}",
            person.name,
            grant.client_name
        );
    }
    Ok(())
}

fn list(
    people: &People,
    blocks: &[Block],
    only_blocked: bool,
    as_json: bool,
) -> std::io::Result<()> {
    let blocks = || blocks.iter().filter(|block| block.in_force);
    let unseen = blocks().filter(|block| people.all().all(|person| person.name != block.user));
    let unseen: Vec<Person> = unseen.map(|block| stranger(&block.user)).collect();
    let blocked_at = |person: &Person| {
        let is_theirs = |block: &&Block| {
            block.user == person.name
                || block
                    .accounts
                    .iter()
                    .any(|account| person.accounts.contains(account))
        };
        blocks()
            .find(is_theirs)
            .and_then(|block| Timestamp::try_from(block.changed_at()).ok())
    };
    let all = people
        .all()
        .chain(&unseen)
        .map(|person| (person, blocked_at(person)));
    let all = all.filter(|(_, blocked_at)| !only_blocked || blocked_at.is_some());
    let seat = |person: &Person| {
        person
            .seat
            .as_ref()
            .map(|(_, revoked)| if *revoked { "revoked" } else { "active" })
    };
    if as_json {
        let users = all.map(|(person, blocked_at)| {
            let accounts = person
                .accounts
                .iter()
                .map(|(issuer, subject)| json!({"issuer": issuer, "subject": subject}));
            json!({
                "user": person.name,
                "blocked": blocked_at.is_some(),
                "blockedAt": blocked_at,
                "accounts": accounts.collect::<Vec<_>>(),
                "seat": seat(person),
                "grants": person.grants.len(),
            })
        });
        return writeln!(
            std::io::stdout(),
            "{:#}",
            json!({"users": users.collect::<Vec<_>>()})
        );
    }
    let rows = all.map(|(person, blocked_at)| {
        let subjects: Vec<&str> = person
            .accounts
            .iter()
            .map(|(_, subject)| subject.as_str())
            .collect();
        let status = blocked_at.map_or("active".to_owned(), |time| {
            format!("blocked since {time:.0}")
        });
        let seat = seat(person).unwrap_or("-").to_owned();
        let grants = person.grants.len().to_string();
        [
            person.name.clone(),
            status,
            seat,
            grants,
            subjects.join(", "),
        ]
    });
    write!(
        std::io::stdout(),
        "{}",
        table(["USER", "STATUS", "SEAT", "GRANTS", "SUBJECTS"], rows)
    )
}
