//! Counts what a replay finds, by user and call, and prints it as tables or JSON.

use std::collections::BTreeMap;
use std::io::{BufWriter, Write};

use serde_json::json;

use crate::operator::table::row;
use crate::trail::Line;

/// The most bytes that all rows may take. Beyond that, calls that would need a new row are only
/// counted.
const ROOM: usize = 6 << 20;
const WIDEST_COLUMN: usize = 100;
const HEADINGS: [&str; 5] = ["USER", "ROUTE", "CALL", "WHY", "CALLS"];

/// How the new configuration changes a recorded call.
#[derive(Clone, Copy)]
pub enum Change {
    Loss,
    Gain,
    Approval,
    Unknown,
}

/// The counts of one replay.
#[derive(Default)]
pub struct Report {
    /// The current configuration's file, or `None` if the draft is compared with the recorded verdicts.
    pub compared_with: Option<String>,
    /// For each [`Change`], the number of calls per row. A key is the user, route, reason and call,
    /// joined by NUL.
    rows: [BTreeMap<Box<str>, u64>; 4],
    calls: [u64; 4],
    used: usize,
    unlisted: u64,
    unchanged: u64,
    skipped: u64,
}

impl Report {
    /// Counts a call whose verdict does not change.
    pub fn keep(&mut self) {
        self.unchanged += 1;
    }

    /// Counts a request that admission and rules did not decide. Lines that are events are ignored.
    pub fn skip(&mut self, line: &Line<'_>) {
        self.skipped += u64::from(!line.event.is_some());
    }

    /// Counts a call whose verdict changes, or cannot be told, for the reason `why`.
    pub fn add(&mut self, change: Change, line: &Line<'_>, why: &str) {
        let call = line
            .tool
            .get()
            .or(line.prompt.get())
            .or(line.method.get())
            .unwrap_or("(any)");
        let key = [&*line.caller, &*line.route, why, call].join("\0");
        let rows = &mut self.rows[change as usize];
        self.calls[change as usize] += 1;
        match rows.get_mut(&*key) {
            Some(count) => *count += 1,
            None if self.used > ROOM => self.unlisted += 1,
            None => {
                self.used += key.len() + 48;
                rows.insert(key.into(), 1);
            }
        }
    }

    /// Prints the report to stdout.
    ///
    /// # Errors
    ///
    /// Fails if stdout cannot be written.
    pub fn print(&self, as_json: bool) -> std::io::Result<()> {
        let mut out = BufWriter::new(std::io::stdout().lock());
        if as_json {
            self.write_json(&mut out)?;
        } else {
            self.write_tables(&mut out)?;
        }
        out.flush()
    }

    /// Writes row by row, so that a large report is not held in memory twice.
    fn write_json(&self, out: &mut impl Write) -> std::io::Result<()> {
        let [lost, gained, approval, unknown] = self.calls;
        let calls = json!({
            "unchanged": self.unchanged, "lose": lost, "gain": gained, "approval": approval, "unknown": unknown,
            "skipped": self.skipped, "unlisted": self.unlisted,
        });
        let compared_with = json!(self.compared_with);
        write!(out, "{{\"comparedWith\":{compared_with},\"calls\":{calls}")?;
        for (name, rows) in ["lose", "gain", "approval", "unknown"]
            .iter()
            .zip(&self.rows)
        {
            write!(out, ",\n\"{name}\":[")?;
            for (index, ([user, route, call, why], calls)) in cells(rows).enumerate() {
                let entry =
                    json!({"user": user, "route": route, "call": call, "why": why, "calls": calls});
                write!(out, "{}\n{entry}", if index == 0 { "" } else { "," })?;
            }
            write!(out, "]")?;
        }
        writeln!(out, "}}")
    }

    fn write_tables(&self, out: &mut impl Write) -> std::io::Result<()> {
        let baseline = self.compared_with.as_deref();
        writeln!(
            out,
            "Compared with {}.\n",
            baseline.unwrap_or("the recorded verdicts")
        )?;
        for (title, rows) in [
            "Would lose",
            "Would gain",
            "Would need approval",
            "Cannot be judged",
        ]
        .iter()
        .zip(&self.rows)
        {
            if rows.is_empty() {
                continue;
            }
            let mut widths = HEADINGS.map(str::len);
            for (texts, _) in cells(rows) {
                for (width, text) in widths.iter_mut().zip(texts) {
                    *width = text.len().clamp(*width, WIDEST_COLUMN);
                }
            }
            write!(out, "{title}:\n  {}", row(HEADINGS, widths))?;
            for ([user, route, call, why], calls) in cells(rows) {
                write!(
                    out,
                    "  {}",
                    row([user, route, call, why, &calls.to_string()], widths)
                )?;
            }
            writeln!(out)?;
        }
        let Self {
            unchanged,
            skipped,
            unlisted,
            ..
        } = self;
        let [lost, gained, approval, unknown] = self.calls;
        writeln!(
            out,
            "Calls: {unchanged} unchanged, {lost} lost, {gained} gained, {unknown} that cannot be judged."
        )?;
        if approval > 0 {
            writeln!(out, "{approval} more would need approval.")?;
        }
        if *skipped > 0 {
            writeln!(
                out,
                "{skipped} more were decided by something other than admission or rules, such as a bad token."
            )?;
        }
        if *unlisted > 0 {
            writeln!(
                out,
                "{unlisted} are counted and not listed: narrow the trail with `seatgate audit --json`."
            )?;
        }
        Ok(())
    }
}

/// Splits each key into the columns of its row. The call is last in a key, because a caller chooses
/// its text and could put a NUL into it.
fn cells(rows: &BTreeMap<Box<str>, u64>) -> impl Iterator<Item = ([&str; 4], u64)> {
    rows.iter().map(|(key, calls)| {
        let mut parts = key.splitn(4, '\0');
        let [user, route, why, call] = std::array::from_fn(|_| parts.next().unwrap_or_default());
        ([user, route, call, why], *calls)
    })
}
