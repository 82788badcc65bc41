//! A stdio server whose every line is the test's: its process only copies to and from two FIFOs.

use std::collections::BTreeMap;
use std::fs::File;

use rustix::process::{Pid, Signal, kill_process};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::net::unix::pipe;

use super::*;

/// Its stdout belongs to a child.
const SCRIPT: &str = r#"
mkfifo "$1/$$.in" "$1/$$.out"
env > "$1/$$.env"
echo "started with $TOKEN" >&2
: > "$1/$$.new"
cat "$1/$$.out" &
exec cat > "$1/$$.in"
"#;

/// Where the processes announce themselves.
pub struct Spool(Folder);

pub struct Process {
    pub variables: BTreeMap<String, String>,
    pid: Pid,
    input: Lines<BufReader<pipe::Receiver>>,
    output: pipe::Sender,
}

impl Spool {
    pub fn new() -> Self {
        let folder = Folder::new();
        folder.write("server.sh", SCRIPT);
        Self(folder)
    }

    pub fn command(&self) -> [String; 3] {
        [
            "/bin/sh".into(),
            self.0.path("server.sh").display().to_string(),
            self.0.path("").display().to_string(),
        ]
    }

    /// It ends in `[route.process]`.
    pub fn route(&self) -> String {
        format!(
            "[[route]]\npath = '/mcp'\ncommand = {:?}\n[route.process]\nwrite = [{:?}]\n",
            self.command(),
            self.0.path("")
        )
    }

    /// A process that has started, and that `next` has not returned.
    pub fn newcomer(&self) -> Option<String> {
        let mut names = std::fs::read_dir(self.0.path(""))
            .unwrap()
            .map(|entry| entry.unwrap().file_name());
        names.find_map(|name| Some(name.to_str()?.strip_suffix(".new")?.to_owned()))
    }

    pub async fn next(&self) -> Process {
        eventually("a process has started", async || self.newcomer().is_some()).await;
        let pid = self.newcomer().unwrap();
        let [new, input, output] =
            ["new", "in", "out"].map(|end| self.0.path(&format!("{pid}.{end}")));
        std::fs::remove_file(new).unwrap();
        let open = || {
            (
                File::open(input).unwrap(),
                File::options().write(true).open(output).unwrap(),
            )
        };
        let (input, output) = tokio::task::spawn_blocking(open).await.unwrap();
        let variables = self.0.read(&format!("{pid}.env"));
        Process {
            variables: variables
                .lines()
                .filter_map(|line| line.split_once('='))
                .map(|(name, value)| (name.into(), value.into()))
                .collect(),
            pid: Pid::from_raw(pid.parse().unwrap()).unwrap(),
            input: BufReader::new(pipe::Receiver::from_file(input).unwrap()).lines(),
            output: pipe::Sender::from_file(output).unwrap(),
        }
    }

    pub async fn open(&self, client: &Client) -> (Client, Process) {
        let mut pending = client.begin(initialize());
        let mut process = self.next().await;
        assert_eq!(
            process.answer("initialize", initialized()).await["params"]["clientInfo"],
            initialize()["params"]["clientInfo"]
        );
        let session = pending.headers().await["mcp-session-id"]
            .to_str()
            .unwrap()
            .to_owned();
        (
            Client {
                session,
                ..client.clone()
            },
            process,
        )
    }

    /// The next process, once the gateway has initialized it by itself.
    pub async fn initialized(&self) -> Process {
        let mut process = self.next().await;
        process.answer("initialize", initialized()).await;
        process.expect("notifications/initialized").await;
        process
    }
}

impl Process {
    /// `None` once its input is closed.
    pub async fn line(&mut self) -> Option<String> {
        tokio::time::timeout(PATIENCE, self.input.next_line())
            .await
            .expect("a line, or the end")
            .unwrap()
    }

    /// The next message, which has to be a call of `method`, or with `""` a response.
    pub async fn expect(&mut self, method: &str) -> Value {
        let message: Value = serde_json::from_str(&self.line().await.expect("a message")).unwrap();
        assert_eq!(
            message["method"].as_str().unwrap_or_default(),
            method,
            "{message}"
        );
        message
    }

    pub async fn say(&mut self, line: impl ToString) {
        // The gateway may end it halfway.
        drop(
            self.output
                .write_all((line.to_string() + "\n").as_bytes())
                .await,
        );
    }

    pub async fn answer(&mut self, method: &str, value: Value) -> Value {
        let request = self.expect(method).await;
        self.say(result(&request, value)).await;
        request
    }

    pub async fn refuse(&mut self, method: &str) {
        let id = self.expect(method).await["id"].take();
        self.say(
            json!({"jsonrpc": "2.0", "id": id, "error": {"code": -32601, "message": "Method not found"}}),
        )
        .await;
    }

    /// One call of `client`'s goes to this process and back.
    pub async fn serves(&mut self, client: &Client) {
        let mut pending = client.begin(work());
        self.answer("tools/call", json!({"content": []})).await;
        assert_eq!(
            pending.next().await,
            result(&work(), json!({"content": []}))
        );
    }

    pub fn crash(&self) {
        kill_process(self.pid, Signal::KILL).unwrap();
    }

    /// It ends with no further message, and so does its child.
    pub async fn ends(&mut self) {
        assert_eq!(self.line().await, None);
        eventually("the child is gone", async || {
            self.output.write_all(b"\n").await.is_err()
        })
        .await;
    }
}
