//! Looks up an upstream's host name, once for all calls that wait for it.
//!
//! The system's look-up blocks a thread and cannot be cancelled. With one for each call, a slow
//! name server would use up the blocking threads that all routes need for files.

use std::io;
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use hyper_util::client::legacy::connect::dns::Name;
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};
use tower::Service;

/// How long a call waits for a look-up before it uses the previous answer.
const PATIENCE: Duration = Duration::from_millis(500);
/// How old that answer may be.
const OLDEST_ANSWER: Duration = Duration::from_secs(60);

type Answer = Result<Vec<SocketAddr>, Arc<io::Error>>;
type Lookup = dyn Fn(&str) -> io::Result<Vec<SocketAddr>> + Send + Sync;

/// The resolver for one host name. Clones share their look-up.
#[derive(Clone)]
pub(super) struct Resolver {
    lookup: Arc<Lookup>,
    state: Arc<Mutex<ResolverState>>,
}

#[derive(Default)]
struct ResolverState {
    in_flight: Option<Shared<BoxFuture<'static, Answer>>>,
    /// The addresses that the latest look-up found, and when. A failed look-up clears them: the
    /// name may be gone, and its address another server's, which must not get callers' requests.
    previous: Option<(Vec<SocketAddr>, Instant)>,
}

impl Resolver {
    /// Creates a resolver that asks the operating system.
    pub fn system() -> Self {
        Self::new(|name| Ok((name, 0).to_socket_addrs()?.collect()))
    }

    fn new(lookup: impl Fn(&str) -> io::Result<Vec<SocketAddr>> + Send + Sync + 'static) -> Self {
        Self {
            lookup: Arc::new(lookup),
            state: Arc::default(),
        }
    }

    /// Starts a look-up on a blocking thread. It records its answer even if no call waits for it
    /// any more.
    fn start(&self, name: Name) -> Shared<BoxFuture<'static, Answer>> {
        let this = self.clone();
        let task = tokio::task::spawn_blocking(move || {
            let answer = (this.lookup)(name.as_str());
            let mut state = this.state.lock();
            state.in_flight = None;
            state.previous = match &answer {
                Ok(addresses) => Some((addresses.clone(), Instant::now())),
                Err(_) => None,
            };
            answer
        });
        let answer = async { task.await.map_err(io::Error::from)?.map_err(Arc::new) };
        answer.boxed().shared()
    }
}

impl Service<Name> for Resolver {
    type Response = std::vec::IntoIter<SocketAddr>;
    type Error = Arc<io::Error>;
    type Future = BoxFuture<'static, Result<Self::Response, Self::Error>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Self::Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, name: Name) -> Self::Future {
        let mut state = self.state.lock();
        let answer = state
            .in_flight
            .get_or_insert_with(|| self.start(name))
            .clone();
        let previous = state.previous.clone();
        Box::pin(async move {
            let addresses = match previous {
                Some((previous, found_at)) if found_at.elapsed() < OLDEST_ANSWER => {
                    timeout(PATIENCE, answer).await.unwrap_or(Ok(previous))?
                }
                _ => answer.await?,
            };
            Ok(addresses.into_iter())
        })
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use futures_util::future::join_all;

    use super::*;

    /// A resolver whose look-ups block until the test sends their answer.
    fn scripted() -> (Resolver, mpsc::Sender<io::Result<Vec<SocketAddr>>>) {
        let (answer, answers) = mpsc::channel();
        let answers = Mutex::new(answers);
        let resolver = Resolver::new(move |_| answers.lock().recv().map_err(io::Error::other)?);
        (resolver, answer)
    }

    #[tokio::test]
    async fn a_thousand_calls_share_one_look_up_and_a_slow_one_is_not_waited_for() {
        let (mut resolver, answer) = scripted();
        let address = SocketAddr::from(([127, 0, 0, 1], 0));
        for is_answered in [true, false] {
            let calls: Vec<_> = (0..1000)
                .map(|_| resolver.call("backend".parse().unwrap()))
                .collect();
            if is_answered {
                answer.send(Ok(vec![address])).unwrap();
            }
            for found in join_all(calls).await {
                assert!(found.unwrap().eq([address]));
            }
        }
    }

    #[tokio::test]
    async fn the_address_of_a_name_that_is_gone_is_not_used_while_the_next_look_up_is_slow() {
        let (mut resolver, answer) = scripted();
        let address = SocketAddr::from(([127, 0, 0, 1], 0));
        for found in [Ok(vec![address]), Err(io::ErrorKind::NotFound.into())] {
            answer.send(found).unwrap();
            let _ = resolver.start("backend".parse().unwrap()).await;
        }
        let call = resolver.call("backend".parse().unwrap());
        assert!(timeout(PATIENCE * 2, call).await.is_err());
    }
}
