"""The kinds of key that gRPC's TLS can use. With others it starts, and fails every handshake."""

import base64
import re

USABLE = "RSA, or ECDSA with P-256 or P-384"

# A key is known by its object identifier in DER, which spares the client a library for X.509.
_USABLE = (
    "06092a864886f70d010101",  # rsaEncryption
    "06082a8648ce3d030107",  # prime256v1
    "06052b81040022",  # secp384r1
)
_UNUSABLE = {
    "06052b81040023": "a P-521 key",
    # With the header of the key itself, since a signature has the same identifier.
    "06032b6570032100": "an Ed25519 key",
    "06032b6571033a00": "an Ed448 key",
}


def unusable_key(pem: bytes) -> str | None:
    """The key of the first certificate, as in "an Ed25519 key", or None if gRPC can use it."""
    if not (first := re.search(rb"CERTIFICATE-----(.+?)-----END", pem, re.DOTALL)):
        return None
    der = base64.b64decode(first[1])
    if any(bytes.fromhex(identifier) in der for identifier in _USABLE):
        return None
    named = (name for identifier, name in _UNUSABLE.items() if bytes.fromhex(identifier) in der)
    return next(named, "a rare kind of key")
