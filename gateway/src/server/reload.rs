//! Replacing the setup on SIGHUP, or when a file that it was built from changes.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::runtime::Handle;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::task::spawn_blocking;

use super::Shared;
use crate::assemble::left_behind;
use crate::assemble::setup::Setup;
use crate::config::{ConfigFlag, Context, Files, Purpose};
use crate::error::UsageError;

const POLL: Duration = Duration::from_millis(500);
/// How long a changed source or store has to become ready, and how soon one that did not is tried again.
const WARM_UP: Duration = Duration::from_secs(5);
const RETRY: Duration = Duration::from_secs(15);

pub(super) struct Reloader {
    hangup: Signal,
    loader: Loader,
}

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
    bound: SocketAddr,
    /// When to try files again that were refused for what may be a passing outage.
    retry: Option<Instant>,
    shared: Arc<Shared>,
}

impl Reloader {
    pub fn new(
        flag: ConfigFlag,
        cx: Context,
        asked: (SocketAddr, Option<SocketAddr>),
        bound: SocketAddr,
        shared: Arc<Shared>,
    ) -> std::io::Result<Self> {
        // Pinned, so that a file which goes missing is an error, and not a switch to the next in line.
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
                    return tracing::error!(%error, "reloading has stopped: restart to change settings");
                }
            }
        }
    }
}

impl Loader {
    fn turn(&mut self, signalled: bool) {
        let now = self.tried.reread();
        // The first half of a file that is being written can be a valid configuration without its rules,
        // so a change has to be seen twice.
        let settled = std::mem::replace(&mut self.polled, now.clone()) == now;
        if signalled {
            self.shared
                .setup
                .load()
                .audit
                .iter()
                .for_each(seatgate::AuditLog::reopen);
        } else if !settled
            || (now == self.tried && self.retry.is_none_or(|time| Instant::now() < time))
        {
            return;
        }
        (self.tried, self.retry) = (now, None);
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

    fn reload(&mut self) -> Result<(), UsageError> {
        let (mut config, mut cx) = self.flag.load(Purpose::Run)?;
        if (config.listen, config.admin_listen) != self.asked {
            config.review(&cx)?;
            tracing::warn!("a change of listen or admin_listen takes effect at the next start");
        }
        (config.listen, config.admin_listen) = (self.bound, self.asked.1);
        if config.state != self.cx.state() {
            Handle::current().block_on(left_behind::check(&config, &cx))?;
        }
        cx.begin_reload(&self.cx);
        cx.once(self.shared.presence.clone());
        cx.once(self.shared.scheduler.clone());
        self.asked
            .1
            .iter()
            .for_each(|_| drop(cx.once(self.shared.metrics.clone())));
        let built = Setup::build(&config, &mut cx);
        cx.parts.drop_inherited();
        // A file that only the bad configuration names may be the one that gets mended.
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
        (self.tried, self.cx) = (cx.files(), cx);
        Ok(())
    }
}

/// A source or the store of blocks, if it is ready in `old` and does not become so in `new`. A mistyped issuer,
/// plane or file parses well, and would lock callers out.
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
        let lost = source
            .map(|source| format!("the source {:?}", source.name()))
            .or_else(|| loses_blocks.then(|| "the store of `user_blocks`".to_owned()))?;
        if Instant::now() >= deadline {
            return Some(lost);
        }
        std::thread::sleep(Duration::from_millis(20));
    }
}
