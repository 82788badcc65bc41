//! `seatgate doctor`: tries everything that the configuration depends on.

mod discovery;
mod lock;
mod tools;
mod warnings;

use std::collections::HashSet;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::ExitCode;

use futures_util::future::join_all;
use seatgate::{Finding, Gate, Source};
use serde::Serialize;
use serde_json::json;

use self::warnings::{Warning, Warnings};
use crate::assemble::program;
use crate::assemble::routes::Route;
use crate::assemble::setup::Setup;
use crate::assemble::simulation::doctors_gate;
use crate::config::{Config, ConfigFlag, Context, Purpose};
use crate::operator::{catalog, health};

/// The arguments of `seatgate doctor`.
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    flag: ConfigFlag,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

/// What came of looking at one thing.
enum Outcome {
    Found(Finding),
    /// The check, and why it could not be made.
    Skipped(&'static str, String),
}

/// The outcomes for one part of the gateway, such as a source or a route.
struct Group {
    subject: String,
    outcomes: Vec<Outcome>,
}

/// One outcome as it is printed.
#[derive(Serialize)]
struct Row<'a> {
    subject: &'a str,
    check: &'static str,
    status: &'static str,
    detail: &'a str,
    fix: Option<&'a str>,
}

/// Runs `seatgate doctor`. Its exit status is 1 if there is anything to fix.
///
/// # Errors
///
/// Fails on a mistake in the configuration.
pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let warnings = Warnings::install();
    let (config, mut cx) = args.flag.load(Purpose::Check)?;
    let routes = Setup::build(&config, &mut cx)?.routes;
    let mut groups = vec![examine_gateway(&config, &mut cx).await?];

    let mut route_checks = Vec::new();
    for (index, route) in routes.all.iter().enumerate() {
        let gate = doctors_gate(&config, index, &mut cx)?;
        route_checks.push(examine_route(&config, index, route, gate));
    }
    let source_checks = routes.sources.iter().map(examine_source);
    let (of_sources, mut of_routes) = tokio::join!(join_all(source_checks), join_all(route_checks));
    for (index, group) in of_routes.iter_mut().enumerate() {
        group.add(program::diagnose(&config, index, &mut cx)?);
        if let Some(connector) = crate::assemble::connections::connector(&config, index, &mut cx)? {
            group.add(connector.diagnose().await);
        }
    }
    groups.extend(of_sources);
    groups.extend(of_routes);
    drop_repeats_about_redis(&mut groups);
    Ok(print(&groups, &warnings.take(), args.json))
}

/// Checks the secrets' files, the stores, `deny_users` and any gateway that runs here.
async fn examine_gateway(config: &Config, cx: &mut Context) -> anyhow::Result<Group> {
    let mut group = Group::new("gateway".to_owned());
    let detail = format!("{} is valid", cx.name());
    group.add([Finding::pass("configuration", detail)]);
    group.add(cx.files().secrets().map(file_mode));
    group.add(health::stores(config, cx).await?);
    for note in health::idle_denials(config, cx).await {
        group.outcomes.push(Outcome::Skipped("deny_users", note));
    }
    match health::running(cx, None).await {
        None => {
            let why = "none runs here with this configuration".to_owned();
            group
                .outcomes
                .push(Outcome::Skipped("running gateway", why));
        }
        Some(faults) if faults.is_empty() => {
            group.add([Finding::pass("running gateway", "it reports no fault")]);
        }
        Some(faults) => group.add(faults),
    }
    Ok(group)
}

async fn examine_source(source: &Source) -> Group {
    let mut group = Group::new(format!("source {}", source.name()));
    group.add(source.diagnose().await);
    group
}

