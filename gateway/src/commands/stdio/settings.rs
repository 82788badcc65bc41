//! The guard and the limits of `seatgate stdio`, from its flags or from a gateway's route.

use std::path::PathBuf;

use seatgate::{AntiSpoofLayer, ConfigError, GuardMode, Limits};

use crate::assemble::gate;
use crate::config::route::choose_routes;
use crate::config::{ConfigFlag, Purpose};
use crate::error::UsageError;

#[derive(clap::Args)]
pub struct Flags {
    /// What to do about an argument that claims an identity
    #[arg(long, value_name = "MODE", default_value = "enforce", value_parser = ["enforce", "report", "off"])]
    guard: String,
    /// Guard this key in place of the default ones; repeatable
    #[arg(long, value_name = "KEY")]
    key: Vec<String>,
    /// Guard keys at any depth
    #[arg(long)]
    nested: bool,
    /// Let one tool take a guarded key; repeatable
    #[arg(long, value_name = "TOOL=KEY", value_parser = pair)]
    allow: Vec<(String, String)>,
    /// The longest line that the client may send [default: 4MiB]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    max_line: Option<usize>,
    /// Take the guard and the limits from a gateway's configuration instead
    #[arg(long, short, value_name = "FILE", conflicts_with_all = ["guard", "key", "nested", "allow", "max_line"])]
    config: Option<PathBuf>,
    /// The route whose guard to take, if the configuration has several
    #[arg(long, value_name = "PATH", requires = "config")]
    route: Option<String>,
}

impl Flags {
    /// Returns the guard and the limits, from the file in `--config` or else from the flags.
    ///
    /// No configuration file is searched for, because one in the client's working folder could turn
    /// the guard off.
    ///
    /// # Errors
    ///
    /// Fails if a flag or the configuration is invalid, or if `--route` is needed and names no
    /// route.
    pub fn load(&self) -> Result<(AntiSpoofLayer, Limits), UsageError> {
        if self.config.is_none() {
            return self
                .of_flags()
                .map_err(|error| UsageError::new(error.to_string()));
        }
        let flag = ConfigFlag {
            config: self.config.clone(),
        };
        let (config, mut cx) = flag.load(Purpose::Check)?;
        let limits = gate::body_limits(&config.limits, &mut cx)?;
        if config.route.is_empty() && self.route.is_none() {
            return Ok((AntiSpoofLayer::default(), limits));
        }
        let routes = choose_routes(config.route.iter().enumerate(), self.route.as_deref())?;
        let [(index, route)] = routes[..] else {
            let paths: Vec<&str> = routes
                .iter()
                .map(|(_, route)| route.path.as_str())
                .collect();
            return Err(UsageError::new(format!(
                "pass --route with one of: {}",
                paths.join(", ")
            )));
        };
        if !route.rule.is_empty() || !route.limit.is_empty() {
            tracing::warn!(
                route = route.path,
                "only the route's guard applies here, and not its rules or limits"
            );
        }
        let guard = gate::guard(&route.guard)
            .map_err(|error| cx.locate_error(&format!("route.{index}.guard"), error))?;
        Ok((guard, limits))
    }

    fn of_flags(&self) -> Result<(AntiSpoofLayer, Limits), ConfigError> {
        let mode = match self.guard.as_str() {
            "report" => GuardMode::Report,
            "off" => GuardMode::Off,
            _ => GuardMode::Enforce,
        };
        let guard = if self.key.is_empty() {
            AntiSpoofLayer::default()
        } else {
            AntiSpoofLayer::new(&self.key)?
        };
        let mut guard = guard.mode(mode).nested(self.nested);
        for (tool, key) in &self.allow {
            guard = guard.allow(tool, [key])?;
        }
        let mut limits = Limits::default();
        if let Some(bytes) = self.max_line {
            limits = limits.body(bytes)?;
        }
        Ok((guard, limits))
    }
}

fn pair(text: &str) -> Result<(String, String), &'static str> {
    let (tool, key) = text
        .rsplit_once('=')
        .ok_or("write TOOL=KEY, such as send_mail=from")?;
    Ok((tool.to_owned(), key.to_owned()))
}

fn size(text: &str) -> Result<usize, &'static str> {
    let bytes = parse_size::parse_size(text)
        .ok()
        .and_then(|bytes| bytes.try_into().ok());
    bytes.ok_or("write a size such as 512KiB or 4MiB")
}
