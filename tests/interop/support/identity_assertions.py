"""A stand-in for a provider that issues identity assertions (ID-JAG), and the key that signs them.

It follows the token exchange of the IETF draft "Identity Assertion JWT Authorization Grant".
"""

import json
import secrets
import time
from base64 import urlsafe_b64encode
from urllib.parse import parse_qsl

from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.utils import decode_dss_signature

from support.mcp_client import Json
from support.web import Exchange, WebServer

ID_JAG = "urn:ietf:params:oauth:token-type:id-jag"


class SigningKey:
    """A new P-256 key."""

    def __init__(self) -> None:
        self._key = ec.generate_private_key(ec.SECP256R1())

    def pem(self) -> str:
        encoding, form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
        return self._key.private_bytes(encoding, form, serialization.NoEncryption()).decode()

    def key_set(self) -> str:
        point = self._key.public_key().public_numbers()
        x, y = (_encode(number.to_bytes(32)) for number in (point.x, point.y))
        return json.dumps({"keys": [{"kty": "EC", "crv": "P-256", "x": x, "y": y}]})

    def sign(self, kind: str, claims: Json) -> str:
        parts = [{"alg": "ES256", "typ": kind}, claims]
        signed = ".".join(_encode(json.dumps(part).encode()) for part in parts)
        r, s = decode_dss_signature(self._key.sign(signed.encode(), ec.ECDSA(hashes.SHA256())))
        return f"{signed}.{_encode(r.to_bytes(32) + s.to_bytes(32))}"


class AssertingProvider(WebServer):
    """Serves at `url` while it is entered. A person's ID token is `id-token-of-NAME`."""

    def __init__(self) -> None:
        super().__init__()
        self._key = SigningKey()

    def source(self) -> str:
        """Returns the gateway's `[[oidc]]` for this provider; more keys may follow it."""
        return f'[[oidc]]\nissuer = "{self.url}"\nidentity_assertions = true\n'

    def assertion(self, user: str, client: str, audience: str, resource: str) -> str:
        now = int(time.time())
        claims = {"iss": self.url, "sub": f"id-{user}", "preferred_username": user}
        claims |= {"aud": audience, "resource": resource, "client_id": client}
        times = {"jti": secrets.token_hex(8), "iat": now, "exp": now + 300}
        return self._key.sign("oauth-id-jag+jwt", {**claims, **times})

    def answer(self, exchange: Exchange) -> None:
        if exchange.path == "/jwks":
            exchange.reply(200, self._key.key_set(), "application/json")
            return
        reply = self._exchange(exchange) if exchange.path == "/token" else self._metadata()
        exchange.reply(200, json.dumps(reply), "application/json")

    def _exchange(self, exchange: Exchange) -> Json:
        form = dict(parse_qsl(exchange.body.decode()))
        assert form["requested_token_type"] == ID_JAG, form
        user = form["subject_token"].removeprefix("id-token-of-")
        text = self.assertion(user, form["client_id"], form["audience"], form["resource"])
        return {"access_token": text, "issued_token_type": ID_JAG, "token_type": "N_A"}

    def _metadata(self) -> Json:
        return {
            "issuer": self.url,
            "authorization_endpoint": f"{self.url}/authorize",
            "token_endpoint": f"{self.url}/token",
            "jwks_uri": f"{self.url}/jwks",
            "response_types_supported": ["code"],
            "subject_types_supported": ["public"],
            "id_token_signing_alg_values_supported": ["ES256"],
            "code_challenge_methods_supported": ["S256"],
        }


def _encode(data: bytes) -> str:
    return urlsafe_b64encode(data).decode().rstrip("=")
