//! `seatgate schema`: the configuration's JSON Schema, from the types that read it.

use std::io::Write;
use std::process::ExitCode;

use schemars::generate::SchemaSettings;

use crate::config::Config;

/// Runs `seatgate schema`.
///
/// # Errors
///
/// Fails if stdout cannot be written.
pub fn run() -> anyhow::Result<ExitCode> {
    // Draft 7 is the one that TOML editors support best.
    let settings = SchemaSettings::draft07().with(|settings| settings.inline_subschemas = true);
    let mut schema = settings.into_generator().into_root_schema_for::<Config>();
    schema.insert("title".to_owned(), "seatgate.toml".into());
    writeln!(std::io::stdout(), "{:#}", schema.as_value())?;
    Ok(ExitCode::SUCCESS)
}
