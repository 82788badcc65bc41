//! Running the binary.

use std::path::PathBuf;
use std::process::Stdio;
use std::sync::{Arc, Mutex};

use serde_json::Value;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncWriteExt, BufReader};
use tokio::process::{Child, Command};

use super::{PATIENCE, Reply, eventually, post, rpc, send};

/// A temporary folder in which commands run, with an empty environment.
#[derive(Clone)]
pub struct Folder(Arc<tempfile::TempDir>);

#[derive(Debug)]
pub struct Output {
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Folder {
    pub fn new() -> Self {
        Self(Arc::new(tempfile::tempdir().unwrap()))
    }

    /// With a `seatgate.toml` that listens on a free port.
    pub fn with_config(config: &str) -> Self {
        let folder = Self::new();
        folder.configure(config);
        folder
    }

    pub fn configure(&self, config: &str) {
        self.write(
            "seatgate.toml",
            format!("listen = \"127.0.0.1:0\"\n{config}"),
        );
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// Replaces the file in one step, so that a running gateway never reads half of it.
    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        std::fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        std::fs::write(self.path(".next"), content).unwrap();
        std::fs::rename(self.path(".next"), self.path(name)).unwrap();
    }

    pub fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.path(name)).unwrap()
    }

    pub fn command(&self, args: &[&str]) -> Command {
        let built = || env!("CARGO_BIN_EXE_seatgate").into();
        let mut command = Command::new(std::env::var_os("SEATGATE_BIN").unwrap_or_else(built));
        command
            .args(args)
            .current_dir(self.0.path())
            .env_clear()
            .env("HOME", self.0.path())
            .kill_on_drop(true);
        command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        command
    }

    pub async fn run(&self, args: &[&str]) -> Output {
        output(&mut self.command(args), "").await
    }

    /// Mints a seat with the folder's configuration, and returns its token.
    pub async fn mint(&self, name: &str) -> String {
        let output = self.run(&["seat", "mint", name]).await;
        assert_eq!(output.status, Some(0), "{output:?}");
        self.read(&format!("tokens/{name}.token")).trim().to_owned()
    }

    pub async fn serve(&self) -> Gateway {
        self.start(&mut self.command(&["serve"])).await
    }

    /// Starts a command that listens, and waits until it does.
    pub async fn start(&self, command: &mut Command) -> Gateway {
        let mut child = command.spawn().unwrap();
        let stdout = collect(child.stdout.take().unwrap());
        let log = collect(child.stderr.take().unwrap());
        let mut gateway = Gateway {
            url: String::new(),
            folder: self.clone(),
            child,
            stdout,
            log,
        };
        gateway.url = format!(
            "http://{}",
            gateway.event("listening").await["address"]
                .as_str()
                .unwrap()
        );
        gateway
    }
}

/// Runs a command to its end, with `input` on stdin.
pub async fn output(command: &mut Command, input: &str) -> Output {
    let mut child = command.spawn().unwrap();
    let mut stdin = child.stdin.take().unwrap();
    // A command that fails early does not read it.
    let feed = async move { drop(stdin.write_all(input.as_bytes()).await) };
    let ((), output) = tokio::join!(
        feed,
        tokio::time::timeout(PATIENCE, child.wait_with_output())
    );
    let output = output.expect("the command should have ended").unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    Output {
        status: output.status.code(),
        stdout: text(output.stdout),
        stderr: text(output.stderr),
    }
}

/// A running gateway, which is killed when it is dropped.
pub struct Gateway {
    /// Such as `http://127.0.0.1:1234`.
    pub url: String,
    pub folder: Folder,
    pub child: Child,
    stdout: Arc<Mutex<String>>,
    log: Arc<Mutex<String>>,
}

impl Gateway {
    pub async fn start(config: &str) -> Self {
        Folder::with_config(config).serve().await
    }

    pub fn mcp(&self) -> String {
        format!("{}/mcp", self.url)
    }

    /// Sends a message to `/mcp`.
    pub async fn call(&self, token: &str, message: impl ToString) -> Reply {
        send(post(&self.mcp(), message).bearer_auth(token)).await
    }

    pub async fn ping(&self, token: &str) -> Reply {
        self.call(token, rpc("ping", serde_json::json!({}))).await
    }

    pub fn stdout(&self) -> String {
        self.stdout.lock().unwrap().clone()
    }

    pub fn log(&self) -> String {
        self.log.lock().unwrap().clone()
    }

    /// The log's lines whose message contains `text`.
    pub fn events(&self, text: &str) -> Vec<Value> {
        let log = self.log();
        let events = log
            .lines()
            .filter_map(|line| serde_json::from_str::<Value>(line).ok());
        events
            .filter(|event| {
                event["message"]
                    .as_str()
                    .is_some_and(|message| message.contains(text))
            })
            .collect()
    }

    /// Waits for the first of them.
    pub async fn event(&self, text: &str) -> Value {
        let failed = || self.log().lines().any(|line| line.starts_with("error: "));
        eventually(&format!("the log says {text:?}"), async || {
            !self.events(text).is_empty() || failed()
        })
        .await;
        self.events(text)
            .into_iter()
            .next()
            .unwrap_or_else(|| panic!("the gateway failed: {}", self.log()))
    }

    pub fn signal(&self, signal: rustix::process::Signal) {
        let pid = rustix::process::Pid::from_raw(self.child.id().unwrap() as i32).unwrap();
        rustix::process::kill_process(pid, signal).unwrap();
    }
}

impl Drop for Gateway {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("the gateway's log:\n{}", self.log());
        }
    }
}

fn collect(pipe: impl AsyncRead + Send + Unpin + 'static) -> Arc<Mutex<String>> {
    let text = Arc::new(Mutex::new(String::new()));
    let shared = Arc::clone(&text);
    tokio::spawn(async move {
        let mut lines = BufReader::new(pipe).lines();
        while let Ok(Some(line)) = lines.next_line().await {
            shared.lock().unwrap().push_str(&format!("{line}\n"));
        }
    });
    text
}
