//! Counts the memory that connections and their buffers hold, so that all of them together stay
//! within one bound.
//!
//! hyper, rustls and the kernel do not tell what they allocate, so the amounts are estimates from
//! what passes through a connection. Counting never refuses or waits. When the total passes the
//! bound, the listener closes connections of whoever holds the most: see [`super::admission`].
//! Messages that the gate reads whole count against `limits.buffered` instead.

mod reply;

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};

use futures_util::task::AtomicWaker;
use http::{Request, Version};
use parking_lot::Mutex;
use tokio::sync::Notify;

use self::reply::MeteredReply;

/// An open connection: its task, and hyper's first read and write buffers.
const CONNECTION: usize = 16 << 10;
/// What TLS adds to a connection: its keys and a buffer for records.
const TLS: usize = 12 << 10;
/// What HTTP/2 adds to a connection: buffers for frames, and the header tables.
const HTTP2: usize = 24 << 10;
/// An open request: its state in the gate, and its connection to the upstream.
const REQUEST: usize = 32 << 10;
/// How often a request's head is in memory: as it was read, as headers, and as it is written to the
/// upstream.
const HEAD_COPIES: usize = 3;
/// This much input fits into the buffers that every connection has.
const USUAL_INPUT: usize = 6 << 10;
/// The most that HTTP/1.1 reads ahead, which is a whole head.
const HTTP1_INPUT: usize = super::exchange::LARGEST_HEAD;
/// How much of request bodies an HTTP/2 client may send before the gateway has read them.
pub(super) const HTTP2_WINDOW: usize = 256 << 10;

/// The memory of all connections of one listener.
#[derive(Default)]
pub(super) struct MemoryBudget {
    used: AtomicUsize,
    limit: AtomicUsize,
    exceeded: Notify,
}

impl MemoryBudget {
    /// Sets the bound in bytes.
    pub fn set_limit(&self, limit: usize) {
        self.limit.store(limit, Relaxed);
    }

    /// Resolves once connections hold more than the bound, and returns the bound.
    pub async fn exceeded(&self) -> usize {
        loop {
            let limit = self.limit.load(Relaxed);
            if self.used.load(Relaxed) > limit {
                return limit;
            }
            self.exceeded.notified().await;
        }
    }
}

/// Counts what one connection holds, against its listener's [`MemoryBudget`].
#[derive(Clone)]
pub(super) struct Meter(Arc<MeterState>);

struct MeterState {
    budget: Arc<MemoryBudget>,
    held: AtomicUsize,
    input: Mutex<Input>,
    /// The bytes of replies that hyper has taken and not yet written.
    unwritten: AtomicUsize,
    /// Wakes the reply that waits for those to be written.
    on_written: AtomicWaker,
}

/// What a connection has read, from which the size of its read buffers is estimated.
#[derive(Default)]
struct Input {
    is_http2: bool,
    /// The requests whose replies have not begun, and whose heads and bodies may so be in those
    /// buffers.
    unanswered: usize,
    /// The bytes that were read since there last was no such request.
    received: usize,
    /// How many bytes are counted for the buffers.
    counted: usize,
}

impl Meter {
    /// Starts counting a new connection.
    pub fn new(budget: &Arc<MemoryBudget>, has_tls: bool) -> Self {
        let meter = Self(Arc::new(MeterState {
            budget: Arc::clone(budget),
            held: AtomicUsize::new(0),
            input: Mutex::default(),
            unwritten: AtomicUsize::new(0),
            on_written: AtomicWaker::new(),
        }));
        meter.add(CONNECTION);
        if has_tls {
            meter.add(TLS);
        }
        meter
    }

    /// Returns how many bytes the connection holds, with its requests and replies.
    pub fn held(&self) -> usize {
        self.0.held.load(Relaxed)
    }

    /// Counts `bytes` that were read from the socket. An unfinished TLS handshake or head stays in
    /// memory.
    pub fn note_received(&self, bytes: usize) {
        let mut input = self.0.input.lock();
        input.received = input.received.saturating_add(bytes);
        if input.received <= USUAL_INPUT {
            return;
        }
        let buffered = if input.is_http2 {
            input.received.min(HTTP2_WINDOW + HTTP1_INPUT)
        } else {
            // This buffer grows by doubling.
            2 * input.received.min(HTTP1_INPUT)
        };
        if buffered > input.counted {
            self.add(buffered - input.counted);
            input.counted = buffered;
        }
    }

