//! Builds the simulated caller of `explain --as USER`, from the flags, the known people and their
//! latest audit line.

use std::fmt;

use seatgate::{Actor, Principal, Source};
use serde::Serialize;

use super::latest::{Latest, latest_line};
use crate::assemble::routes::Routes;
use crate::assemble::simulation::Simulation;
use crate::config::{Config, Context, Route};
use crate::error::UsageError;
use crate::operator::people::{People, Person};
use crate::trail::Line;

#[derive(Default, clap::Args)]
#[group(id = "made-up")]
pub struct Args {
    /// Ask about this user, with no token. Without --tool, list all that they may use
    #[arg(long = "as", value_name = "USER")]
    pub user: Option<String>,
    /// Their source [default: the one whose prefix the name has]
    #[arg(long, value_name = "NAME", requires = "user")]
    source: Option<String>,
    /// One of their groups; repeatable [default: those of their latest audit line]
    #[arg(long, value_name = "GROUP", requires = "user")]
    group: Vec<String>,
    /// One of their token's scopes; repeatable [default: those of that line, and the route's required ones]
    #[arg(long, value_name = "SCOPE", requires = "user")]
    scope: Vec<String>,
    /// The agent that acts for them, such as ci or ci/reviewer
    #[arg(long, value_name = "AGENT", requires = "user")]
    actor: Option<String>,
}

/// A simulated caller. It is printed at the top of the report, and is `as` in the JSON.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct MadeUp {
    user: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    actor: Option<String>,
    #[serde(rename = "source")]
    source_name: String,
    groups: Vec<String>,
    scopes: Vec<String>,
    /// For someone who signed in, the scopes that the provider gave them.
    #[serde(skip_serializing_if = "Option::is_none")]
    provider_scopes: Option<Vec<String>>,
    /// The time of the audit line that groups or scopes were taken from.
    as_of: Option<String>,
    /// Whether anyone has called under this name, or has such a seat.
    is_known: bool,
    /// The facts that their token did not tell, or that the audit trail lacks. A deny rule about
    /// one applies.
    unknown: Vec<String>,
    /// Whether nothing says which groups they have.
    lacks_groups: bool,
    #[serde(skip)]
    has_given_scopes: bool,
    /// Whether people of their source can sign in at the gateway.
    #[serde(skip)]
    can_sign_in: bool,
    #[serde(skip)]
    has_revoked_seat: bool,
    #[serde(skip)]
    simulation: Simulation,
    #[serde(skip)]
    source: Source,
    #[serde(skip)]
    principal: Principal,
}

/// What has been looked up about one user.
pub struct Subject<'a> {
    pub user: String,
    pub person: Option<&'a Person>,
    /// Their source, if it is known.
    pub source: Option<&'a Source>,
    pub latest: Latest,
}

impl MadeUp {
    pub async fn new(
        args: &Args,
        simulation: Simulation,
        routes: &Routes,
        config: &Config,
        cx: &mut Context,
    ) -> anyhow::Result<Self> {
        let asked = args
            .user
            .as_deref()
            .unwrap_or_default()
            .trim()
            .trim_start_matches('@');
        let people = People::load(config, cx).await?;
        let named = args
            .source
            .as_deref()
            .map(|name| source_named(routes, name))
            .transpose()?;
        let user = match (named, people.find(asked).as_slice()) {
            (Some(source), _) if !asked.starts_with(source.prefix()) => {
                format!("{}{asked}", source.prefix())
            }
            (None, [person]) => person.name.clone(),
            _ => asked.to_owned(),
        };
        let subject = Subject {
            person: people.get(&user),
            latest: latest_line(&user, named.map(Source::name), config, cx)?,
            source: named,
            user,
        };
        Self::of(subject, args, simulation, routes, config, cx)
    }

