use std::io::{self, Write};
use std::sync::{Arc, Mutex};

use serde_json::Value;

use super::*;

/// A disk that takes only so many more bytes.
#[derive(Clone)]
struct Disk(Arc<Mutex<(Vec<u8>, usize)>>);

impl Disk {
    fn with_room(room: usize) -> Self {
        Self(Arc::new(Mutex::new((Vec::new(), room))))
    }

    fn text(&self) -> String {
        String::from_utf8(self.0.lock().unwrap().0.clone()).unwrap()
    }
}

impl Write for Disk {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let (content, room) = &mut *self.0.lock().unwrap();
        let taken = bytes.len().min(*room);
        content.extend(&bytes[..taken]);
        *room -= taken;
        if taken == 0 {
            Err(io::ErrorKind::StorageFull.into())
        } else {
            Ok(taken)
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[tokio::test]
async fn a_full_disk_loses_lines_openly_and_spoils_no_later_one() {
    let disk = Disk::with_room(6);
    let log = AuditLog::new(disk.clone()).unwrap();
    for line in [b"one\n", b"two\n", b"six\n"] {
        log.append(line, Default::default);
    }
    log.flush().await;
    assert_eq!(log.lost(), 2);

    disk.0.lock().unwrap().1 = usize::MAX;
    log.append(b"ten\n", Default::default);
    log.flush().await;
    let text = disk.text();
    let lines: Vec<&str> = text.lines().collect();
    assert_eq!([lines[0], lines[1], lines[3]], ["one", "tw", "ten"]);
    assert_eq!(serde_json::from_str::<Value>(lines[2]).unwrap()["lost"], 2);
}

#[tokio::test]
async fn a_stalled_disk_blocks_no_request_and_every_line_is_written_or_counted() {
    let disk = Disk::with_room(usize::MAX);
    let log = AuditLog::new(disk.clone()).unwrap();
    let line = [&[b'x'; 4095][..], b"\n"].concat();
    {
        let _stall = disk.0.lock().unwrap();
        for _ in 0..5000 {
            log.append(&line, Default::default);
        }
        log.append(b"quiet\n", || crate::base::share::Holder::of("quiet"));
    }
    log.flush().await;
    let written = disk
        .text()
        .lines()
        .filter(|line| line.starts_with('x'))
        .count() as u64;
    assert!(log.lost() > 0 && disk.text().contains("quiet"));
    assert_eq!(written + log.lost(), 5000);
}

#[tokio::test]
async fn reopening_follows_the_path_and_keeps_the_old_file_if_it_cannot() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("audit");
    let rotated = folder.path().join("audit.1");
    let log = AuditLog::open(&path).unwrap();
    std::fs::rename(&path, &rotated).unwrap();
    std::fs::create_dir(&path).unwrap();
    log.reopen();
    log.append(b"old\n", Default::default);
    log.flush().await;

    std::fs::remove_dir(&path).unwrap();
    log.reopen();
    log.append(b"new\n", Default::default);
    log.flush().await;
    assert_eq!(
        [rotated, path].map(|path| std::fs::read_to_string(path).unwrap()),
        ["old\n", "new\n"]
    );
}

#[cfg(feature = "rules")]
#[tokio::test]
async fn mounted_alone_it_records_what_the_layers_inside_it_decided() {
    use tower::{Layer, ServiceExt};

    use crate::identity::test_support::{backend, post, tool_call, user};
    use crate::layers::authorize::PolicyLayer;
    use crate::policy::rules::{Rule, Rules};

    let disk = Disk::with_room(usize::MAX);
    let log = AuditLog::new(disk.clone()).unwrap();
    let policy = PolicyLayer::new(Rules::new([Rule::allow().tools(["a"]).unwrap()]));
    let service = (AuditLayer::new("/mcp", log.clone()), policy).layer(backend(Response::default));
    for tool in ["a", "b"] {
        service
            .clone()
            .oneshot(post(&user("alice"), tool_call(tool, "{}")))
            .await
            .unwrap();
    }
    log.flush().await;
    let gist = |line| {
        let line: Value = serde_json::from_str(line).unwrap();
        ["caller", "tool", "verdict", "rule"]
            .map(|key| line[key].as_str().unwrap_or("-"))
            .join(" ")
    };
    // The second line says that the empty reply held no answer.
    assert_eq!(
        disk.text().lines().map(gist).collect::<Vec<_>>(),
        ["alice a allow #1", "alice a - -", "alice b deny -"]
    );
}
