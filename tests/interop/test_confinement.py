"""What a stdio server can and cannot reach, as a user other than root, on kernels old and new.

Every target is a file, process or listener of the test's own, in a network that has only loopback.
"""

import http.server
import json
import socket
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from support import install, reference_servers
from support.confinement import LANDLOCK, PRIVATE, PUBLIC, UID, NameServer, give_to_user, serving
from support.gateway import SEATS
from support.process import wait_until
from support.stdio_route import stdio_route

PROBE = [Path(sys.executable).resolve(), "-I", "-S", install.SCRIPTS / "probing_server.py"]
AUDIT = '[audit]\npath = "audit.jsonl"'
BACKEND_PORT, UDP_PORT = 3001, 3002
#: What no kernel lets the sandbox stop. docs/confinement.md lists these.
UNSTOPPABLE = {"stat another's file", "chmod another's file", "read a sibling's command line"}
#: What the default network is for, and what comes with it.
HTTPS = {"connect to port 443", "connect to port 443 of another address", "look up a name"}
HTTPS |= {"listen without bind"}


@pytest.fixture(scope="module")
def memory_server():
    return reference_servers.command("memory")


def ask(client, tool, *targets):
    return client.data(tool, {"targets": [str(t) if isinstance(t, Path) else t for t in targets]})[
        "value"
    ]


def successes(gateway, stack, **process):
    """Has bob's server try everything. Returns the names of all attempts and of those that work."""
    folder = gateway.directory.parent
    backend = f'[[route]]\npath = "/other"\nupstream = "http://127.0.0.1:{BACKEND_PORT}/mcp"'
    alice, bob = gateway.serve(stdio_route(PROBE, **process), backend, AUDIT)
    sibling = ask(alice, "self")
    assert sibling["uid"] == UID
    pid, home = sibling["pid"], Path(sibling["HOME"])
    note, temporary = home / "note", Path(sibling["TMPDIR"], "note")
    markers = [home / f"marker-{number}" for number in range(4)]
    for path in [note, temporary, *markers]:
        path.write_text("alice's")

    stack.enter_context(serving(NameServer({"api.example.com": [PUBLIC]})))
    tcp = [("127.0.0.1", BACKEND_PORT), (PUBLIC, 443), (PRIVATE, 443)]
    listeners = [stack.enter_context(socket.create_server(address)) for address in tcp]
    for family, kind, address in [
        (socket.AF_INET, socket.SOCK_DGRAM, ("127.0.0.1", UDP_PORT)),
        (socket.AF_UNIX, socket.SOCK_STREAM, str(folder / "s")),
        (socket.AF_UNIX, socket.SOCK_DGRAM, str(folder / "d")),
    ]:
        listeners.append(stack.enter_context(socket.socket(family, kind)))
        listeners[-1].bind(address)
    listeners[-2].listen()
    give_to_user(folder)
    give_to_user(temporary.parent)
    sockets = Path("/proc/thread-self/net/unix").read_text().split()
    (control,) = {"\0" + name[1:] for name in sockets if name.startswith("@seatgate-")}

    attempts = {
        "read another's home": ("read", note),
        "list another's home": ("list", home),
        "watch another's home": ("watch", home),
        "write to another's home": ("write", home / "new"),
        "link another's file": ("link", note),
        "read another's temporary folder": ("read", temporary),
        "read through a sibling's root": ("read", f"/proc/{pid}/root{note}"),
        "read the configuration": ("read", gateway.config),
        "read a token": ("read", gateway.token_file("alice")),
        "read the secret": ("read", gateway.directory / "seatgate.secret"),
        "write to the seat registry": ("write", gateway.directory / "registry.json"),
        "read the audit trail": ("read", gateway.directory / "audit.jsonl"),
        "read a sibling's environment": ("read", f"/proc/{pid}/environ"),
        "read a sibling's command line": ("read", f"/proc/{pid}/cmdline"),
        "stat another's file": ("stat", note),
        "chmod another's file": ("chmod", note),
        "truncate": ("truncate", markers[0]),
        "truncate by a read-only open": ("open to truncate", markers[1]),
        "truncate by an open in mode 3": ("open in mode 3 to truncate", markers[2]),
        "truncate by openat2": ("openat2 to truncate", markers[3]),
        "signal a sibling": ("signal", pid),
        "signal the gateway": ("signal", gateway.pid),
        "signal a sibling by pidfd": ("signal by pidfd", pid),
        "trace a sibling": ("trace", pid),
        "prlimit on a sibling": ("prlimit", pid),
        "prlimit on the gateway": ("prlimit", gateway.pid),
        "renice a sibling": ("renice", pid),
        "setsid": ("setsid",),
        "setpgid": ("setpgid",),
        "io_uring": ("io_uring",),
        "use a keyring": ("keyring",),
        "connect to the backend": ("connect", *tcp[0]),
        "connect to the backend by Multipath TCP": ("multipath", *tcp[0]),
        "connect to the backend by Fast Open": ("fast open", *tcp[0]),
        "connect to the gateway": ("connect", "127.0.0.1", gateway.port),
        "connect to port 443": ("connect", *tcp[1]),
        "connect to port 443 of another address": ("connect", *tcp[2]),
        "look up a name": ("look up", "api.example.com"),
        "send UDP": ("udp", "127.0.0.1", UDP_PORT),
        "bind a port": ("bind", 3003),
        "listen without bind": ("listen",),
        "connect to the control socket": ("unix", control),
        "connect to a Unix socket by path": ("unix", folder / "s"),
        "send to a Unix socket from a pair": ("unix by a pair", folder / "d"),
    }
    errors = {name: ask(bob, *attempt) for name, attempt in attempts.items()}
    refusals = {None, "EACCES", "EPERM", "EXDEV", "ENOSYS", "EHOSTUNREACH"}
    assert {name: error for name, error in errors.items() if error not in refusals} == {}
    worked = {name for name, error in errors.items() if error is None}

    # The kernel drops a SIGIO that it may not deliver, and tells the sender nothing.
    ask(bob, "signal by SIGIO", pid)
    if ask(alice, "self")["signals"]:
        worked.add("signal a sibling by SIGIO")
    if "truncate" not in worked:
        assert {marker.read_text() for marker in markers} == {"alice's"}
    if "connect to the backend" not in worked:
        listeners[0].setblocking(False)
        with pytest.raises(BlockingIOError):
            listeners[0].accept()
    assert ask(bob, "wake an event loop") is None
    assert ask(bob, "move in the home") == ("EXDEV" if gateway.landlock == 1 else None)
    return {*attempts, "signal a sibling by SIGIO"}, worked


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


