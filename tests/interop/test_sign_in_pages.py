"""The pages of signing in, as Chromium shows them at https://mcp.example.com.

With SEATGATE_SCREENSHOTS set to a folder, each is saved there at both widths, light and dark.
"""

import os
from pathlib import Path

import httpx
import pytest

from support.certificates import Certificates
from support.chromium import Chromium
from support.forges import APPLICATION, GitLab
from support.gateway import Gateway
from support.mcp_client import McpClient
from support.process import free_port
from support.signing_in import BareClient, configure, poster
from support.web import WebServer

BASE = "https://mcp.example.com"
WEB = "https://app.example.com/callback"
CURSOR = "cursor://anysphere.cursor-mcp/oauth/callback"
SCREENS = {"phone": (390, 700), "desktop": (1280, 700)}
MEASURE = """({
  background: getComputedStyle(document.body).backgroundColor,
  overflow: document.documentElement.scrollWidth - document.documentElement.clientWidth,
  loaded: document.scripts.length + performance.getEntriesByType('resource').length,
})"""


class Site:
    """A gateway with TLS that admits alice, bob and carol from a stand-in for GitLab."""

    def __init__(self, directory, gitlab):
        self.gateway, self.gitlab = Gateway(directory / "gateway"), gitlab
        self.certificates = Certificates(directory)
        self.certificates.key.chmod(0o600)
        self.address = f"https://127.0.0.1:{self.gateway.port}"
        gitlab.callback = f"{BASE}/oauth/callback"

    def serve(self, path="/mcp"):
        route = f'[[route]]\npath = "{path}"\nupstream = "http://127.0.0.1:{free_port()}/mcp"'
        files = f'cert_file = "{self.certificates.certificate}"\n'
        files += f'key_file = "{self.certificates.key}"'
        parts = [f'public_url = "{BASE}"', route, 'required_scopes = ["mcp"]', f"[tls]\n{files}"]
        parts += [self.gitlab.source(), 'allow_users = ["alice", "bob", "carol"]']
        keys = f'allow_redirects = ["{WEB}"]\n[[sign_in.scope]]\nname = "mcp"\n'
        keys += 'description = "Use its tools"\ngranted_by = "person"'
        configure(self.gateway, APPLICATION, *parts, keys=keys).restart()

    def client(self, name="Reports", redirect=WEB):
        return BareClient(BASE, poster(self.address), name, redirect)

    def status(self, tokens):
        return McpClient(f"{self.address}/mcp", tokens["access_token"]).whoami().status_code


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with GitLab() as gitlab:
        site = Site(tmp_path_factory.mktemp("site"), gitlab)
        try:
            site.serve()
            yield site
        finally:
            site.gateway.kill()


@pytest.fixture(scope="module")
def browser(site, tmp_path_factory):
    with WebServer(site.certificates) as application:
        hosts = {"mcp.example.com": site.gateway.port, "app.example.com": application.server_port}
        with Chromium(tmp_path_factory.mktemp("chromium"), hosts) as chromium:
            yield chromium


@pytest.fixture
def tab(browser):
    with browser.tab() as opened:
        yield opened


@pytest.fixture
def loopback():
    with WebServer() as application:
        yield f"{application.url}/callback"


def shows(tab, name, status, heading, *words):
    """Checks what the page says, and that its style applies and fits each screen."""
    assert (tab.status, tab.heading) == (status, heading), tab.text
    assert [word for word in words if word not in tab.text] == []
    for screen, size in SCREENS.items():
        backgrounds = set()
        for scheme in ("light", "dark"):
            tab.do("resize", *size, scheme)
            measured = tab.do("evaluate", MEASURE)
            assert (measured["overflow"], measured["loaded"]) == (0, 0)
            backgrounds.add(measured["background"])
            if folder := os.environ.get("SEATGATE_SCREENSHOTS"):
                tab.do("screenshot", str(Path(folder, f"{screen}-{scheme}-{name}.png").absolute()))
        assert len(backgrounds) == 2, "without the style, both are transparent"


def answer(tab, redirect=WEB):
    assert tab.url.startswith(f"{redirect}?"), tab.text
    return httpx.URL(tab.url).params


def come_back(site, tab, **parameters):
    """Allows a client, and then returns from the provider with these parameters."""
    tab.open(site.client().link())
    tab.press("Allow")
    state = httpx.URL(tab.url).params["state"]
    tab.open(str(httpx.URL(f"{BASE}/oauth/callback", params={**parameters, "state": state})))


def test_consent_for_a_web_application(site, tab):
    client = site.client()
    tab.open(client.link())
    shows(tab, "consent-web", 200, "Connect Reports?", "app.example.com", "chose its own name")
    assert "Use its tools" in tab.text

    tab.press("Deny")

    assert answer(tab)["error"] == "access_denied"
    assert site.status(client.sign_in(tab, "alice")) == 200


