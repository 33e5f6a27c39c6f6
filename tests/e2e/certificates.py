"""Certificates, made as the manual makes them."""

import subprocess


def self_signed(folder, name="server", host="IP:127.0.0.1"):
    cert, key = folder / f"{name}.pem", folder / f"{name}.key"
    kind = ("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes")
    names = ("-subj", f"/CN={name}", "-addext", f"subjectAltName={host}")
    command = ("openssl", "req", "-x509", *kind, *names, "-out", cert, "-keyout", key)
    subprocess.run(command, check=True, capture_output=True)
    return cert, key
