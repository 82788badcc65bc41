"""The backend and the proxies: their configurations, and their processes.

The proxy under load has core 0 to itself. The backend and the load share core 1.
"""

import contextlib
import copy
import http.client
import json
import socket
import ssl
import subprocess
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import certificate
import replies
from issuer import Issuer

REPLY = json.dumps({"jsonrpc": "2.0", "id": 1, "result": {"content": [{"type": "text", "text": "x" * 118}]}})
TOOL_ERROR = json.dumps({"jsonrpc": "2.0", "id": 1, "result": {"content": [], "isError": True}})
SESSION = "0f8fad5bd9cb469fa16570867728950e"
GITLAB_TOKEN = "glpat-" + "x" * 20
GITLAB_USER = json.dumps({"id": 7, "username": "alice", "name": "Alice", "state": "active"})
GITLAB_GRANT = json.dumps({"access_token": GITLAB_TOKEN, "token_type": "bearer", "expires_in": 7200})
RULES = """assertion = true
[[route.rule]]
effect = "allow"
tools = ["search"]
when = 'args.limit <= 100 && caller.user != "mallory"'
[audit]
path = "audit.jsonl"
"""


def tool_call(arguments: dict[str, object], name: str = "search") -> bytes:
    params = {"name": name, "arguments": arguments}
    return json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}).encode()


BODY = tool_call({"query": "x" * 180, "limit": 10})


def free_address() -> str:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


def post(connection: http.client.HTTPConnection, token: str, body: bytes | list[bytes] = BODY) -> tuple[int, str]:
    """The status, and the user whom the backend saw. A list is sent in chunks, with no declared length."""
    connection.request("POST", "/mcp", body, {"Content-Type": "application/json", "Authorization": f"Bearer {token}"})
    response = connection.getresponse()
    response.read()
    return response.status, response.getheader("X-Seen", "")


@dataclass
class Running:
    address: str
    pids: list[int]
    #: The file of its certificate, if it speaks TLS.
    certificate: str = ""

    def connect(self, source: str = "127.0.0.1") -> contextlib.closing[http.client.HTTPConnection]:
        if self.certificate:
            context = ssl.create_default_context(cafile=self.certificate)
            return contextlib.closing(http.client.HTTPSConnection(self.address, timeout=30, context=context))
        return contextlib.closing(http.client.HTTPConnection(self.address, timeout=30, source_address=(source, 0)))

    def post(self, token: str, body: bytes = BODY) -> tuple[int, str]:
        with self.connect() as connection:
            return post(connection, token, body)

    def cpu_seconds(self) -> float:
        threads = (path for pid in self.pids for path in Path(f"/proc/{pid}/task").glob("*/schedstat"))
        return sum(int(path.read_text().split()[0]) for path in threads) / 1e9

    def memory(self, field: str = "VmRSS") -> int:
        """In bytes. `VmHWM` is the peak."""
        lines = (line for pid in self.pids for line in Path(f"/proc/{pid}/status").read_text().splitlines())
        return sum(int(line.split()[1]) * 1024 for line in lines if line.startswith(f"{field}:"))


