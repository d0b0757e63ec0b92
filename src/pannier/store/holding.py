"""Keeps a model's files readable while it runs, whatever Pannier or Ollama does to the store meanwhile.

A runner opens its files again whenever it grows or restarts. It gets hard links, which outlive the names in the store.
"""

import logging
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path

from pannier.planner.plan import Files
from pannier.store import disk, drafts, layouts, staging
from pannier.store.blobs import Blobs
from pannier.store.model import StoredModel

log = logging.getLogger(__name__)


class Held:
    """The paths in `files` can be read until `release` is called."""

    def __init__(self, files: Files, cleanup: ExitStack) -> None:
        self.files = files
        self._cleanup = cleanup

    def release(self) -> None:
        """Call it once the runner has ended, from any thread. It blocks while a deleted model's space is freed."""
        self._cleanup.close()


def hold(model: StoredModel, others: Callable[[], Iterable[StoredModel]], blobs: Blobs, cache_dir: Path) -> Held:
    """The files of its draft, which may be one of the `others`, are held with it."""
    model.read_ahead()
    with ExitStack() as cleanup:
        links, copies = _Links(blobs.staging, cleanup), _Links(layouts.held_folder(cache_dir), cleanup)

        def runnable(each: StoredModel) -> Files:
            cleanup.callback(_forget_if_removed, each.weights, cache_dir)
            with each.reading("its weights"):
                linked = each.moved(links.add)
            return layouts.runnable(each, cache_dir, copies.add, linked)

        files = drafts.attached(model, others, runnable)
        return Held(files, cleanup.pop_all())


class _Links:
    """Hard links in a folder that is made for the first of them."""

    def __init__(self, parent: Path, cleanup: ExitStack) -> None:
        self._parent, self._cleanup = parent, cleanup
        self._folder: Path | None = None

    def add(self, path: Path, name: str | None = None) -> Path:
        """Return a link to the file, or `path` itself where none can be made."""
        target = path.resolve(strict=True)  # people put symbolic links in place of blobs
        try:
            self._folder = self._folder or self._cleanup.enter_context(staging.scratch(self._parent, staging.HELD))
            link = self._folder / (name or path.name)
            if not link.exists():
                link.hardlink_to(target)
        except OSError as error:
            if disk.is_passing(error):
                raise
            target.stat()  # if it has just gone, that is the error
            log.debug("No link to %s can be made (%s), so it is used in place.", path.name, error.strerror)
            return path
        return link


def _forget_if_removed(blob: Path, cache_dir: Path) -> None:
    """A copy that was finished after its model's removal, or whose model Ollama removed, is of no more use."""
    try:
        blob.stat()
    except OSError as error:
        if disk.is_absent(error):
            layouts.forget(blob.name, cache_dir)
