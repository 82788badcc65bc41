//! Keeps the warnings that are logged while `doctor` works, so that it can print them as results.

use std::fmt::Debug;
use std::sync::Arc;

use parking_lot::Mutex;
use tracing::field::{Field, Visit};
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::Layer;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::{Context, SubscriberExt};
use tracing_subscriber::util::SubscriberInitExt;

use crate::telemetry;

/// The most warnings that are kept. A server can write any number of lines.
const MOST_WARNINGS: usize = 64;

/// One logged warning.
#[derive(Default, PartialEq)]
pub(super) struct Warning {
    /// The message, followed by the event's other fields.
    pub detail: String,
    pub fix: Option<String>,
}

#[derive(Clone, Default)]
pub(super) struct Warnings(Arc<Mutex<Vec<Warning>>>);

impl Warnings {
    /// Starts to keep warnings. Nothing is logged, unless `SEATGATE_LOG` asks for it.
    pub fn install() -> Self {
        let warnings = Self::default();
        let ours = Targets::new().with_target("seatgate", Level::INFO);
        tracing_subscriber::registry()
            .with(warnings.clone().with_filter(ours))
            .with(telemetry::logs_if_asked())
            .init();
        warnings
    }

    /// Returns each distinct warning so far.
    pub fn take(&self) -> Vec<Warning> {
        std::mem::take(&mut *self.0.lock())
    }
}

impl<S: Subscriber> Layer<S> for Warnings {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let mut warning = Warning::default();
        event.record(&mut warning);
        // A server's own output is logged as information, with a fix if the sandbox is in its way.
        if *event.metadata().level() > Level::WARN && warning.fix.is_none() {
            return;
        }
        let mut warnings = self.0.lock();
        if warnings.len() < MOST_WARNINGS && !warnings.contains(&warning) {
            warnings.push(warning);
        }
    }
}

impl Visit for Warning {
    fn record_str(&mut self, field: &Field, value: &str) {
        // Values come from providers and servers, so escape sequences must not reach the terminal.
        let value = value.replace(char::is_control, "\u{fffd}");
        match field.name() {
            "message" => self.detail.insert_str(0, &value),
            "fix" => self.fix = Some(value),
            name => self.detail += &format!("; {name}: {value}"),
        }
    }

    fn record_debug(&mut self, field: &Field, value: &dyn Debug) {
        self.record_str(field, &format!("{value:?}"));
    }
}