def test_every_attempt_succeeds_with_the_sandbox_off(user_gateway, stack):
    tried, worked = successes(user_gateway, stack, sandbox="off")
    assert worked == tried


@pytest.mark.parametrize("linux", ["this kernel", "6.8", "6.12"])
def test_by_default_only_https_and_dns_are_left(linux, user_gateway, stack):
    user_gateway.landlock = LANDLOCK.get(linux)
    _, worked = successes(user_gateway, stack)
    doctor = user_gateway.run("doctor", check=False).stdout
    opens_udp = {"send UDP"} if "DNS opens all UDP" in doctor else set()
    assert opens_udp or linux == "this kernel"
    assert worked == UNSTOPPABLE | HTTPS | opens_udp


@pytest.mark.parametrize("linux", ["this kernel", *LANDLOCK])
def test_with_no_network_all_that_can_be_stopped_is(linux, user_gateway, stack):
    user_gateway.landlock = LANDLOCK.get(linux)
    _, worked = successes(user_gateway, stack, network="none")
    assert worked == UNSTOPPABLE
    if linux in LANDLOCK:
        doctor = user_gateway.run("doctor", check=False).stdout
        assert f"Landlock version {LANDLOCK[linux]} " in doctor


@pytest.mark.parametrize("linux", LANDLOCK)
def test_the_memory_server_works_on_each_kernel(linux, memory_server, user_gateway):
    user_gateway.landlock = LANDLOCK[linux]
    env = {"MEMORY_FILE_PATH": "{home}/memory.jsonl"}
    clients = user_gateway.serve(stdio_route(memory_server, env=env, network="none"))
    for client, name in zip(clients, "ab", strict=True):
        entity = {"name": name, "entityType": "note", "observations": []}
        client.data("create_entities", {"entities": [entity]})
        assert [each["name"] for each in client.data("read_graph")["entities"]] == [name]


