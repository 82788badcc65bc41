"""The real Gitea as an OpenID provider, on SQLite and with its default OAuth settings."""

from pathlib import Path
from typing import Any

import httpx

from support import install, process
from support.keycloak_realm import PASSWORD
from support.process import PATIENCE, Process, answers, free_port

PACKAGE = "gitea=1.25.5"
ADMIN = "root"
SETTINGS = """
I_AM_BEING_UNSAFE_RUNNING_AS_ROOT = true
WORK_PATH = {directory}
[server]
HTTP_ADDR = 127.0.0.1
HTTP_PORT = {port}
ROOT_URL = http://127.0.0.1:{port}/
DISABLE_SSH = true
OFFLINE_MODE = true
[database]
DB_TYPE = sqlite3
[security]
INSTALL_LOCK = true
[service]
DISABLE_REGISTRATION = true
[cron.update_checker]
ENABLED = false
"""


class Gitea(Process):
    """Gitea at `url`. Every person's password is `PASSWORD`."""

    def __init__(self, directory: Path) -> None:
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        programs = install.conda("gitea", PACKAGE) / "bin"
        directory.mkdir(parents=True, exist_ok=True)
        (directory / "app.ini").write_text(SETTINGS.format(directory=directory, port=port))
        gitea: list[str | Path] = [programs / "gitea", "--config", directory / "app.ini"]
        env = {"HOME": str(directory), "PATH": f"{programs}:/usr/bin:/bin"}
        process.run([*gitea, "migrate"], directory, env=env)
        account = ["--username", ADMIN, "--password", PASSWORD, "--email", "root@example.com"]
        process.run([*gitea, "admin", "user", "create", "--admin", *account], directory, env=env)
        super().__init__(
            "gitea",
            [*gitea, "web"],
            directory,
            env=env,
            ready=lambda: answers(f"{self.url}/.well-known/openid-configuration"),
        )

    def add_application(self, redirect_uri: str) -> tuple[str, str]:
        """Registers a confidential application, and returns its id and secret."""
        asked = {"name": "seatgate", "redirect_uris": [redirect_uri], "confidential_client": True}
        application = self._api("POST", "/user/applications/oauth2", asked)
        return application["client_id"], application["client_secret"]

    def add_user(self, name: str) -> None:
        person = {"username": name, "email": f"{name}@example.com", "password": PASSWORD}
        self._api("POST", "/admin/users", {**person, "must_change_password": False})

    def personal_token(self, name: str) -> str:
        """Returns a new access token of this person, as their settings page would show it."""
        asked = {"name": "seatgate", "scopes": ["read:user"]}
        token: str = self._api("POST", f"/users/{name}/tokens", asked)["sha1"]
        return token

    def disable(self, name: str) -> None:
        """Does what an administrator does with "Disable Sign-In"."""
        self._api("PATCH", f"/admin/users/{name}", {"login_name": name, "prohibit_login": True})

    def _api(self, method: str, path: str, body: object) -> Any:
        reply = httpx.request(
            method,
            f"{self.url}/api/v1{path}",
            json=body,
            auth=(ADMIN, PASSWORD),
            timeout=PATIENCE,
            trust_env=False,
        )
        assert reply.is_success, f"{path} answered {reply.status_code}: {reply.text}"
        return reply.json() if reply.content else None
