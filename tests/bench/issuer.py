"""An RS256 issuer whose tokens every proxy under test can check."""

import base64
import json
import time

from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import padding, rsa


def b64(data: bytes) -> str:
    return base64.urlsafe_b64encode(data).rstrip(b"=").decode()


class Issuer:
    def __init__(self, url: str, audience: str) -> None:
        self.url = url
        self.audience = audience
        self.key = rsa.generate_private_key(65537, 2048)

    def token(self, subject: str, **changes: object) -> str:
        now = int(time.time())
        claims = {
            "iss": self.url,
            "aud": self.audience,
            "sub": subject,
            "preferred_username": subject,
            "client_id": "agent-1",
            "scope": "mcp:tools mcp:read",
            "iat": now - 7200,
            "exp": now + 3600,
        }
        parts = ({"alg": "RS256", "typ": "JWT", "kid": "k1"}, claims | changes)
        signed = ".".join(b64(json.dumps(part).encode()) for part in parts)
        return f"{signed}.{b64(self.key.sign(signed.encode(), padding.PKCS1v15(), hashes.SHA256()))}"

    def bad_tokens(self) -> list[str]:
        """One each for a wrong signature, issuer and audience, and an expired one."""
        return [
            Issuer(self.url, self.audience).token("alice"),
            self.token("alice", iss="x"),
            self.token("alice", aud="x"),
            self.token("alice", exp=int(time.time()) - 3600),
        ]

    def jwks(self) -> str:
        modulus = self.key.public_key().public_numbers().n.to_bytes(256, "big")
        key = {"kty": "RSA", "kid": "k1", "use": "sig", "alg": "RS256", "n": b64(modulus), "e": "AQAB"}
        return json.dumps({"keys": [key]})

    def public_pem(self) -> bytes:
        form = serialization.PublicFormat.SubjectPublicKeyInfo
        return self.key.public_key().public_bytes(serialization.Encoding.PEM, form)
