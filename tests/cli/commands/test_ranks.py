"""`autodiff train` under mpiexec."""

import csv
import json
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from folders import picture_folder
from published import model_folder
from support import MPIEXEC, normal, parse
from weights import stored

from onnx_autodiff.runtime.checkpoints.file import read_record

pytestmark = pytest.mark.skipif(not MPIEXEC, reason="needs mpiexec, as from the extra 'mpi'")

# Five steps an epoch. The last has one example, so that a rank goes without.
X = normal(29, 4)
LABELS = np.where(np.arange(29) % 5 < 2, -100, (X @ normal(4, 3, seed=5)).argmax(1))
NETWORK = "g (float[{0}, 4] x) => (float[{0}, 3] y) {{ p = MatMul(x, v)  h = Tanh(p)  y = MatMul(h, w) }}"
TRAIN = "train model.onnx --data data.npz --optimizer adamw,lr=0.05 --batch-size 7 --epochs 4 --threads 1"
# Runs the command with `fault` in the place of rank 1's third step.
FAULTY = """
import os, sys, time
from onnx_autodiff.cli.main import main
from onnx_autodiff.runtime.ranks import mpi
from onnx_autodiff.runtime.step import parallel
take, mpi.PATIENCE_SECONDS = parallel.DataParallelStepper.take, {patience}
def faulty(self, step):
    if step == 2:
        {fault}
    return take(self, step)
parallel.DataParallelStepper.take = faulty
sys.exit(main())
"""


def save_model(batch="N"):
    model = parse(NETWORK.format(batch))
    weights = {"v": normal(4, 4), "w": normal(4, 3)}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in weights.items())
    onnx.save(model, "model.onnx")


@pytest.fixture(autouse=True)
def _job(autodiff):
    save_model()
    np.savez("data.npz", x=X, labels=LABELS)


def command(ranks, flags, program=("-m", "onnx_autodiff")):
    return ["-n", str(ranks), sys.executable, *program, *f"{TRAIN} -o shared.onnx {flags}".split()]


def mpiexec(*words):
    return subprocess.run([MPIEXEC, *words], capture_output=True, text=True, timeout=120)


def assert_equals_one_process(autodiff, flags=""):
    alone = autodiff(*f"{TRAIN} -o alone.onnx --no-check --json {flags}".split())
    source, want, got = (stored(onnx.load(f"{name}.onnx")) for name in ("model", "alone", "shared"))
    for name in want:
        assert np.abs(want[name] - source[name]).max() > 0.01
        np.testing.assert_allclose(got[name], want[name], rtol=0, atol=1e-5)
    return alone.json


def losses(path):
    return [float(row["loss"]) for row in csv.DictReader(Path(path).read_text().splitlines())]


def test_two_ranks_equal_one_process_after_20_steps(autodiff):
    done = mpiexec(*command(2, "--validate data.npz --log shared.csv --json"))
    assert done.returncode == 0, done.stderr
    shared = json.loads(done.stdout)
    alone = assert_equals_one_process(autodiff, "--validate data.npz --log alone.csv")
    assert (shared["steps"], shared["check"]["status"], done.stderr.count("Wrote")) == (20, "passed", 1)
    assert shared["validation"] == [pytest.approx(score, abs=1e-5) for score in alone["validation"]]
    assert losses("shared.csv") == pytest.approx(losses("alone.csv"), abs=1e-5)


def test_ranks_shard_and_augment_pictures_as_one_process_does(autodiff):
    model, photos = model_folder("vision"), picture_folder(Path("photos"))
    job = f"train {model} --data {photos} --augment flip,crop --validate 0.25 --keep best --metric f1"
    words = f"{job} --epochs 3 --batch-size 4 --threads 1 --no-check --json".split()
    done = mpiexec("-n", "2", sys.executable, "-m", "onnx_autodiff", *words, "-o", "shared/")
    assert done.returncode == 0, done.stderr
    alone = autodiff(*words, "-o", "alone/").json["validation"]
    assert json.loads(done.stdout)["validation"] == [pytest.approx(score, abs=1e-4) for score in alone]


