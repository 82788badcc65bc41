//! Looking up an upstream's name, once for all who wait.
//!
//! The system's look-up blocks a thread and cannot be called off. One for each call would use up the threads that
//! every route's files need.

use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use hyper_util::client::legacy::connect::dns::Name;
use parking_lot::Mutex;
use tower::Service;

/// After this long, the last good answer is used.
const PATIENCE: Duration = Duration::from_millis(500);

type Answer = Result<Vec<SocketAddr>, String>;
type Lookup = dyn Fn(&str) -> io::Result<Vec<SocketAddr>> + Send + Sync;

/// For one name. Clones share their look-up.
#[derive(Clone)]
pub(super) struct Resolver {
    lookup: Arc<Lookup>,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    in_flight: Option<Shared<BoxFuture<'static, Answer>>>,
    last_good: Option<Vec<SocketAddr>>,
}

impl Resolver {
    pub fn system() -> Self {
        Self::new(|name| Ok((name, 0).to_socket_addrs()?.collect()))
    }

    fn new(lookup: impl Fn(&str) -> io::Result<Vec<SocketAddr>> + Send + Sync + 'static) -> Self {
        Self {
            lookup: Arc::new(lookup),
            state: Arc::default(),
        }
    }

    fn start(&self, name: Name) -> Shared<BoxFuture<'static, Answer>> {
        let this = self.clone();
        let task = tokio::task::spawn_blocking(move || {
            let answer = (this.lookup)(name.as_str()).map_err(|error| error.to_string());
            let mut state = this.state.lock();
            (state.in_flight, state.last_good) =
                (None, answer.clone().ok().or(state.last_good.take()));
            answer
        });
        task.map(|joined| joined.map_err(|error| error.to_string())?)
            .boxed()
            .shared()
    }
}

impl Service<Name> for Resolver {
    type Response = std::vec::IntoIter<SocketAddr>;
    type Error = io::Error;
    type Future = BoxFuture<'static, io::Result<Self::Response>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, name: Name) -> Self::Future {
        let mut state = self.state.lock();
        let answer = state
            .in_flight
            .get_or_insert_with(|| self.start(name))
            .clone();
        let last_good = state.last_good.clone();
        Box::pin(async move {
            // A name that is gone stays gone: its address may be another server's by now.
            let answer = match last_good {
                Some(last_good) => tokio::time::timeout(PATIENCE, answer)
                    .await
                    .unwrap_or(Ok(last_good)),
                None => answer.await,
            };
            answer.map(Vec::into_iter).map_err(io::Error::other)
        })
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use futures_util::future::join_all;

    use super::*;

    #[tokio::test]
    async fn a_thousand_calls_share_one_look_up_and_a_slow_one_is_not_waited_for() {
        let (answer, answers) = mpsc::channel();
        let answers = Mutex::new(answers);
        let mut resolver = Resolver::new(move |_| answers.lock().recv().map_err(io::Error::other));
        let address = SocketAddr::from(([127, 0, 0, 1], 0));
        for is_answered in [true, false] {
            let calls: Vec<_> = (0..1000)
                .map(|_| resolver.call("backend".parse().unwrap()))
                .collect();
            if is_answered {
                answer.send(vec![address]).unwrap();
            }
            assert!(
                join_all(calls)
                    .await
                    .into_iter()
                    .all(|found| found.unwrap().eq([address]))
            );
        }
    }
}
