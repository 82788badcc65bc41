//! Finds the files that a command needs: what it names, and the runtimes and packages that those belong to.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use rustix::fs::Access;

use super::Writable;

const SOURCE_EXTENSIONS: [&str; 9] = ["py", "js", "mjs", "cjs", "ts", "mts", "rb", "php", "jar"];
/// A file with one of these names marks the top folder of a project.
const PROJECT_FILES: [&str; 4] = ["package.json", "pyproject.toml", "setup.py", "deno.json"];
const CODE_FOLDERS: [&str; 5] = ["node_modules", "src", "dist", "lib", "build"];
/// The folders that make up an installation such as nvm's Node or a JDK.
const INSTALLATION_FOLDERS: [&str; 6] = ["bin", "lib", "lib64", "libexec", "include", "conf"];
/// The kernel follows no longer a chain of `#!` lines.
const MOST_INTERPRETERS: usize = 4;

/// A route's command, with all that decides which files it uses.
#[derive(Clone, PartialEq)]
pub struct Invocation {
    /// An absolute path, or a name to look for in `search_path`.
    pub program: PathBuf,
    pub arguments: Vec<String>,
    /// The server's `PATH`.
    pub search_path: OsString,
    /// The working folder, unless that is the caller's home.
    pub working_folder: Option<PathBuf>,
    /// What variables such as `PYTHONPATH` and `SSL_CERT_FILE` name.
    pub named_by_variables: Vec<PathBuf>,
}

/// The paths that a search has found so far.
struct Search<'a> {
    search_path: &'a OsStr,
    writable: &'a Writable,
    found: Vec<PathBuf>,
}

impl Invocation {
    /// Returns the files and folders that the command needs to read. Some may not exist.
    ///
    /// Nothing is ever looked up in a caller's home, where the server could have left a link to anything. For
    /// the same reason, no link, `#!` line or `pyvenv.cfg` in `writable` is followed.
    pub(super) fn needs(&self, writable: &Writable) -> Vec<PathBuf> {
        let mut search = Search {
            search_path: &self.search_path,
            writable,
            found: self.named_by_variables.clone(),
        };
        search.add_program(&self.program, 0);
        if let Some(folder) = &self.working_folder {
            search.add_project(folder);
        }
        for argument in &self.arguments {
            if let Some(path) = self.path_in(argument) {
                search.add_argument(&path);
            }
        }
        search.found
    }

    /// Returns the program, if it is given by its path, and the files and folders that the arguments name.
    pub(super) fn named(&self) -> Vec<PathBuf> {
        let mut paths = Vec::new();
        if self.program.is_absolute() {
            paths.push(self.program.clone());
        }
        for argument in &self.arguments {
            paths.extend(self.path_in(argument));
        }
        paths
    }

    /// Returns the path that an argument such as `/srv/docs` or `--config=/srv/a.json` names, if it exists.
    fn path_in(&self, argument: &str) -> Option<PathBuf> {
        let value = match argument.split_once('=') {
            Some((flag, value)) if flag.starts_with('-') => Path::new(value),
            _ => Path::new(argument),
        };
        let path = if value.is_absolute() {
            value.to_owned()
        } else {
            self.working_folder.as_ref()?.join(value)
        };
        path.exists().then_some(path)
    }
}

