//! One server's route while it is being written, with its secrets and the notes for the operator.

use std::fmt::Write as _;

use secrecy::SecretString;
use toml_edit::{ArrayOfTables, DocumentMut, Item, Table, value};

use super::Args;
use super::file::ClientFile;
use super::harmless::{is_setting, is_switch};
use super::variables::{self, Reference};
use crate::config::sensitive::{is_plain, is_secret_name};

/// What a route shows in place of a secret.
pub(super) const HIDDEN: &str = "<secret>";

pub(super) struct Draft<'a> {
    pub file: &'a ClientFile,
    args: &'a Args,
    name: String,
    slug: String,
    pub route: Table,
    pub process: Table,
    /// `[route.upstream_token]`, once a value has become each person's own key.
    pub personal_key: Option<Table>,
    /// The files to write, and what they hold.
    pub secrets: Vec<(String, SecretString)>,
    /// Whether its upstream is on port 443 and gets no credential.
    pub is_open_on_https: bool,
    notes: Vec<String>,
    /// Why the route cannot be used as it is.
    obstacles: Vec<String>,
}

/// Where the value of a variable or a header comes from in the gateway.
pub(super) enum Origin {
    Text(String),
    File(String),
    /// The gateway's own variable of this name.
    Environment(String),
    /// Each person pastes it. The table still has to say where it goes.
    Personal(Table),
}

impl<'a> Draft<'a> {
    pub fn new(name: &str, slug: String, file: &'a ClientFile, args: &'a Args) -> Self {
        let name = name.replace(char::is_control, " ").trim().to_owned();
        let mut route = Table::new();
        route["path"] = value(format!("/{slug}"));
        if !name.is_empty() {
            route["title"] = value(&name);
        }
        Self {
            file,
            args,
            name,
            slug,
            route,
            process: Table::new(),
            personal_key: None,
            secrets: Vec::new(),
            is_open_on_https: false,
            notes: Vec::new(),
            obstacles: Vec::new(),
        }
    }

    pub fn note(&mut self, note: impl Into<String>) {
        self.notes.push(note.into());
    }

    /// Has the route printed as a comment, for the reason `why`.
    pub fn leave_out(&mut self, why: impl Into<String>) {
        self.obstacles.push(why.into());
    }

    /// Leaves the server out because `what` may hold a password, unless the operator has said that it does not.
    /// Returns whether it must be hidden.
    pub fn hides_doubtful(&mut self, what: &str) -> bool {
        if !self.args.show_args {
            self.leave_out(format!(
                "{what} could hold a password: if it does not, import with --show-args"
            ));
        }
        !self.args.show_args
    }

    pub fn is_imported(&self) -> bool {
        self.obstacles.is_empty()
    }

    /// Decides where the value `text` of the variable or header `name` is kept. A route has at most one personal
    /// key, and a value can be it only if `may_be_personal`.
    pub fn place(&mut self, name: &str, text: &str, may_be_personal: bool) -> Origin {
        let is_secret = is_secret_name(name);
        let reference = Reference::of(text);
        let is_asked_for =
            matches!(reference, Some(Reference::Input(_))) || (is_secret && is_placeholder(text));
        let wants_personal =
            is_asked_for || (self.args.personal && is_key_name(name) && !is_switch(text));
        if wants_personal && may_be_personal && self.personal_key.is_none() {
            let mut label = format!("{name} for {}", self.slug);
            if let Some(Reference::Input(id)) = reference
                && let Some(description) = self.file.input(id)["description"].as_str()
                && !description.trim().is_empty()
            {
                label = description.replace(char::is_control, " ");
            }
            let mut table = Table::new();
            table["kind"] = value("key");
            table["label"] = value(label);
            self.note(format!(
                "each person gives their own {name}, on their account page"
            ));
            return Origin::Personal(table);
        }
        if is_asked_for {
            return self.file_to_fill(name);
        }
        if let Some(Reference::Environment(variable)) = reference {
            return Origin::Environment(variable.to_owned());
        }
        if is_setting(name, text) {
            return Origin::Text(text.to_owned());
        }
        let origin = self.keep_in_file(name, text);
        if !is_secret && is_plain(text) {
            self.note(format!(
                "if {name} is no secret, write it into the route, or the gateway redacts it from replies"
            ));
        }
        origin
    }