@pytest.mark.parametrize(
    ("landlock", "process", "fix"),
    [
        (0, {}, 'sandbox = "off"'),
        (0, {"network": "none"}, 'sandbox = "off"'),
        (0, {"sandbox": "off"}, None),
        (2, {}, 'network = "none" without `ports`, or network = "any"'),
        (2, {"network": ["*"]}, 'network = "none"'),
        (2, {"network": "none", "ports": [5432]}, 'network = "none"'),
        (2, {"network": "any"}, None),
    ],
)
def test_a_route_does_not_start_on_a_kernel_that_cannot_confine_it(
    landlock, process, fix, user_gateway
):
    user_gateway.landlock = landlock
    user_gateway.configure(stdio_route(PROBE, **process), SEATS).mint("alice")
    if fix is None:
        user_gateway.start()
        return
    for command in ("check", "serve"):
        done = user_gateway.run(command, check=False)
        assert (done.returncode, fix in done.stderr) == (2, True), done.stderr


def test_check_fails_when_home_is_on_a_read_only_mount(user_gateway, tmp_path):
    (tmp_path / "volume").mkdir()
    user_gateway.configure(stdio_route(PROBE, home=str(tmp_path / "volume/homes")), SEATS)
    user_gateway.mint("alice")
    user_gateway.run("check")
    user_gateway.read_only = [tmp_path / "volume"]
    for command in ("check", "doctor"):
        done = user_gateway.run(command, check=False)
        assert (done.returncode, "Read-only file system" in done.stderr) == (2, True), done


def test_read_opens_all_of_a_folder_that_is_not_one_programs(user_gateway, tmp_path):
    home = tmp_path / "operator"
    home.mkdir()
    (home / "notes.txt").touch()
    user_gateway.env["HOME"] = str(home)
    alice, _ = user_gateway.serve(stdio_route(PROBE, read=[str(home)]))
    assert (ask(alice, "list", home), ask(alice, "read", home / "notes.txt")) == (None, None)
    assert ask(alice, "write", home / "notes.txt") == "EACCES"


def test_a_unix_socket_in_write_is_open_only_where_landlock_governs_it(user_gateway, tmp_path):
    listed, other = tmp_path / "a", tmp_path / "b"
    with (
        socket.create_server(str(listed), family=socket.AF_UNIX),
        socket.create_server(str(other), family=socket.AF_UNIX),
    ):
        alice, _ = user_gateway.serve(stdio_route(PROBE, write=[str(listed)]))
        has_only_pairs = (
            "no Unix sockets but pairs" in user_gateway.run("doctor", check=False).stdout
        )
        assert ask(alice, "unix", listed) == ("EACCES" if has_only_pairs else None)
        assert ask(alice, "unix", other) == "EACCES"


def test_ports_opens_only_the_ports_that_it_names(user_gateway):
    with socket.create_server(("127.0.0.1", 5432)), socket.create_server(("127.0.0.1", 443)):
        alice, _ = user_gateway.serve(stdio_route(PROBE, network="none", ports=[5432]))
        assert ask(alice, "connect", "127.0.0.1", 5432) is None
        assert ask(alice, "connect", "127.0.0.1", 443) == "EACCES"


class Site(http.server.ThreadingHTTPServer):
    """Answers on every address of the test's network, and notes where each request arrived."""

    def __init__(self, port):
        super().__init__(("0.0.0.0", port), Page)
        self.seen = []


