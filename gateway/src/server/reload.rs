//! Reloads the configuration on SIGHUP, or when a file that it was built from changes.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::runtime::Handle;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::task::spawn_blocking;

use super::Shared;
use super::rule_changes::{self, Version};
use crate::assemble::left_behind;
use crate::assemble::setup::Setup;
use crate::config::{ConfigFlag, Context, Files, Purpose, state};
use crate::error::UsageError;

const POLL: Duration = Duration::from_millis(500);
/// How long a changed source or store has to become ready.
const WARM_UP: Duration = Duration::from_secs(5);
/// How soon a configuration is tried again if one of its sources or stores did not become ready.
const RETRY: Duration = Duration::from_secs(15);

/// The task that watches for changes, and replaces the running setup.
pub(super) struct Reloader {
    hangup: Signal,
    loader: Loader,
}

/// The state of reloading, which moves to a blocking thread for each poll.
struct Loader {
    flag: ConfigFlag,
    /// The context of the setup in force.
    cx: Context,
    /// The files as they were at the last attempt, whether or not it succeeded.
    tried: Files,
    /// The files at the last poll.
    polled: Files,
    /// `listen` and `admin_listen` as the first configuration gave them.
    asked: (SocketAddr, Option<SocketAddr>),
    /// The address that the listener really has, which differs from `listen` for port 0.
    bound: SocketAddr,
    /// When to try again a configuration that was refused for what may be a temporary outage.
    retry: Option<Instant>,
    shared: Arc<Shared>,
}

impl Reloader {
    /// Prepares to reload the configuration of `cx`. `asked` are its `listen` and `admin_listen`,
    /// and `bound` is the listener's real address.
    ///
    /// # Errors
    ///
    /// Fails if the handler for SIGHUP cannot be installed.
    pub fn new(
        flag: ConfigFlag,
        cx: Context,
        asked: (SocketAddr, Option<SocketAddr>),
        bound: SocketAddr,
        shared: Arc<Shared>,
    ) -> std::io::Result<Self> {
        // The path is fixed now. If the file goes missing, that is an error, and no other
        // configuration file is searched for.
        let flag = ConfigFlag {
            config: cx.file().map(ToOwned::to_owned).or(flag.config),
        };
        let loader = Loader {
            flag,
            tried: cx.files(),
            polled: cx.files(),
            cx,
            asked,
            bound,
            retry: None,
            shared,
        };
        Ok(Self {
            hangup: signal(SignalKind::hangup())?,
            loader,
        })
    }

    /// Checks for changes twice a second and on SIGHUP, until the task is aborted.
    pub async fn run(self) {
        let Self {
            mut hangup,
            mut loader,
        } = self;
        loop {
            let signalled = tokio::time::timeout(POLL, hangup.recv()).await.is_ok();
            let turn = spawn_blocking(move || {
                loader.turn(signalled);
                loader
            });
            match turn.await {
                Ok(returned) => loader = returned,
                Err(error) => {
                    tracing::error!(%error, "reloading has stopped: restart to change settings");
                    return;
                }
            }
        }
    }
}

impl Loader {
    /// Reloads if SIGHUP was `signalled`, if the files have changed, or if a retry is due.
    fn turn(&mut self, signalled: bool) {
        let now = self.tried.reread();
        // The first half of a file that is being written can be a valid configuration without its
        // rules, so a change has to be seen twice.
        let settled = std::mem::replace(&mut self.polled, now.clone()) == now;
        if signalled {
            if let Some(audit) = &self.shared.setup.load().audit {
                audit.reopen();
            }
        } else {
            let is_retry_due = self.retry.is_some_and(|time| time <= Instant::now());
            if !settled || (now == self.tried && !is_retry_due) {
                return;
            }
        }
        self.tried = now;
        self.retry = None;
        let outcome = self.reload();
        self.shared.metrics.reloaded(outcome.is_ok());
        *self.shared.reload_error.lock() = outcome.as_ref().err().map(ToString::to_string);
        match outcome {
            Ok(()) => tracing::info!("reloaded the configuration"),
            Err(error) => {
                tracing::error!(%error, "kept the old configuration, because the new one is bad")
            }
        }
    }

    /// Builds a new setup and puts it in force. On an error the old one stays.
    fn reload(&mut self) -> Result<(), UsageError> {
        let (mut config, mut cx) = self.flag.load(Purpose::Run)?;
        if (config.listen, config.admin_listen) != self.asked {
            config.review(&cx)?;
            tracing::warn!("a change of listen or admin_listen takes effect at the next start");
        }
        let (_, admin_listen) = self.asked;
        config.listen = self.bound;
        config.admin_listen = admin_listen;
        let old_state = self.cx.state();
        if config.state != old_state {
            if let Some(old) = &old_state {
                state::check_reload(old, &config, &cx)?;
            }
            Handle::current().block_on(left_behind::check(&config, &cx))?;
        }
        cx.begin_reload(&self.cx);
        cx.once(self.shared.presence.clone());
        cx.once(self.shared.scheduler.clone());
        if admin_listen.is_some() {
            cx.once(self.shared.metrics.clone());
        }
        let built = Setup::build(&config, &mut cx);
        cx.parts.drop_inherited();
        // The new configuration's files are watched even if it is bad, since the fix may be in one.
        self.tried = cx.files().including(self.tried.clone());
        let setup = Arc::new(built?);

        if let Some(part) = lost_part(&self.shared.setup.load_full(), &setup) {
            self.retry = Some(Instant::now() + RETRY);
            let message = format!(
                "{part} works now, and would not with these settings: run `seatgate doctor`"
            );
            return Err(cx.error("", message));
        }

        cx.accept_reload();
        let old = self.shared.setup.swap(Arc::clone(&setup));
        for route in &old.routes.all {
            let successor = setup.routes.all.iter().find(|new| new.path == route.path);
            route.gate.hand_over(successor.map(|new| &new.gate));
        }
        if let Some(old_config) = self.cx.config() {
            let before = Version {
                config: &old_config,
                setup: &old,
            };
            let after = Version {
                config: &config,
                setup: &setup,
            };
            rule_changes::record(&before, &after);
        }
        self.tried = cx.files();
        self.cx = cx;
        Ok(())
    }
}

/// Returns the name of a source, or of the block list, that is ready in `old` and does not become
/// ready in `new` within [`WARM_UP`].
///
/// A mistyped issuer, plane or file name is a valid configuration, but would lock callers out.
fn lost_part(old: &Setup, new: &Setup) -> Option<String> {
    let was_ready = |name: &str| {
        old.routes
            .sources
            .iter()
            .any(|old| old.name() == name && old.status().ready)
    };
    let deadline = Instant::now() + WARM_UP;
    loop {
        let source = new
            .routes
            .sources
            .iter()
            .find(|new| !new.status().ready && was_ready(new.name()));
        let loses_blocks = old.routes.knows_blocks() && !new.routes.knows_blocks();
        let lost = match source {
            Some(source) => format!("the source {:?}", source.name()),
            None if loses_blocks => "the store of `user_blocks`".to_owned(),
            None => return None,
        };
        if Instant::now() >= deadline {
            return Some(lost);
        }
        std::thread::sleep(Duration::from_millis(20));
    }
}
