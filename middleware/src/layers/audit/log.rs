//! The queue of lines, and the thread that writes it out.

use std::fmt;
use std::fs::{File, OpenOptions};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};
use tokio::sync::watch;

use super::line;
use crate::base::error::ConfigError;
use crate::base::share::{ByHolder, Holder};

/// How long lines gather before they are written, unless there are `BATCH` bytes of them sooner.
const GATHER: Duration = Duration::from_millis(100);
const BATCH: usize = 256 << 10;
/// From this many queued bytes on, each caller is held to a fair share of the queue.
const BACKLOG: usize = 2 * BATCH;
const LARGEST_QUEUE: usize = 8 << 20;
const LONGEST_FLUSH: Duration = Duration::from_secs(5);
const BETWEEN_COMPLAINTS: Duration = Duration::from_secs(10);

/// Where audit lines go. Clones share one queue and one writing thread, so no request waits for a
/// disk.
///
/// A line that cannot be written, or finds its caller's share of an 8 MiB queue used up, is counted
/// in [`lost`](Self::lost) and logged as an error, and the trail gets a line that marks the gap.
#[derive(Clone)]
pub struct AuditLog(Arc<Handle>);

impl AuditLog {
    /// Creates a log that appends to the file at `path`. A new file is readable only by its owner.
    ///
    /// # Errors
    ///
    /// Fails if the file cannot be opened, or the writing thread cannot be started.
    pub fn open(path: impl Into<PathBuf>) -> Result<Self, ConfigError> {
        let path = path.into();
        let file = open(&path).map_err(|error| {
            let message = format!(
"cannot open the audit file {}: {error}; check that its folder exists and is writable",
path.display()
);
ConfigError::unavailable("path", message, error)
})?;
        Self::start(Box::new(file), Some(path))
    }

    /// Creates a log that writes to `writer`, such as [`std::io::stdout`].
    ///
    /// # Errors
    ///
    /// Fails if the writing thread cannot be started.
    pub fn new(writer: impl Write + Send + 'static) -> Result<Self, ConfigError> {
        Self::start(Box::new(writer), None)
    }

    /// Opens the file's path anew, as after log rotation. If that fails, lines still go to the old
    /// file.
    pub fn reopen(&self) {
        self.shared().queue().reopen = true;
        self.shared().wake.notify_one();
    }

    /// Waits until every line so far is written or lost, for at most 5 seconds. Call it before
    /// exiting.
    pub async fn flush(&self) {
        let shared = self.shared();
        let ticket = {
            let mut queue = shared.queue();
            queue.flushes += 1;
            queue.flushes
        };
        shared.wake.notify_one();
        let mut flushed = shared.flushed.subscribe();
        if tokio::time::timeout(LONGEST_FLUSH, flushed.wait_for(|&done| done >= ticket))
            .await
            .is_err()
        {
            let unwritten = shared.unwritten.load(Ordering::Relaxed);
            tracing::error!(
                unwritten,
                "audit lines are still unwritten: check what the audit log writes to"
            );
        }
    }

    /// Adds a line of your own, such as what an operator did. It gets `time` and `event` before the
    /// members of `details`.
    pub fn record(&self, event: &str, details: &serde_json::Map<String, serde_json::Value>) {
        self.append(&line::event(event, details), Holder::default);
    }

    /// Returns how many lines could not be written.
    pub fn lost(&self) -> u64 {
        self.shared().lost.load(Ordering::Relaxed)
    }

    /// Returns how many lines are waiting to be written. If any are after [`flush`](Self::flush),
    /// the writer is stuck.
    pub fn unwritten(&self) -> u64 {
        self.shared().unwritten.load(Ordering::Relaxed)
    }

    /// Queues `line`, or counts it as lost. During a backlog, `holder` may use at most half of the
    /// space that others are not using.
    pub(crate) fn append(&self, line: &[u8], holder: impl FnOnce() -> Holder) {
        let shared = self.shared();
        let mut queue = shared.queue();
        let before = queue.lines.len();
        let mut uncounted = 0;
        let held = if before < BACKLOG {
            &mut uncounted
        } else {
            queue.held.entry(holder()).or_default()
        };
        if before + *held + 2 * line.len() > LARGEST_QUEUE {
            drop(queue);
            shared.lose(1, &"lines come faster than they can be written");
            return;
        }
        *held += line.len();
        queue.lines.extend_from_slice(line);
        shared.unwritten.fetch_add(1, Ordering::Relaxed);
        drop(queue);
        if before == 0 || (before < BATCH && before + line.len() >= BATCH) {
            shared.wake.notify_one();
        }
    }

    fn start(sink: Box<dyn Write + Send>, path: Option<PathBuf>) -> Result<Self, ConfigError> {
        let shared = Arc::new(Shared::default());
        let writer = Writer {
            shared: Arc::clone(&shared),
            sink,
            path,
            marked: 0,
            torn: false,
        };
        std::thread::Builder::new()
            .name("seatgate-audit".into())
            .spawn(|| writer.run())
            .map_err(|error| {
                let message = format!("cannot start the audit log's thread: {error}");
                ConfigError::unavailable("path", message, error)
            })?;
        Ok(Self(Arc::new(Handle(shared))))
    }

    fn shared(&self) -> &Shared {
        &self.0.0
    }
}

