//! `explain --tool NAME --who`: judges one tool for every person, seat and agent that is known.

use std::collections::HashSet;
use std::process::ExitCode;

use http_body_util::BodyExt;
use seatgate::util::method::{TOOLS_CALL, TOOLS_LIST};
use seatgate::{Identity, KnownCall, Prediction, Refusal, Rules};
use serde::Serialize;
use serde_json::{Value, json};

use super::caller::{self, MadeUp, Subject};
use super::known::{Agent, agents, kinds, read_trail};
use super::latest::Latest;
use super::pass;
use crate::assemble::routes::{self, Routes};
use crate::assemble::rules::rules;
use crate::assemble::simulation::{Simulation, TOKEN};
use crate::config::pins::has_provider;
use crate::config::route::RulesMode;
use crate::config::{Config, Context, Route};
use crate::operator::journal;
use crate::operator::people::People;
use crate::operator::table::table;

/// The call that is asked about, and where.
pub struct Question<'a> {
    pub tool: &'a str,
    /// The arguments as JSON, if they were given.
    pub arguments: Option<&'a str>,
    pub routes: &'a [(usize, &'a Route)],
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
enum Verdict {
    Allowed,
    /// Allowed once someone approves the call.
    Approval,
    /// Allowed with some arguments, or with scopes that a later token may have.
    Conditional,
    /// It depends on a fact that nothing here records.
    Unknown,
    Denied,
}

/// The verdict on one caller.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Row {
    user: String,
    /// `person`, `seat` or `agent`.
    kind: &'static str,
    actor: Option<String>,
    verdict: Verdict,
    why: String,
    /// The time of the audit line that a person's groups and scopes are from.
    as_of: Option<String>,
}

/// One route, and everyone's verdict there.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct RouteReport<'a> {
    route: &'a str,
    only_reports: bool,
    callers: Vec<Row>,
    #[serde(skip)]
    settings: &'a Route,
    #[serde(skip)]
    built: &'a routes::Route,
    #[serde(skip)]
    rules: Option<Rules>,
}

/// Prints who may make the call of `question`. The status is 0 unless it is denied to everyone.
///
/// Its time grows in proportion to the number of people and the length of the audit trail.
pub async fn report(
    question: Question<'_>,
    simulation: &Simulation,
    routes: &Routes,
    config: &Config,
    cx: &mut Context,
    as_json: bool,
) -> anyhow::Result<ExitCode> {
    let people = People::load(config, cx).await?;
    let mut seen = read_trail(&people, config, cx)?;
    // The trail need not be asked about a token that is stored, or was revoked.
    let grants = people.all().flat_map(|person| &person.grants);
    let mut accounted_for: HashSet<String> = grants.map(|grant| grant.id.clone()).collect();
    if config.agents.is_some() {
        accounted_for.extend(journal::revoked_grants(config, cx));
    }
    let mut reports = Vec::new();
    for &(index, settings) in question.routes {
        reports.push(RouteReport {
            route: &settings.path,
            only_reports: settings.rules_mode == RulesMode::Report,
            callers: Vec::new(),
            settings,
            built: &routes.all[index],
            rules: rules(config, index, cx)?,
        });
    }
    let seats = routes.sources.iter().find(|it| it.name() == "seats");
    let flags = caller::Args::default();
    for person in people.all() {
        let seen = seen.remove(&person.name).unwrap_or_default();
        for is_seat in kinds(person) {
            let line = if is_seat {
                &seen.as_seat
            } else {
                &seen.as_person
            };
            let subject = Subject {
                user: person.name.clone(),
                person: Some(person),
                source: if is_seat { seats } else { None },
                latest: Latest::parse(line).unwrap_or_default(),
            };
            // This fails for someone whose source is no longer configured.
            let Ok(caller) = MadeUp::of(subject, &flags, simulation.clone(), routes, config, cx)
            else {
                continue;
            };
            let agents = agents(person, is_seat, &seen, &accounted_for, config);
            for report in &mut reports {
                report.add(&question, &caller, None, config).await?;
                for agent in &agents {
                    if report.settings.is_at(agent.route) {
                        report.add(&question, &caller, Some(agent), config).await?;
                    }
                }
            }
        }
    }

    let notes = notes(config);
    if as_json {
        let all = json!({"tool": question.tool, "routes": reports, "notes": notes});
        say!("{all:#}");
    } else {
        for report in &reports {
            report.print();
        }
        for note in notes {
            say!("{note}");
        }
    }
    let mut rows = reports.iter().flat_map(|report| &report.callers);
    Ok(if rows.any(|row| row.verdict != Verdict::Denied) {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    })
}

