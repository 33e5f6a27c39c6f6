"""Thin gRPC handlers: each decodes, calls one thing and encodes."""
