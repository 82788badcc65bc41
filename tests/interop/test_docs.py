"""The manual against the binary: its tutorial, configuration blocks, commands, keys and links."""

import json
import os
import re
import secrets
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jsonschema
import pytest

from support import docs, process
from support.certificates import Certificates
from support.docs import ROOT, Block
from support.gateway import binary

Schema = dict[str, Any]

MANUAL = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PAGES = sorted(
    {*MANUAL, *ROOT.glob("*.md"), *ROOT.glob("tests/*.md"), *ROOT.glob("examples/*/README.md")}
)
TOML = [block for page in MANUAL for block in docs.blocks(page) if block.language == "toml"]
#: TOML that is no configuration. Each has a check of its own: below, and in tests/install/run.
SEED, CARGO = "[[identity]]", "[dependencies]"

ROUTE = '[[route]]\npath = "/mcp"\n'
UPSTREAM = 'upstream = "http://127.0.0.1:3001/mcp"\n'
COMMAND = 'command = ["sh"]\n'
OIDC = '[[oidc]]\nissuer = "https://auth.example.com/realms/neo"\n'
APPLICATION = 'client_id = "seatgate"\nclient_secret_file = "client.secret"\n'
SOURCES = {"oidc", "gitlab", "github", "seats", "local_bearer"}


def seatgate(*args: str, folder: Path) -> str:
    return process.run([binary(), *args], folder).stdout


@pytest.fixture(scope="module")
def schema(tmp_path_factory: pytest.TempPathFactory) -> Schema:
    found = json.loads(seatgate("schema", folder=tmp_path_factory.mktemp("schema")))
    jsonschema.Draft7Validator.check_schema(found)
    return found


def keys(schema: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, ...]]:
    """Yields the path of every key that the schema knows."""
    if isinstance(schema, list):
        for each in schema:
            yield from keys(each, path)
    elif isinstance(schema, dict):
        for name, inner in schema.get("properties", {}).items():
            yield (*path, name)
            yield from keys(inner, (*path, name))
        for word in ("items", "additionalProperties", "allOf", "anyOf", "oneOf"):
            yield from keys(schema.get(word), path)


def completed(fragment: str, schema: Schema) -> str:
    """Adds to a fragment what its page takes for granted, and changes none of it."""
    first, value = next(iter(tomllib.loads(fragment).items()))
    known = set(keys(schema))
    if first == "route" and isinstance(value, dict):
        text = ROUTE + (COMMAND if "env" in value.get("upstream_token", {}) else UPSTREAM)
    elif (first,) in known:
        text = ""
    elif ("route", first) in known:
        text = ROUTE + ("" if first in ("command", "upstream") else UPSTREAM)
    elif ("route", "rule", first) in known:
        text = ROUTE + UPSTREAM + '[[route.rule]]\neffect = "allow"\n'
    else:
        assert ("oidc", first) in known, f"no table is known to hold {first}"
        text = OIDC
    text += fragment

    config = tomllib.loads(text)
    kinds = {route.get("upstream_token", {}).get("kind") for route in config.get("route", [])}
    if "route" not in config:
        text += ROUTE + UPSTREAM
    if not SOURCES & config.keys():
        text += '[gitlab]\nallow_users = ["ada"]\n' if '"gitlab"' in text else OIDC + APPLICATION
    if "client_id" not in config.get("sign_in", {}) and (
        "sign_in" in config or kinds & {"provider", "oauth"}
    ):
        text += "[sign_in]\n" + APPLICATION
    # A pod's files are not here.
    return text.replace('"/var/run/secrets/', '"secrets/')


def provide(config: Any, folder: Path) -> Iterator[tuple[str, str]]:
    """Makes the files and programs that a configuration names, and yields its variables."""
    for inner in config if isinstance(config, list) else ():
        yield from provide(inner, folder)
    for key, value in config.items() if isinstance(config, dict) else ():
        if key.endswith("_env") and isinstance(value, str):
            yield value, secrets.token_hex(32)
        elif key.endswith("_file"):
            assert not Path(value).is_absolute(), f"{value} would be made outside {folder}"
            write(folder / value, content(key, folder), 0o600)
        elif key == "tools_lock":
            write(folder / value, '{"version": 1, "tools": []}', 0o600)
        elif key == "command":
            write(folder / "bin" / Path(value[0]).name, "#!/bin/sh\n", 0o700)
        else:
            yield from provide(value, folder)


def content(key: str, folder: Path) -> str:
    if not key.endswith(("ca_file", "cert_file", "key_file")):
        return secrets.token_hex(32)
    if not (folder / "pem").exists():
        Certificates(folder / "pem")
    name = {"ca": "ca", "cert": "certificate", "key": "key"}[key.split("_")[-2]]
    return (folder / f"pem/{name}.pem").read_text()


def write(path: Path, text: str, mode: int) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(mode)


def test_the_tutorial_prints_what_it_shows(tmp_path: Path) -> None:
    docs.run_tutorial(binary(), tmp_path)


