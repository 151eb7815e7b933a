"""A real reverse proxy on a free loopback port, which serves a test's dashboard under a path."""

import socket
import subprocess
from contextlib import contextmanager

from support.ports import free_port
from support.programs import installed
from support.servers import poll

_CONFIG = """
daemon off;
user root;  # Read only when root starts it. Debian lacks the default's group.
master_process off;
pid nginx.pid;
events {{}}
http {{
  access_log access.log;
  client_body_temp_path temp;
  proxy_temp_path temp;
  fastcgi_temp_path temp;
  scgi_temp_path temp;
  uwsgi_temp_path temp;
  server {{
    listen 127.0.0.1:{port};
    location /runfold/ {{ proxy_pass http://127.0.0.1:{upstream}/; }}
  }}
}}
"""


@contextmanager
def nginx(folder, upstream_port):
    """Yields its URL. It answers 502 while nothing listens upstream, and logs to `access.log`."""
    port = free_port()
    (folder / "nginx.conf").write_text(_CONFIG.format(port=port, upstream=upstream_port))
    command = [installed("nginx/sbin/nginx"), "-p", folder, "-c", "nginx.conf", "-e", "error.log"]

    def listens():
        assert process.poll() is None, (folder / "error.log").read_text()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen(command) as process:
        try:
            poll(listens)
            yield f"http://127.0.0.1:{port}/runfold/"
        finally:
            process.kill()
