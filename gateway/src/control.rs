//! The Unix socket on which a running gateway answers the commands of its own user, and of root. Callers' names
//! never go to a TCP port.

use std::io;
use std::path::PathBuf;
use std::time::Duration;

use aws_lc_rs::digest::{SHA256, digest};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use jiff::Timestamp;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};

pub const PATIENCE: Duration = Duration::from_secs(5);
const LARGEST_MESSAGE: u64 = 32 << 20;
/// Of gateways on one machine with one configuration.
const MOST_GATEWAYS: usize = 8;

#[derive(Deserialize, Serialize)]
pub enum Question {
    /// Answered with a list of [`Caller`]s.
    Callers,
    /// With a [`Health`].
    Health,
    /// An event for the audit trail. Answered with whether there is one.
    Record(String, Map<String, Value>),
}

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Caller {
    pub user: String,
    pub source: String,
    pub url: String,
    pub calls: usize,
    pub streams: usize,
    pub last_seen: Timestamp,
}

#[derive(Deserialize, Serialize)]
pub struct Health {
    /// As `/readyz` has it.
    pub is_ready: bool,
    pub unready_sources: Vec<String>,
    /// Why the files on disk are not in force.
    pub reload_error: Option<String>,
    pub audit_lines_lost: u64,
    /// For each route whose latest calls failed: its path, the reason and how many.
    pub failures: Vec<(String, String, u64)>,
}

/// `identity` tells the configuration.
pub fn listen(identity: &str) -> io::Result<UnixListener> {
    let bind = |path: PathBuf| {
        if !cfg!(target_os = "linux") && std::os::unix::net::UnixStream::connect(&path).is_err() {
            drop(std::fs::remove_file(&path));
        }
        UnixListener::bind(path)
    };
    addresses(identity)
        .map(bind)
        .find(Result::is_ok)
        .unwrap_or(Err(io::ErrorKind::AddrInUse.into()))
}

/// The answer of each gateway that runs here with this configuration.
pub async fn ask<T: DeserializeOwned>(identity: &str, question: &Question) -> io::Result<Vec<T>> {
    let mut answers = Vec::new();
    for address in addresses(identity) {
        let Ok(mut stream) = UnixStream::connect(address).await else {
            continue;
        };
        // Anyone can take the name. Root can be told nothing that it could not be told by a file of theirs.
        if !(rustix::process::geteuid().is_root() || is_trusted(&stream)) {
            let message = "the gateway runs as another user: run this as that user, or as root";
            return Err(io::Error::new(io::ErrorKind::PermissionDenied, message));
        }
        let exchange = async {
            write(&mut stream, question).await?;
            read(&mut stream).await
        };
        answers.push(tokio::time::timeout(PATIENCE, exchange).await??);
        if matches!(question, Question::Record(..)) {
            break;
        }
    }
    Ok(answers)
}

pub fn is_trusted(stream: &UnixStream) -> bool {
    stream
        .peer_cred()
        .is_ok_and(|peer| [0, rustix::process::geteuid().as_raw()].contains(&peer.uid()))
}

pub async fn read<T: DeserializeOwned>(stream: &mut UnixStream) -> io::Result<T> {
    let mut bytes = Vec::new();
    stream.take(LARGEST_MESSAGE).read_to_end(&mut bytes).await?;
    Ok(serde_json::from_slice(&bytes)?)
}

pub async fn write(stream: &mut UnixStream, message: &impl Serialize) -> io::Result<()> {
    stream.write_all(&serde_json::to_vec(message)?).await?;
    stream.shutdown().await
}

/// On Linux they are abstract, and so need no writable folder.
fn addresses(identity: &str) -> impl Iterator<Item = PathBuf> {
    let name = URL_SAFE_NO_PAD.encode(&digest(&SHA256, identity.as_bytes()).as_ref()[..12]);
    (0..MOST_GATEWAYS)
        .map(move |number| format!("seatgate-{name}-{number}"))
        .map(|name| {
            if cfg!(target_os = "linux") {
                format!("\0{name}").into()
            } else {
                std::env::temp_dir().join(name)
            }
        })
}
