//! `seatgate seat mint`: its flags, and whom `--owner` means.

use std::io::Write as _;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Context as _;
use seatgate::SeatOwner;
use seatgate::seat::{SeatChange, SeatTerms};

use super::{classify, describe, refuse_tokens};
use crate::assemble::{grants, seats};
use crate::config::{Config, ConfigFlag, Context, Purpose};
use crate::error::UsageError;
use crate::operator::changes::Changes;
use crate::operator::connections;
use crate::operator::people::{People, user_id};

/// The arguments of `seatgate seat mint`.
#[derive(clap::Args)]
pub struct Args {
    /// Letters, digits, `.`, `_` and `-`
    #[arg(required = true, value_name = "NAME")]
    names: Vec<String>,
    /// How long the seat lasts, such as 8h or 30d [default: until it is revoked]
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    ttl: Option<Duration>,
    /// A group that the seat is in, for rules; repeat it for more
    #[arg(long = "group", value_name = "GROUP")]
    groups: Vec<String>,
    /// The user with whom the seat ends, when they are blocked or their provider refuses them
    #[arg(long, value_name = "USER")]
    owner: Option<String>,
    /// Write the one seat's token to stdout, and to no file
    #[arg(long)]
    print: bool,
    #[command(flatten)]
    config: ConfigFlag,
}

/// Runs `seatgate seat mint`.
///
/// # Errors
///
/// Fails on a bad name or flag, and if the registry is unavailable or has one of the seats already.
pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    refuse_tokens(&args.names)?;
    refuse_tokens(args.owner.as_slice())?;
    if args.print && args.names.len() > 1 {
        return Err(UsageError::new("--print writes one token: give one name").into());
    }
    // A gateway refuses to reload until a new registry exists, so the file is read as it is.
    let (config, mut cx) = args.config.load(Purpose::Run)?;
    let mut terms = SeatTerms::default();
    if let Some(ttl) = args.ttl {
        terms = terms
            .ttl(ttl)
            .map_err(|error| classify(error.into(), &cx))?;
    }
    for group in args.groups {
        terms = terms.group(group);
    }
    if let Some(name) = &args.owner {
        terms = terms.owned_by(find_owner(name, &config, &mut cx).await?);
    }

    let registry = if args.print {
        seats::registry_without_files(&config, &mut cx)?
    } else {
        seats::registry(&config, &mut cx)?
    };
    let mut changes = Changes::new(&config, &cx);
    connections::remove_of_ended_seats(&args.names, &mut changes, &config, &mut cx)
        .await
        .map_err(|error| classify(error, &cx))?;
    let change = SeatChange::MintWith(args.names, terms);
    let outcome = changes.seats_in(&registry, change.clone(), &config).await;
    let outcome = outcome.map_err(|error| classify(error, &cx))?;
    if args.print {
        for seat in &outcome.minted {
            writeln!(std::io::stdout(), "{}", seat.expose_token()).context(
                "the seat is minted, but its token could not be written: revoke it, and mint another",
            )?;
        }
    } else {
        describe(&change, &outcome);
    }
    Ok(changes.finish())
}

/// Finds the one person whom `text` means, and keeps their login. Someone who has never called is
/// taken by name, with a warning.
async fn find_owner(text: &str, config: &Config, cx: &mut Context) -> anyhow::Result<SeatOwner> {
    let people = People::load(config, cx).await?;
    let owner = match people.find(text)[..] {
        [person] => SeatOwner::new(&person.name, person.accounts.iter().cloned().collect()),
        [] => {
            let mut hint = String::new();
            let alike = people.resembling(text);
            if !alike.is_empty() {
                hint = format!(" Named alike: {alike:?}.");
            }
            eprintln!(
                "warning: nobody has called as {:?} yet, so check that this is the owner's user id.{hint}",
                user_id(text)
            );
            return Ok(SeatOwner::new(user_id(text), Vec::new()));
        }
        ref several => {
            let names: Vec<&str> = several.iter().map(|it| it.name.as_str()).collect();
            let message = format!("the owner {text:?} matches {names:?}: give one user id");
            return Err(UsageError::new(message).into());
        }
    };
    if config.sign_in.is_some() && !grants::grants(config, cx)?.keep_login_of(&owner).await? {
        eprintln!(
            "warning: {:?} is not signed in here, so the provider cannot be asked about them until they are",
            owner.user
        );
    }
    Ok(owner)
}
