"""Real object stores that the tests start, and the settings that keep their clients away from any other."""

import http.client
import json
import math
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import psutil
import pytest

from tests.launchers.machines import wait_until
from tests.ports import free_port

BUCKET = "bucket"
KEYS = {"AWS_ACCESS_KEY_ID": "made-up", "AWS_SECRET_ACCESS_KEY": "made-up too"}
_OTHERS_SETTINGS = ("AWS_", "GOOGLE_", "GCE_", "STORAGE_", "BOTO")


class Server:
    """On loopback, or at `address` of a made-up `machine`."""

    def __init__(self, folder, machine=None, address="127.0.0.1"):
        self._folder = folder
        self._machine = machine
        self._address = address
        self._process = None
        self._ports = [free_port() for _ in range(8)]
        self.endpoint = f"http://{address}:{self._ports[0]}"

    def environment(self):
        kept = {name: value for name, value in os.environ.items() if not name.startswith(_OTHERS_SETTINGS)}
        nothing = dict.fromkeys(("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"), os.devnull)
        sealed = {"AWS_EC2_METADATA_DISABLED": "true", "NO_GCE_CHECK": "true", "AWS_DEFAULT_REGION": "us-east-1"}
        endpoints = dict.fromkeys(("AWS_ENDPOINT_URL", "STORAGE_EMULATOR_HOST"), self.endpoint)
        sealed["DISABLE_GCS_PYTHON_CLIENT_OTEL_BUCKET_METADATA"] = (
            "true"  # a request on the side, which tests would count
        )
        return kept | nothing | sealed | endpoints | KEYS | dict.fromkeys(("no_proxy", "NO_PROXY"), "*")

    def start(self):
        with (self._folder / "server.log").open("a") as log:
            self._process = subprocess.Popen(self._there(self._command()), stdout=log, stderr=log, cwd=self._folder)
        wait_until(self._has_bucket, f"a bucket at {self.endpoint}")

    def send(self, number):
        with suppress(psutil.Error):
            for process in [*(own := psutil.Process(self._process.pid)).children(recursive=True), own]:
                process.send_signal(number)

    def kill(self):
        self.send(signal.SIGKILL)
        self._process.wait()

    def _has_bucket(self):
        assert self._process.poll() is None, (self._folder / "server.log").read_text()[-2000:]
        command = self._there([sys.executable, "-c", self._MAKING_THE_BUCKET])
        return not subprocess.run(command, env=self.environment(), capture_output=True, timeout=120).returncode

    def _there(self, words):
        return self._machine.command(words, self._folder) if self._machine else words


class Seaweed(Server):
    """SeaweedFS's S3 server, which checks signatures and conditional writes. An outage is its death."""

    root = f"s3://{BUCKET}"
    _MAKING_THE_BUCKET = f"""
import boto3
s3 = boto3.client("s3")
s3.list_buckets()["Buckets"] or s3.create_bucket(Bucket="{BUCKET}")
s3.put_object(Bucket="{BUCKET}", Key="probe", Body=b"x" * 4096)
"""
    begin_outage = Server.kill
    end_outage = Server.start

    def _command(self):
        if not shutil.which("weed"):
            pytest.skip("needs SeaweedFS's `weed`, from conda-forge")
        keys = dict(zip(("accessKey", "secretKey"), KEYS.values(), strict=True))
        identity = {"name": "tests", "credentials": [keys], "actions": ["Admin", "Read", "Write", "List"]}
        (self._folder / "keys.json").write_text(json.dumps({"identities": [identity]}))
        names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
        settings = dict(zip(names, self._ports, strict=True)) | {"ip": self._address, "ip.bind": self._address}
        settings |= {"dir": ".", "s3.config": "keys.json", "s3.port.iceberg": 0, "master.telemetry": "false"}
        settings |= {"master.volumeSizeLimitMB": 64, "volume.max": 100, "master.electionTimeout": "1s"}
        return ["weed", "server", "-s3", *(f"-{name}={value}" for name, value in settings.items())]


class Testbench(Server):
    """Google's emulator of Cloud Storage. It keeps objects in memory, so an outage freezes it."""

    __test__ = False
    root = f"gs://{BUCKET}"
    _MAKING_THE_BUCKET = f"""
from google.cloud import storage
storage.Client(project="tests").create_bucket("{BUCKET}", retry=None)
"""

    def begin_outage(self):
        # nsenter stops itself after its child. Stopped by us too, it may do so once the outage is over.
        own = psutil.Process(self._process.pid)
        for process in [*own.children(recursive=True), *([] if self._machine else [own])]:
            process.suspend()

    def end_outage(self):
        self.send(signal.SIGCONT)

    def _command(self):
        if not (python := os.environ.get("HVDTRAIN_TEST_GCS_PYTHON")):
            pytest.skip("needs googleapis/storage-testbench: set HVDTRAIN_TEST_GCS_PYTHON to a python that has it")
        place = f"{self._address}:{self._ports[0]}"
        return [python, "-m", "gunicorn", "--bind", place, "--threads", "16", "--timeout", "0", "testbench:run()"]


