import errno
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.files.atomic import staged

OUT, DATA, DEPFILE = TARGETS = Path("out.onnx"), Path("out.onnx.data"), Path("deps/out.d")


@pytest.fixture(autouse=True)
def earlier_outputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    DEPFILE.parent.mkdir()
    for target in TARGETS:
        target.write_text("old")


def state():
    """Everything in the folder, hidden leftovers included."""
    return {path: path.is_file() and path.read_text() for path in Path().rglob("*") if path != DEPFILE.parent}


def write(text, then=lambda: None, files=TARGETS):
    with staged(TARGETS, inputs=[]) as draft:
        for target in files:
            draft[target].write_text(text)
        then()


def test_files_appear_only_at_the_end():
    with staged(TARGETS, inputs=[]) as draft:
        for target in TARGETS:
            draft[target].write_text("new")
            assert (draft[target].name, target.read_text()) == (target.name, "old")
        assert draft[OUT].parent == draft[DATA].parent
    assert state() == dict.fromkeys(TARGETS, "new")


def test_stale_data_is_removed():
    write("new", files=[OUT, DEPFILE])
    assert state() == {OUT: "new", DEPFILE: "new"}


def fill_the_disk():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize(
    ("mishap", "error"),
    [
        (fill_the_disk, AutodiffError),
        (lambda: 1 / 0, ZeroDivisionError),
        (lambda: signal.raise_signal(signal.SIGINT), KeyboardInterrupt),
        (lambda: signal.raise_signal(signal.SIGTERM), SystemExit),
    ],
)
def test_a_mishap_leaves_the_earlier_files(mishap, error):
    with pytest.raises(error):
        write("new", then=mishap)
    assert state() == dict.fromkeys(TARGETS, "old")
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def before_rename(monkeypatch, step, action):
    """Run `action` before one rename, and check before each that OUT never has a mismatched set."""
    replace, steps = os.replace, iter(range(100))

    def spy(source, target):
        assert not OUT.exists() or {path.read_text() for path in TARGETS} == {OUT.read_text()}
        if next(steps) == step:
            action()
        replace(source, target)

    monkeypatch.setattr(os, "replace", spy)


@pytest.mark.parametrize("step", range(2 * len(TARGETS)))
def test_a_failed_rename_is_rolled_back(monkeypatch, step):
    before_rename(monkeypatch, step, fill_the_disk)
    with pytest.raises(AutodiffError, match="No space left"):
        write("new")
    assert state() == dict.fromkeys(TARGETS, "old")


def test_ctrl_c_waits_until_the_set_is_whole(monkeypatch):
    before_rename(monkeypatch, 4, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        write("new")
    assert state() == dict.fromkeys(TARGETS, "new")


def test_racing_writers_leave_one_whole_set():
    start = threading.Barrier(4)
    with ThreadPoolExecutor(4) as pool:
        for _ in range(20):
            list(pool.map(lambda text: write(text, then=start.wait), "abcd"))
            assert state() == dict.fromkeys(TARGETS, OUT.read_text())


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_an_input_is_never_a_target(link):
    link(DATA, "alias")
    for target, source in (DATA, Path("alias")), (Path("alias"), DATA), (Path("deps/..") / DATA, DATA):
        with (
            pytest.raises(AutodiffError, match="overwrite the input"),
            staged([OUT, target], inputs=[source]),
        ):
            pass


@pytest.mark.parametrize(
    ("target", "cause"),
    [
        ("absent/out.onnx", "'absent' does not exist"),
        ("deps", "is a folder"),
        ("deps/../out.onnx", "Two outputs"),
        ("x" * 300, "too long"),
    ],
)
def test_a_target_that_cannot_be_written_is_refused_at_once(target, cause):
    with pytest.raises(AutodiffError, match=cause), staged([OUT, Path(target)], inputs=[]):
        pytest.fail("the block ran")
    assert state() == dict.fromkeys(TARGETS, "old")