def test_a_run_of_several_losses_resumes_with_other_numbers_of_ranks(autodiff):
    np.savez("data.npz", x=X, y_target=LABELS, h_target=normal(29, 4, seed=2))
    flags = "--loss cross-entropy --loss mse,of=h --loss l1,of=h,reduction=sum,scale=0.1 --clip-norm 1"
    flags += " --validate data.npz --accumulate 2"
    resuming = f"{flags} --checkpoint run --resume --no-check"
    assert autodiff(*f"{TRAIN} -o shared.onnx {resuming} --epochs 1".split()).status == 0
    done = mpiexec(*command(3, f"{resuming} --epochs 3"))
    assert "after step 5 of 15" in done.stderr
    last = autodiff(*f"{TRAIN} -o shared.onnx {resuming} --json".split())
    assert "after step 15 of 20" in last.err
    alone = assert_equals_one_process(autodiff, flags)
    assert last.json["validation"] == [pytest.approx(score, abs=1e-5) for score in alone["validation"]]


def test_a_fixed_batch_size_is_the_size_of_a_shard(autodiff):
    np.savez("data.npz", x=X[:24], labels=LABELS[:24])
    save_model(batch=2)
    done = mpiexec(*command(2, "--batch-size 6 --no-check"))
    assert done.returncode == 0, done.stderr
    save_model()
    assert_equals_one_process(autodiff, "--batch-size 6")


def test_ranks_with_other_data_are_refused():
    np.savez("other.npz", x=np.vstack([X[:-1], X[:1]]), labels=LABELS)
    done = mpiexec(*command(1, "--json"), ":", *command(1, "--json --data other.npz"))
    assert (done.returncode, done.stderr.count("Error")) == (1, 1)
    assert json.loads(done.stdout)["error"].startswith("On rank 1: This rank differs from rank 0 in 'data'")


def test_an_error_that_all_ranks_have_is_reported_once():
    done = mpiexec(*command(2, "--epochs 0"))
    assert (done.returncode, done.stderr.count("Error"), done.stderr.count("rank")) == (2, 1, 0)


@pytest.mark.parametrize(
    ("fault", "patience", "message"),
    [
        ("self.ranks.rank and 1 / 0", 60, "On rank 1: Unexpected ZeroDivisionError"),
        ("1 / 0 if self.ranks.rank else time.sleep(600)", 0.5, "On rank 1: Unexpected ZeroDivisionError"),
        ("self.ranks.rank and os._exit(9)", 60, ""),
    ],
    ids=["error", "error while another is stuck", "death"],
)
def test_a_fault_on_one_rank_ends_the_job(fault, patience, message):
    done = mpiexec(*command(2, "--no-check", ("-c", FAULTY.format(fault=fault, patience=patience))))
    assert done.returncode != 0
    assert message in done.stderr
    assert not Path("shared.onnx").exists()


def test_a_signal_to_one_rank_stops_all_at_a_checkpoint():
    fault = f"self.ranks.rank and os.kill(os.getpid(), {signal.SIGTERM:d})"
    done = mpiexec(
        *command(2, "--no-check --checkpoint run", ("-c", FAULTY.format(fault=fault, patience=60)))
    )
    assert (done.returncode, read_record("run")["step"]) == (143, 3)
    assert "Interrupted after step 3 of 20" in done.stderr


@pytest.mark.parametrize(
    ("prelude", "message"),
    [("sys.modules['mpi4py'] = None", "pip install '.[mpi]'"), ("", "MPI sees 1")],
    ids=["no mpi4py", "a foreign launcher"],
)
def test_processes_that_cannot_find_each_other_do_not_train_alone(prelude, message, monkeypatch):
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "2")
    program = f"import sys\n{prelude}\nfrom onnx_autodiff.cli.main import main\nsys.exit(main())"
    done = subprocess.run(command(1, "", ("-c", program))[2:], capture_output=True, text=True, timeout=120)
    assert done.returncode == 1
    assert message in done.stderr