    /// Builds the caller from what has been looked up about them. It reads no store and no file.
    pub fn of(
        subject: Subject<'_>,
        args: &Args,
        simulation: Simulation,
        routes: &Routes,
        config: &Config,
        cx: &Context,
    ) -> anyhow::Result<Self> {
        let Subject {
            mut user,
            person,
            source: named,
            mut latest,
        } = subject;
        let source = match named {
            Some(source) => source,
            None => {
                let has_seat = person.is_some_and(|person| person.seat.is_some());
                guess_source(routes, &mut user, &latest.source, has_seat)?
            }
        };
        let login = user.strip_prefix(source.prefix()).unwrap_or(&user);
        let is_seat = source.name() == "seats";
        let mut accounts = person.iter().flat_map(|person| &person.accounts);
        let account =
            accounts.find(|(issuer, _)| issuer.starts_with("urn:seatgate:plane:") == is_seat);
        let table = config.oidc.iter().find(|table| table.name == source.name());
        let issuer = table.map_or("urn:seatgate:unknown", |table| &table.issuer);
        let (issuer, subject) =
            account.map_or((issuer, login), |(issuer, subject)| (issuer, subject));
        let listed_client = table.and_then(|table| table.admission().clients?.first().cloned());
        let mut principal = Principal::new(issuer, subject, login);
        if let Some(client) = latest.client.or(listed_client) {
            principal = principal.with_client(client);
        }
        if let Some(chain) = &args.actor {
            principal = principal.with_actor(Actor::from_chain(chain));
        }
        if is_seat && let Some(person) = person {
            let terms = &person.seat_terms;
            latest.groups = terms.groups().to_vec();
            if let Some(time) = terms.expires_at() {
                principal = principal.with_expiry(time);
            }
            if let Some(owner) = terms.owner() {
                principal = principal.with_owner(owner.clone());
            }
        }
        let or_latest = |given: &Vec<String>, seen| {
            if given.is_empty() {
                seen
            } else {
                given.clone()
            }
        };
        let is_given = |fact: &str| {
            (fact == "groups" && !args.group.is_empty())
                || (fact == "scopes" && !args.scope.is_empty())
        };
        let unknown: Vec<String> = latest
            .unknown
            .into_iter()
            .filter(|fact| !is_given(fact))
            .collect();
        let principal = Line::with_unknown(principal, &unknown);
        let can_sign_in = match &config.sign_in {
            Some(sign_in) => sign_in.source(config, cx)? == source.name(),
            None => false,
        };
        Ok(Self {
            actor: args.actor.clone(),
            unknown,
            can_sign_in,
            provider_scopes: if args.scope.is_empty() {
                latest.provider_scopes
            } else {
                None
            },
            lacks_groups: args.group.is_empty()
                && !latest.has_groups
                && !matches!(source.name(), "seats" | "local"),
            source_name: source.name().to_owned(),
            groups: or_latest(&args.group, latest.groups),
            scopes: or_latest(&args.scope, latest.scopes),
            as_of: if args.group.is_empty() || args.scope.is_empty() {
                latest.time
            } else {
                None
            },
            is_known: person.is_some(),
            has_given_scopes: !args.scope.is_empty(),
            has_revoked_seat: is_seat
                && person.is_some_and(|person| matches!(person.seat, Some((_, true)))),
            simulation,
            source: source.clone(),
            principal,
            user,
        })
    }

    /// Makes this the caller of the simulated token on `route`, with the `extra` scopes beside
    /// their own. The error says why the route would take no token of theirs.
    pub fn enter(&self, config: &Config, route: &Route, extra: &[String]) -> Result<(), String> {
        self.enter_as(config, route, extra, None)
    }

    /// Does what [`enter`](Self::enter) does, with `actor` as the agent that acts for the caller.
    pub fn enter_as(
        &self,
        config: &Config,
        route: &Route,
        extra: &[String],
        actor: Option<Actor>,
    ) -> Result<(), String> {
        let Self {
            simulation,
            source,
            principal,
            ..
        } = self;
        if self.has_revoked_seat {
            return Err(format!("the seat of {:?} is revoked", self.user));
        }
        if !route.accepts(source.name()) {
            return Err(format!(
                "{} takes no tokens from {}",
                route.path,
                source.name()
            ));
        }
        let is_asked =
            !self.has_given_scopes && config.oidc.iter().any(|table| table.name == source.name());
        let mut added = extra.to_vec();
        if is_asked {
            added.extend_from_slice(&route.required_scopes);
        }
        let mut principal = principal
            .clone()
            .with_groups(self.groups.clone())
            .with_scopes([&self.scopes[..], &added].concat());
        if let Some(scopes) = &self.provider_scopes {
            principal = principal.with_provider_scopes([&scopes[..], &added].concat());
        }
        if let Some(actor) = actor {
            principal = principal.with_actor(actor);
        }
        simulation.set(config, route, source, principal);
        Ok(())
    }

