"""Real reverse proxies on loopback, set up as the manual says."""

import os
import shutil
import socket
import subprocess
from contextlib import contextmanager

import pytest

from tests.e2e.commands import wait_until

_NGINX = """
daemon off;
master_process off;
pid {folder}/pid;
events {{}}
http {{
  access_log off;
  client_body_temp_path {folder}; proxy_temp_path {folder}; fastcgi_temp_path {folder};
  uwsgi_temp_path {folder}; scgi_temp_path {folder};
  server {{
    listen {address} http2 {tls};
    client_max_body_size 0;
    client_body_timeout 1d;
    location / {{
      grpc_pass {server};
      grpc_read_timeout 1d;
    }}
  }}
}}
"""
_HAPROXY = """
listen arena
  mode http
  timeout connect 5s
  timeout client 1d
  timeout server 1d
  bind {address} proto h2
  server arena {server} proto h2
"""
_PROXIES = {"nginx": (_NGINX, "-e", "stderr", "-c"), "haproxy": (_HAPROXY, "-db", "-f")}


@contextmanager
def proxy(name, server, folder, tls=""):
    """The proxy's own address. `tls` ends nginx's `listen` line."""
    if not (program := shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
    template, *flags = _PROXIES[name]
    # While the port is bound here nobody is given it, yet the proxy can listen on it.
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        host, port = holder.getsockname()
        text = template.format(address=f"{host}:{port}", server=server, folder=folder, tls=tls)
        (config := folder / "proxy.conf").write_text(text)
        with subprocess.Popen([program, *flags, config]) as process:
            try:
                wait_until(lambda: process.poll() is not None or _answers(host, port))
                assert process.poll() is None
                yield f"{host}:{port}"
            finally:
                process.kill()


def _answers(host, port):
    with socket.socket() as probe:
        return probe.connect_ex((host, port)) == 0
