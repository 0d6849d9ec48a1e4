"""Unpacks copies of the data that released versions stored. It imports nothing from the server.

    Fixture(1, "sqlite").unpack_sqlite(data_dir)
    with Fixture(1, "mongodb").unpack_mongodb(mongodb_uri, bucket_dir) as database: ...

`record.py` writes each folder `<format>/<store>/` once, and nobody changes it afterwards:

    files.tar.gz      `snapshots/`; for SQLite also `delphi.db` and its write-ahead log, as a crash left them
    mongodb.json.gz   each collection's indexes and documents, as canonical Extended JSON
    answers.json.gz   what the API answered just before the server was killed
    facts.json        the version, the API keys, and the ids and requests that a test needs
"""

import gzip
import hashlib
import io
import json
import tarfile
import uuid
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import pymongo
from bson import json_util

HERE = Path(__file__).parent
FORMATS = sorted(int(folder.name) for folder in HERE.iterdir() if folder.name.isdigit())
STORES = ("sqlite", "mongodb")
# The stored sessions name this agent, so a server that runs them needs it: `start_delphi(..., SETTINGS)`.
SETTINGS = {"agents": {"careful": {"tools": {"*": "allow", "bash": "ask"}}}}


@dataclass(frozen=True)
class Fixture:
    """The data that one store held in one format, and what the API answered about it."""

    format: int
    store: str

    def __str__(self):
        return f"{self.format}-{self.store}"

    @property
    def folder(self):
        return HERE / str(self.format) / self.store

    @cached_property
    def facts(self):
        return json.loads((self.folder / "facts.json").read_bytes())

    @cached_property
    def answers(self):
        """Each has the `tenant`, `user` and `url` of a GET, and the `status` and `body` of its answer."""
        return json.loads(gzip.decompress((self.folder / "answers.json.gz").read_bytes()))

    def answer(self, url, tenant="acme", user="user-1"):
        """The recorded body of one GET."""
        [body] = [
            a["body"] for a in self.answers if (a["tenant"], a["user"], a["url"]) == (tenant, user, url)
        ]
        return body

    def unpack_sqlite(self, data_dir):
        """Fills a folder for PI_DATA_DIR, and returns the path of the database in it."""
        assert self.store == "sqlite"
        with tarfile.open(self.folder / "files.tar.gz") as tar:
            tar.extractall(data_dir, filter="data")
        return Path(data_dir) / "delphi.db"

    @contextmanager
    def unpack_mongodb(self, mongodb_uri, bucket_dir):
        """Fills a folder for a file:// bucket, and yields a new pymongo database that is dropped on exit."""
        assert self.store == "mongodb"
        with tarfile.open(self.folder / "files.tar.gz") as tar:
            for member in tar:
                member.name = member.name.removeprefix("snapshots").lstrip("/") or "."
                member.linkname = member.linkname.removeprefix("snapshots/")
            tar.extractall(bucket_dir, filter="data")
        dump = json_util.loads(gzip.decompress((self.folder / "mongodb.json.gz").read_bytes()))
        with new_database(mongodb_uri) as database:
            for name, collection in dump.items():
                database.command("createIndexes", name, indexes=collection["indexes"])
                if collection["documents"]:
                    database[name].insert_many(collection["documents"])
            yield database


FIXTURES = [Fixture(format, store) for format in FORMATS for store in STORES]


@contextmanager
def new_database(mongodb_uri):
    with pymongo.MongoClient(mongodb_uri) as client:
        database = client[f"formats_{uuid.uuid4().hex[:12]}"]
        try:
            yield database
        finally:
            client.drop_database(database)


def body_of(response):
    """The body as it is recorded: the hash of a file, the members of an archive, or the code of an error."""
    path = response.url.path
    if not response.is_success:
        return {"error": response.json()["error"]}
    if "/files/" in path:
        return _sha256(response.content)
    if not path.endswith("/workspace.tar.gz"):
        return response.json()
    with tarfile.open(fileobj=io.BytesIO(response.content)) as tar:
        return [
            {
                "path": member.name,
                "type": member.type.decode(),
                "mode": f"{member.mode:o}",
                "modifiedAt": int(member.mtime),
                "target": member.linkname,
                "sha256": _sha256(tar.extractfile(member).read()) if member.isfile() else None,
            }
            for member in sorted(tar, key=lambda member: member.name)
        ]


def _sha256(content):
    return hashlib.sha256(content).hexdigest()
