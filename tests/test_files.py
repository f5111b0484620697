import errno
import os
import stat

import pytest

from g2n2_ext.files import claim_output, write_atomically


@pytest.fixture
def saved(tmp_path):
    (tmp_path / "out").write_bytes(b"old")
    return tmp_path / "out"


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
def test_a_failed_write_keeps_the_old_file(saved, monkeypatch, failure):
    def fail(descriptor):
        raise failure

    before = saved.read_bytes()
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(type(failure)):
        write_atomically(saved, b"new")
    assert saved.read_bytes() == before
    assert list(saved.parent.iterdir()) == [saved]


def test_a_link_and_the_permissions_stay(saved):
    saved.chmod(0o600)
    link = saved.with_name("link")
    link.symlink_to(saved.name)
    write_atomically(link, b"new")
    assert link.is_symlink() and saved.read_bytes() == b"new" and stat.S_IMODE(saved.stat().st_mode) == 0o600


def test_a_pipe_is_written_through_without_overwrite(tmp_path):
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader, claim_output(pipe, overwrite=False):
        write_atomically(pipe, b"new")
        assert reader.read() == b"new" and pipe.is_fifo()


def test_a_redirected_descriptor_is_appended_to(saved):
    with saved.open("ab") as file:
        write_atomically(saved.parent / f"/dev/fd/{file.fileno()}", b" and new")
    assert saved.read_bytes() == b"old and new"


def test_an_output_has_one_writer(saved):
    with pytest.raises(ValueError, match="exists: add --overwrite"), claim_output(saved, overwrite=False):
        pass
    with claim_output(saved, True), pytest.raises(ValueError, match="another command"), claim_output(saved, True):
        pass
    with claim_output(saved, overwrite=True):
        write_atomically(saved, b"new")
    assert list(saved.parent.iterdir()) == [saved]