/// Calls the upstream of `config.route[index]` through `gate`, and follows the route's challenge as
/// a client would.
async fn examine_route(config: &Config, index: usize, built: &Route, gate: Gate) -> Group {
    let route = &config.route[index];
    let url = config.resource_url(route);
    let ((finding, offer), discovery) = tokio::join!(
        catalog::try_upstream(&built.upstream, route, &gate),
        discovery::walk(&url)
    );
    let mut group = Group::new(format!("route {}", route.path));
    group.add([finding]);
    let listed = offer.as_ref().map(|offer| offer.tools.as_slice());
    group.outcomes.extend(tools::compare(route, listed));
    if let Some(layer) = &built.tool_lock {
        group
            .outcomes
            .push(lock::compare(layer.lock(), offer.as_ref()));
    }
    group.outcomes.extend(discovery);
    group
}

/// Every store in Redis reports on Redis itself. This keeps each such finding in the last group that has it.
fn drop_repeats_about_redis(groups: &mut [Group]) {
    let mut seen = HashSet::new();
    for group in groups.iter_mut().rev() {
        group.outcomes.retain(|outcome| {
            let row = outcome.row("");
            !row.check.starts_with("redis") || seen.insert(row.detail.to_owned())
        });
    }
}

/// Prints every outcome, with those that need attention first, and returns the exit status.
fn print(groups: &[Group], warnings: &[Warning], as_json: bool) -> ExitCode {
    let mut rows = Vec::new();
    for group in groups {
        for outcome in &group.outcomes {
            rows.push(outcome.row(&group.subject));
        }
    }
    let failures = rows.iter().filter(|row| row.fix.is_some()).count();
    let warnings: Vec<Row<'_>> = warnings.iter().map(Row::of_warning).collect();
    if as_json {
        let report = json!({"ok": failures == 0, "checks": rows, "warnings": warnings});
        say!("{report:#}");
    } else {
        let summary = match (failures, warnings.len()) {
            (0, 0) => "Nothing to fix.".to_owned(),
            (0, count) => format!("Nothing to fix. {count} warning(s)."),
            (count, _) => format!("{count} to fix."),
        };
        rows.extend(warnings);
        for status in ["failed", "warning", "skipped", "ok"] {
            for row in rows.iter().filter(|row| row.status == status) {
                row.print();
            }
        }
        say!("\n{summary}");
    }
    if failures == 0 {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    }
}

impl<'a> Row<'a> {
    fn of_warning(warning: &'a Warning) -> Self {
        Self {
            subject: "gateway",
            check: "log",
            status: "warning",
            detail: &warning.detail,
            fix: warning.fix.as_deref(),
        }
    }

    fn print(&self) {
        let Self {
            status,
            subject,
            check,
            detail,
            ..
        } = self;
        say!("{status:<8}{subject}, {check}: {detail}");
        if let Some(fix) = self.fix {
            say!("{:<8}fix: {fix}", "");
        }
    }
}

impl Group {
    fn new(subject: String) -> Self {
        Self {
            subject,
            outcomes: Vec::new(),
        }
    }

    fn add(&mut self, findings: impl IntoIterator<Item = Finding>) {
        self.outcomes
            .extend(findings.into_iter().map(Outcome::Found));
    }
}

impl Outcome {
    fn row<'a>(&'a self, subject: &'a str) -> Row<'a> {
        match self {
            Self::Found(finding) => Row {
                subject,
                check: finding.check,
                status: if finding.fix.is_some() {
                    "failed"
                } else {
                    "ok"
                },
                detail: &finding.detail,
                fix: finding.fix.as_deref(),
            },
            Self::Skipped(check, why) => Row {
                subject,
                check,
                status: "skipped",
                detail: why,
                fix: None,
            },
        }
    }
}

/// Checks the mode of a secret's file. Its group may read it, because that is how Kubernetes hands
/// a secret to a user other than root.
fn file_mode(path: &Path) -> Finding {
    let name = path.display();
    match path
        .metadata()
        .map(|file| file.permissions().mode() & 0o777)
    {
        Ok(mode) if mode & 0o027 == 0 => {
            Finding::pass("file mode", format!("{name} has mode {mode:03o}"))
        }
        Ok(mode) => Finding::fail(
            "file mode",
            format!("{name} has mode {mode:03o}, open to other users"),
            format!("chmod 600 {name}"),
        ),
        Err(error) => Finding::fail("file mode", format!("{name}: {error}"), "check the path"),
    }
}
