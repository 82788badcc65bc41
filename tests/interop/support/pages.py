"""A gateway with sign-in at https://mcp.example.com, and the checks that each of its pages gets."""

import os
from pathlib import Path

from support.certificates import Certificates
from support.chromium import Tab
from support.forges import APPLICATION, Form, GitLab
from support.gateway import Gateway
from support.keycloak_realm import PASSWORD
from support.mcp_client import Json, McpClient
from support.process import free_port
from support.signing_in import BareClient, configure, poster
from support.web import Exchange

BASE = "https://mcp.example.com"
WEB = "https://app.example.com/callback"
#: Each size of screen gets a colour scheme, so that both are checked on every page.
SCREENS = {"phone": (390, 700, "dark"), "desktop": (1100, 700, "light")}
MEASURE = """({
  background: getComputedStyle(document.body).backgroundColor,
  overflow: document.documentElement.scrollWidth - document.documentElement.clientWidth,
  loaded: document.scripts.length + performance.getEntriesByType('resource').length,
})"""
ROUTES = """
[[route]]
path = "{path}"
title = "Notes"
description = "Your private notes, with search"
upstream = "{upstream}"
required_scopes = ["mcp"]

[[route.rule]]
effect = "allow"
tools = ["search_notes"]

[[route.rule]]
effect = "allow"
scopes = ["notes:write"]
tools = ["add_note", "delete_*"]

[[route]]
path = "/tracker"
title = "Tracker"
description = "The team's issues and milestones"
upstream = "{upstream}"
"""
SCOPES = """
[[sign_in.scope]]
name = "mcp"
description = "Search and read your notes"
granted_by = "person"

[[sign_in.scope]]
name = "notes:write"
description = "Change and delete your notes"
granted_by = "person"
"""


class RememberingGitLab(GitLab):
    """While `remembered` names a user, it signs them in without a page, as a session there does."""

    remembered = ""

    def _authorize(self, exchange: Exchange, asked: Form, form: Form) -> None:
        if self.remembered:
            form = {"username": self.remembered, "password": PASSWORD}
        super()._authorize(exchange, asked, form)


class Site:
    """A gateway with TLS at `base`. It admits everyone at a stand-in for GitLab, except dave."""

    def __init__(self, directory: Path, gitlab: RememberingGitLab, base: str = BASE) -> None:
        self.gateway = Gateway(directory / "gateway")
        self.gitlab = gitlab
        self.base = base
        self.certificates = Certificates(directory)
        self.certificates.key.chmod(0o600)
        self.address = f"https://127.0.0.1:{self.gateway.port}"
        gitlab.callback = f"{base}/oauth/callback"

    def serve(self, path: str = "/mcp", keys: str = "", tables: str = "") -> None:
        """Starts or restarts the gateway, with Notes at `path` and further `keys` of sign-in.

        `tables` come right after the route of Tracker.
        """
        routes = ROUTES.format(path=path, upstream=f"http://127.0.0.1:{free_port()}/mcp") + tables
        tls = f'[tls]\ncert_file = "{self.certificates.certificate}"\n'
        tls += f'key_file = "{self.certificates.key}"'
        top = f'public_url = "{self.base}"\ndeny_users = ["dave"]'
        keys = f'{keys}\nallow_redirects = ["{WEB}"]\n{SCOPES}'
        parts = [top, routes, tls, self.gitlab.source()]
        configure(self.gateway, APPLICATION, *parts, keys=keys).restart()

    def client(self, name: str = "Reports", redirect: str = WEB) -> BareClient:
        return BareClient(self.base, poster(self.address), name, redirect)

    def whoami(self, tokens: Json, path: str = "/mcp") -> str | None:
        """Returns the user whom the tokens name at a route, or None if they get 401."""
        reply = McpClient(f"{self.address}{path}", tokens["access_token"]).whoami()
        if reply.status_code == 401:
            return None
        user: str = reply.raise_for_status().json()["userId"]
        return user


def shows(tab: Tab, name: str, status: int, heading: str, *words: str) -> None:
    """Checks what the page says, that it fits each screen, and that axe-core finds no fault.

    With SEATGATE_SCREENSHOTS set to a folder, the page is saved there under `name`.
    """
    text = tab.text
    assert (tab.status, tab.heading) == (status, heading), text
    assert [word for word in words if word not in text] == [], text
    tab.do("resize", 320, 600, "light")
    assert tab.do("evaluate", MEASURE)["overflow"] == 0, "the page is wider than 320 pixels"
    backgrounds = set()
    for screen, (width, height, scheme) in SCREENS.items():
        tab.do("resize", width, height, scheme)
        measured = tab.do("evaluate", MEASURE)
        assert (measured["overflow"], measured["loaded"]) == (0, 0)
        backgrounds.add(measured["background"])
        assert tab.do("audit") == []
        if folder := os.environ.get("SEATGATE_SCREENSHOTS"):
            tab.do("screenshot", str(Path(folder, f"{name}-{screen}.png").absolute()))
    assert len(backgrounds) == 2, "without the style, both are transparent"
