//! Calls in which an earlier server has asked a client of revision 2026-07-28 something.
//!
//! Such a client gets the question as an `input_required` result, and sends its request again with the answer. The
//! server's call stays open, or parked, in between.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use tokio_util::task::AbortOnDropHandle;

use super::caller::{Digest, digest};
use super::peer::PendingCall;
use super::rpc::{REQUEST_STATE, Rpc, URI};
use super::sessions::Owner;

/// How long a call waits for its client to come back.
const LONGEST_WAIT: Duration = Duration::from_secs(10 * 60);
/// The most parked calls of one caller on one route. A further one cancels the oldest.
const MOST_PARKED: usize = 64;

/// One caller's parked calls, oldest first, each with the task that gives it up in time.
#[derive(Default)]
pub struct ParkedCalls(VecDeque<(ParkedCall, AbortOnDropHandle<()>)>);

/// A call that waits for its client's answer to `question`.
pub struct ParkedCall {
    /// The random `requestState` with which the client comes back.
    pub state: String,
    /// See [`target_of`].
    pub target: Digest,
    pub call: PendingCall,
    /// The server's question. It is put again to a client that comes back without an answer.
    pub question: Rpc,
}

impl ParkedCalls {
    /// Removes and returns the call that `request` comes back to, if there is one.
    pub fn take_for(&mut self, request: &Rpc) -> Option<ParkedCall> {
        if self.0.is_empty() {
            return None;
        }
        let state: String = request.get(REQUEST_STATE)?;
        let target = target_of(request);
        self.take(|parked| parked.state == state && parked.target == target)
    }

    fn take(&mut self, is_wanted: impl Fn(&ParkedCall) -> bool) -> Option<ParkedCall> {
        let index = self.0.iter().position(|(parked, _)| is_wanted(parked))?;
        self.0.remove(index).map(|(parked, _)| parked)
    }
}

/// Keeps `parked` for `owner` until its client comes back, its server ends or is replaced, or its time is over.
pub fn park(owner: &Arc<Owner>, parked: ParkedCall) {
    parked.call.park();
    let peer = Arc::clone(parked.call.peer());
    let state = parked.state.clone();
    let mut calls = owner.parked.lock();
    let owner = Arc::clone(owner);
    let give_up = tokio::spawn(async move {
        let wait = tokio::time::timeout(LONGEST_WAIT, peer.questions_closed.cancelled());
        // It is given up in every case.
        let _ = peer.until_ended(wait).await;
        owner.parked.lock().take(|parked| parked.state == state);
    });
    if calls.0.len() >= MOST_PARKED {
        calls.0.pop_front();
    }
    calls.0.push_back((parked, AbortOnDropHandle::new(give_up)));
}

/// Digests what `request` calls. Rules judge the repeated request, so it must call the same thing as the first.
pub fn target_of(request: &Rpc) -> Digest {
    let name: String = request.get(&["params", "name"]).unwrap_or_default();
    let uri: String = request.get(URI).unwrap_or_default();
    digest([request.method().as_str(), &name, &uri])
}
