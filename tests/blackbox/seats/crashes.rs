//! Killing the commands that write.

use std::collections::{BTreeMap, HashSet};
use std::time::{Duration, Instant};

use aws_lc_rs::digest::{SHA256, digest};
use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};

use super::*;

const KILLS: usize = 200;

#[tokio::test]
async fn kills_at_random_points_never_leave_an_unreadable_registry_or_revive_a_token() {
    let mut random = TestRng::deterministic_rng(RngAlgorithm::ChaCha);
    let mut landings: BTreeMap<&str, usize> = BTreeMap::new();
    // A fresh folder now and then keeps the registry small, and has kills hit the very first mint too.
    while landings.values().sum::<usize>() < KILLS {
        let mut witness = Witness::new(site("").await.0);
        for round in 0..12 {
            let names: Vec<String> = (0..4).map(|n| format!("seat{round}-{n}")).collect();
            let mint = ["mint"]
                .into_iter()
                .chain(names.iter().map(String::as_str))
                .collect();
            let args: Vec<&str> = if round % 2 == 0 { mint } else { vec!["rotate"] };
            let share = f64::from(random.next_u32()) / f64::from(u32::MAX);
            if let Some(landing) = witness.kill_and_repeat(&args, share).await {
                *landings.entry(landing).or_default() += 1;
            }
            if round == 4 {
                seat(&witness.folder, &["revoke", "seat0-0"]).await;
                witness.observe();
            }
        }
    }
    println!("{landings:?}");
}

/// Remembers every digest that has stopped being valid.
struct Witness {
    folder: Folder,
    revision: u64,
    valid: BTreeMap<String, String>,
    dead: HashSet<String>,
    /// How long the writes take, as learnt from kills that came too early or too late.
    duration: Duration,
}

impl Witness {
    fn new(folder: Folder) -> Self {
        Self {
            folder,
            revision: 0,
            valid: BTreeMap::new(),
            dead: HashSet::new(),
            duration: Duration::from_millis(20),
        }
    }

    /// Kills the command after `share` of the time that it spends writing, and says where that was, unless it
    /// had finished.
    async fn kill_and_repeat(&mut self, args: &[&str], share: f64) -> Option<&'static str> {
        let args = [&["seat"], args].concat();
        let before = self.revision;
        let mut child = self.start_writing(&args);
        std::thread::sleep(self.duration.mul_f64(share));
        drop(child.start_kill());
        let killed = child.wait().await.unwrap().code().is_none();
        self.observe();
        let landing = match (
            self.revision > before,
            self.folder.path("tokens/.pending").exists(),
        ) {
            (false, false) => "before the journal",
            (false, true) => "before the commit",
            (true, true) => "before the last token file",
            (true, false) => "after the work",
        };

        let again = self.folder.run(&args).await;
        let refused = again.stderr.contains("already had a token");
        assert!(
            again.status == Some(0) || (refused && landing == "after the work"),
            "{landing}: {again:?}"
        );
        if landing == "after the work" {
            self.duration = self.duration.mul_f64(0.9);
        } else if landing == "before the journal" {
            self.duration = self.duration.mul_f64(1.1);
        }
        self.observe();
        assert!(
            args[2..].iter().all(|name| self.valid.contains_key(*name)),
            "{landing}"
        );
        for (name, hash) in &self.valid {
            assert_eq!(
                &sha256(&token(&self.folder, name)),
                hash,
                "{name}, {landing}"
            );
        }
        killed.then_some(landing)
    }

    /// Returns at the command's first write, since a kill before that would test nothing.
    fn start_writing(&self, args: &[&str]) -> tokio::process::Child {
        let mut child = self.folder.command(args).spawn().unwrap();
        let start = Instant::now();
        let writes = || {
            ["tokens/.draft", "tokens/.pending"]
                .iter()
                .any(|name| self.folder.path(name).exists())
        };
        while !writes() && child.try_wait().unwrap().is_none() {
            assert!(start.elapsed() < PATIENCE);
            std::thread::sleep(Duration::from_micros(100));
        }
        child
    }

    fn observe(&mut self) {
        if self.revision == 0 && !self.folder.path("registry.json").exists() {
            return;
        }
        let registry: Value = serde_json::from_str(&self.folder.read("registry.json")).unwrap();
        let text = |value: &Value| {
            value
                .as_str()
                .unwrap()
                .trim_start_matches("AGENT_IDENTITY:@")
                .to_owned()
        };
        let rows = registry["rows"].as_array().unwrap().iter();
        let valid: BTreeMap<_, _> = rows
            .map(|row| (text(&row["agentIdentityNodeId"]), text(&row["tokenHash"])))
            .collect();
        let gone = self
            .valid
            .iter()
            .filter(|(name, hash)| valid.get(*name) != Some(hash));
        self.dead.extend(gone.map(|(_, hash)| hash.clone()));
        assert!(
            !valid.values().any(|hash| self.dead.contains(hash)),
            "a token came back"
        );

        let revision = registry["revision"].as_u64().unwrap();
        assert!(revision >= self.revision);
        (self.revision, self.valid) = (revision, valid);
    }
}

fn sha256(text: &str) -> String {
    digest(&SHA256, text.as_bytes())
        .as_ref()
        .iter()
        .map(|byte| format!("{byte:02x}"))
        .collect()
}