SERVERS = {"s3": Seaweed, "gs": Testbench}


_CHECKSUM = "x-amz-checksum-crc32"
_ERRORS = {
    "throttle": (503, "SlowDown"),
    "refuse": (403, "AccessDenied"),
    "unmatched": (412, "PreconditionFailed"),
    "invalid": (400, "InvalidRequest"),
}


class Proxy(ThreadingHTTPServer):
    """Before a server on loopback. `meddle(request)` may wait, or return a key of `_ERRORS` or one of these:

    cut: half of the answer arrives. spoil: one byte of it changes, each time another. lose: the server acts, and its
    answer is lost. conceal: 403 in place of 404.
    """

    def __init__(self, server):
        super().__init__(("127.0.0.1", 0), _Forwarder)
        self.target = server.endpoint.removeprefix("http://")
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.meddle = lambda request: None
        self.requests = []
        self.bytes_a_second = None  # of what is sent to the server
        self.checksums = {}  # S3 gives back the one that came with an upload, and SeaweedFS does not
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def handle_error(self, *_):
        """Clients hang up when they are killed."""


class _Forwarder(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def uploads(self, part_of_name):
        """S3 has the object's name in the path, and Cloud Storage in the body."""
        return self.command in ("PUT", "POST") and part_of_name.encode() in self.path.encode() + self.body

    def downloads(self, part_of_name):
        is_content = "alt=media" in self.path or not (urlsplit(self.path).query or "/storage/v1/" in self.path)
        return self.command == "GET" and is_content and part_of_name in unquote(self.path)

    def listed_prefix(self):
        """None if this is no listing."""
        address = urlsplit(self.path)
        if "list-type" in address.query or (self.command == "GET" and address.path.endswith("/o")):
            return parse_qs(address.query).get("prefix", [""])[0]
        return None

    def _read_body(self, length):
        body = bytearray()
        while block := self.rfile.read(min(length - len(body), 1 << 16)):
            body += block
            time.sleep(len(block) / (self.server.bytes_a_second or math.inf))
        return bytes(body)

    def forward(self):
        self.body = self._read_body(int(self.headers["Content-Length"] or 0))
        self.server.requests.append((self.command, self.path, self.headers["Range"]))
        if (fault := self.server.meddle(self)) not in _ERRORS:
            with closing(http.client.HTTPConnection(self.server.target)) as connection:
                connection.request(self.command, self.path, self.body, dict(self.headers))
                answer = connection.getresponse()
                status = answer.status
                content = answer.read()
                headers = [it for it in answer.getheaders() if it[0] != "Transfer-Encoding"]
                headers += [] if answer.getheader("Content-Length") else [("Content-Length", str(len(content)))]
            if self.command == "PUT" and status == 200:
                self.server.checksums[self.path] = self.headers[_CHECKSUM]
            elif status == 200 and self.headers["x-amz-checksum-mode"] and self.server.checksums.get(self.path):
                headers = [
                    *(it for it in headers if it[0].lower() != _CHECKSUM),
                    (_CHECKSUM, self.server.checksums[self.path]),
                ]
            fault = {"lose": "throttle", "conceal": "refuse" if status == 404 else None}.get(fault, fault)
        if fault in _ERRORS:
            status, code = _ERRORS[fault]
            content = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode() * (self.command != "HEAD")
            headers = [("Content-Length", str(len(content)))]
        if fault == "spoil":
            content = bytearray(content)
            content[-1 - len(self.server.requests)] ^= 1
        self.send_response_only(status)
        for header in headers:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(content[: len(content) // 2] if fault == "cut" else content)
        self.close_connection = fault == "cut"

    do_GET = do_PUT = do_POST = do_DELETE = do_HEAD = forward

    def log_message(self, *_):
        pass


def ceph(request):
    """Ceph's gateway and DigitalOcean Spaces compare If-Match with the ETag as it is stored, without quotes."""
    return "unmatched" if '"' in request.headers.get("If-Match", "") else None


def strict_etags(request):
    return None if request.headers.get("If-Match", '"').startswith('"') else "unmatched"


def directory_bucket(request):
    """S3 Express lists only by prefixes that end in a slash."""
    prefix = request.listed_prefix()
    return "invalid" if prefix and not prefix.endswith("/") else None


def policy_for(folder):
    """Keys that allow only what lies in one folder. Without the right to list the bucket, a missing key is refused."""

    def meddle(request):
        if (prefix := request.listed_prefix()) is not None:
            return None if prefix.startswith(f"{folder.key}/") else "refuse"
        return "conceal" if request.command == "POST" or f"{folder.key}/" in unquote(request.path) else "refuse"

    return meddle