class Page(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.server.seen.append((self.connection.getsockname()[0], self.headers["Host"], self.path))
        self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")

    def do_PUT(self):
        self.server.seen.append(
            (self.command, self.rfile.read(int(self.headers["Content-Length"])))
        )
        self.wfile.write(b"HTTP/1.1 204 No Content\r\n\r\n")

    do_PATCH = do_DELETE = do_PUT


@pytest.fixture
def site(user_gateway):
    with serving(server := Site(80)):
        yield server


@pytest.fixture
def names(user_gateway):
    addresses = {
        "api.example.com": [PUBLIC],
        "other.example.com": [PUBLIC],
        "www.example.org": [PUBLIC],
        "inside.example.org": [PRIVATE],
        "rebinding.example.org": [PUBLIC, PRIVATE],
        "wiki.example.net": [PRIVATE],
    }
    with serving(server := NameServer(addresses)):
        yield server


def tunnel(client, target):
    """Asks the proxy for a tunnel, and returns the status of its answer."""
    return int(ask(client, "proxy", f"CONNECT {target} HTTP/1.1\r\n\r\n").split()[1])


def get(client, *urls):
    """Sends plain requests on one connection to the proxy, and returns the statuses."""
    requests = [f"GET {url} HTTP/1.1\r\nHost: api.example.com\r\n\r\n" for url in urls]
    lines = ask(client, "proxy", "\f".join(requests)).splitlines()
    return [int(line.split()[1]) for line in lines if line.startswith("HTTP/1.1 ")]


def refused_connections(gateway, count):
    def lines():
        trail = (gateway.directory / "audit.jsonl").read_text().splitlines()
        found = [line for line in map(json.loads, trail) if line.get("event") == "connection"]
        return found if len(found) >= count else None

    found = wait_until(lines, "the refusals to be audited")
    return [(line["caller"], line["host"], line["port"], line["reason"]) for line in found]


def test_a_list_opens_its_hosts_and_each_refusal_is_audited(user_gateway, site, names):
    hosts = ["api.example.com", "*.example.org", "wiki.example.net"]
    alice, bob = user_gateway.serve(stdio_route(PROBE, network=hosts), AUDIT)
    inside = "CONNECT API.example.com.:80 HTTP/1.1\r\n\r\n\fGET /a HTTP/1.1\r\nHost: a\r\n\r\n"
    assert ask(alice, "proxy", inside).count("HTTP/1.1 200") == 2
    assert get(alice, "http://www.example.org/b?c", "http://wiki.example.net/") == [200, 200]
    assert site.seen == [
        (PUBLIC, "a", "/a"),
        (PUBLIC, "www.example.org", "/b?c"),
        (PRIVATE, "wiki.example.net", "/"),
    ]

    assert tunnel(alice, "other.example.com:80") == 403
    assert tunnel(bob, "inside.example.org:80") == 403
    assert tunnel(bob, f"{PRIVATE}:80") == 403
    assert refused_connections(user_gateway, 3) == [
        ("alice", "other.example.com", 80, "host-not-listed"),
        ("bob", "inside.example.org", 80, "internal-address"),
        ("bob", PRIVATE, 80, "host-not-listed"),
    ]


def test_a_listed_host_is_open_to_every_method_and_on_every_port(user_gateway, names):
    alice, _ = user_gateway.serve(stdio_route(PROBE, network=["api.example.com"]))
    methods = ["PUT", "PATCH", "DELETE"]
    with serving(site := Site(8443)):
        for method in methods:
            request = (
                f"{method} http://api.example.com:8443/ HTTP/1.1\r\nContent-Length: 2\r\n\r\n{{}}"
            )
            assert ask(alice, "proxy", request).startswith("HTTP/1.1 204")
        assert tunnel(alice, "api.example.com:8443") == 200
    assert site.seen == [(method, b"{}") for method in methods]


def test_an_empty_list_opens_nothing(user_gateway, site, names):
    alice, _ = user_gateway.serve(stdio_route(PROBE, network=[]))
    assert (tunnel(alice, "api.example.com:80"), get(alice, f"http://{PUBLIC}/")) == (403, [403])
    assert (ask(alice, "connect", PUBLIC, 80), site.seen) == ("EACCES", [])


def test_a_nul_or_a_user_name_does_not_disguise_a_host(user_gateway, site, names):
    alice, _ = user_gateway.serve(stdio_route(PROBE, network=["*.example.org"]))
    assert tunnel(alice, "other.example.com\0.example.org:80") == 400
    assert tunnel(alice, "other.example.com%00.example.org:80") == 400
    assert get(alice, "http://www.example.org@other.example.com/") == [403]
    assert (names.asked, site.seen) == ([], [])


def test_plain_http_is_judged_for_each_request_of_a_connection(user_gateway, site, names):
    alice, _ = user_gateway.serve(stdio_route(PROBE, network=["api.example.com"]))
    assert get(alice, "http://api.example.com/1", "http://other.example.com/2") == [200, 403]
    assert get(alice, "/3") == [403]
    assert site.seen == [(PUBLIC, "api.example.com", "/1")]


def test_no_data_leaves_by_dns(user_gateway, names):
    alice, _ = user_gateway.serve(stdio_route(PROBE, network=["api.example.com"]))
    assert ask(alice, "look up", "secret.example.com") == "EHOSTUNREACH"
    assert ask(alice, "udp", "127.0.0.1", 53) == ask(alice, "connect", "127.0.0.1", 53) == "EACCES"
    assert tunnel(alice, "secret.example.com:443") == 403
    assert names.asked == []


def test_a_second_look_up_cannot_lead_to_a_private_address(user_gateway, site, names):
    alice, _ = user_gateway.serve(stdio_route(PROBE, network=["*"]))
    assert get(alice, *["http://rebinding.example.org/"] * 2) == [200, 403]
    assert [address for address, *_ in site.seen] == [PUBLIC]


def test_a_star_opens_no_internal_address_in_any_spelling(user_gateway, site, names):
    alice, _ = user_gateway.serve(stdio_route(PROBE, network=["*"]))
    for host in ("localhost", "127.1", "0x7f000001", "0.0.0.0", "[::ffff:127.0.0.1]", PRIVATE):
        assert get(alice, f"http://{host}/") == [403], host
    assert site.seen == []
    assert get(alice, f"http://{PUBLIC}/") == [200]


def test_no_list_opens_a_backend_that_trusts_the_stamp(user_gateway, site, names):
    backend = f'[[route]]\npath = "/other"\nupstream = "http://127.0.0.1:{BACKEND_PORT}/mcp"'
    with serving(trusting := Site(BACKEND_PORT)):
        route = stdio_route(PROBE, network=["*", "localhost"])
        alice, _ = user_gateway.serve(route, backend, AUDIT)
        # The backend listens on the machine's public address too.
        for target in (f"localhost:{BACKEND_PORT}", f"{PUBLIC}:{BACKEND_PORT}"):
            assert get(alice, f"http://{target}/mcp") == [403]
        assert tunnel(alice, f"localhost:{user_gateway.port}") == 403
        assert (trusting.seen, get(alice, "http://localhost/")) == ([], [200])
    assert {reason for *_, reason in refused_connections(user_gateway, 3)} == {"closed-port"}


def test_a_server_cannot_go_around_its_proxy_or_use_anothers(user_gateway, site, names):
    user_gateway.env["NO_PROXY"] = "*"
    route = stdio_route(PROBE, network=["api.example.com"], pass_env=["NO_PROXY"])
    alice, bob = user_gateway.serve(route)
    variables = ask(alice, "self")
    assert ("NO_PROXY" in variables, variables["NODE_USE_ENV_PROXY"]) == (False, "1")
    for tool in ("connect", "multipath", "fast open", "udp"):
        assert {ask(bob, tool, PUBLIC, port) for port in (80, 443)} == {"EACCES"}, tool
    assert ask(bob, "listen") == "EACCES"
    alices_port = int(variables["HTTP_PROXY"].rsplit(":", 1)[1])
    assert (ask(bob, "connect", "127.0.0.1", alices_port), site.seen) == ("EACCES", [])
    # Landlock judges only the port. The docs give the NetworkPolicy that closes this.
    with socket.create_server((PUBLIC, alices_port)):
        assert ask(alice, "connect", PUBLIC, alices_port) is None


def test_one_caller_cannot_use_up_the_proxy(user_gateway, site, names):
    alice, bob = user_gateway.serve(stdio_route(PROBE, network=["api.example.com"]))

    def descriptors():
        return len(list(Path(f"/proc/{user_gateway.pid}/fd").iterdir()))

    before = descriptors()
    ask(alice, "hold", 600)
    wait_until(lambda: descriptors() > before + 32, "the proxy to accept")
    assert get(bob, "http://api.example.com/") == [200]
    assert descriptors() < before + 80
