"""An error of the system is never taken for an absent or a damaged model."""

import errno
import io
import itertools
import os

import pytest

from pannier.errors import BusyError
from pannier.store.disk import DiskError
from pannier.store.store import Store
from tests.support import stores
from tests.support.ggufs import small

READS = {
    "get": lambda store: store.get("A").system,
    "get by digest": lambda store: store.get(store.models()[0].digest).system,
    "list": lambda store: [model.details()["family"] for model in store.models()],
    "header": lambda store: len(store.get("a").header.tensors),
    "has": lambda store: store.blobs.has(store.get("a").manifest.config),
}


@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize(
    ("number", "kind"), [(errno.EMFILE, BusyError), (errno.EIO, BusyError), (errno.EACCES, DiskError)]
)
def test_error_at_any_call_is_told_as_it_is_and_not_remembered(store, tmp_path, monkeypatch, read, number, kind):
    stores.pulled(store, "a/latest", stores.manifest(store, *small(tmp_path / "a.gguf", split=2), system="Be brief."))
    expected, failures = READS[read](store), 0

    for moment in itertools.count():
        fresh, calls = Store(store.root, store.cache_dir), itertools.count()

        def failing(real, calls=calls, moment=moment):
            def call(path, *arguments, **keywords):
                if next(calls) == moment:
                    raise OSError(number, os.strerror(number), str(path))
                return real(path, *arguments, **keywords)

            return call

        with monkeypatch.context() as patch:
            for module, name in ((os, "stat"), (os, "listdir"), (io, "open")):
                patch.setattr(module, name, failing(getattr(module, name)))
            try:
                outcome = READS[read](fresh)
            except kind as error:
                outcome = error
        if isinstance(outcome, kind):
            failures += 1
            assert os.strerror(number) in str(outcome) and str(tmp_path) not in str(outcome)
        else:
            assert outcome == expected
        if next(calls) <= moment:
            break
        assert READS[read](fresh) == expected

    assert failures > 5
