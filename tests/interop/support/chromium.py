"""The real Chromium, headless, as a person uses it. It can reach only loopback."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

import httpx
import pytest

from support import install
from support.keycloak_realm import PASSWORD
from support.process import PATIENCE, Process, free_port, listening

PLAYWRIGHT = "playwright-core@1.64.1"
AXE = "axe-core@4.14.1"
FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]

_names = count()


class Chromium(Process):
    """The `chromium` on `PATH`. `hosts` gives the loopback port that stands for each host name."""

    def __init__(self, directory: Path, hosts: Mapping[str, int] | None = None) -> None:
        executable = shutil.which("chromium")
        assert executable, "chromium is not on PATH; tests/README.md lists what is needed"
        self.port = free_port()
        rules = [f"MAP {host} 127.0.0.1:{port}" for host, port in (hosts or {}).items()]
        rules += ["MAP localhost 127.0.0.1", "MAP * ~NOTFOUND", "EXCLUDE 127.0.0.1"]
        packages = install.npm("playwright", PLAYWRIGHT, AXE)
        argv = install.node_script(install.SCRIPTS / "chromium.mjs", packages, directory)
        argv += [executable, str(self.port), *FLAGS, f"--host-resolver-rules={','.join(rules)}"]
        super().__init__("chromium", argv, directory, ready=lambda: listening(self.port))

    def __exit__(self, *_: object) -> None:
        # The driver closes the browser on SIGTERM, and deletes its profile.
        if self.running:
            self.stop()

    @contextmanager
    def tab(self) -> Iterator["Tab"]:
        """Opens a tab without cookies."""
        tab = Tab(self.port, next(_names))
        try:
            yield tab
        finally:
            tab.do("close")


class Tab:
    """A page at `url`, which came with `status`. Anything that a policy blocks is a failure."""

    def __init__(self, port: int, name: int) -> None:
        self.url, self.status = "about:blank", 0
        self._port, self._name = port, name
        self._driver = f"http://127.0.0.1:{port}"

    def do(self, action: str, *arguments: object) -> Any:
        """Runs one of the actions in scripts/chromium.mjs, and returns its value."""
        order = [self._name, action, *arguments]
        reply = httpx.post(
            self._driver, json=order, timeout=PATIENCE, trust_env=False, verify=False
        )
        answer = reply.json()
        assert "error" not in answer, f"at {self.url}: {answer['error']}"
        assert not answer["blocked"]
        self.url, self.status = answer["url"], answer["status"]
        return answer.get("value")

    def beside(self) -> "Tab":
        """Opens another tab with the same cookies. It closes with this one."""
        other = Tab(self._port, next(_names))
        self.do("beside", other._name)
        return other

    def open(self, url: str) -> None:
        self.do("open", url)

    def press(self, name: str) -> None:
        """Clicks the button or link whose accessible name has `name`, and waits for the page."""
        self.do("press", name)

    @property
    def heading(self) -> str:
        return str(self.do("evaluate", "document.querySelector('h1')?.innerText"))

    @property
    def text(self) -> str:
        return str(self.do("evaluate", "document.body.innerText"))

    def log_in(self, user: str) -> None:
        """Fills in the provider's login page."""
        assert "password" in self.text.lower(), f"{self.url} is no login page: {self.text}"
        self.do("fill", "username", user)
        self.do("fill", "password", PASSWORD)
        self.press("Sign in")

    def sign_in(self, url: str, user: str) -> None:
        """Opens an authorization request, allows it and logs in at the provider.

        Where the provider does not say that the login is new, it confirms the account too.
        """
        self.open(url)
        assert self.heading.startswith("Connect "), f"{self.url} is no consent page: {self.text}"
        self.press("Allow")
        self.log_in(user)
        if self.heading.startswith("Connect "):
            assert user in self.text, f"the page names another account: {self.text}"
            self.press("Allow")


@pytest.fixture(scope="module")
def chromium(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Chromium]:
    """One Chromium, shared by the tests of one file."""
    with Chromium(tmp_path_factory.mktemp("chromium")) as browser:
        yield browser


@pytest.fixture
def tab(chromium: Chromium) -> Iterator[Tab]:
    """A tab without cookies."""
    with chromium.tab() as opened:
        yield opened
