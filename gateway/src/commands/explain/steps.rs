//! Records the library's trace events during a call, and groups them by the step in which they
//! happened.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::sync::Arc;

use parking_lot::Mutex;
use serde::Serialize;
use tracing::field::{Field, Visit};
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::Layer;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::{Context, SubscriberExt};
use tracing_subscriber::util::SubscriberInitExt;

/// Steps that decide nothing about a token or a call.
const PLUMBING: [&str; 6] = ["audit", "metadata", "path", "whoami", "reload", "service"];

/// The trace targets that are left out. The report ends with the refusal anyway, and progress
/// messages explain nothing.
const UNREPORTED: [&str; 2] = ["seatgate::refusal", "seatgate::progress"];

/// One stage of the gate, with its verdict and what it logged.
#[derive(Serialize)]
pub(super) struct Step {
    step: String,
    verdict: &'static str,
    notes: Vec<Note>,
}

/// An event's fields, such as `message`, `expected`, `received` and `fix`.
#[derive(Default, PartialEq, Serialize)]
struct Note(BTreeMap<&'static str, String>);

#[derive(Clone, Default)]
pub(super) struct Recorder(Arc<Mutex<Vec<Note>>>);

impl Recorder {
    /// Starts recording on every thread, because a background task may be the one that notices a
    /// provider's failure.
    pub fn install() -> Self {
        let recorder = Self::default();
        let ours = Targets::new().with_target("seatgate", Level::TRACE);
        tracing_subscriber::registry()
            .with(recorder.clone().with_filter(ours))
            .init();
        recorder
    }

    /// Groups the recorded events into steps. Every step but the last has passed, and the last has
    /// passed unless the call was `refused`.
    pub fn finish(self, refused: bool) -> Vec<Step> {
        let mut steps = vec![Step {
            step: "configuration".to_owned(),
            verdict: "ok",
            notes: Vec::new(),
        }];
        for mut note in std::mem::take(&mut *self.0.lock()) {
            match (note.0.remove("step"), steps.last_mut()) {
                (Some(step), Some(last))
                    if last.step == step || PLUMBING.contains(&step.as_str()) => {}
                (Some(step), _) => steps.push(Step {
                    step,
                    verdict: "ok",
                    notes: Vec::new(),
                }),
                (None, Some(step)) if !step.notes.contains(&note) => step.notes.push(note),
                (None, _) => {}
            }
        }
        if refused && let Some(last) = steps.last_mut() {
            last.verdict = "refused";
        }
        steps
    }
}

impl<S: Subscriber> Layer<S> for Recorder {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        if !UNREPORTED.contains(&event.metadata().target()) {
            let mut note = Note::default();
            event.record(&mut note);
            self.0.lock().push(note);
        }
    }
}

impl Visit for Note {
    fn record_str(&mut self, field: &Field, value: &str) {
        self.0.insert(field.name(), value.to_owned());
    }

    fn record_debug(&mut self, field: &Field, value: &dyn Debug) {
        self.record_str(field, &format!("{value:?}"));
    }
}

impl Step {
    pub fn refused(step: &str) -> Self {
        Self {
            step: step.to_owned(),
            verdict: "refused",
            notes: Vec::new(),
        }
    }

    pub fn print(&self) {
        say!("{:<9}{}", self.verdict, self.step);
        for Note(fields) in &self.notes {
            let place = |name: &str| {
                ["message", "expected", "received", "", "fix"]
                    .iter()
                    .position(|known| *known == name)
                    .unwrap_or(3)
            };
            let mut fields: Vec<(&&str, &String)> = fields.iter().collect();
            fields.sort_by_key(|(name, _)| place(name));
            for (name, value) in fields {
                // Values can come from a token's claims, so escape sequences must not reach the terminal.
                let value = value.replace(char::is_control, "\u{fffd}");
                if *name == "message" {
                    say!("{:<11}{value}", "");
                } else {
                    say!("{:<13}{:<10}{value}", "", format!("{name}: "));
                }
            }
        }
    }
}