/// Says what the lists cannot know.
fn notes(config: &Config) -> Vec<&'static str> {
    let mut notes = Vec::new();
    if has_provider(config) {
        notes.push("Someone whom a provider would admit is listed only once they have called or signed in.");
        notes.push("A person's groups and scopes are those of their latest audit line here, and may have changed.");
    }
    if config
        .local_bearer
        .as_ref()
        .is_some_and(|local| local.user.is_none())
    {
        notes.push("The local bearer token has no user, so its holder is not listed.");
    }
    if config.agents.is_some() {
        notes.push("Anyone listed can delegate the call. Such an agent is listed for a day after it has called.");
    }
    notes
}

impl RouteReport<'_> {
    /// Judges `caller`, or their `agent`, and adds the row.
    async fn add(
        &mut self,
        question: &Question<'_>,
        caller: &MadeUp,
        agent: Option<&Agent<'_>>,
        config: &Config,
    ) -> anyhow::Result<()> {
        let actor = agent.map(|agent| agent.actor.clone());
        let (mut verdict, mut why) = match caller.enter_as(config, self.settings, &[], actor) {
            Ok(()) => self.judge(question, caller).await?,
            Err(why) => (Verdict::Denied, why),
        };
        if verdict != Verdict::Denied && agent.is_some_and(|agent| !agent.has_known_tools) {
            verdict = Verdict::Unknown;
            why += "; its token's list of tools and its expiry are not recorded";
        }
        let kind = match agent {
            Some(_) => "agent",
            None if caller.is_seat() => "seat",
            None => "person",
        };
        self.callers.push(Row {
            user: caller.user().to_owned(),
            kind,
            actor: agent.map(|agent| agent.actor.name().to_owned()),
            verdict,
            why,
            as_of: caller.as_of().map(str::to_owned),
        });
        Ok(())
    }

    /// Judges the call for `caller`, who is the simulation's caller now.
    async fn judge(
        &self,
        question: &Question<'_>,
        caller: &MadeUp,
    ) -> anyhow::Result<(Verdict, String)> {
        let identity = match self.built.gate.authenticate(TOKEN).await {
            Ok(identity) => identity,
            Err(Refusal::NotAdmitted) if caller.lacks_groups() => {
                let why = "admission may depend on their groups, which no audit line here has";
                return Ok((Verdict::Unknown, why.to_owned()));
            }
            Err(refusal) if refusal.status().is_server_error() => {
                return Ok((Verdict::Unknown, refusal.reason().to_owned()));
            }
            Err(refusal) => return Ok((Verdict::Denied, refusal.reason().to_owned())),
        };
        let tool = question.tool;
        let denied = |why: &str| Ok((Verdict::Denied, why.to_owned()));
        if identity.actor().is_some_and(|it| !it.allows_tool(tool)) {
            return denied("its token is for other tools");
        }
        let mut definition = json!({"name": tool});
        if let Some(layer) = &self.built.tool_lock {
            let Some(locked) = layer.lock().tool(tool) else {
                return denied("the tool lock lacks it");
            };
            definition = locked.clone();
        }
        let (mut verdict, mut why) = match &self.rules {
            Some(rules) => by_rules(rules, &identity, caller, question),
            None => (Verdict::Allowed, "the route has no rules".to_owned()),
        };
        if self.only_reports && verdict != Verdict::Allowed {
            verdict = Verdict::Allowed;
            why = format!("the rules only report; otherwise: {why}");
        }
        if verdict <= Verdict::Approval
            && self.settings.profile().is_some()
            && !self.lists(definition).await?
        {
            return denied("the profile keeps tenants apart");
        }
        Ok((verdict, why))
    }

    /// Returns whether the gate's own filter shows `tool` to the simulation's caller.
    async fn lists(&self, tool: Value) -> anyhow::Result<bool> {
        let request = json!({"jsonrpc": "2.0", "id": 1, "method": TOOLS_LIST});
        let reply = json!({"jsonrpc": "2.0", "id": 1, "result": {"tools": [tool]}});
        let response = pass(self.built, TOKEN, request.to_string(), reply.to_string()).await?;
        let body = response.into_body().collect().await;
        let body = body.map_err(anyhow::Error::from_boxed)?.to_bytes();
        let shown: Value = serde_json::from_slice(&body)?;
        Ok(shown["result"]["tools"][0].is_object())
    }

    fn print(&self) {
        say!("{}", self.route);
        let mut rows: Vec<&Row> = self.callers.iter().collect();
        rows.retain(|row| row.verdict != Verdict::Denied);
        rows.sort_by_key(|row| row.verdict);
        let denied = self.callers.len() - rows.len();
        if !rows.is_empty() {
            let headings = ["USER", "KIND", "VERDICT", "WHY"];
            for line in table(headings, rows.into_iter().map(Row::cells)).lines() {
                say!("  {line}");
            }
        }
        say!("  Denied to {denied} of {}.\n", self.callers.len());
    }
}

