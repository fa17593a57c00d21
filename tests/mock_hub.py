"""A loopback server that answers like Hugging Face's hub, and SUN397's repository with small images."""

import hashlib
import io
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from vpet_fast.data import BENCHMARK

SUN397_ROWS = {"train": 76_127, "validation": 10_875, "test": 21_750}


def write_parquet(path, images, labels, names, group=100):
    """A shard as the `datasets` library writes it. Without `names`, the labels are plain values."""
    features = {"image": {"_type": "Image"}, "label": {"names": names, "_type": "ClassLabel"}}
    columns = {"image": [{"bytes": image, "path": None} for image in images], "label": labels}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})} if names else None
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns, metadata=metadata), path, row_group_size=group)


def scene(label, random, size):
    """A noisy image of its class's pattern. As in SUN397, a few are GIF, PNG or BMP and not JPEG."""
    pattern = np.random.default_rng(label).uniform(30, 225, (4, 4, 3))
    pixels = pattern.repeat(size // 4, 0).repeat(size // 4, 1) + random.normal(0, 20, (size, size, 3))
    kind = ("GIF", "PNG", "BMP", "JPEG")[min(random.integers(200), 3)]
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(buffer := io.BytesIO(), kind)
    return buffer.getvalue()


def write_sun397(root, rows=SUN397_ROWS, classes=397, shard_rows=1500, size=32):
    """SUN397's repository: a card, and data/SPLIT-NNNNN-of-NNNNN.parquet with `rows` images a split."""
    random, names = np.random.default_rng(0), [f"/s/scene_{label}" for label in range(classes)]
    for split, count in rows.items():
        shards = np.array_split(random.permutation(np.arange(count) % classes), -(-count // shard_rows))
        for number, labels in enumerate(shards):
            path = root / f"data/{split}-{number:05}-of-{len(shards):05}.parquet"
            write_parquet(path, [scene(label, random, size) for label in labels], labels, names)
    splits = "".join(f"  - name: {split}\n    num_examples: {count}\n" for split, count in rows.items())
    (root / "README.md").write_text(f"---\ndataset_info:\n  splits:\n{splits}---\n")
    return root


class MockHub(ThreadingHTTPServer):
    """Serves folders as data set repositories while it is open as a context manager.

    Attributes:
        repos: The folder of each OWNER/NAME.
        revisions: The only commit of each repository. A built-in data set's is the pinned one.
        gated: The repositories that list their files but do not give them.
        failing: The paths of the files that cannot be downloaded.
        downloads: The paths of the files that were sent.
    """

    def __init__(self, repos, port=0):
        super().__init__(("127.0.0.1", port), _Handler)
        pinned = {spec.repo: spec.revision for spec in BENCHMARK.values()}
        self.repos, self.revisions = repos, {repo: pinned.get(repo) or "a" * 40 for repo in repos}
        self.gated, self.failing, self.downloads = set(), set(), []
        self.url = f"http://127.0.0.1:{self.server_port}"

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    """Answers the requests of a download: a repository's commit, its list of files, and a file."""

    ROUTE = re.compile(r"(?:/api)?/datasets/([^/]+/[^/]+)(?:/(revision|tree|resolve)/([^/]+)/?(.*))?")

    def do_GET(self):
        hub, route = self.server, self.ROUTE.fullmatch(unquote(urlsplit(self.path).path))
        if not route or route[1] not in hub.repos:
            return self.reply(404, **{"X-Error-Code": "RepoNotFound"})
        repo, action, revision, name = route.groups()
        root, commit = hub.repos[repo], hub.revisions[repo]
        if revision not in (None, "main", commit):
            return self.reply(404, **{"X-Error-Code": "RevisionNotFound"})
        sizes = {f.relative_to(root).as_posix(): f.stat().st_size for f in root.rglob("*") if f.is_file()}
        if action == "tree":
            tree = [{"type": "file", "path": f, "size": size, "oid": "0" * 40} for f, size in sizes.items()]
            return self.reply(200, json.dumps(tree).encode())
        if action != "resolve":
            siblings = [{"rfilename": file, "size": size} for file, size in sizes.items()]
            return self.reply(200, json.dumps({"id": repo, "sha": commit, "siblings": siblings}).encode())
        if repo in hub.gated:
            return self.reply(401, **{"X-Error-Code": "GatedRepo"})
        if name in hub.failing or name not in sizes:
            return self.reply(410)
        body = (root / name).read_bytes()
        hub.downloads += [name] * (self.command == "GET")
        return self.reply(200, body, ETag=hashlib.sha256(body).hexdigest(), **{"X-Repo-Commit": commit})

    do_HEAD = do_GET

    def reply(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass
