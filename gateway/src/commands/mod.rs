//! The command line. Results go to stdout, and logs to stderr.

mod approval;
mod audit;
mod backup;
mod check;
mod client_config;
mod connect;
mod connection;
mod delegate;
mod dev;
mod doctor;
mod drain;
mod explain;
mod grant;
mod identity;
mod import;
mod login;
mod logout;
mod ready;
mod schema;
mod seat;
mod serve;
mod stdio;
mod tools;
mod user;
mod who;

use std::io::Write;
use std::process::ExitCode;

use clap::CommandFactory;
use rustix::process::Signal;
use tokio::runtime::{Builder, Runtime};
use tokio::signal::unix::{SignalKind, signal};

use crate::config::ConfigFlag;
use crate::process::group;
use crate::telemetry;

/// Puts one verified identity on every MCP request.
#[derive(clap::Parser)]
#[command(name = "seatgate", version)]
pub enum Command {
    /// Try it with no set-up: mint a seat, serve on loopback and print a working call
    Dev(dev::Args),
    /// Print routes for the servers in an MCP client's JSON file, and save their secrets as files
    Import(import::Args),
    /// Run the gateway
    Serve(ConfigFlag),
    /// Validate the configuration and read its stores, or replay an audit trail through it
    Check(check::Args),
    /// Try every provider, store and upstream, and say what to fix
    Doctor(doctor::Args),
    /// Say what the gateway decides for a token on stdin, or for a user by name
    Explain(explain::Args),
    /// Lock the tools that the servers offer, or show how they have changed
    Tools(tools::Args),
    /// Show the callers and open streams of the running gateway
    Who(who::Args),
    /// Succeed if the gateway that runs here is ready
    Ready(ConfigFlag),
    /// Have the gateway that runs here close each connection after its next reply
    Drain(ConfigFlag),
    /// Search the audit trail
    Audit(audit::Args),
    /// Block, unblock and list users
    User(user::Args),
    /// Write all state into one file, while the gateway runs
    Backup(backup::BackupArgs),
    /// Put back what a backup has and the stores have lost
    Restore(backup::RestoreArgs),
    /// Print the entries with which a person's MCP client reaches every route
    ClientConfig(client_config::Args),
    /// Print the configuration's JSON Schema
    Schema,
    /// Mint, rotate, revoke and list seat tokens
    Seat(seat::Args),
    /// Relay a stdio MCP client to a gateway, with a seat's token or a stored login
    Connect(connect::Args),
    /// Print a narrower, short-lived token for a sub-agent
    Delegate(delegate::Args),
    /// Sign a person in for `connect`
    Login(login::Args),
    /// Revoke and delete a stored login
    Logout(logout::Args),
    /// List and revoke people's sign-ins
    Grant(grant::Args),
    /// Store, list and remove callers' keys and tokens for third parties
    Connection(connection::Args),
    /// List, allow and deny the calls that wait for approval
    Approval(approval::Args),
    /// Run a stdio MCP server behind the identity chain and the anti-spoof guard
    Stdio(stdio::Args),
    /// Manage user pins and the identity graph
    Identity(identity::Args),
    /// End the process groups named on stdin when it closes
    #[command(name = group::REAPER, hide = true)]
    Reap,
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
}

impl Command {
    /// Runs the command, and returns its exit status.
    ///
    /// # Errors
    ///
    /// Returns the command's own error.
    pub fn run(self) -> anyhow::Result<ExitCode> {
        // These set up their own: a server also traces, and `explain` and `doctor` print the events themselves.
        if !matches!(
            self,
            Self::Serve(_) | Self::Dev(_) | Self::Explain(_) | Self::Doctor(_)
        ) {
            telemetry::init_logs();
        }
        match self {
            Self::Dev(args) => block_on(dev::run(args)),
            Self::Import(args) => import::run(&args),
            Self::Serve(flag) => block_on(serve::run(flag)),
            Self::Check(args) => check::run(&args),
            Self::Tools(args) => block_on(tools::run(args)),
            Self::Who(args) => block_on(who::run(args)),
            Self::Ready(flag) => block_on(ready::run(flag)),
            Self::Drain(flag) => block_on(drain::run(flag)),
            Self::Audit(args) => block_on(audit::run(args)),
            Self::User(args) => block_on(user::run(args)),
            Self::Backup(args) => block_on(backup::backup(args)),
            Self::Restore(args) => block_on(backup::restore(args)),
            Self::ClientConfig(args) => client_config::run(&args),
            Self::Schema => schema::run(),
            Self::Doctor(args) => block_on(doctor::run(args)),
            Self::Explain(args) => block_on(explain::run(args)),
            Self::Seat(args) => block_on(seat::run(args)),
            Self::Connect(args) => block_on(connect::run(args)),
            Self::Delegate(args) => block_on(delegate::run(args)),
            Self::Login(args) => block_on(login::run(args)),
            Self::Logout(args) => block_on(logout::run(args)),
            Self::Grant(args) => block_on(grant::run(args)),
            Self::Connection(args) => block_on(connection::run(args)),
            Self::Approval(args) => block_on(approval::run(args)),
            Self::Stdio(args) => block_on(stdio::run(args)),
            Self::Identity(args) => block_on(identity::run(args)),
            Self::Reap => {
                group::reap();
                Ok(ExitCode::SUCCESS)
            }
            Self::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Self::command(), "seatgate", &mut script);
                std::io::stdout().write_all(&script)?;
                Ok(ExitCode::SUCCESS)
            }
        }
    }
}

fn block_on(command: impl Future<Output = anyhow::Result<ExitCode>>) -> anyhow::Result<ExitCode> {
    let runtime = runtime()?;
    let status = runtime.block_on(async {
        // SIGXFSZ would end the process. Once it is handled, a write past the limit on file size just fails.
        let _handler = signal(SignalKind::from_raw(Signal::XFSZ.as_raw()))?;
        command.await
    });
    // Dropping the runtime would wait for a blocked read of stdin.
    runtime.shutdown_background();
    status
}

/// Builds the runtime. On one core it has one thread, since a work-stealing scheduler only adds
/// cost there.
fn runtime() -> std::io::Result<Runtime> {
    let one_core = std::thread::available_parallelism().is_ok_and(|cores| cores.get() == 1);
    let mut builder = if one_core {
        Builder::new_current_thread()
    } else {
        Builder::new_multi_thread()
    };
    builder.enable_all().build()
}
