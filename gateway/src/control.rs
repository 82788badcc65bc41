//! The Unix socket on which a running gateway answers the commands of its own user, and of root.
//!
//! A connection carries one [`Question`] and its answer, each as JSON. Callers' names never go to a TCP port.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use aws_lc_rs::digest::{SHA256, digest};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use jiff::Timestamp;
use rustix::process::geteuid;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};

/// The longest that one question and its answer may take.
pub const TIMEOUT: Duration = Duration::from_secs(5);
const LARGEST_MESSAGE: u64 = 32 << 20;
/// How many gateways with one configuration can be asked on one machine.
const MOST_GATEWAYS: usize = 8;

/// What a command asks of a running gateway.
#[derive(Deserialize, Serialize)]
pub enum Question {
    /// Asks who is connected. The answer is a list of [`ActiveCaller`].
    Callers,
    /// Asks what is going wrong. The answer is a [`Health`].
    Health,
    /// Asks for the configuration in force. The answer is a [`RunningConfig`].
    Config,
    /// Has the gateway close each connection after its next reply. The answer is `()`.
    Drain,
    /// Has the gateway write an event, given by name and details, to its audit trail. The answer is whether it has
    /// a trail.
    Record(String, Map<String, Value>),
}

/// Someone who has a request open on a route, or has called it lately.
#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ActiveCaller {
    pub user: String,
    /// The agent that acts for the user, if one does.
    pub actor: Option<String>,
    pub source: String,
    /// The route's URL.
    pub url: String,
    /// How many calls are running.
    pub calls: usize,
    /// How many listening streams are open.
    pub streams: usize,
    pub last_seen: Timestamp,
}

/// A running gateway's account of its own faults.
#[derive(Deserialize, Serialize)]
pub struct Health {
    /// Whether `/readyz` answers 200.
    pub is_ready: bool,
    /// Whether a drain or a shutdown has begun.
    #[serde(default)]
    pub is_leaving: bool,
    /// The credential sources that can check no token.
    pub unready_sources: Vec<String>,
    /// Why the files on disk are not in force.
    pub reload_error: Option<String>,
    pub audit_lines_lost: u64,
    /// For each route whose latest calls failed: its path, the reason and how many.
    pub failures: Vec<(String, String, u64)>,
    /// For each route whose server lately differed from its tool lock: its path, and the differences.
    #[serde(default)]
    pub tool_changes: Vec<(String, Vec<String>)>,
}

/// The configuration that a gateway runs with.
#[derive(Deserialize, Serialize)]
pub struct RunningConfig {
    /// The file's text when the gateway last accepted it.
    pub text: String,
    /// Why the files on disk are not in force.
    pub reload_error: Option<String>,
}

/// Binds the first free socket for the configuration that `identity` names.
///
/// # Errors
///
/// Fails if all of them are taken.
pub fn listen(identity: &str) -> io::Result<UnixListener> {
    for path in addresses(identity) {
        // Only Linux has sockets without a file. Elsewhere, a gateway that was killed leaves its file behind.
        if !cfg!(target_os = "linux") && std::os::unix::net::UnixStream::connect(&path).is_err() {
            _ = std::fs::remove_file(&path);
        }
        if let Ok(listener) = UnixListener::bind(path) {
            return Ok(listener);
        }
    }
    Err(io::ErrorKind::AddrInUse.into())
}

/// Returns the answer of each gateway that runs here with the configuration that `identity` names. An event to
/// record goes to the first one only.
///
/// # Errors
///
/// Fails if a gateway runs as another user, or does not answer in time.
pub async fn ask<T: DeserializeOwned>(identity: &str, question: &Question) -> io::Result<Vec<T>> {
    let mut answers = Vec::new();
    for address in addresses(identity) {
        let Ok(mut stream) = UnixStream::connect(address).await else {
            continue;
        };
        // Any user can bind the name. Root may hear any user, since it only prints these answers.
        if !geteuid().is_root() && !is_trusted(&stream) {
            let message = "the gateway runs as another user: run this as that user, or as root";
            return Err(io::Error::new(io::ErrorKind::PermissionDenied, message));
        }
        answers.push(exchange(&mut stream, question).await?);
        if matches!(question, Question::Record(..)) {
            break;
        }
    }
    Ok(answers)
}

/// Returns the configuration of the first gateway that runs here from `file`, if one does.
///
/// A command acts on this answer, and any user can bind the socket's name. So even root takes it only from its own
/// user or from the file's owner.
///
/// # Errors
///
/// Fails if the gateway runs as any other user, or does not answer in time.
pub async fn ask_for_config(identity: &str, file: &Path) -> io::Result<Option<RunningConfig>> {
    for address in addresses(identity) {
        let Ok(mut stream) = UnixStream::connect(address).await else {
            continue;
        };
        let uid = stream.peer_cred()?.uid();
        if !is_trusted(&stream) && !file.metadata().is_ok_and(|file| file.uid() == uid) {
            let message = format!("it runs as the user with id {uid}: run this as that user");
            return Err(io::Error::new(io::ErrorKind::PermissionDenied, message));
        }
        return exchange(&mut stream, &Question::Config).await.map(Some);
    }
    Ok(None)
}

/// Whether the other end of `stream` runs as this process's user or as root.
pub fn is_trusted(stream: &UnixStream) -> bool {
    stream
        .peer_cred()
        .is_ok_and(|peer| peer.uid() == 0 || peer.uid() == geteuid().as_raw())
}

/// Reads one message, which ends where the other side stops writing.
///
/// # Errors
///
/// Fails if the connection breaks, or the message is not a `T`.
pub async fn read<T: DeserializeOwned>(stream: &mut UnixStream) -> io::Result<T> {
    let mut bytes = Vec::new();
    stream.take(LARGEST_MESSAGE).read_to_end(&mut bytes).await?;
    Ok(serde_json::from_slice(&bytes)?)
}

/// Writes one message, and closes this direction of the connection.
///
/// # Errors
///
/// Fails if the connection breaks.
pub async fn write(stream: &mut UnixStream, message: &impl Serialize) -> io::Result<()> {
    stream.write_all(&serde_json::to_vec(message)?).await?;
    stream.shutdown().await
}

async fn exchange<T: DeserializeOwned>(
    stream: &mut UnixStream,
    question: &Question,
) -> io::Result<T> {
    let answer = async {
        write(stream, question).await?;
        read(stream).await
    };
    tokio::time::timeout(TIMEOUT, answer).await?
}

/// Lists the sockets of one configuration. On Linux they are abstract, and so need no writable folder.
fn addresses(identity: &str) -> Vec<PathBuf> {
    let hash = URL_SAFE_NO_PAD.encode(&digest(&SHA256, identity.as_bytes()).as_ref()[..12]);
    let mut addresses = Vec::new();
    for number in 0..MOST_GATEWAYS {
        let name = format!("seatgate-{hash}-{number}");
        addresses.push(if cfg!(target_os = "linux") {
            format!("\0{name}").into()
        } else {
            std::env::temp_dir().join(name)
        });
    }
    addresses
}
