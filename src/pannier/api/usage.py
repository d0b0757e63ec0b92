"""Tokens by day, key and model, in SQLite. It holds counts and names, and no prompt."""

import asyncio
import logging
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from datetime import UTC, date, datetime
from pathlib import Path
from typing import Any

from pannier.api.exchange import Exchange
from pannier.errors import PannierError
from pannier.private_files import make_private_folder

VERSION = 1
_WRITE_EVERY_S = 1.0
_COUNTS = ("requests", "unfinished", "prompt_tokens", "cached_tokens", "output_tokens")
_CREATE = f"""CREATE TABLE usage (
    day TEXT NOT NULL, key TEXT NOT NULL, model TEXT NOT NULL,
    {", ".join(f"{name} INTEGER NOT NULL" for name in _COUNTS)},
    PRIMARY KEY (day, key, model)
) WITHOUT ROWID"""
_ADD = f"""INSERT INTO usage VALUES (?, ?, ?{", ?" * len(_COUNTS)}) ON CONFLICT (day, key, model)
    DO UPDATE SET {", ".join(f"{name} = {name} + excluded.{name}" for name in _COUNTS)}"""
_SELECT = "SELECT * FROM usage WHERE day >= ?1 AND (?2 IS NULL OR key = ?2) ORDER BY day, key, model"

type _Rows = dict[tuple[str, str, str], tuple[int, ...]]

log = logging.getLogger("pannier.api")


class UsageLog:
    """No request waits for the disk. While the file cannot be written, counts are kept in memory."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / "usage.sqlite3"
        self._unwritten: _Rows = {}
        self._writing = asyncio.Lock()
        self._closing = asyncio.Event()

    def add(self, exchange: Exchange) -> None:
        place = datetime.now(UTC).date().isoformat(), exchange.key_name, exchange.model
        tokens = exchange.prompt_tokens or 0, exchange.cached_tokens, exchange.output_tokens
        self._merge({place: (1, int(exchange.left or exchange.failure is not None), *tokens)})

    async def rows(self, since: date, key_name: str | None) -> list[dict[str, Any]]:
        await self._flush()
        return await asyncio.to_thread(self._select, since, key_name)

    async def keep_writing(self) -> None:
        """Until `close`. An error is logged once, however long it lasts."""
        complaint = ""
        while not self._closing.is_set():
            with suppress(TimeoutError):
                await asyncio.wait_for(self._closing.wait(), _WRITE_EVERY_S)
            try:
                await self._flush()
                complaint = ""
            except PannierError as error:
                if complaint != (complaint := str(error)):
                    log.error("Usage is kept in memory for now: %s.", error)
        for place, counts in self._unwritten.items():
            fields = zip(("day", "key", "model", *_COUNTS), (*place, *counts), strict=True)
            log.error("Usage that could not be stored: %s", " ".join(f"{name}={value}" for name, value in fields))

    def close(self) -> None:
        self._closing.set()

    def _merge(self, rows: _Rows) -> None:
        for place, counts in rows.items():
            earlier = self._unwritten.get(place, (0,) * len(counts))
            self._unwritten[place] = tuple(map(sum, zip(earlier, counts, strict=True)))

    async def _flush(self) -> None:
        async with self._writing:
            if self._unwritten:
                await asyncio.shield(self._write())  # a client that leaves must not take the rows with it

    async def _write(self) -> None:
        rows, self._unwritten = self._unwritten, {}
        try:
            await asyncio.to_thread(self._insert, rows)
        except PannierError:
            self._merge(rows)
            raise

    def _insert(self, rows: _Rows) -> None:
        with self._transaction() as database:
            database.executemany(_ADD, [(*place, *counts) for place, counts in rows.items()])

    def _select(self, since: date, key_name: str | None) -> list[dict[str, Any]]:
        with self._transaction() as database:
            database.row_factory = sqlite3.Row
            return list(map(dict, database.execute(_SELECT, (since.isoformat(), key_name))))

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            make_private_folder(self.path.parent)
            if not self.path.exists():
                self.path.touch(0o600)
            with closing(sqlite3.connect(self.path, isolation_level=None)) as database, database:
                database.execute("BEGIN IMMEDIATE")
                self._check_version(database)
                yield database
        except (OSError, sqlite3.Error) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            raise PannierError(
                f"cannot use {self.path} ({cause}); let the server write to it, or move it away if it is damaged"
            ) from None

    def _check_version(self, database: sqlite3.Connection) -> None:
        (version,) = database.execute("PRAGMA user_version").fetchone()
        if not version:
            database.execute(_CREATE)
            database.execute(f"PRAGMA user_version = {VERSION}")
        elif version != VERSION:
            raise PannierError(
                f"{self.path} has version {version}, and this Pannier reads {VERSION}; upgrade, or move the file away"
            )
