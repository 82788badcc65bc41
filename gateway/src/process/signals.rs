//! Signals as a stream.

use futures_util::stream::{self, Stream};
use rustix::process::Signal;
use tokio::signal::unix::{SignalKind, signal};

/// Takes over `kinds` from now on, and yields each as it arrives.
pub fn signals(kinds: &[Signal]) -> std::io::Result<impl Stream<Item = Signal> + use<>> {
    let streams = kinds.iter().map(|&kind| {
        let mut arrivals = signal(SignalKind::from_raw(kind.as_raw()))?;
        Ok(stream::poll_fn(move |cx| {
            arrivals.poll_recv(cx).map(|arrived| arrived.map(|()| kind))
        }))
    });
    Ok(stream::select_all(
        streams.collect::<std::io::Result<Vec<_>>>()?,
    ))
}