    /// Starts counting `request`. The result has to be kept until its reply begins.
    pub fn begin<B>(&self, request: &Request<B>) -> MeteredRequest {
        let is_http2 = request.version() == Version::HTTP_2;
        let mut input = self.0.input.lock();
        input.unanswered += 1;
        if is_http2 && !input.is_http2 {
            input.is_http2 = true;
            self.add(HTTP2);
        }
        drop(input);
        // HTTP/2 compresses heads, so their size cannot be told from the bytes that were read.
        let mut head = request.uri().path().len() + request.uri().query().map_or(0, str::len);
        for (name, value) in request.headers() {
            head += name.as_str().len() + value.len();
        }
        let extra = (HEAD_COPIES * head).saturating_sub(USUAL_INPUT);
        MeteredRequest {
            charge: self.charge(REQUEST + extra),
            is_http2,
        }
    }

    fn charge(&self, bytes: usize) -> Charge {
        self.add(bytes);
        Charge {
            meter: self.clone(),
            bytes,
        }
    }

    fn add(&self, bytes: usize) {
        let budget = &self.0.budget;
        self.0.held.fetch_add(bytes, Relaxed);
        if budget.used.fetch_add(bytes, Relaxed) + bytes > budget.limit.load(Relaxed) {
            budget.exceeded.notify_one();
        }
    }

    fn subtract(&self, bytes: usize) {
        if bytes > 0 {
            self.0.held.fetch_sub(bytes, Relaxed);
            self.0.budget.used.fetch_sub(bytes, Relaxed);
        }
    }

    fn unwritten(&self) -> usize {
        self.0.unwritten.load(Acquire)
    }

    fn note_queued(&self, bytes: usize) {
        self.0.unwritten.fetch_add(bytes, AcqRel);
    }

    fn note_written(&self, bytes: usize) {
        self.0.unwritten.fetch_sub(bytes, AcqRel);
        self.0.on_written.wake();
    }
}

impl Drop for MeterState {
    fn drop(&mut self) {
        self.budget.used.fetch_sub(*self.held.get_mut(), Relaxed);
    }
}

/// Bytes that count against a connection until this is dropped.
struct Charge {
    meter: Meter,
    bytes: usize,
}

impl Charge {
    /// Moves the counted bytes into a new charge, and leaves this one empty.
    fn take(&mut self) -> Self {
        Self {
            meter: self.meter.clone(),
            bytes: std::mem::take(&mut self.bytes),
        }
    }

    fn grow(&mut self, bytes: usize) {
        self.meter.add(bytes);
        self.bytes += bytes;
    }

    fn shrink(&mut self, bytes: usize) {
        let bytes = bytes.min(self.bytes);
        self.meter.subtract(bytes);
        self.bytes -= bytes;
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.meter.subtract(self.bytes);
    }
}

/// A request that is counted, and whose reply has not begun.
pub(super) struct MeteredRequest {
    charge: Charge,
    is_http2: bool,
}

impl MeteredRequest {
    /// Wraps the body of the request's reply, which goes on counting until its last byte is
    /// written.
    pub fn reply<B>(mut self, body: B) -> MeteredReply<B> {
        MeteredReply::new(body, self.charge.take(), self.is_http2)
    }
}

impl Drop for MeteredRequest {
    fn drop(&mut self) {
        let meter = &self.charge.meter;
        let mut input = meter.0.input.lock();
        input.unanswered -= 1;
        if input.unanswered == 0 {
            input.received = 0;
            // HTTP/2 frees what it has passed on, while HTTP/1.1 keeps its grown buffer.
            if input.is_http2 {
                meter.subtract(std::mem::take(&mut input.counted));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn input_counts_for_as_long_as_each_protocol_keeps_it_and_a_closed_connection_counts_nothing() {
        for (version, while_open, afterwards) in [
            (Version::HTTP_11, 2 * HTTP1_INPUT, 2 * HTTP1_INPUT),
            (Version::HTTP_2, HTTP2 + HTTP2_WINDOW + HTTP1_INPUT, HTTP2),
        ] {
            let budget = Arc::<MemoryBudget>::default();
            budget.set_limit(CONNECTION + REQUEST + HTTP2);
            let meter = Meter::new(&budget, false);
            let request = meter.begin(&Request::builder().version(version).body(()).unwrap());
            assert!(budget.exceeded().now_or_never().is_none());
            meter.note_received(4 << 20);
            assert_eq!(meter.held(), CONNECTION + REQUEST + while_open);
            assert!(budget.exceeded().now_or_never().is_some());
            drop(request);
            assert_eq!(meter.held(), CONNECTION + afterwards);
            drop(meter);
            assert_eq!(budget.used.load(Relaxed), 0);
        }
    }
}
