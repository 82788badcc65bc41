//! The servers of all bridged routes: finding the one for a request, and seeing each through its life.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use seatgate::Refusal;
use seatgate::util::{Pool, method};
use serde_json::json;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::ending::{Ending, StopCause};
use super::handshake::{Greeting, Opening};
use super::instance::{Instance, Lease};
use super::requester::Requester;
use super::rpc::Rpc;
use super::scheduler::ProcessScheduler;
use super::sessions::{Audience, Sessions};
use super::{Bridged, Channel};

/// The longest wait for an earlier process to leave the home, and then for room.
const LONGEST_WAIT: Duration = Duration::from_secs(30);
/// The most servers of one caller on one route that may wait to start.
const MOST_WAITING_EACH: usize = 64;
/// The most open calls at all servers together. The gate no longer counts a call once its client has gone.
pub const TOTAL_OPEN_CALLS: usize = 16_384;

/// The running servers and the sessions of a gateway. They last through reloads.
pub struct Servers {
    pub(super) sessions: Arc<Sessions>,
    pub(super) call_slots: Arc<Pool>,
    /// Oldest first. One that is stopping stays until it is gone.
    instances: Mutex<Vec<Arc<Instance>>>,
    scheduler: Arc<ProcessScheduler>,
}

impl Default for Servers {
    fn default() -> Self {
        Self {
            sessions: Arc::default(),
            call_slots: Pool::new(TOTAL_OPEN_CALLS),
            instances: Mutex::default(),
            scheduler: Arc::default(),
        }
    }
}

impl Servers {
    /// Returns a lease on the server for a request, which is started with `opening` if there is none.
    ///
    /// # Errors
    ///
    /// Refuses the request if too many of its caller's servers are waiting to start.
    pub(super) fn acquire(
        self: &Arc<Self>,
        route: &Bridged,
        audience: &Audience,
        requester: &Requester,
        opening: impl FnOnce() -> Opening,
    ) -> Result<Lease, Refusal> {
        self.scheduler.set_memory_limit(route.memory_limit);
        let fingerprint = requester.caller.fingerprint();
        let mut instances = self.instances.lock();

        let mut waiting = 0;
        for instance in instances.iter() {
            if !Arc::ptr_eq(&instance.peer.audience.owner, &audience.owner) {
                continue;
            }
            waiting += usize::from(!instance.admitted.is_cancelled());
            let is_usable = instance.peer.audience.is(audience)
                && Arc::ptr_eq(&instance.launcher, &route.bridge.launcher)
                && instance.fingerprint == fingerprint;
            if !is_usable {
                continue;
            }
            if instance.has_superseded_upstream_token(requester) {
                // The new credential may be for another account, so even a busy server takes no further call.
                instance.retire(StopCause::Replaced);
            } else if instance.has_outdated_upstream_token(requester) {
                instance.stop_if_idle(StopCause::Replaced);
            }
            if let Some(lease) = instance.lease() {
                lease.set_caller(&requester.caller);
                lease.watch_credential(&requester.caller, &route.gate);
                return Ok(lease);
            }
        }
        if waiting >= MOST_WAITING_EACH {
            return Err(Refusal::OverShare("running servers"));
        }

        let (lease, channel) = Instance::prepare(route, audience.clone(), requester, opening());
        lease.watch_credential(&requester.caller, &route.gate);
        let mut predecessors = Vec::new();
        for other in instances.iter() {
            if lease.excludes(other) {
                other.retire(StopCause::Replaced);
                predecessors.push(other.gone.clone());
            }
        }
        instances.push(Arc::clone(&lease));
        let life = Arc::clone(self).supervise(
            Arc::clone(&lease),
            channel,
            predecessors,
            route.response_timeout,
        );
        tokio::spawn(life);
        Ok(lease)
    }

    /// Returns the servers of `audience` that have not ended, including those that take no new calls.
    pub(super) fn serving(&self, audience: &Audience) -> Vec<Arc<Instance>> {
        let instances = self.instances.lock();
        let serving = instances
            .iter()
            .filter(|instance| instance.peer.audience.is(audience) && !instance.is_ending());
        serving.cloned().collect()
    }

    /// Starts `instance` when `predecessors` are gone and there is room, runs it, and removes it when it is gone.
    async fn supervise(
        self: Arc<Self>,
        instance: Arc<Instance>,
        channel: Channel,
        predecessors: Vec<CancellationToken>,
        response_timeout: Duration,
    ) {
        let life = async {
            if self.wait_to_start(&instance, predecessors).await {
                run(&instance, channel, response_timeout).await;
            }
        };
        let watch = async {
            instance.stop_when_due().await;
            std::future::pending().await
        };
        tokio::select! {
            () = life => {}
            () = watch => {}
        }
        self.instances
            .lock()
            .retain(|other| !Arc::ptr_eq(other, &instance));
        self.scheduler.remove(&instance);
        *instance.subscription.lock().await = None;
        instance.gone.cancel();
    }