    pub fn user(&self) -> &str {
        &self.user
    }

    pub fn is_seat(&self) -> bool {
        self.source_name == "seats"
    }

    /// Whether nothing says which groups they have.
    pub fn lacks_groups(&self) -> bool {
        self.lacks_groups
    }

    /// Returns the time of the audit line that their groups and scopes are from.
    pub fn as_of(&self) -> Option<&str> {
        self.as_of.as_deref()
    }

    /// Says how this caller can get a token with the `needed` scopes. Returns `None` for a caller
    /// who cannot get any, such as a seat.
    pub fn how_to_get(&self, config: &Config, needed: &[String]) -> Option<String> {
        let sign_in = match &config.sign_in {
            Some(sign_in) if self.can_sign_in => Some(sign_in),
            _ if matches!(self.source_name.as_str(), "seats" | "local") => return None,
            _ => None,
        };
        let mut ways = Vec::new();
        for scope in needed.iter().filter(|scope| !self.scopes.contains(scope)) {
            let is_given = self
                .provider_scopes
                .as_ref()
                .is_some_and(|given| given.contains(scope));
            let way = match sign_in {
                Some(sign_in) if is_given || sign_in.is_granted_by_person(scope) => {
                    "they can sign in again and consent to it"
                }
                Some(_) => "the provider must grant it, and they must then sign in again",
                None => "they need a token from the provider that holds it",
            };
            ways.push(format!("the scope {scope}: {way}"));
        }
        if ways.is_empty() {
            return None;
        }
        Some(ways.join("; and "))
    }
}

impl fmt::Display for MadeUp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            user,
            source_name,
            groups,
            scopes,
            ..
        } = self;
        write!(
            f,
            "As {user:?} from {source_name}, with groups {groups:?} and scopes {scopes:?}"
        )?;
        match &self.as_of {
            Some(time) => write!(f, ", as of their call at {time}."),
            None if self.is_known => write!(f, "."),
            None => write!(
                f,
                ". Nobody has called under that name, or has such a seat."
            ),
        }?;
        if let Some(actor) = &self.actor {
            write!(f, "\nThrough the agent {actor:?}, with no list of tools.")?;
        }
        if !self.unknown.is_empty() {
            write!(
                f,
                "\nNot known, so that any deny rule about it applies: {}.",
                self.unknown.join(", ")
            )?;
        }
        if self.lacks_groups {
            write!(
                f,
                "\nNo audit line here has their groups, so this can be wrong: give each with --group."
            )?;
        }
        Ok(())
    }
}

/// Picks the source of `user`: the one with the longest prefix of the name, then the one that they
/// were `seen_at`, then by whether they have a seat. The only source's prefix may be left out, and
/// is then added to `user`.
fn guess_source<'a>(
    routes: &'a Routes,
    user: &mut String,
    seen_at: &str,
    has_seat: bool,
) -> Result<&'a Source, UsageError> {
    let fitting = routes
        .sources
        .iter()
        .filter(|source| user.starts_with(source.prefix()));
    let likelihood = |source: &&Source| {
        (
            source.prefix().len(),
            source.name() == seen_at,
            (source.name() == "seats") == has_seat,
        )
    };
    if let Some(source) = fitting.rev().max_by_key(likelihood) {
        return Ok(source);
    }
    if let [only] = routes.sources.as_slice() {
        user.insert_str(0, only.prefix());
        return Ok(only);
    }
    Err(UsageError::new(format!(
        "no source has the prefix of {user:?}: pass --source"
    )))
}

fn source_named<'a>(routes: &'a Routes, name: &str) -> Result<&'a Source, UsageError> {
    routes
        .sources
        .iter()
        .find(|source| source.name() == name)
        .ok_or_else(|| {
            let names: Vec<&str> = routes.sources.iter().map(Source::name).collect();
            UsageError::new(format!(
                "there is no source {name:?}: choose among {names:?}"
            ))
        })
}