class Stage:
    def __init__(self, folder: Path, gateway: str) -> None:
        self.folder = folder
        self.gateway = gateway
        self.backend, self.reader, self.proxy, self.floor = (free_address() for _ in range(4))
        #: Backends that answer with an event stream: in one packet, and with the event a millisecond after the head.
        self.events, self.late_events = free_address(), free_address()
        #: A backend for each of the large replies.
        self.large = {name: free_address() for name in [*replies.LARGE, *replies.REAL]}
        self.secure_backend, self.collector, self.redis, self.lister = (free_address() for _ in range(4))
        self.certificate, self.key = map(self.write, ("certificate.pem", "key.pem"), certificate.self_signed())
        self.issuer = Issuer(f"http://{self.backend}", f"http://{self.proxy}/mcp")

    def aside(self, name: str) -> "Stage":
        """The same backend and issuer, with a folder and addresses for one more proxy to run at the same time."""
        other = copy.copy(self)
        other.folder, other.proxy, other.floor = self.folder / name, free_address(), free_address()
        other.folder.mkdir()
        return other

    def write(self, name: str, content: str | bytes) -> str:
        path = self.folder / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return str(path)

    def write_event(self, name: str, reply: str) -> None:
        """Sets what the backend `large[name]` answers."""
        self.write(name, f"event: message\ndata: {reply}\n\n")

    @contextlib.contextmanager
    def run(self, command: list[str], cores: str = "0", address: str = "", tls: bool = False) -> Iterator[Running]:
        address = address or self.proxy
        log = self.folder / f"{address}.log"
        with log.open("w") as output:
            process = subprocess.Popen(["taskset", "-c", cores, *command], stdout=output, stderr=output)
        try:
            running = Running(address, [process.pid], self.certificate if tls else "")
            deadline = time.monotonic() + 120
            while True:
                with contextlib.suppress(OSError):
                    running.post("probe")
                    break
                if process.poll() is not None or time.monotonic() > deadline:
                    raise SystemExit(f"{command[0]} did not start:\n{log.read_text()}")
                time.sleep(0.02)
            running.pids += map(int, Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split())
            yield running
        finally:
            process.terminate()
            process.wait(40)
            (self.folder / "audit.jsonl").unlink(missing_ok=True)

    @contextlib.contextmanager
    def run_redis(self) -> Iterator[None]:
        host, port = self.redis.split(":")
        command = ["taskset", "-c", "1", "redis-server", "--bind", host, "--port", port, "--save", ""]
        with subprocess.Popen(command, cwd=self.folder, stdout=subprocess.DEVNULL) as process:
            try:
                yield
            finally:
                process.terminate()

    def backend_command(self) -> list[str]:
        """A fixed reply that echoes the stamp, with the issuer's keys and GitLab's answer beside it.

        `return` answers before the body has come, so large bodies go to a server that reads them first.
        What passes the SSI filter loses its length, and so is sent chunked. The late stream says
        `X-Accel-Buffering: no`, as the Python SDK does, so that nginx as a proxy also passes its head on at once.
        """
        stream = f"""default_type text/event-stream; add_header Cache-Control no-cache;
            add_header Mcp-Session-Id {SESSION}; add_header X-Seen $http_x_auth_user;"""
        # nginx's worker reads the large replies, and does so as another user if it is started by root.
        self.folder.chmod(0o755)
        for name, reply in replies.LARGE.items():
            self.write_event(name, reply)
        large = ""
        for name in self.large:
            large += f"""server {{
              listen {self.large[name]} backlog=4096; {stream}
              location = /mcp {{ error_page 405 =200 /{name}; return 405; }}
              location = /{name} {{ root {self.folder}; open_file_cache max=4; ssi on; ssi_types text/event-stream; }}
            }}"""
        return self._nginx(
            "backend",
            f"""
            {large}
            server {{ listen {self.collector}; default_type application/x-protobuf; return 200; }}
            upstream fixed {{ server {self.backend}; keepalive 16; }}
            server {{
              listen {self.backend} backlog=4096;
              listen {self.secure_backend} ssl; ssl_certificate {self.certificate}; ssl_certificate_key {self.key};
              location = /mcp {{ add_header X-Seen $http_x_auth_user; return 200 '{REPLY}'; }}
              location = /locked {{
                if ($content_length != {len(BODY)}) {{ proxy_pass http://{self.lister}; break; }}
                add_header X-Seen $http_x_auth_user; return 200 '{REPLY}';
              }}
              location = /fallible {{ if ($http_x_fail) {{ return 200 '{TOOL_ERROR}'; }} return 200 '{REPLY}'; }}
              location = /oauth/token {{ return 200 '{GITLAB_GRANT}'; }}
              location = /jwks.json {{ return 200 '{self.issuer.jwks()}'; }}
              location = /api/v4/user {{
                if ($http_authorization != "Bearer {GITLAB_TOKEN}") {{ return 401; }}
                return 200 '{GITLAB_USER}';
              }}
            }}
            server {{
              listen {self.reader};
              location / {{ proxy_pass http://fixed; proxy_pass_request_body off; proxy_set_header Content-Length "";
                            proxy_set_header Connection ""; }}
            }}
            server {{
              listen {self.events} backlog=4096; {stream}
              location / {{ ssi on; ssi_types text/event-stream; return 200 'event: message\\ndata: {REPLY}\\n\\n'; }}
            }}
            server {{
              listen {self.late_events} backlog=4096; {stream} add_header X-Accel-Buffering no;
              location / {{
                echo_read_request_body; echo_duplicate 1 ""; echo_flush; echo_sleep 0.001;
                echo 'event: message\\nid: {SESSION}_$connection_requests\\ndata: {REPLY}\\n';
              }}
            }}""",
            modules="include /etc/nginx/modules-enabled/*echo.conf;",
        )

    def nginx(self, upstream: str = "", tls: bool = False, secure_upstream: bool = False) -> list[str]:
        """A plain proxy with no authentication, at `floor`, so that it can run beside another."""
        secure = (
            f" ssl http2; ssl_protocols TLSv1.3; ssl_certificate {self.certificate}; ssl_certificate_key {self.key}"
        )
        scheme = "https" if secure_upstream else "http"
        return self._nginx(
            "proxy",
            f"""
            upstream mcp {{ server {upstream or self.backend}; keepalive 128; keepalive_requests 100000000; }}
            server {{ listen {self.floor}{secure if tls else ""}; location / {{ proxy_pass {scheme}://mcp; }} }}""",
        )

    def haproxy(self, cached: bool, upstream: str = "") -> list[str]:
        """Checks the signature, issuer, audience and expiry.

        If `cached`, it remembers a good signature by the token's digest, and reads the method and tool too.
        """
        deny, claim = "http-request deny deny_status 401 unless", "var(txn.t),jwt_payload_query"
        signed = f'{{ var(txn.t),jwt_verify(RS256,"{self.write("public.pem", self.issuer.public_pem())}") -m int 1 }}'
        remembered = f"""option http-buffer-request
            http-request track-sc0 var(txn.t),sha2(256) table seen
            {deny} {{ sc0_get_gpt0(seen) -m int 1 }} || {signed}
            http-request sc-set-gpt0(0) 1
            http-request set-header X-Rpc-Method %[req.body,json_query('$.method')]
            http-request set-header X-Rpc-Tool %[req.body,json_query('$.params.name')]"""
        config = f"""
          global
            nbthread 1
            maxconn 1024
          defaults
            mode http
            timeout connect 2s
            timeout client 30s
            timeout server 30s
            http-reuse always
          backend mcp
            server one {upstream or self.backend}
          backend seen
            stick-table type binary len 32 size 100k expire 60s store gpt0
          frontend gate
            bind {self.proxy}
            http-request set-var(txn.t) http_auth_bearer
            {deny} {{ var(txn.t),jwt_header_query('$.alg') -m str RS256 }}
            {remembered if cached else f"{deny} {signed}"}
            {deny} {{ {claim}('$.iss') -m str {self.issuer.url} }}
            {deny} {{ {claim}('$.aud') -m str {self.issuer.audience} }}
            http-request set-var(txn.now) date
            {deny} {{ {claim}('$.exp','int'),sub(txn.now) -m int gt 0 }}
            http-request set-header X-Auth-User %[{claim}('$.sub')]
            http-request del-header Authorization
            default_backend mcp
"""
        return ["haproxy", "-db", "-f", self.write("haproxy.cfg", config)]

    def seatgate(self, source: str = "jwt", more: str = "", upstream: str = "") -> list[str]:
        """`more` follows the route's own keys."""
        return self.seatgate_with(f'upstream = "http://{upstream or self.backend}/mcp"\n{more}', source)

    def seatgate_with(self, route: str, source: str = "jwt") -> list[str]:
        """`route` follows the route's `path`."""
        sources = {
            "jwt": f'[[oidc]]\nissuer = "{self.issuer.url}"\njwks_url = "{self.issuer.url}/jwks.json"',
            "seats": '[seats]\nregistry = "one.json"',
            "gitlab": f'[gitlab]\nurl = "http://{self.backend}"\nallow_users = ["alice"]',
        }
        sources["gitlab-1s"] = f'{sources["gitlab"]}\ncache_ttl = "1s"'
        # One token is good at every proxy, whatever its address.
        route = f'audiences = ["{self.issuer.audience}"]\n{route}' if source == "jwt" else route
        config = f'listen = "{self.proxy}"\n{sources[source]}\n[[route]]\npath = "/mcp"\n{route}'
        return [self.gateway, "serve", "--config", self.write("seatgate.toml", config)]

    def mint(self, source: str, names: list[str]) -> list[str]:
        config = self.seatgate(source)[-1]
        subprocess.run([self.gateway, "seat", "mint", "--config", config, *names], check=True, capture_output=True)
        return [(self.folder / "tokens" / f"{name}.token").read_text().strip() for name in names]

    def _nginx(self, name: str, servers: str, modules: str = "") -> list[str]:
        kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        config = f"""
          {modules}
          daemon off; worker_processes 1; pid {self.folder}/{name}.pid; error_log stderr warn;
          events {{ worker_connections 4096; }}
          http {{
            access_log off; keepalive_requests 100000000; default_type application/json;
            client_max_body_size 16m; client_body_buffer_size 16m;
            proxy_http_version 1.1; proxy_set_header Connection "";
            {" ".join(f"{kind}_temp_path {self.folder}/{name}-temp;" for kind in kinds)}
            {servers}
          }}"""
        return ["nginx", "-e", "stderr", "-c", self.write(f"{name}.conf", config)]