    /// Keeps `text` in a file, with any variables in it taken from this command's environment.
    pub fn keep_in_file(&mut self, name: &str, text: &str) -> Origin {
        let text = variables::fill(text, |variable| std::env::var(variable).ok());
        if variables::has_variable(&text) || text.trim().is_empty() {
            return self.file_to_fill(name);
        }
        let path = self.path_for(name);
        self.note(format!(
            "{name} goes in {path}, and is the same for every caller"
        ));
        self.secrets.push((path.clone(), text.into()));
        Origin::File(path)
    }

    fn file_to_fill(&mut self, name: &str) -> Origin {
        let path = self.path_for(name);
        self.note(format!(
            "the file does not give the value of {name}: put it in {path}"
        ));
        Origin::File(path)
    }

    fn path_for(&self, name: &str) -> String {
        let path = std::path::Path::new(&self.args.secrets).join(format!("{}.{name}", self.slug));
        path.display().to_string()
    }

    /// Returns the route as TOML, after an empty line. One that is left out is a comment.
    pub fn to_toml(&self) -> String {
        let mut route = self.route.clone();
        if !self.process.is_empty() {
            let mut process = self.process.clone();
            process.set_implicit(true);
            route["process"] = Item::Table(process);
        }
        if let Some(key) = &self.personal_key {
            route["upstream_token"] = Item::Table(key.clone());
        }
        let mut document = DocumentMut::new();
        document["route"] = Item::ArrayOfTables(ArrayOfTables::from_iter([route]));
        let text = document.to_string();
        if self.is_imported() {
            return format!("\n{text}");
        }
        let mut comment = "\n".to_owned();
        for why in &self.obstacles {
            _ = writeln!(comment, "# Left out: {why}.");
        }
        for line in text.lines().filter(|line| !line.is_empty()) {
            _ = writeln!(comment, "# {line}");
        }
        comment
    }

    /// Returns what the operator is told about this server.
    pub fn report(&self) -> String {
        let (mut report, lines) = if self.is_imported() {
            (
                format!("{:?} is at /{}\n", self.name, self.slug),
                &self.notes,
            )
        } else {
            (
                format!("{:?} is left out, as a comment\n", self.name),
                &self.obstacles,
            )
        };
        for line in lines {
            _ = writeln!(report, "  - {line}");
        }
        report
    }
}

/// Whether `name` can be a variable's or a header's, and a part of a file's name.
pub(super) fn is_usable_name(name: &str) -> bool {
    let is_usable = |byte: u8| byte.is_ascii_alphanumeric() || b"_-.".contains(&byte);
    (1..=128).contains(&name.len()) && name.bytes().all(is_usable)
}

/// Whether `name` is that of a key itself, unlike `AUTH_MODE` and `MAX_TOKENS`.
fn is_key_name(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    let endings = [
        "key",
        "token",
        "secret",
        "password",
        "_pat",
        "authorization",
    ];
    endings.iter().any(|ending| name.ends_with(ending))
}

/// Whether `text` is what a server's README has in place of a key, such as `<YOUR_TOKEN>` or `$API_KEY`.
fn is_placeholder(text: &str) -> bool {
    let is_shell_variable = text.strip_prefix('$').is_some_and(|name| {
        name.contains('_') && name.chars().all(|it| it.is_ascii_uppercase() || it == '_')
    });
    let text = text.to_ascii_lowercase();
    is_shell_variable
        || (text.starts_with('<') && text.ends_with('>'))
        || text.starts_with("your ")
        || ["your_", "your-"].iter().any(|part| text.contains(part))
}
