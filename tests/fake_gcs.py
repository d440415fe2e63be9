"""An in-memory fake of the Cloud Storage JSON API on loopback, for gcsfs and TensorStore.

As in the real service, there are no directories, an upload replaces an object atomically, and
`ifGenerationMatch` makes a request conditional.
"""

import base64
import contextlib
import datetime
import hashlib
import json
import re
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit

BUCKET = "acnn-fake"
_ROUTE = re.compile(r"(?:/upload|/download)?/storage/v1/b/([^/]+)(/o)?(?:/([^/]+))?(?:/(.+))?")


class StoredObject(NamedTuple):
    content: bytes
    generation: int


class Response(NamedTuple):
    status: int
    body: bytes | dict = b""
    headers: dict | None = None


def create_error(status, message):
    return Response(status, {"error": {"code": status, "message": message}})


class FakeGcsServer(ThreadingHTTPServer):
    """Serves `BUCKET`. A request fails with 403 unless `is_allowed(method, object name)`."""

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _RequestHandler)
        self.address = f"127.0.0.1:{self.server_port}"
        self.objects, self.mutex, self._uploads = {}, threading.RLock(), {}
        self.is_allowed = lambda method, name: True

    def get_environment(self, empty_directory):
        """Returns the variables that confine every client library to this server."""
        return {
            "STORAGE_EMULATOR_HOST": f"http://{self.address}",  # gcsfs and google-cloud-storage.
            "FSSPEC_GCS": json.dumps({"token": "anon"}),
            "GCSFS_NO_TELEMETRY": "1",  # It queries the metadata server.
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",  # It uses gRPC.
            "EPATH_USE_TF": "0",
            "TENSORSTORE_GCS_HTTP_URL": f"http://{self.address}",
            "TENSORSTORE_GCS_BACKEND": "gcs",
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "fake",  # TensorStore then looks for no credentials.
            # google-auth fails on the missing file, so Orbax creates no gRPC client.
            "GOOGLE_APPLICATION_CREDENTIALS": str(empty_directory / "missing.json"),
            "CLOUDSDK_CONFIG": str(empty_directory),
            "NO_GCE_CHECK": "true",
            **{f"GCE_METADATA_{key}": self.address for key in ("HOST", "IP", "ROOT")},
            "no_proxy": "127.0.0.1",
        }

    def put_object(self, name, content):
        with self.mutex:
            self.objects[name] = StoredObject(content, time.time_ns() // 1000)

    def read_objects(self, prefix):
        """Returns the content of each object under `prefix`, by the rest of its name."""
        with self.mutex:
            items = [item for item in self.objects.items() if item[0].startswith(prefix)]
        return {name.removeprefix(prefix): stored.content for name, stored in items}

    def handle_error(self, request, client_address):
        with contextlib.suppress(ConnectionError):  # From a killed client.
            raise

    def create_response(self, method, url, headers, body):
        url = urlsplit(url)
        query = dict(parse_qsl(url.query))
        if url.path == "/batch/storage/v1":
            return self._run_batch(body)
        if not (route := _ROUTE.fullmatch(url.path)) or route[1] != BUCKET:
            return create_error(404, "The specified bucket does not exist.")
        if not route[2]:
            return Response(200, {"kind": "storage#bucket", "name": BUCKET})
        if url.path.startswith("/upload"):
            return self._upload(query, headers, body)
        if not route[3]:
            return self._list_objects(query)
        name = unquote(route[3])
        if name not in self.objects:
            return create_error(404, f"No such object: {name}")
        if error := self._check_request(method, name, query):
            return error
        if method == "DELETE":
            del self.objects[name]
            return Response(204)
        if route[4] and route[4].startswith("rewriteTo/"):
            target = unquote(route[4].rpartition("/")[2])
            self.put_object(target, self.objects[name].content)
            return Response(200, {"done": True, "resource": self._describe(target)})
        if route[4]:
            return create_error(400, f"{route[4]} is not supported.")
        if query.get("alt") == "media":
            return self._download(name, headers)
        return Response(200, self._describe(name))

    def _check_request(self, method, name, query):
        generation = str(self.objects[name].generation if name in self.objects else 0)
        if not self.is_allowed(method, name):
            return create_error(403, "Access denied.")
        if query.get("ifGenerationMatch", generation) != generation:
            return create_error(412, "Precondition failed.")
        return Response(304) if query.get("ifGenerationNotMatch") == generation else None

    def _describe(self, name):
        content, generation = self.objects[name]
        updated = datetime.datetime.fromtimestamp(generation / 1e6, datetime.UTC)
        timestamp = updated.isoformat(timespec="milliseconds").replace("+00:00", "Z")
        return {
            "kind": "storage#object",
            "bucket": BUCKET,
            "name": name,
            "size": str(len(content)),
            "generation": str(generation),
            "metageneration": "1",
            "md5Hash": base64.b64encode(hashlib.md5(content).digest()).decode(),
            "timeCreated": timestamp,
            "updated": timestamp,
        }

    def _list_objects(self, query):
        prefix, items, prefixes = query.get("prefix", ""), [], set()
        start, end = query.get("startOffset", ""), query.get("endOffset", "\U0010ffff")
        for name in sorted(self.objects):
            if name.startswith(prefix) and start <= name < end:
                head, delimiter, _ = name.removeprefix(prefix).partition("/")
                if delimiter and query.get("delimiter"):
                    prefixes.add(f"{prefix}{head}/")
                else:
                    items.append(self._describe(name))
        listing = {"kind": "storage#objects", "items": items, "prefixes": sorted(prefixes)}
        return Response(200, {key: value for key, value in listing.items() if value})

    def _download(self, name, request_headers):
        content, generation = self.objects[name]
        headers = {"x-goog-generation": generation, "x-goog-metageneration": 1}
        if not (match := re.fullmatch(r"bytes=(\d+)-(\d*)", request_headers.get("Range", ""))):
            return Response(200, content, headers)
        start = int(match[1])
        if not (part := content[start : int(match[2] or len(content)) + 1]):
            return create_error(416, "Request range not satisfiable")
        headers["Content-Range"] = f"bytes {start}-{start + len(part) - 1}/{len(content)}"
        return Response(206, part, headers)

    def _upload(self, query, headers, body):
        if upload_id := query.get("upload_id"):
            query, received = self._uploads[upload_id]
            body = received + body
            if headers["Content-Range"].endswith("/*"):
                self._uploads[upload_id] = query, body
                return Response(308, headers={"Range": f"bytes=0-{len(body) - 1}"})
        elif query["uploadType"] == "resumable":
            upload_id = str(len(self._uploads))
            self._uploads[upload_id] = query | json.loads(body), b""
            location = f"http://{self.address}/upload/storage/v1/b/{BUCKET}/o?upload_id={upload_id}"
            return Response(200, headers={"Location": location})
        elif query["uploadType"] == "multipart":
            parts = (b"\n" + body).split(f"\n--{headers.get_boundary()}".encode())[1:3]
            metadata, body = (part.partition(b"\n\n")[2] for part in parts)
            query |= json.loads(metadata)
        if error := self._check_request("POST", query["name"], query):
            return error
        self.put_object(query["name"], body)
        return Response(200, self._describe(query["name"]))

    def _run_batch(self, body):
        parts = []
        for url in re.findall(r"DELETE (\S+)", body.decode()):
            status, content, _ = self.create_response("DELETE", url, {}, b"")
            parts.append(f"--batch\n\nHTTP/1.1 {status}\n\n{json.dumps(content or None)}\n")
        headers = {"Content-Type": "multipart/mixed; boundary=batch"}
        return Response(200, "".join([*parts, "--batch--"]).encode(), headers)


class _RequestHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def respond(self):
        request_body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with self.server.mutex:
            status, body, headers = self.server.create_response(
                self.command, self.path, self.headers, request_body
            )
        if isinstance(body, dict):
            body, headers = json.dumps(body).encode(), {"Content-Type": "application/json"}
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_POST = do_PUT = do_DELETE = respond

    def log_message(self, *arguments):
        pass
