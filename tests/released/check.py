#!/usr/bin/env python3
"""Compiles the examples and the documented Rust of the last release against the current library.

    tests/released/check.py [COMMIT]

The released code comes unchanged from git history. See tests/README.md.
"""

import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

RELEASE = "9ad757f"
ROOT = Path(__file__).resolve().parents[2]

# A fragment in a manual page leaves out its imports and variables. This function declares them.
FRAGMENT = """
use seatgate::{{*, sign_in::*, upstream_token::*}};
fn fragment(
    url: &str, oidc: OidcVerifier, sources: Sources, all: Vec<Source>, client_secret: &str,
    secret: Vec<u8>, mcp: axum::routing::MethodRouter, peer: std::net::SocketAddr, mut request: http::Request<()>,
) -> Result<(), Box<dyn std::error::Error>> {{
    use tower::Layer;
    {code}
    Ok(())
}}
"""

# The dependencies of the released library's doc tests.
DEPENDENCIES = [
    "axum",
    "bytes",
    "http",
    "http-body-util",
    "secrecy",
    "serde_json",
    "tempfile",
    "tokio",
    "tower",
    "tracing",
]


def git(*arguments: str) -> str:
    return subprocess.check_output(["git", "-C", str(ROOT), *arguments], text=True)


def rust_blocks(markdown: str, languages: set[str]) -> list[str]:
    """Returns the code of each fenced block whose language is one of `languages`."""
    blocks = re.findall(r"^```(\S*)\n(.*?)^```$", markdown, re.MULTILINE | re.DOTALL)
    return [code for language, code in blocks if language in languages]


def doc_tests(source: str) -> list[str]:
    """Returns each example in the doc comments of `source`, wrapped as rustdoc would wrap it."""
    comments = "\n".join(re.findall(r"^ *//[/!] ?(.*)$", source, re.MULTILINE))
    examples = []
    for block in rust_blocks(comments, {"", "no_run"}):
        code = re.sub(r"^ *#( |$)", "", block, flags=re.MULTILINE).strip()
        if "fn main(" in code:
            examples.append(code)
        elif code.endswith("(())"):
            examples.append(f"fn example() -> Result<(), impl std::fmt::Debug> {{\n{code}\n}}")
        else:
            examples.append(f"fn example() {{\n{code}\n}}")
    return examples


def manual_examples(page: str) -> list[str]:
    examples = []
    for code in rust_blocks(page, {"rust", "rust,ignore"}):
        examples.append(code if code.startswith("use ") else FRAGMENT.format(code=code))
    return examples


def documented_rust(release: str) -> dict[str, str]:
    """Returns the release's documented examples by a module name that tells where each is from."""
    modules = {}
    for path in git("ls-tree", "-r", "--name-only", release, "README.md", "docs", "middleware/src").split():
        if path.endswith(".md"):
            examples = manual_examples(git("show", f"{release}:{path}"))
        elif path.endswith(".rs"):
            examples = doc_tests(git("show", f"{release}:{path}"))
        else:
            continue
        for number, code in enumerate(examples, start=1):
            modules[re.sub(r"\W", "_", f"{path}_{number}").lower()] = code
    return modules


def write_crate(folder: Path, modules: dict[str, str]) -> None:
    features = list(tomllib.loads((ROOT / "middleware/Cargo.toml").read_text())["features"])
    manifest = '[package]\nname = "documented"\nedition = "2024"\n[dependencies]\n'
    manifest += f"seatgate = {{ workspace = true, features = {features} }}\n"
    manifest += "".join(f"{name}.workspace = true\n" for name in DEPENDENCIES)
    (folder / "src").mkdir(parents=True)
    (folder / "Cargo.toml").write_text(manifest)
    declarations = "".join(f"mod {name};\n" for name in modules)
    (folder / "src/lib.rs").write_text(f"#![allow(unused)]\n{declarations}")
    for name, code in modules.items():
        (folder / f"src/{name}.rs").write_text(code)


def main() -> int:
    release = sys.argv[1] if len(sys.argv) > 1 else RELEASE
    modules = documented_rust(release)
    if not modules:
        sys.exit(f"{release} has no documented Rust. Name the commit of a release.")
    with tempfile.TemporaryDirectory() as temporary:
        workspace = Path(temporary)
        # The gateway is a member so that the dependencies get the features with which they are already built.
        for name in ["middleware", "gateway", "tests"]:
            (workspace / name).symlink_to(ROOT / name)
        shutil.copy(ROOT / "Cargo.lock", workspace)
        manifest = (ROOT / "Cargo.toml").read_text()
        (workspace / "Cargo.toml").write_text(manifest.replace("members = [", 'members = ["documented", ', 1))
        archive = subprocess.check_output(["git", "-C", str(ROOT), "archive", release, "examples"])
        subprocess.run(["tar", "-x", "-C", temporary], input=archive, check=True)
        write_crate(workspace / "documented", modules)
        command = ["cargo", "check", "--workspace", "--all-targets", "--target-dir", str(ROOT / "target")]
        status = subprocess.run(command, cwd=workspace, check=False).returncode
    if status == 0:
        print(f"The examples of {release} and {len(modules)} pieces of its documented Rust compile.")
    return status


if __name__ == "__main__":
    sys.exit(main())
