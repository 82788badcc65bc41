//! A replay's findings, by user and call.

use std::collections::BTreeMap;
use std::io::{BufWriter, Write};

use serde_json::json;

use crate::operator::table::row;
use crate::trail::Line;

/// Of the text of all rows. Calls that would need another are only counted.
const ROOM: usize = 6 << 20;
const HEADINGS: [&str; 5] = ["USER", "ROUTE", "CALL", "WHY", "CALLS"];

#[derive(Clone, Copy)]
pub enum Change {
    Loss,
    Gain,
    Unknown,
}

#[derive(Default)]
pub struct Report {
    /// For each [`Change`], the number of calls by the first four columns, joined by NUL.
    rows: [BTreeMap<Box<str>, u64>; 3],
    calls: [u64; 3],
    used: usize,
    unlisted: u64,
    unchanged: u64,
    skipped: u64,
}

impl Report {
    pub fn keep(&mut self) {
        self.unchanged += 1;
    }

    pub fn skip(&mut self, line: &Line<'_>) {
        self.skipped += u64::from(!line.event.is_some());
    }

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

    pub fn print(&self, as_json: bool) -> std::io::Result<()> {
        let mut out = BufWriter::new(std::io::stdout().lock());
        let (
            Self {
                unchanged,
                skipped,
                unlisted,
                ..
            },
            [lost, gained, unknown],
        ) = (self, self.calls);
        let sections = [
            ("lose", "Would lose"),
            ("gain", "Would gain"),
            ("unknown", "Cannot be judged"),
        ];
        if as_json {
            let calls = json!({
                "unchanged": unchanged, "lose": lost, "gain": gained, "unknown": unknown,
                "skipped": skipped, "unlisted": unlisted,
            });
            write!(out, "{{\"calls\":{calls}")?;
            for ((name, _), rows) in sections.iter().zip(&self.rows) {
                write!(out, ",\n\"{name}\":[")?;
                for (index, ([user, route, call, why], calls)) in cells(rows).enumerate() {
                    let entry = json!({"user": user, "route": route, "call": call, "why": why, "calls": calls});
                    write!(out, "{}\n{entry}", if index == 0 { "" } else { "," })?;
                }
                write!(out, "]")?;
            }
            return writeln!(out, "}}").and_then(|()| out.flush());
        }
        for ((_, title), rows) in sections
            .iter()
            .zip(&self.rows)
            .filter(|(_, rows)| !rows.is_empty())
        {
            let widest = |column: usize| {
                cells(rows)
                    .filter_map(|(cells, _)| cells.get(column).map(|it| it.len()))
                    .max()
            };
            let widths = std::array::from_fn(|column| {
                widest(column)
                    .unwrap_or(0)
                    .clamp(HEADINGS[column].len(), 100)
            });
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
        writeln!(
            out,
            "Calls: {unchanged} unchanged, {lost} lost, {gained} gained, {unknown} that cannot be judged."
        )?;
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
        out.flush()
    }
}

/// The call stands last in a key, since a caller chooses its text.
fn cells(rows: &BTreeMap<Box<str>, u64>) -> impl Iterator<Item = ([&str; 4], u64)> {
    rows.iter().map(|(key, calls)| {
        let mut parts = key.splitn(4, '\0');
        let [user, route, why, call] = std::array::from_fn(|_| parts.next().unwrap_or_default());
        ([user, route, call, why], *calls)
    })
}
