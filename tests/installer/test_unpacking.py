import io
import tarfile
import zipfile

import pytest

from pannier.installer.unpacking import ArchiveError, engine_files, unpack


def unpacked(folder, *members):
    """Each member is a name, or a name with a tar type and a link's target."""
    with tarfile.open(folder / "archive", "w:gz") as archive:
        for name, kind, link in ((each, tarfile.REGTYPE, "") if isinstance(each, str) else each for each in members):
            member = tarfile.TarInfo(name)
            member.type, member.linkname, member.size, member.mode = kind, link, 0 if link else 4, 0o4777
            archive.addfile(member, io.BytesIO(b"code"))
    unpack(folder / "archive", folder / "out", engine_files)
    return folder / "out"


def test_libraries_keep_their_versioned_names_and_programs_are_left_out(tmp_path):
    link = ("llama-b1/libllama.so", tarfile.SYMTYPE, "libllama.so.1.0.0")

    out = unpacked(tmp_path, link, "llama-b1/libllama.so.1.0.0", "llama-b1/llama-server", "./llama-b1/LICENSE")

    assert sorted(path.name for path in out.iterdir()) == ["LICENSE", "libllama.so", "libllama.so.1.0.0"]
    assert (out / "libllama.so").read_bytes() == b"code" and not (out / "libllama.so").stat().st_mode & 0o4022


@pytest.mark.parametrize(
    "members",
    [
        ["../libllama.so"],
        ["/libllama.so"],
        ["..\\llama.dll"],
        ["C:llama.dll"],
        [("libllama.so", tarfile.SYMTYPE, "../archive")],
        [("libllama.so", tarfile.LNKTYPE, "archive")],
        [("libllama.so", tarfile.SYMTYPE, "libggml.so"), "libllama.so"],
    ],
)
def test_member_that_could_write_elsewhere_is_refused(tmp_path, members):
    with pytest.raises(ArchiveError):
        unpacked(tmp_path, *members)

    assert {path.name for path in tmp_path.iterdir()} <= {"archive", "out"}


def test_zip_is_flat_and_as_guarded(tmp_path):
    with zipfile.ZipFile(tmp_path / "archive", "w") as archive:
        for name in ("llama.dll", "llama-cli.exe", "../ggml.dll"):
            archive.writestr(name, "code")

    with pytest.raises(ArchiveError, match="outside its folder"):
        unpack(tmp_path / "archive", tmp_path / "out", engine_files)

    assert [path.name for path in (tmp_path / "out").iterdir()] == ["llama.dll"]


def test_file_that_is_no_archive_is_an_error_with_words(tmp_path):
    (tmp_path / "archive").write_text("<html>")

    with pytest.raises(ArchiveError, match="damaged"):
        unpack(tmp_path / "archive", tmp_path / "out", engine_files)