@pytest.mark.parametrize(
    "block", [block for block in TOML if not block.text.startswith((SEED, CARGO))], ids=str
)
def test_a_configuration_block_is_valid(block: Block, schema: Schema, tmp_path: Path) -> None:
    text = completed(block.text, schema)
    config = tomllib.loads(text)
    jsonschema.validate(config, schema)
    (tmp_path / "seatgate.toml").write_text(text)
    env = dict(provide(config, tmp_path)) | {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}"}
    checked = process.run([binary(), "check", "--offline"], tmp_path, env=env)
    assert "is valid" in checked.stdout
    assert "warning" not in checked.stdout or "[[route]]" not in block.text


def test_the_other_toml_blocks_are_a_seed_and_a_cargo_manifest(tmp_path: Path) -> None:
    [seed] = [block for block in TOML if block.text.startswith(SEED)]
    [cargo] = [block for block in TOML if block.text.startswith(CARGO)]
    assert tomllib.loads(cargo.text)["dependencies"].keys() == {"seatgate"}
    (tmp_path / "seed.toml").write_text(seed.text)
    (tmp_path / "seatgate.toml").write_text(f'{ROUTE}{UPSTREAM}[seats]\n[graph]\npath = "g.sqlite"')
    seatgate("identity", "seed", "seed.toml", folder=tmp_path)
    assert "ada" in seatgate("identity", "list", folder=tmp_path)


def test_no_configuration_hides_in_a_block_of_another_language() -> None:
    blocks = [block for page in MANUAL for block in docs.blocks(page)]
    assert [str(block) for block in blocks if not block.language] == []
    table = re.compile(r"^\[\[?[a-z_.]+\]\]?$", re.MULTILINE)
    are_run = {"tutorial.md", "approvals.md"}
    others = [it for it in blocks if it.language != "toml" and it.page.name not in are_run]
    assert [str(block) for block in others if table.search(block.text)] == []


@pytest.mark.parametrize(
    "mistake", ['listn = "127.0.0.1:1"', "deny_users = 1", f'{ROUTE}rules_mode = "dry"']
)
def test_the_schema_refuses_a_mistake(mistake: str, schema: Schema) -> None:
    jsonschema.validate(tomllib.loads(ROUTE + UPSTREAM), schema)
    text = f"{mistake}\n{UPSTREAM if mistake.startswith(ROUTE) else ROUTE + UPSTREAM}"
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(tomllib.loads(text), schema)


def test_every_key_of_the_schema_is_in_the_manual(schema: Schema) -> None:
    code = [span for page in MANUAL for span in re.findall("`([^`]+)`", docs.prose(page))]
    words = set(re.findall(r"\w+", " ".join([*code, *(block.text for block in TOML)])))
    paths = set(keys(schema))
    assert ("route", "rule", "when") in paths
    assert sorted(".".join(path) for path in paths if path[-1] not in words) == []


def test_every_command_and_flag_is_in_the_manual(tmp_path: Path) -> None:
    manual = "".join(page.read_text() for page in MANUAL)
    listed = " ".join(re.findall(r"^\| (`.*?) \|", (ROOT / "docs/commands.md").read_text(), re.M))
    missing, pending = [], [()]
    while pending:
        command = pending.pop()
        usage = seatgate(*command, "--help", folder=tmp_path)
        below = usage.partition("Commands:\n")[2].partition("\n\n")[0]
        names = set(re.findall(r"^  (\S+)", below, re.MULTILINE)) - {"help"}
        flags = set(re.findall(r"^ +(?:-\w, )?(--[\w-]+)", usage, re.MULTILINE))
        missing += [(*command, name) for name in names if not re.search(rf"\b{name}\b", listed)]
        missing += [(*command, it) for it in flags - {"--help", "--version"} if it not in manual]
        pending += [(*command, name) for name in names]
    assert missing == []


def anchors(page: Path) -> set[str]:
    """Returns the fragments that GitHub and GitLab give a page's headings."""
    found: set[str] = set()
    for heading in re.findall(r"^#+ (.*)$", docs.prose(page), re.MULTILINE):
        slug = re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
        found.add(next(it for n in range(99) if (it := f"{slug}-{n}" if n else slug) not in found))
    return found


def links(page: Path) -> list[tuple[Path, str]]:
    """Returns the file and fragment of each relative link."""
    targets = re.findall(r"\]\(([^)\s]+)\)", re.sub("`[^`]*`", "", docs.prose(page)))
    parts = [target.partition("#") for target in targets if not re.match(r"\w+:", target)]
    return [((page.parent / file).resolve() if file else page, anchor) for file, _, anchor in parts]


def test_every_relative_link_resolves() -> None:
    broken = [
        f"{page.name}: {file.name}#{anchor}"
        for page in PAGES
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert broken == []


def test_the_index_lists_every_page() -> None:
    index = ROOT / "docs/README.md"
    assert set(MANUAL[1:]) - {index} - {file for file, _ in links(index)} == set()
