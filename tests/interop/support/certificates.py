"""A private certificate authority and a certificate for loopback servers."""

import ssl
from pathlib import Path

import trustme


class Certificates:
    """Writes `ca`, `certificate` and `key` as PEM files, for 127.0.0.1, localhost and `names`."""

    def __init__(self, directory: Path, *names: str) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        self.ca = directory / "ca.pem"
        self.certificate = directory / "certificate.pem"
        self.key = directory / "key.pem"
        authority = trustme.CA()
        issued = authority.issue_cert("127.0.0.1", "localhost", *names)
        authority.cert_pem.write_to_path(self.ca)
        issued.cert_chain_pems[0].write_to_path(self.certificate)
        issued.private_key_pem.write_to_path(self.key)

    def client_context(self) -> ssl.SSLContext:
        """Returns a TLS context that trusts this authority alone."""
        return ssl.create_default_context(cafile=self.ca)