    /// Returns true once `instance` may start, and false if it has ended before that.
    async fn wait_to_start(
        &self,
        instance: &Arc<Instance>,
        predecessors: Vec<CancellationToken>,
    ) -> bool {
        let wait = async {
            for predecessor in &predecessors {
                predecessor.cancelled().await;
            }
            self.scheduler.add(instance);
            instance.admitted.cancelled().await;
        };
        match timeout(LONGEST_WAIT, instance.peer.until_ended(wait)).await {
            Ok(outcome) => outcome.is_ok(),
            Err(_) => {
                tracing::warn!(
                    route = instance.launcher.settings.path,
                    user = instance.user(),
                    "a server was not started: it waited 30 s for room, or for its caller's earlier process to finish a call"
                );
                instance
                    .peer
                    .end(Ending::from(StopCause::ProcessLimit).refusing(Refusal::Overloaded));
                false
            }
        }
    }
}

/// Runs an admitted server until it is gone, and then counts and logs its end.
async fn run(instance: &Arc<Instance>, channel: Channel, response_timeout: Duration) {
    if let Some(metrics) = &instance.metrics {
        metrics.started();
    }
    let greet = async {
        instance.greet(response_timeout).await;
        announce_if_different(instance);
        std::future::pending().await
    };
    tokio::select! {
        () = instance.launcher.transport.run(channel) => {}
        () = greet => {}
    }
    instance.peer.end(StopCause::Crashed);

    let Some(ending) = instance.peer.ending() else {
        return;
    };
    let cause = ending.cause.label();
    if let Some(metrics) = &instance.metrics {
        metrics.stopped(cause);
    }
    let route = &instance.launcher.settings.path;
    let upstream = instance.launcher.transport.name();
    let user = instance.user();
    let memory_bytes = instance.memory();
    let Ending { detail, fix, .. } = ending;
    if ending.cause.is_failure() {
        let mut fix = fix.as_deref();
        if ending.cause == StopCause::StartFailed {
            fix = fix.or(Some("run `seatgate doctor`"));
        }
        tracing::warn!(
            route,
            upstream,
            user,
            cause,
            detail,
            memory_bytes,
            fix,
            "a server has ended"
        );
    } else {
        tracing::info!(
            route,
            upstream,
            user,
            cause,
            detail,
            memory_bytes,
            "a server has ended"
        );
    }
}

/// Tells sessions that their lists may have changed, if `instance` differs from the server that they last saw.
///
/// A session outlives a change of `command` or of its caller's groups, and would otherwise keep its old lists.
fn announce_if_different(instance: &Instance) {
    let Some(greeting) = instance.greeting() else {
        return;
    };
    let (Greeting::Legacy(answer) | Greeting::Modern(answer)) = &*greeting else {
        return;
    };
    for session in instance.peer.audience.sessions() {
        if !session.meets_server(instance.launcher.id, instance.fingerprint) {
            continue;
        }
        for (flag, notification) in method::LIST_CHANGES {
            let list = flag.trim_end_matches("ListChanged");
            if answer.has(&["result", "capabilities", list]) {
                session.push(&Arc::new(Rpc::calling(notification, &json!({}))));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::upstream::bridge::peer::Peer;
    use crate::upstream::bridge::requester::Abilities;
    use crate::upstream::bridge::sessions::Reach;

    /// Has a new caller make 128 calls and leave. Returns their server's peer, and how many calls it took.
    async fn abandon_calls(servers: &Servers) -> (Arc<Peer>, usize) {
        let (peer, mut outgoing) = Peer::new(Audience {
            owner: Arc::default(),
            reach: Reach::Caller,
        });
        let requester = Requester {
            caller: Arc::default(),
            session: None,
            is_modern: false,
            abilities: Abilities::default(),
            response_timeout: Duration::from_secs(600),
            call_slots: Arc::clone(&servers.call_slots),
        };
        let request = Rpc::calling(method::TOOLS_CALL, &json!({}));
        let mut taken = 0;
        for _ in 0..128 {
            let is_taken = peer.call(request.clone(), &requester).await.is_ok();
            assert_eq!(outgoing.try_recv().is_ok(), is_taken);
            taken += usize::from(is_taken);
        }
        (peer, taken)
    }

    #[tokio::test]
    async fn the_open_calls_of_all_servers_stay_within_the_total() {
        let servers = Servers::default();
        let mut peers = Vec::new();
        let mut total = 0;
        for _ in 0..150 {
            let (peer, taken) = abandon_calls(&servers).await;
            peers.push(peer);
            total += taken;
        }
        assert_eq!(total, TOTAL_OPEN_CALLS);

        peers[0].end(StopCause::Crashed);
        let (_, taken) = abandon_calls(&servers).await;
        assert_eq!(taken, 64, "one caller gets half of what is free");
    }
}
