"""Certificates, made as the manual makes them."""

import subprocess


def self_signed(folder, name="server", host="IP:127.0.0.1", kind="P-256", issuer=None):
    """`kind` is a curve or an algorithm. An `issuer`, a certificate and its key, signs instead."""
    cert, key = folder / f"{name}.pem", folder / f"{name}.key"
    new_key = ("ec", "-pkeyopt", f"ec_paramgen_curve:{kind}") if kind.startswith("P-") else (kind,)
    names = ("-subj", f"/CN={name}", "-addext", f"subjectAltName={host}")
    signer = ("-CA", issuer[0], "-CAkey", issuer[1]) if issuer else ()
    command = ("openssl", "req", "-x509", "-newkey", *new_key, "-nodes", *names, *signer)
    subprocess.run([*command, "-out", cert, "-keyout", key], check=True, capture_output=True)
    return cert, key
