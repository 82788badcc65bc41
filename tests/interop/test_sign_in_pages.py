"""The gateway's pages, as Chromium shows them at https://mcp.example.com.

With SEATGATE_SCREENSHOTS set to a folder, each is saved there at phone and desktop width.
"""

import json
import re
import time

import httpx
import pytest

from support.chromium import Chromium
from support.gateway import SEATS
from support.keycloak_realm import CLIENT_SECRET
from support.mcp_client import McpClient, refusal_of
from support.pages import BASE, WEB, RememberingGitLab, Site, shows
from support.process import free_port, wait_until
from support.signing_in import BareClient, configure, poster
from support.web import WebServer

ACCOUNT = f"{BASE}/oauth/account"
CURSOR = "cursor://anysphere.cursor-mcp/oauth/callback"
ANSWERED = "You have already allowed this request"
NOWHERE = f'[[route]]\npath = "/mcp"\nupstream = "http://127.0.0.1:{free_port()}/mcp"'
FOCUSED = "document.activeElement.innerText"
EVERY_SECTION = """
[route.upstream_token]
kind = "key"
label = "Tracker API key"

[[route.rule]]
effect = "allow"
tools = ["list_issues", "close_issue"]

[[route.rule]]
effect = "approve"
tools = ["close_issue"]
approvers = "self"

[agents]
"""


def started(directory, base):
    with RememberingGitLab() as gitlab:
        site = Site(directory, gitlab, base)
        try:
            site.serve()
            yield site
        finally:
            site.gateway.kill()


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    yield from started(tmp_path_factory.mktemp("site"), BASE)


@pytest.fixture(scope="module")
def neighbour(tmp_path_factory):
    """Another gateway under the same host, and so with the same cookies. It has the same secret."""
    yield from started(tmp_path_factory.mktemp("neighbour"), f"{BASE}:8443")


@pytest.fixture(scope="module")
def browser(site, neighbour, tmp_path_factory):
    with WebServer(site.certificates) as application:
        hosts = {
            "mcp.example.com:8443": neighbour.gateway.port,
            "mcp.example.com": site.gateway.port,
            "app.example.com": application.server_port,
        }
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


def answer(tab, redirect=WEB):
    assert tab.url.startswith(f"{redirect}?"), tab.text
    return httpx.URL(tab.url).params


def open_account(tab, user, url=ACCOUNT):
    tab.open(url)
    tab.log_in(user)
    assert tab.heading == "Your account", tab.text


def connect(tab, client, **changes):
    """Connects a client with one click, in a browser that has a session."""
    tab.open(client.link(**changes))
    tab.press("Allow")
    return client.redeem(tab)


def come_back(site, tab, **parameters):
    """Allows a client, and then returns from the provider with these parameters."""
    tab.open(site.client().link())
    tab.press("Allow")
    state = httpx.URL(tab.url).params["state"]
    tab.open(str(httpx.URL(f"{BASE}/oauth/callback", params={**parameters, "state": state})))


def grants(site, user):
    return json.loads(site.gateway.run("grant", "list", "--json", "--user", user).stdout)["grants"]


# Consent


def test_consent_says_in_words_what_a_client_may_do_and_for_how_long(site, tab):
    client = site.client()
    tab.open(client.link(scope="notes:write"))
    words = ["Change and delete your notes", "add_note, delete_*", "at most 30 days", "Notes"]
    shows(tab, "consent-web", 200, "Connect Reports?", "app.example.com", "own name", *words)
    assert "Your private notes" not in tab.text, "a stranger sees no description"

    tab.press("Deny")

    assert answer(tab)["error"] == "access_denied"
    assert site.whoami(client.sign_in(tab, "alice")) == "alice"


def test_a_further_client_or_server_costs_one_click(site, tab, loopback):
    site.client().sign_in(tab, "alice")
    client = site.client("Claude Code", loopback)
    tab.open(client.link(scope="notes:write"))
    words = ["Signed in as alice", "Your private notes", "your own computer"]
    shows(tab, "consent", 200, "Connect Claude Code?", *words)

    tab.press("Allow")

    assert site.whoami(client.redeem(tab)) == "alice"
    tokens = connect(tab, site.client(), resource=f"{BASE}/tracker")
    assert site.whoami(tokens, "/tracker") == "alice"