impl Search<'_> {
    /// Adds a program, its installation, and the interpreter that its `#!` line names.
    fn add_program(&mut self, program: &Path, depth: usize) {
        if depth > MOST_INTERPRETERS {
            return;
        }
        let Some(path) = self.locate(program) else {
            return;
        };
        let Some(real) = self.writable.resolve(&path) else {
            return;
        };
        // A venv's `python` is a link to another installation, and it needs both.
        self.add_installation(&path);
        let is_installed = self.add_installation(&real);
        if !self.writable.contains(&real)
            && let Some(interpreter) = interpreter_of(&real)
        {
            self.add_program(&interpreter, depth + 1);
        }
        if !is_installed && is_source_file(&real) {
            self.add_source_file(&real);
        }
        // `uvx` starts the `uv` beside it, and that looks for a Python.
        if real.ends_with("uvx") || real.ends_with("uv") {
            self.found.push(real.with_file_name("uv"));
            self.add_program(Path::new("python3"), depth + 1);
        }
        self.found.push(real);
    }

    fn add_argument(&mut self, path: &Path) {
        let Some(real) = self.writable.resolve(path) else {
            return;
        };
        if real.is_file() && is_executable(&real) {
            // A wrapper such as `env` or `nice` names the real program in an argument.
            self.add_program(path, 0);
        } else if is_source_file(&real) && !self.add_installation(&real) {
            self.add_source_file(&real);
        }
        self.found.push(real);
    }

    /// Adds the installed packages or runtime that `file` is part of. Returns whether there is such a thing.
    fn add_installation(&mut self, file: &Path) -> bool {
        let packages = file.ancestors();
        if let Some(outermost) = packages
            .filter(|path| path.ends_with("node_modules"))
            .last()
        {
            self.found.push(outermost.to_owned());
            return true;
        }
        let Some(folder) = file.parent() else {
            return false;
        };
        let Some(prefix) = folder.parent() else {
            return false;
        };
        if folder.ends_with("shims") || (folder.ends_with("bin") && is_conda(prefix)) {
            // A shim of pyenv, rbenv or asdf runs its manager, which picks one of the versions beside it.
            self.found.push(prefix.to_owned());
        } else if folder.ends_with("bin") && prefix.join("pyvenv.cfg").is_file() {
            self.add_venv(prefix);
        } else if folder.ends_with("bin") && prefix.join("lib").is_dir() {
            // Not all of the prefix: `~/.local` also has `share`, with the user's keyrings.
            let folders = INSTALLATION_FOLDERS.map(|name| prefix.join(name));
            self.found.extend(folders);
        } else {
            return false;
        }
        true
    }

    /// Adds a virtual environment, the Python that it was made from, and the project that it belongs to.
    fn add_venv(&mut self, venv: &Path) {
        if self.found.iter().any(|known| known == venv) {
            return;
        }
        self.found.push(venv.to_owned());
        let mut settings = String::new();
        if let Some(file) = self.writable.resolve(&venv.join("pyvenv.cfg")) {
            if self.writable.contains(&file) {
                return;
            }
            settings = std::fs::read_to_string(file).unwrap_or_default();
        }
        for line in settings.lines() {
            if let Some((key, value)) = line.split_once('=')
                && key.trim() == "home"
                && let Some(python) = self
                    .writable
                    .resolve(&Path::new(value.trim()).join("python3"))
            {
                self.add_installation(&python);
            }
        }
        // An editable install leaves the code in the project.
        if let Some(project) = venv.parent()
            && is_project(project)
        {
            self.found.push(project.to_owned());
        }
    }

    /// Adds the project that a source file belongs to, or else the folder that it is in.
    fn add_source_file(&mut self, file: &Path) {
        let Some(folder) = file.parent() else {
            return;
        };
        self.add_project(folder);
        if let Some(project) = folder.ancestors().find(|path| is_project(path)) {
            self.add_project(project);
        }
    }

    /// Adds a folder, its virtual environment, and each `node_modules` that Node would search from it.
    fn add_project(&mut self, folder: &Path) {
        self.found.push(folder.to_owned());
        let venv = folder.join(".venv");
        if venv.is_dir() {
            self.add_venv(&venv);
        }
        for above in folder.ancestors() {
            self.found.push(above.join("node_modules"));
        }
    }

    /// Returns where `exec` will find `program`. Relative entries of `PATH` would lead into a home.
    fn locate(&self, program: &Path) -> Option<PathBuf> {
        if program.is_absolute() {
            return Some(program.to_owned());
        }
        std::env::split_paths(self.search_path)
            .map(|folder| folder.join(program))
            .find(|path| path.is_absolute() && path.is_file() && is_executable(path))
    }
}

/// Whether the name of `path` is that of a file which an interpreter runs or imports.
pub fn is_source_file(path: &Path) -> bool {
    let extension = path.extension().and_then(OsStr::to_str);
    extension.is_some_and(|extension| SOURCE_EXTENSIONS.contains(&extension))
}

/// Whether `path` is a source file, a project's manifest, or a folder of code.
pub(super) fn is_code(path: &Path) -> bool {
    if path.is_dir() {
        let is_python_package = path.join("__init__.py").is_file();
        is_python_package || CODE_FOLDERS.iter().any(|name| path.ends_with(name))
    } else {
        is_source_file(path) || PROJECT_FILES.iter().any(|name| path.ends_with(name))
    }
}

fn is_project(folder: &Path) -> bool {
    PROJECT_FILES.iter().any(|name| folder.join(name).is_file())
}

fn is_conda(prefix: &Path) -> bool {
    prefix.join("conda-meta").is_dir()
}

fn is_executable(path: &Path) -> bool {
    rustix::fs::access(path, Access::EXEC_OK).is_ok()
}

/// Returns the program in the `#!` line of `script`. For `#!/usr/bin/env node`, that is `node`.
fn interpreter_of(script: &Path) -> Option<PathBuf> {
    let mut start = Vec::new();
    let file = File::open(script).ok()?;
    file.take(256).read_to_end(&mut start).ok()?;
    let text = String::from_utf8_lossy(start.strip_prefix(b"#!")?);
    let mut words = text.lines().next()?.split_whitespace();
    let interpreter = Path::new(words.next()?);
    if !interpreter.ends_with("env") {
        return Some(interpreter.to_owned());
    }
    let program = words.find(|word| !word.starts_with('-') && !word.contains('='))?;
    Some(PathBuf::from(program))
}
