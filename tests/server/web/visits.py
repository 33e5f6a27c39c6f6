"""Asking a server's web address, as a program does."""

import http.client
import json
from contextlib import contextmanager
from typing import NamedTuple
from urllib.parse import urlsplit


class Reply(NamedTuple):
    status: int
    text: str
    headers: http.client.HTTPMessage


@contextmanager
def opened(url, path, secret=None, *, body=None, headers=(), tls=None):
    address = urlsplit(url).netloc
    connection = (
        http.client.HTTPSConnection(address, timeout=120, context=tls)
        if tls
        else http.client.HTTPConnection(address, timeout=120)
    )
    headers = dict(headers) | ({"Authorization": f"Bearer {secret}"} if secret else {})
    try:
        data = body if body is None or isinstance(body, bytes) else json.dumps(body)
        connection.request("GET" if body is None else "POST", path, data, headers)
        with connection.getresponse() as response:
            yield response
    finally:
        connection.close()


def ask(url, path, secret=None, **options):
    with opened(url, path, secret, **options) as response:
        return Reply(response.status, response.read().decode(), response.headers)
