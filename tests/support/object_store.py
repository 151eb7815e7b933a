"""A real S3 server, SeaweedFS, that listens and speaks only on loopback."""

import json
import subprocess
from pathlib import Path

from pyarrow import fs

from support.ports import free_port
from support.servers import poll

KEY_ID, SECRET, BUCKET = "RUNFOLDTESTKEY", "not/a+real-secret", "runs"

_SERVICES = ("master", "volume", "filer", "s3")


class ObjectStore:
    def __init__(self, binary, folder):
        self._binary, self._folder = binary, Path(folder)
        names = [f"{service}.port{kind}" for service in _SERVICES for kind in ("", ".grpc")]
        self._ports = {name: free_port() for name in names}
        self.endpoint = f"127.0.0.1:{self._ports['s3.port']}"
        self.process = None

    def url(self, folder, login=""):
        options = f"endpoint_override={self.endpoint}&scheme=http&region=us-east-1"
        return f"s3://{login}{BUCKET}/{folder}?{options}"

    def files(self):
        return fs.S3FileSystem(
            access_key=KEY_ID,
            secret_key=SECRET,
            region="us-east-1",
            scheme="http",
            endpoint_override=self.endpoint,
            allow_bucket_creation=True,
            retry_strategy=fs.AwsStandardS3RetryStrategy(1),
        )

    def __enter__(self):
        keys = [{"accessKey": KEY_ID, "secretKey": SECRET}]
        user = {"name": "test", "credentials": keys, "actions": ["Admin", "Read", "Write", "List"]}
        (self._folder / "users.json").write_text(json.dumps({"identities": [user]}))
        options = {
            **self._ports,
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "dir": ".",
            "master.telemetry": "false",
            "master.peers": "none",
            "master.volumeSizeLimitMB": 64,
            "volume.max": 32,
            "volume.minFreeSpace": "1MiB",
            "s3": "true",
            "s3.config": "users.json",
            "s3.port.iceberg": 0,
            "s3.localSocket": "s3.sock",
            "filer.localSocket": "filer.sock",
        }
        command = [self._binary, "server", *(f"-{name}={value}" for name, value in options.items())]
        with open(self._folder / "server.log", "wb") as log:
            self.process = subprocess.Popen(
                command, cwd=self._folder, env={"HOME": self._folder}, stdout=log, stderr=log
            )
        try:
            poll(self._takes_a_file, 90, every_s=0.2)
        except BaseException:
            self.__exit__()
            raise
        return self

    def _takes_a_file(self):
        assert self.process.poll() is None, (self._folder / "server.log").read_text()[-2000:]
        try:
            (files := self.files()).create_dir(BUCKET)
            with files.open_output_stream(f"{BUCKET}/ready") as stream:
                stream.write(b"x" * 5000)
        except OSError:
            return False
        return True

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
