"""Answers every request with the claims of its token, once PyJWT has verified that.

Arguments: a Keycloak realm's issuer, the audience, and a loopback port. Without a port it speaks
stdio, and its token is in BACKEND_TOKEN.
"""

import json
import os
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

import jwt

ISSUER, AUDIENCE, *PORT = sys.argv[1:]
KEYS = jwt.PyJWKClient(f"{ISSUER}/protocol/openid-connect/certs")


def answer(request: dict[str, Any], token: str) -> str:
    key = KEYS.get_signing_key_from_jwt(token)
    claims = jwt.decode(token, key, ["RS256"], issuer=ISSUER, audience=AUDIENCE, leeway=5)
    result: dict[str, Any] = {"content": [], "structuredContent": claims}
    if request["method"] == "initialize":
        result = {
            "protocolVersion": request["params"]["protocolVersion"],
            "capabilities": {"tools": {}},
            "serverInfo": {"name": AUDIENCE, "version": "1"},
        }
    return json.dumps({"jsonrpc": "2.0", "id": request.get("id"), "result": result})


class Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        try:
            status, body = 200, answer(request, token)
        except jwt.PyJWTError as error:
            status, body = 401, json.dumps({"error": type(error).__name__})
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(body.encode())


if PORT:
    ThreadingHTTPServer(("127.0.0.1", int(PORT[0])), Handler).serve_forever()
for message in map(json.loads, sys.stdin):
    if "id" in message:
        print(answer(message, os.environ["BACKEND_TOKEN"]), flush=True)
