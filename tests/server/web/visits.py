"""Asking a server's web address, as a program does."""

import asyncio
import http.client
import itertools
import json
from contextlib import contextmanager
from typing import NamedTuple
from urllib.parse import urlsplit

import aiohttp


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


@contextmanager
def streamed(url, path, secret=None, *, hidden=False, headers=None):
    """Gives an iterator of the items of a stream in /api. A refusal is {refusal, status}."""

    async def items():
        async with (
            aiohttp.ClientSession() as session,
            session.ws_connect(f"{url}api/{path}", headers=headers) as socket,
        ):
            await socket.send_str(f"Bearer {secret}" if secret else "")
            await socket.send_str("hidden" if hidden else "shown")
            async for message in socket:
                if content := message.json():
                    yield content.get("item", content)

    async def following():
        return await asyncio.wait_for(anext(stream, None), 120)

    stream = items()
    with asyncio.Runner() as runner:
        rest = iter(lambda: runner.run(following()), None)
        try:
            yield itertools.chain([next(rest)], rest)  # So it is open when the block begins.
        finally:
            runner.get_loop().run_until_complete(stream.aclose())


def ask(url, path, secret=None, **options):
    with opened(url, path, secret, **options) as response:
        return Reply(response.status, response.read().decode(), response.headers)