def test_consent_for_a_local_application_by_keyboard(site, tab, loopback):
    client = site.client("Claude Code", loopback)
    tab.open(client.link())
    shows(tab, "consent-loopback", 200, "Connect Claude Code?", "your own computer", f"{BASE}/mcp")

    for button in ("Deny", "Allow"):
        tab.do("key", "Tab")
        assert tab.do("evaluate", "document.activeElement.innerText") == button
    tab.do("leaveByKey", "Enter")
    tab.log_in("alice")

    assert site.status(client.redeem(tab)) == 200


def test_a_name_is_only_text(site, tab):
    name = f"<b>{'W' * 40}</b>"
    tab.open(site.client(name).link())
    shows(tab, "consent-long-name", 200, f"Connect {name}?")


def test_the_policy_lets_a_form_lead_to_an_applications_own_scheme(site, tab):
    tab.open(site.client("Cursor", CURSOR).link())
    shows(tab, "consent-cursor", 200, "Connect Cursor?")
    assert "error=access_denied" in tab.do("handOver", "Deny", CURSOR)


def test_a_person_disconnects_their_applications(site, tab, loopback):
    reports = site.client().sign_in(tab, "bob")
    editor = site.client("Claude Code", loopback).sign_in(tab, "bob")
    others = site.client("Somebody else's").sign_in(tab, "carol")

    tab.open(f"{BASE}/oauth/grants")
    tab.log_in("bob")
    shows(tab, "grants-some", 200, "Connected applications", "bob", "Reports", "Claude Code")
    assert "Somebody" not in tab.text

    tab.press("Disconnect Reports")
    assert [site.status(each) for each in (reports, editor)] == [401, 200]
    tab.press("Disconnect Claude Code")
    shows(tab, "grants-none", 200, "Connected applications", "No application")
    assert [site.status(each) for each in (editor, others)] == [401, 200]


def test_someone_who_is_not_admitted_learns_as_whom_they_signed_in(site, tab):
    tab.sign_in(site.client().link(), "dave")
    shows(tab, "error-not-admitted", 403, "You are not admitted", "dave")

    tab.press("Back to the application")

    assert answer(tab)["error"] == "access_denied"


@pytest.mark.parametrize(
    "key, value", [("client_id", "unknown"), ("redirect_uri", "https://app.example.com/other")]
)
def test_a_bad_link_leads_nowhere(key, value, site, tab):
    tab.open(site.client().link(**{key: value}))
    shows(tab, f"error-{key}", 400, "This application cannot sign in here")
    assert tab.url.startswith(BASE)


def test_a_form_that_no_longer_opens(site, tab):
    tab.open(site.client().link())
    tab.do("evaluate", "document.querySelector('[name=request]').value = 'stale'")
    tab.press("Allow")
    shows(tab, "error-expired", 400, "This sign-in has expired")


def test_a_login_cannot_be_finished_in_another_browser(site, tab, browser):
    tab.open(site.client().link())
    tab.press("Allow")
    with browser.tab() as other:
        other.open(tab.url)
        other.log_in("alice")
        shows(other, "error-other-browser", 400, "This sign-in cannot go on here")


def test_the_providers_error(site, tab):
    words = "The requested scope is invalid, unknown, or malformed."
    come_back(site, tab, error="invalid_scope", error_description=words)
    shows(tab, "error-provider", 400, "Your identity provider did not sign you in", words)


def test_a_code_that_the_provider_refuses(site, tab):
    come_back(site, tab, code="unknown")
    shows(tab, "error-unconfirmed", 400, "The sign-in could not be confirmed")


def test_a_route_that_goes_during_a_login(site, tab):
    tab.open(site.client().link())
    tab.press("Allow")
    site.serve("/elsewhere")
    try:
        tab.log_in("alice")
        shows(tab, "error-other", 404, "The sign-in could not go on")
    finally:
        site.serve()


def test_a_wrong_secret(site, tab, monkeypatch):
    monkeypatch.setattr(site.gitlab, "secret", "another")
    tab.sign_in(site.client().link(), "alice")
    shows(tab, "error-misconfigured", 503, "Sign-in is set up wrongly")


def test_an_outage_of_the_provider(site, tab, monkeypatch):
    monkeypatch.setattr(site.gitlab, "is_down", True)
    come_back(site, tab, code="unknown")
    shows(tab, "error-unavailable", 503, "Sign-in is unavailable right now")

    tab.press("Back to the application")

    assert answer(tab)["error"] == "temporarily_unavailable"
