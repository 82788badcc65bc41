//! No server outlives its `seatgate stdio`.

use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};

use crate::support::{Folder, eventually};

#[tokio::test]
async fn a_stuck_server_behind_a_shell_ends_however_its_wrapper_or_client_goes() {
    for way in ["killed", "terminated", "left mid-write"] {
        let script = "(trap '' TERM; exec /bin/sleep 600) & echo $!; wait";
        let folder = Folder::new();
        let mut wrapper = folder
            .command(&["stdio", "--grace", "200ms", "--", "/bin/sh", "-c", script])
            .spawn()
            .unwrap();
        let mut output = BufReader::new(wrapper.stdout.take().unwrap());
        let mut pid = String::new();
        output.read_line(&mut pid).await.unwrap();
        let stat = format!("/proc/{}/stat", pid.trim());
        let lives = || std::fs::read_to_string(&stat).is_ok_and(|stat| !stat.contains(") Z "));
        assert!(lives());
        match way {
            "killed" => wrapper.start_kill().unwrap(),
            "terminated" => {
                let pid = rustix::process::Pid::from_raw(wrapper.id().unwrap() as i32).unwrap();
                rustix::process::kill_process(pid, rustix::process::Signal::TERM).unwrap();
            }
            _ => {
                let line = format!(
                    "{{\"jsonrpc\":\"2.0\",\"method\":\"{}\"}}\n",
                    "x".repeat(500_000)
                );
                wrapper
                    .stdin
                    .take()
                    .unwrap()
                    .write_all(line.as_bytes())
                    .await
                    .unwrap();
            }
        }
        eventually(&format!("the server ended ({way})"), async || !lives()).await;
    }
}
