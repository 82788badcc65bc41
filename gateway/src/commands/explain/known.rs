//! Gathers what is known of each person's accounts and agents, for `explain --who`.

use std::collections::{BTreeMap, HashMap, HashSet};

use jiff::{SignedDuration, Timestamp};
use seatgate::Actor;

use crate::config::{Config, Context};
use crate::operator::journal;
use crate::operator::people::{People, Person};
use crate::trail::{self, Line};

/// The longest that a delegated token lasts. An agent that last called before that has no such token.
const LONGEST_DELEGATION: SignedDuration = SignedDuration::from_hours(24);
/// The most agents to take from the audit trail. Callers choose their names.
const MOST_AGENTS: usize = 100_000;

/// What the audit trail says about one user id.
#[derive(Default)]
pub struct Seen {
    /// The latest line with a seat's token, and the latest with any other.
    pub as_seat: Vec<u8>,
    pub as_person: Vec<u8>,
    /// For each agent that has acted for them lately, by whether it was for the seat, its name and its route: its
    /// token's id.
    agents: BTreeMap<(bool, String, String), String>,
}

/// An agent that acts for the caller on one route.
pub struct Agent<'a> {
    pub actor: Actor,
    pub route: &'a str,
    /// False if the token may have a list of tools that `actor` lacks.
    pub has_known_tools: bool,
}

/// Returns whether `person` is to be judged as a seat, as an account at a provider, or as both.
pub fn kinds(person: &Person) -> Vec<bool> {
    match person.seat {
        None => vec![false],
        Some(_) if person.accounts.len() > 1 => vec![false, true],
        Some(_) => vec![true],
    }
}

/// Returns the agents of `person`: those with a stored token, and those that the trail has seen lately,
/// unless their token's id is `accounted_for`.
pub fn agents<'a>(
    person: &'a Person,
    is_seat: bool,
    seen: &'a Seen,
    accounted_for: &HashSet<String>,
    config: &'a Config,
) -> Vec<Agent<'a>> {
    let mut agents = Vec::new();
    for grant in &person.grants {
        let route = config
            .route
            .iter()
            .find(|it| config.resource_url(it) == grant.resource);
        if !is_seat && let (Some(name), Some(route)) = (&grant.agent, route) {
            let mut actor = Actor::from_chain(name);
            if let Some(globs) = &grant.tools {
                actor = actor.with_tools(globs);
            }
            agents.push(Agent {
                actor,
                route: &route.path,
                has_known_tools: true,
            });
        }
    }
    for ((of_seat, name, route), id) in &seen.agents {
        if *of_seat == is_seat && !accounted_for.contains(id) {
            agents.push(Agent {
                actor: Actor::from_chain(name),
                route,
                has_known_tools: false,
            });
        }
    }
    agents
}

/// Finds each known user's latest request and recent agents, in one pass over the audit files.
pub fn read_trail(
    people: &People,
    config: &Config,
    cx: &Context,
) -> anyhow::Result<HashMap<String, Seen>> {
    let since = trail::written(Timestamp::now() - LONGEST_DELEGATION);
    let mut all: HashMap<String, Seen> = HashMap::new();
    for person in people.all() {
        all.insert(person.name.clone(), Seen::default());
    }
    let mut agent_count = 0;
    let each = |line: &Line<'_>, text: &[u8]| {
        if line.event.is_some() || !line.issuer.is_some() {
            return Ok(());
        }
        let Some(seen) = all.get_mut(line.rule_name()) else {
            return Ok(());
        };
        let is_seat = &*line.source == "seats";
        if is_seat {
            text.clone_into(&mut seen.as_seat);
        } else {
            text.clone_into(&mut seen.as_person);
        }
        if let Some(actor) = line.actor.get()
            && *line.time >= *since
            && agent_count < MOST_AGENTS
        {
            let key = (is_seat, actor.to_owned(), line.route.to_string());
            let earlier = seen.agents.insert(key, line.actor_id.to_string());
            agent_count += usize::from(earlier.is_none());
        }
        Ok(())
    };
    trail::read(&journal::files(config, cx), "\"issuer\":", each)?;
    Ok(all)
}