impl Row {
    fn cells(&self) -> [String; 4] {
        let kind = match &self.actor {
            Some(actor) => format!("{} {actor}", self.kind),
            None => self.kind.to_owned(),
        };
        let verdict = json!(self.verdict).as_str().unwrap_or_default().to_owned();
        [self.user.clone(), kind, verdict, self.why.clone()]
    }
}

/// Predicts what `rules` say about the call for `caller`, who was admitted as `identity`.
fn by_rules(
    rules: &Rules,
    identity: &Identity,
    caller: &MadeUp,
    question: &Question<'_>,
) -> (Verdict, String) {
    // A prediction names the first of these that a rule reads, so the arguments come last.
    let mut missing = vec!["caller.agent", "caller.plane"];
    if caller.lacks_groups() {
        missing.push("caller.groups");
    }
    if question.arguments.is_none() {
        missing.push("args");
    }
    let with_any_scopes = [&missing[..], &["caller.scopes"]].concat();
    let mut call = KnownCall {
        method: TOOLS_CALL,
        name: Some(question.tool),
        arguments: question.arguments,
        missing: &missing,
    };
    let mut prediction = rules.predict(identity, call);
    // A person's next token may have other scopes than their last.
    if prediction == Prediction::Denied(None) && !caller.is_seat() {
        call.missing = &with_any_scopes;
        prediction = rules.predict(identity, call);
    }
    let (mut verdict, mut why) = match prediction {
        Prediction::Denied(Some(rule)) => return (Verdict::Denied, format!("rule {rule}")),
        Prediction::Denied(None) => return (Verdict::Denied, "no rule allows it".to_owned()),
        Prediction::Allowed(rule) => {
            let rule = rule.unwrap_or_default();
            (Verdict::Allowed, format!("rule {rule}"))
        }
        Prediction::Depends { rule, on } if on.starts_with("args") => (
            Verdict::Conditional,
            format!("rule {rule} reads the arguments"),
        ),
        Prediction::Depends { rule, on } if on == "caller.scopes" => {
            let why = format!("rule {rule} needs a token with other scopes");
            (Verdict::Conditional, why)
        }
        Prediction::Depends { rule, on } => {
            let why = format!("rule {rule} asks about {on}, which is not recorded");
            (Verdict::Unknown, why)
        }
    };
    for approval in rules.predict_approvals(identity, call) {
        let verb = match approval.depends_on {
            Some(_) => "may need",
            None => "needs",
        };
        verdict = verdict.max(Verdict::Approval);
        why += &format!(
            "; rule {} {verb} approval by {}",
            approval.rule, approval.approvers
        );
    }
    (verdict, why)
}