def test_everything_works_by_keyboard_and_without_script(site, tab, loopback):
    def press(name):
        for _ in range(20):
            tab.do("key", "Tab")
            if tab.do("evaluate", FOCUSED) == name:
                return tab.do("leaveByKey", "Enter")
        raise AssertionError(f"Tab never reaches {name}: {tab.text}")

    client = site.client("Claude Code", loopback)
    tab.do("withoutScript")
    tab.open(client.link())
    press("Allow")
    tab.log_in("kim")
    press("Allow")
    tokens = client.redeem(tab)
    assert site.whoami(tokens) == "kim"

    tab.open(ACCOUNT)
    press("Disconnect")
    wait_until(lambda: "is disconnected" in tab.do("evaluate", FOCUSED), "the notice's focus")
    assert site.whoami(tokens) is None
    press("Sign out")
    assert tab.heading == "You are signed out"


@pytest.mark.parametrize(
    "label, name, shown",
    [
        ("markup", f"<b>{'W' * 40}</b>", f"<b>{'W' * 40}</b>"),
        ("cut", "W" * 200, f"{'W' * 79}…"),
        ("invisible", "\u3164\u2060\u202e\u2800", "An unnamed application"),
        ("joiners", "نامه\u200cها", "نامه\u200cها"),  # noqa: RUF001
    ],
)
def test_a_name_is_readable_text(label, name, shown, site, tab):
    open_account(tab, label)
    client = site.client(name)
    tab.open(client.link())
    shows(tab, f"consent-name-{label}", 200, f"Connect {shown}?")
    tab.press("Allow")
    client.redeem(tab)

    tab.open(f"{BASE}/oauth/grants")
    shows(tab, f"grants-name-{label}", 200, "Your account", shown)


def test_a_form_may_lead_to_an_applications_own_scheme(site, tab):
    open_account(tab, "alice")
    tab.open(site.client("Cursor", CURSOR).link())
    shows(tab, "consent-cursor", 200, "Connect Cursor?")
    assert "code=" in tab.do("handOver", "Allow", CURSOR)


def test_the_person_chooses_the_server_for_a_client_that_names_none(site, tab):
    client = site.client()
    tab.open(client.link(resource=""))
    shows(tab, "choice", 200, "Choose a server for Reports", "Notes", "Tracker")

    tab.press("Tracker")
    tab.sign_in(tab.url, "alice")

    tokens = client.redeem(tab)
    assert [site.whoami(tokens, path) for path in ("/tracker", "/mcp")] == ["alice", None]


# Shared computers


def test_an_account_that_the_provider_remembers_is_named_first(site, tab, monkeypatch):
    monkeypatch.setattr(site.gitlab, "remembered", "amy")
    client = site.client()
    tab.open(client.link())
    tab.do("doubleClick", "Allow", 50)
    shows(tab, "consent-confirm", 200, "Connect Reports?", "signed you in as amy")

    tab.press("Use another account")
    shows(tab, "consent-same-account", 200, "Connect Reports?", "as amy again", "first sign out")

    site.gitlab.remembered = ""
    tab.press("Use another account")
    tab.log_in("bob")
    tab.press("Allow")
    assert site.whoami(client.redeem(tab)) == "bob"
    assert grants(site, "amy") == []


def test_bob_switches_away_from_alices_session_at_keycloak(keycloak, gateway, tab, loopback):
    realm = keycloak.realm
    callback = f"{gateway.url}/oauth/callback"
    application = realm.add_client("pages", callback, secret=CLIENT_SECRET)
    source = f'[[oidc]]\nissuer = "{realm.issuer}"'
    # Keycloak keeps no session after a login that asks for offline_access.
    configure(gateway, application, NOWHERE, source, keys='scopes = ["openid", "profile"]').start()
    alice, bob = (realm.add_user(name).name for name in ("alice", "bob"))
    open_account(tab, alice, f"{gateway.url}/oauth/account")
    logged_in = time.monotonic()
    # Only the provider remembers Alice now, and her login is no longer a new one.
    tab.do("clearCookies", "seatgate-oauth-")
    wait_until(lambda: time.monotonic() > logged_in + 4, "the login to age")
    client = BareClient(gateway.url, poster(gateway.url), "Editor", loopback)
    tab.open(client.link())
    tab.press("Allow")
    assert "signed you in as" in tab.text and alice in tab.text

    tab.press("Use another account")
    # Keycloak asks for Alice's password again, and has this button for anyone else.
    tab.press("Restart login")
    tab.log_in(bob)
    tab.press("Allow")

    caller = McpClient(f"{gateway.url}/mcp", client.redeem(tab)["access_token"])
    assert caller.whoami().json()["userId"] == bob