impl fmt::Debug for AuditLog {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AuditLog")
            .field("lost", &self.lost())
            .finish_non_exhaustive()
    }
}

/// The part of a log that its clones share. When it is dropped, the thread writes what is left and
/// ends.
struct Handle(Arc<Shared>);

impl Drop for Handle {
    fn drop(&mut self) {
        self.0.queue().closed = true;
        self.0.wake.notify_one();
    }
}

#[derive(Default)]
struct Shared {
    queue: Mutex<Queue>,
    wake: Condvar,
    /// The last of `Queue::flushes` that was served.
    flushed: watch::Sender<u64>,
    unwritten: AtomicU64,
    lost: AtomicU64,
    complained: Mutex<Option<Instant>>,
}

#[derive(Default)]
struct Queue {
    lines: Vec<u8>,
    /// How many bytes each caller has added during a backlog.
    held: ByHolder<usize>,
    /// How many flushes have been requested.
    flushes: u64,
    reopen: bool,
    closed: bool,
}

impl Shared {
    fn queue(&self) -> MutexGuard<'_, Queue> {
        self.queue.lock()
    }

    /// Counts lost lines, and logs an error at most once in [`BETWEEN_COMPLAINTS`].
    fn lose(&self, count: u64, cause: &dyn fmt::Display) {
        let total = self.lost.fetch_add(count, Ordering::Relaxed) + count;
        let mut complained = self.complained.lock();
        if complained.is_none_or(|time| time.elapsed() >= BETWEEN_COMPLAINTS) {
            *complained = Some(Instant::now());
            tracing::error!(total, %cause, "audit lines were lost: check what the audit log writes to");
        }
    }
}

struct Writer {
    shared: Arc<Shared>,
    sink: Box<dyn Write + Send>,
    path: Option<PathBuf>,
    /// How many of the lost lines a gap line in the trail already reports.
    marked: u64,
    /// Whether a failed write stopped in the middle of a line.
    torn: bool,
}

impl Writer {
    fn run(mut self) {
        let mut work = Queue::default();
        while !work.closed {
            self.wait_for(&mut work);
            if work.reopen {
                self.reopen();
            }
            self.write_lines(&work.lines);
            work.lines.clear();
            work.lines.shrink_to(2 * BATCH);
            self.shared.flushed.send_replace(work.flushes);
        }
        let unmarked = self.shared.lost.load(Ordering::Relaxed) - self.marked;
        if unmarked > 0 {
            tracing::error!(
                unmarked,
                "audit lines were lost, and the closed trail does not say so"
            );
        }
    }

    /// Sleeps until there is something to do, and trades the emptied buffer in `work` for the full
    /// one.
    fn wait_for(&self, work: &mut Queue) {
        let Shared { wake, .. } = &*self.shared;
        let is_urgent = |queue: &Queue| {
            queue.reopen
                || queue.closed
                || queue.flushes > work.flushes
                || queue.lines.len() >= BATCH
        };
        let mut queue = self.shared.queue();
        wake.wait_while(&mut queue, |queue| {
            queue.lines.is_empty() && !is_urgent(queue)
        });
        wake.wait_while_for(&mut queue, |queue| !is_urgent(queue), GATHER);
        std::mem::swap(&mut work.lines, &mut queue.lines);
        queue.held = ByHolder::default();
        work.flushes = queue.flushes;
        work.closed = queue.closed;
        work.reopen = std::mem::take(&mut queue.reopen);
    }

    fn reopen(&mut self) {
        let Some(path) = &self.path else { return };
        match open(path) {
            Ok(file) => self.sink = Box::new(file),
            Err(error) => {
                tracing::error!(?path, %error, "cannot reopen the audit file, so the old one is kept");
            }
        }
    }

    fn write_lines(&mut self, lines: &[u8]) {
        let count = |bytes: &[u8]| memchr::memchr_iter(b'\n', bytes).count() as u64;
        let mut rest = lines;
        if let Err(error) = self.mend().and_then(|()| self.write(&mut rest))
            && !lines.is_empty()
        {
            // If only the flush failed, nobody can tell which lines arrived.
            self.shared
                .lose(count(if rest.is_empty() { lines } else { rest }), &error);
        }
        self.shared
            .unwritten
            .fetch_sub(count(lines), Ordering::Relaxed);
    }

    /// Ends a torn line, and marks the gap that lost lines have left.
    fn mend(&mut self) -> io::Result<()> {
        if self.torn {
            self.write(&mut &b"\n"[..])?;
        }
        let lost = self.shared.lost.load(Ordering::Relaxed);
        if lost > self.marked {
            self.write(&mut &line::gap(lost - self.marked)[..])?;
            self.marked = lost;
        }
        Ok(())
    }

    /// Like `write_all`, but leaves in `rest` what was not written.
    fn write(&mut self, rest: &mut &[u8]) -> io::Result<()> {
        while !rest.is_empty() {
            match self.sink.write(rest) {
                Ok(0) => return Err(ErrorKind::WriteZero.into()),
                Ok(written) => {
                    self.torn = rest[written - 1] != b'\n';
                    *rest = &rest[written..];
                }
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        self.sink.flush()
    }
}

fn open(path: &Path) -> io::Result<File> {
    let mut options = OpenOptions::new();
    #[cfg(unix)]
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    options.append(true).create(true).open(path)
}
