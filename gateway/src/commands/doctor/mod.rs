//! `seatgate doctor`: tries everything that the configuration depends on.

mod discovery;
mod tools;

use std::collections::HashSet;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::ExitCode;

use futures_util::future::join_all;
use seatgate::Finding;
use serde_json::json;

use crate::assemble::program;
use crate::assemble::setup::Setup;
use crate::assemble::simulation::doctors_gate;
use crate::config::{ConfigFlag, Purpose};
use crate::operator::{catalog, health};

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

pub async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let (config, mut cx) = args.flag.load(Purpose::Check)?;
    let routes = Setup::build(&config, &mut cx)?.routes;
    let found =
        |findings: Vec<Finding>| findings.into_iter().map(Outcome::Found).collect::<Vec<_>>();

    let mut local = vec![Finding::pass(
        "configuration",
        format!("{} is valid", cx.name()),
    )];
    local.extend(cx.files().secrets().map(file_mode));
    local.extend(health::stores(&config, &mut cx).await?);
    let mut local = found(local);
    local.extend(
        health::idle_denials(&config, &mut cx)
            .await
            .into_iter()
            .map(|note| Outcome::Skipped("deny_users", note)),
    );
    local.extend(match health::running(&cx, None).await {
        None => {
            vec![Outcome::Skipped(
                "running gateway",
                "none runs here with this configuration".to_owned(),
            )]
        }
        Some(faults) if faults.is_empty() => found(vec![Finding::pass(
            "running gateway",
            "it reports no fault",
        )]),
        Some(faults) => found(faults),
    });
    let gates = (0..config.route.len())
        .map(|index| doctors_gate(&config, index, &mut cx))
        .collect::<Result<Vec<_>, _>>()?;
    let sources = join_all(routes.sources.iter().map(async |source| {
        (
            format!("source {}", source.name()),
            found(source.diagnose().await),
        )
    }));
    let upstreams = join_all(routes.all.iter().zip(&config.route).zip(&gates).map(
        async |((route, settings), gate)| {
            let url = config.resource_url(settings);
            let ((upstream, listed), discovery) = tokio::join!(
                catalog::try_upstream(&route.upstream, settings, gate),
                discovery::walk(&url)
            );
            let outcomes = [Outcome::Found(upstream)]
                .into_iter()
                .chain(tools::compare(settings, listed.as_deref()));
            (
                format!("route {}", route.path),
                outcomes.chain(discovery).collect(),
            )
        },
    ));
    let (sources, upstreams) = tokio::join!(sources, upstreams);
    let mut groups: Vec<(String, Vec<Outcome>)> = [("gateway".to_owned(), local)]
        .into_iter()
        .chain(sources)
        .chain(upstreams)
        .collect();

    let first_route = groups.len() - config.route.len();
    for (index, (_, outcomes)) in groups[first_route..].iter_mut().enumerate() {
        outcomes.extend(found(program::diagnose(&config, index, &mut cx)?));
    }

    // Each store in Redis reports on it.
    let mut said = HashSet::new();
    for (_, outcomes) in groups.iter_mut().rev() {
        outcomes.retain(|outcome| {
            !outcome.row().1.starts_with("redis") || said.insert(outcome.row().2.to_owned())
        });
    }
    let rows = groups.iter().flat_map(|(subject, outcomes)| {
        outcomes.iter().map(move |outcome| (subject, outcome.row()))
    });
    let failures = rows.clone().filter(|(_, (.., fix))| fix.is_some()).count();
    if args.json {
        let checks = rows.map(|(subject, (status, check, detail, fix))| {
            json!({"subject": subject, "check": check, "status": status, "detail": detail, "fix": fix})
        });
        say!(
            "{:#}",
            json!({"ok": failures == 0, "checks": checks.collect::<Vec<_>>()})
        );
    } else {
        for (subject, (status, check, detail, fix)) in rows {
            say!("{status:<8}{subject}, {check}: {detail}");
            fix.into_iter().for_each(|fix| say!("{:<8}fix: {fix}", ""));
        }
        say!(
            "\n{}",
            if failures == 0 {
                "Nothing to fix.".to_owned()
            } else {
                format!("{failures} to fix.")
            }
        );
    }
    Ok(if failures == 0 {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    })
}

impl Outcome {
    /// The status, the check, what was found, and the fix.
    fn row(&self) -> (&'static str, &'static str, &str, Option<&str>) {
        match self {
            Self::Found(Finding {
                check,
                detail,
                fix: None,
                ..
            }) => ("ok", check, detail, None),
            Self::Found(Finding {
                check, detail, fix, ..
            }) => ("failed", check, detail, fix.as_deref()),
            Self::Skipped(check, why) => ("skipped", check, why, None),
        }
    }
}

/// A group may read a secret: that is how Kubernetes hands one to a user other than root.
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
