//! A route's instances, within its limits.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use seatgate::Refusal;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

use super::caller::Caller;
use super::handshake::Opening;
use super::instance::{Fingerprint, Instance, Lease, Place};
use super::{Capacity, Channel, Transport};

/// Longer than any instance takes to end.
const LONGEST_WAIT: Duration = Duration::from_secs(10);

type Instances = HashMap<[String; 3], Vec<Arc<Instance>>>;

pub struct Table {
    pub transport: Box<dyn Transport>,
    capacity: Capacity,
    /// By caller. One that is ending counts until it is gone.
    instances: Mutex<Instances>,
    freed: Notify,
}

/// The instance that a request needs.
pub struct Wanted<'a> {
    pub caller: &'a Caller,
    pub session: Option<&'a str>,
    pub fingerprint: Fingerprint,
}

impl Table {
    pub fn new(transport: impl Transport, capacity: Capacity) -> Arc<Self> {
        Arc::new(Self {
            transport: Box::new(transport),
            capacity,
            instances: Mutex::default(),
            freed: Notify::new(),
        })
    }

    /// A session is found whatever its fingerprint.
    pub fn find(&self, wanted: &Wanted<'_>) -> Option<Lease> {
        find(&self.instances.lock(), wanted)
    }

    pub async fn find_or_start(
        self: &Arc<Self>,
        wanted: &Wanted<'_>,
        opening: Opening,
    ) -> Result<Lease, Refusal> {
        let key = wanted.caller.key();
        let deadline = Instant::now() + LONGEST_WAIT;
        loop {
            let freed = self.freed.notified();
            {
                let mut instances = self.instances.lock();
                if let Some(lease) = find(&instances, wanted) {
                    return Ok(lease);
                }
                if self.has_room(&instances, &key)? {
                    return self.start(&mut instances, wanted, opening, Arc::default());
                }
            }
            timeout_at(deadline, freed)
                .await
                .map_err(|_| Refusal::Overloaded)?;
        }
    }

    /// The session's instance, or a successor if that was told something else. A new upstream token alone waits for a
    /// moment with no call.
    pub fn resume(self: &Arc<Self>, wanted: &Wanted<'_>) -> Result<Lease, Refusal> {
        let mut instances = self.instances.lock();
        let old = find(&instances, wanted).ok_or(Refusal::UnknownSession)?;
        if old.fingerprint == wanted.fingerprint
            || (old.fingerprint.caller == wanted.fingerprint.caller && !old.is_alone())
        {
            return Ok(old);
        }
        old.peer.end(
            Refusal::CallInterrupted,
            "its caller's groups, scopes or token changed",
        );
        self.start(
            &mut instances,
            wanted,
            Opening {
                confirms: true,
                ..old.opening.clone()
            },
            Arc::clone(&old.place),
        )
    }

    pub fn retire_all(&self) {
        self.instances
            .lock()
            .values()
            .flatten()
            .for_each(|instance| instance.retire());
    }

    fn start(
        self: &Arc<Self>,
        instances: &mut Instances,
        wanted: &Wanted<'_>,
        opening: Opening,
        place: Place,
    ) -> Result<Lease, Refusal> {
        let key = wanted.caller.key();
        let session = wanted.session.map(str::to_owned);
        let (instance, channel) =
            Instance::new(session, wanted.fingerprint, opening, place, wanted.caller);
        instances
            .entry(key.clone())
            .or_default()
            .push(Arc::clone(&instance));
        let lease = instance.lease().ok_or(Refusal::UpstreamUnavailable);
        tokio::spawn(Arc::clone(self).supervise(key, instance, channel));
        lease
    }

    /// False if there will be, once an instance is gone.
    fn has_room(&self, instances: &Instances, key: &[String; 3]) -> Result<bool, Refusal> {
        let own = instances.get(key).map_or(&[][..], Vec::as_slice);
        let (rivals, refusal, fix): (Vec<_>, _, _) = if own.len() >= self.capacity.max_per_caller {
            (
                own.iter().collect(),
                Refusal::OverShare("running servers"),
                "raise max_per_caller",
            )
        } else if instances.values().map(Vec::len).sum::<usize>() >= self.capacity.max {
            (
                instances.values().flatten().collect(),
                Refusal::Overloaded,
                "raise max",
            )
        } else {
            return Ok(true);
        };
        if !rivals.iter().any(|rival| rival.is_ending()) {
            let idle = rivals
                .iter()
                .filter_map(|rival| Some((rival.idleness()?, rival)));
            let Some((_, idlest)) = idle.min_by_key(|(idleness, _)| *idleness) else {
                tracing::warn!(
                    user = key[2],
                    fix,
                    "no server can be started, because all are busy"
                );
                return Err(refusal);
            };
            idlest.end("made room");
        }
        Ok(false)
    }

    async fn supervise(
        self: Arc<Self>,
        key: [String; 3],
        instance: Arc<Instance>,
        channel: Channel,
    ) {
        let idle = async {
            instance.end_when_idle(self.capacity.idle).await;
            std::future::pending().await
        };
        if let Some(_place) = instance.peer.until_ended(instance.place.lock()).await {
            tokio::select! { () = self.transport.run(channel) => {}, () = idle => {} }
        }
        instance.end("it closed the connection");
        let cause = instance.peer.ending().map(|(_, cause)| cause.as_str());
        tracing::info!(
            upstream = self.transport.name(),
            user = key[2],
            cause,
            "a server has ended"
        );
        let mut instances = self.instances.lock();
        let own = instances.entry(key.clone()).or_default();
        own.retain(|other| !Arc::ptr_eq(other, &instance));
        if own.is_empty() {
            instances.remove(&key);
        }
        self.freed.notify_waiters();
    }
}

fn find(instances: &Instances, wanted: &Wanted<'_>) -> Option<Lease> {
    let fits = |instance: &&Arc<Instance>| {
        instance.session.as_deref() == wanted.session
            && (wanted.session.is_some() || instance.fits(wanted.fingerprint))
    };
    instances
        .get(&wanted.caller.key())?
        .iter()
        .filter(fits)
        .find_map(Instance::lease)
}
