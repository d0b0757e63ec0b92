import struct

import gguf
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pannier.store.ggml import FILE_TYPES, TENSOR_TYPES
from pannier.store.header import HeaderError, LazyArray, parse_header, read_header
from tests.support import ggufs, tiny


def parse(data, size=None):
    return parse_header(lambda offset, length: data[offset : offset + length], size or len(data))


def string(data):
    return struct.pack("<Q", len(data)) + data


def header_with(*entries, tensors=()):
    return b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(entries)) + b"".join([*entries, *tensors])


def strings(items):
    return string(b"k") + struct.pack("<IIQ", 9, 8, len(items)) + b"".join(map(string, items))


def tensor(name=b"t", shape=(32,), kind=0, offset=0):
    return string(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, offset)


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    return ggufs.small(tmp_path_factory.mktemp("header") / "a.gguf").read_bytes()


def test_header_agrees_with_the_reference_reader(tmp_path):
    path = tiny.write("qwen35", tmp_path, vocabulary=1500, tensor_type="Q8_0")
    header, reference = read_header(path), gguf.GGUFReader(path)

    expected = {key: field.contents() for key, field in reference.fields.items() if not key.startswith("GGUF.")}
    assert isinstance(header.metadata["tokenizer.ggml.tokens"], LazyArray)
    assert {k: v.load() if isinstance(v, LazyArray) else v for k, v in header.metadata.items()} == expected
    assert [(t.name, t.type, list(t.shape), header.data_offset + t.offset, t.size) for t in header.tensors] == [
        (t.name, t.tensor_type, t.shape.tolist(), t.data_offset, t.n_bytes) for t in reference.tensors
    ]


def test_type_tables_agree_with_the_gguf_package():
    for kind, sizes in gguf.GGML_QUANT_SIZES.items():
        if kind.name != "Q8_1":  # the package still has its size from before ggml halved the two scales
            assert TENSOR_TYPES[kind] == (kind.name, *sizes)
    for kind in set(gguf.LlamaFileType) - {gguf.LlamaFileType.GUESSED}:
        assert FILE_TYPES[kind] in kind.name


def test_vocabulary_is_skipped_exactly_whatever_its_strings_hold():
    items = [bytes(n % 9) if n % 5 else b"\n" * (n % 131) for n in range(150_000)]  # some look like lengths

    header = parse(header_with(strings(items), string(b"after") + struct.pack("<II", 4, 7)))

    assert header.metadata["after"] == 7
    assert header.array("k") == [item.decode() for item in items]


def test_header_is_read_in_a_few_ranges_and_without_the_weights():
    data, reads = header_with(strings([b"token"] * 500_000), tensors=[tensor(shape=(1 << 30,))]), []

    def read(offset, length):
        reads.append(length)
        return data[offset : offset + length].ljust(length, b"\0")

    parse_header(read, 5 << 30)

    assert len(reads) <= 5
    assert sum(reads) < len(data) + (3 << 20)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"PK\3\4" + bytes(40), "not a GGUF"),
        (b"GGUF" + struct.pack(">IQQ", 3, 0, 0), "little-endian"),
        (b"GGUF" + struct.pack("<IQQ", 3, 1 << 60, 0), "limit"),
        (header_with(struct.pack("<Q", 1 << 62)), "needs"),
        (header_with(string(b"k") + struct.pack("<IIQ", 9, 8, 1 << 60)), "limit"),
        (header_with(string(b"k") + struct.pack("<IIQ", 9, 8, 1 << 20)), "needs"),
        (header_with(string(b"k") + struct.pack("<IIQ", 9, 9, 1)), "array of arrays"),
        (header_with(string(b"k") + struct.pack("<I", 13)), "unknown type"),
        (header_with(strings([]), strings([])), "twice"),
        (header_with(string(b"general.alignment") + struct.pack("<II", 4, 0)), "alignment"),
        (header_with(tensors=[tensor(shape=(1,) * 5)]), "dimensions"),
        (header_with(tensors=[tensor(kind=99)]), "type 99"),
        (header_with(tensors=[tensor(shape=(33,), kind=8)]), "impossible"),
        (header_with(tensors=[tensor(shape=(1 << 40, 1 << 40))]), "needs"),
        (header_with(tensors=[tensor(offset=4)]), "misaligned"),
        (header_with(tensors=[tensor(), tensor(b"u", offset=32)]), "overlaps"),
        (header_with(tensors=[tensor(), tensor(offset=128)]), "one name"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unsound_header_is_refused_with_its_cause(data, cause):
    with pytest.raises(HeaderError, match=cause):
        parse(data + bytes(1024))


def test_huge_header_is_refused_before_it_is_read():
    with pytest.raises(HeaderError, match="limit"):
        parse(header_with(struct.pack("<Q", 1 << 30)), size=1 << 40)


def test_file_cut_anywhere_is_refused(sample):
    header = parse(sample)
    end = header.data_offset + header.tensors[-1].offset + header.tensors[-1].size
    for size in [*range(header.data_offset + 1), end - 1]:
        with pytest.raises(HeaderError):
            parse(sample[:size])


EXTREMES = [struct.pack("<Q", n) for n in (0, 9, 1025, 1 << 31, 1 << 32, (1 << 63) - 1, (1 << 64) - 1)]


@settings(max_examples=600, deadline=None)
@given(st.lists(st.tuples(st.integers(4, 560), st.binary(max_size=2) | st.sampled_from(EXTREMES)), max_size=3))
def test_fuzzed_header_is_refused_or_stays_inside_the_file(sample, edits):
    data = bytearray(sample)
    for offset, patch in edits:
        data[offset : offset + len(patch)] = patch
    try:
        header = parse(bytes(data))
    except HeaderError:
        return
    assert all(header.data_offset + tensor.offset + tensor.size <= len(data) for tensor in header.tensors)
    assert all(len(value.load()) == len(value) for value in header.metadata.values() if isinstance(value, LazyArray))
