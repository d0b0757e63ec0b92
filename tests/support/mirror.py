"""A mirror of llama.cpp's releases on loopback: a plain file server, with archives in upstream's layout."""

import functools
import hashlib
import json
import tarfile
import threading
import zipfile
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from pannier.installer import survey

NOWHERE = "http://127.0.0.1:1"  # for runs that must not ask GitHub


class _Handler(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        self.server.asked.append(self.path)
        self.server.before_answer(self.path)
        super().do_GET()


class Mirror(ThreadingHTTPServer):
    """Use in a `with`. It serves `.folder` at `.url`, and keeps the paths of its requests in `.asked`."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        super().__init__(("127.0.0.1", 0), functools.partial(_Handler, directory=folder))
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.asked = []
        self.before_answer = lambda path: None

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        pass  # clients are killed on purpose

    def publish(self, tag, files, as_version=None):
        """Add a release with these files, given as {name: bytes}."""
        folder = self.folder / (as_version or tag)
        folder.mkdir(exist_ok=True)
        assets = []
        for name, content in files.items():
            (folder / name).write_bytes(content)
            assets.append(
                {"name": name, "size": len(content), "digest": f"sha256:{hashlib.sha256(content).hexdigest()}"}
            )
        (folder / "release.json").write_text(json.dumps({"tag_name": tag, "assets": assets}))


def archive_name(tag):
    """That of the archive without a GPU toolkit, for this machine."""
    host = survey.host()
    kind, suffix = ("win-cpu", "zip") if host.system == "win" else (host.system, "tar.gz")
    return f"llama-{tag}-bin-{kind}-{host.architecture}.{suffix}"


def pack(libraries, archive):
    """Write the files of a folder to an archive as upstream does: flat in a zip, and under one folder in a tar."""
    files = [path for path in sorted(libraries.iterdir()) if not path.is_dir()]
    if archive.suffix == ".zip":
        with zipfile.ZipFile(archive, "w") as packed:
            for path in files:
                packed.write(path, path.name)
    else:
        with tarfile.open(archive, "w:gz", compresslevel=1) as packed:
            for path in files:
                packed.add(path, f"{archive.name.partition('-bin-')[0]}/{path.name}")
    return archive.read_bytes()