def test_a_new_login_replaces_the_session_in_every_tab(site, tab):
    tokens = site.client("Ann's reports").sign_in(tab, "ann")
    tab.open(ACCOUNT)
    other = tab.beside()
    other.open(ACCOUNT)
    other.press("Use another account")
    other.log_in("ben")
    assert "You are now signed in as ben" in other.text and "Ann" not in other.text

    tab.press("Disconnect")

    shows(tab, "account-other", 200, "Your account", "Nothing was disconnected", "No application")
    assert site.whoami(tokens) == "ann"


def test_after_a_sign_out_nothing_leads_back_in(site, tab, monkeypatch):
    tokens = site.client().sign_in(tab, "sue")
    tab.open(ACCOUNT)
    tab.open(f"{BASE}/oauth/grants")
    monkeypatch.setattr(site.gitlab, "remembered", "sue")

    tab.press("Sign out")

    shows(tab, "signed-out", 200, "You are signed out", "stay connected")
    for step in ("reload", "back"):
        tab.do(step)
        assert tab.heading == "You are signed out"
    assert site.whoami(tokens) == "sue"
    tab.press("Sign in")
    assert tab.heading == "Your account"


def test_signing_out_on_the_consent_page_keeps_the_request(site, tab):
    open_account(tab, "alice")
    client = site.client()
    tab.open(client.link())

    tab.press("Sign out")

    assert "You are signed out" in tab.text and "alice" not in tab.text
    tab.sign_in(tab.url, "bob")
    assert site.whoami(client.redeem(tab)) == "bob"


def test_someone_who_is_not_admitted_can_use_another_account(site, tab):
    open_account(tab, "alice")
    client = site.client()
    tab.open(client.link())
    tab.press("Use another account")
    tab.log_in("dave")
    shows(tab, "error-not-admitted", 403, "You are not admitted", "signed in as dave")
    other = tab.beside()
    other.open(ACCOUNT)
    assert other.heading == "You are signed out", "alice's session has ended"

    tab.press("Use another account")
    tab.log_in("carol")
    tab.press("Allow")

    assert site.whoami(client.redeem(tab)) == "carol"


def test_a_block_ends_the_session(site, tab):
    open_account(tab, "mallory")
    site.gateway.run("user", "block", "mallory")

    wait_until(lambda: tab.do("reload") or tab.heading != "Your account", "the block")

    tab.log_in("mallory")
    assert (tab.status, tab.heading) == (403, "You are not admitted")


# The account page


def test_the_account_page_holds_every_section_at_once(site, tab, loopback):
    """This is also the picture in the README."""
    site.serve(tables=EVERY_SECTION)
    try:
        open_account(tab, "grace")
        tokens = connect(tab, site.client("Claude Code", loopback))
        assert site.whoami(tokens) == "grace"
        site.gateway.run(
            "connection", "set", "--route", "/tracker", "--user", "grace", stdin="k" * 20
        )
        tab.open(f"{BASE}/oauth/agents?resource={BASE}/tracker")
        tab.do("fill", "name", "triage")
        tab.do("fill", "patterns", "list_issues close_issue")
        tab.press("Make token")
        token = tab.do("evaluate", "document.getElementById('token').innerText")
        agent = McpClient(f"{site.address}/tracker", token)
        assert refusal_of(agent.try_call("close_issue", {"number": 412})) == (
            200,
            "approval-required",
        )

        tab.open(ACCOUNT)
        words = ["Claude Code", "triage", "412", "Connected since"]
        shows(tab, "account-full", 200, "Your account", *words)
    finally:
        site.serve()


def test_the_account_page_has_servers_entries_and_clients(site, tab, loopback, browser):
    with browser.tab() as other:
        site.client("Somebody else's").sign_in(other, "carol")
    open_account(tab, "ada")
    shows(tab, "account-new", 200, "Your account", "issues and milestones", "No application")
    used = connect(tab, site.client("Claude Code", loopback), scope="notes:write")
    assert site.whoami(used) == "ada"
    connect(tab, site.client("Claude Code", loopback), resource=f"{BASE}/tracker")

    def rows():
        tab.open(ACCOUNT)
        return tab.do("evaluate", "[...document.querySelectorAll('.client')].map(x => x.innerText)")

    moment = r"\d{1,2} \w{3} \d{4}, \d\d:\d\d UTC"
    wait_until(lambda: re.search(rf"Last used\s+{moment}", "".join(rows())), "the recorded use")
    notes, tracker = sorted(rows())
    assert re.search(rf"Connected\s+{moment}\s+First used\s+{moment}", notes)
    assert "Change and delete your notes" in notes and "No use recorded" in tracker
    shows(tab, "account", 200, "Your account", "Your private notes", f"{BASE}/tracker")
    assert "Somebody" not in tab.text

    tab.do("click", "summary:has-text('Add Notes to an application')")
    tab.do("click", "summary:text('Cursor')")
    shows(tab, "account-entry", 200, "Your account", ".cursor/mcp.json")
    entry = tab.do("evaluate", "document.querySelector('.entries [open] pre').innerText")
    printed = site.gateway.run("client-config", "--client", "cursor", "--route", "/mcp").stdout
    assert entry == printed.strip()


@pytest.mark.parametrize("gap", [0, 50])
def test_a_double_click_disconnects_one_client_and_says_so(gap, site, tab):
    user = f"dee{gap}"
    open_account(tab, user)
    tokens = [connect(tab, site.client()) for _ in range(3)]
    tab.open(f"{BASE}/oauth/grants")
    # With a notice on the page already, the next row's button moves exactly under the pointer.
    tab.do("doubleClick", "Disconnect", gap)
    tab.do("doubleClick", "Disconnect", gap)

    shows(tab, "grants-disconnected", 200, "Your account", "Reports is disconnected")
    tab.do("reload")
    assert [site.whoami(each) for each in tokens].count(user) == 1


def test_a_click_after_the_session_has_ended_says_that_nothing_happened(site, tab):
    tokens = site.client().sign_in(tab, "lee")
    tab.open(ACCOUNT)
    other = tab.beside()
    other.open(ACCOUNT)
    other.press("Sign out")

    tab.press("Disconnect")

    shows(tab, "error-session-ended", 400, "Nothing was disconnected", "Sign in")
    assert site.whoami(tokens) == "lee"


# Tabs, Back and reloads


def test_sign_ins_in_several_tabs_all_finish(site, tab):
    tabs = {site.client(f"Client {number}"): tab.beside() for number in range(3)}
    for client, each in tabs.items():
        each.open(client.link())
    for each in tabs.values():
        each.press("Allow")
    for each in reversed(tabs.values()):
        each.log_in("tom")
    for client, each in tabs.items():
        each.press("Allow")
        assert site.whoami(client.redeem(each)) == "tom"


def test_reload_and_back_end_somewhere_true_and_make_one_grant(site, tab):
    client = site.client()
    tab.open(client.link())
    tab.do("reload")
    tab.press("Allow")
    tab.log_in("rob")
    tab.do("reload")
    tab.do("doubleClick", "Allow", 0)
    tokens = client.redeem(tab)

    tab.do("back")
    shows(tab, "error-answered", 409, ANSWERED, "Signed in as rob", "Sign out")
    tab.do("back")
    tab.log_in("rob")
    assert tab.heading == ANSWERED
    tab.open(client.link())
    assert tab.heading == ANSWERED

    assert len(grants(site, "rob")) == 1 and site.whoami(tokens) == "rob"


def test_abandoned_logins_leave_few_cookies(site, tab):
    first = tab.beside()
    first.open(site.client().link())
    first.press("Allow")
    began = time.monotonic()
    wait_until(lambda: time.monotonic() > began + 1, "the next second, by which logins are ordered")
    for _ in range(20):
        tab.open(ACCOUNT)
    cookies = tab.do("cookies")
    assert sum(len(each["name"] + each["value"]) for each in cookies) < 4300
    assert all(each["secure"] and each["httpOnly"] for each in cookies)

    first.log_in("alice")
    shows(first, "error-replaced", 400, "This login is over")
    first.press("Start again")
    first.sign_in(first.url, "alice")
    assert "code" in answer(first)


def test_gateways_under_one_host_keep_their_sessions_apart(site, neighbour, tab):
    other = tab.beside()
    tab.open(ACCOUNT)
    open_account(other, "bob", f"{neighbour.base}/oauth/account")
    tab.log_in("alice")
    other.do("reload")
    assert "Signed in as alice" in tab.text and "Signed in as bob" in other.text

    other.press("Sign out")

    assert site.whoami(connect(tab, site.client())) == "alice"


# The root and a route's URL


def test_the_root_and_a_routes_url_lead_to_the_account_page(site, tab):
    for name, path, status, heading in [
        ("root", "/", 200, "This is an MCP gateway"),
        ("route", "/mcp", 401, "This is an MCP server"),
        ("not-found", "/mpc", 404, "Nothing is at this address"),
    ]:
        tab.open(f"{BASE}{path}")
        shows(tab, name, status, heading)
        assert "tracker" not in tab.text.lower() and "Notes" not in tab.text
        tab.press("your account page")
        assert "Password" in tab.text


def test_a_gateway_without_sign_in_has_plain_pages(gateway, tab):
    gateway.configure(NOWHERE, SEATS).mint("agent")
    gateway.start()
    tab.open(gateway.url)
    shows(tab, "plain-root", 200, "This is an MCP gateway", "Ask whoever runs")
    tab.open(f"{gateway.url}/mcp")
    shows(tab, "plain-route", 401, "This is an MCP server", "needs a token", f"{gateway.url}/mcp")


# Errors


@pytest.mark.parametrize(
    "key, value", [("client_id", "unknown"), ("redirect_uri", "https://app.example.com/other")]
)
def test_a_bad_link_leads_nowhere(key, value, site, tab):
    tab.open(site.client().link(**{key: value}))
    shows(tab, f"error-{key}", 400, "This application cannot sign in here")
    assert tab.url.startswith(BASE) and "Back to the application" not in tab.text


def test_a_form_that_no_longer_opens(site, tab):
    tab.open(site.client().link())
    tab.do("evaluate", "document.querySelector('[name=request]').value = 'stale'")
    tab.press("Allow")
    shows(tab, "error-unreadable", 400, "This sign-in cannot be read")


def test_a_browser_that_lost_its_cookies_can_start_again(site, tab):
    client = site.client()
    tab.open(client.link())
    tab.do("clearCookies", "seatgate-oauth-")
    tab.press("Allow")
    shows(tab, "error-no-cookie", 400, "This browser did not send its cookie")

    tab.press("Start again")
    tab.sign_in(tab.url, "alice")

    assert site.whoami(client.redeem(tab)) == "alice"


def test_a_form_from_another_site_changes_nothing(site, tab):
    open_account(tab, "alice")
    form = tab.do("evaluate", "document.querySelector('header form').outerHTML")
    tab.open(WEB)
    tab.do("evaluate", f"document.body.innerHTML = {json.dumps(form)}")

    tab.press("Sign out")

    shows(tab, "error-other-site", 400, "This form came from another site")
    tab.press("Open your account page")
    assert tab.heading == "Your account"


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

    tab.press("Back to the application")

    assert answer(tab)["error"] == "access_denied"


def test_a_code_that_the_provider_refuses(site, tab):
    come_back(site, tab, code="unknown")
    shows(tab, "error-unconfirmed", 400, "The sign-in could not be confirmed", "Start again")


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
    shows(tab, "error-unavailable", 503, "Sign-in is unavailable right now", "Try again")

    tab.press("Back to the application")

    assert answer(tab)["error"] == "temporarily_unavailable"


def test_a_person_can_sign_out_while_the_provider_is_out(site, tab, monkeypatch):
    site.serve(keys='token_ttl = "1s"')
    try:
        open_account(tab, "olga")
        monkeypatch.setattr(site.gitlab, "is_down", True)
        wait_until(lambda: tab.do("reload") or tab.status == 503, "the provider to be asked")
        shows(tab, "error-unchecked", 503, "Sign-in is unavailable right now", "Try again")

        tab.press("Sign out")

        assert tab.heading == "You are signed out"
    finally:
        site.serve()
