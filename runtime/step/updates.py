"""What `train` does about updates outside its steps: the last window, skipped ones, and older state."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.files.save import to_proto
from onnx_autodiff.compiler.manifest import Manifest
from onnx_autodiff.compiler.shapes.facts import Array
from onnx_autodiff.passes.base.compiled import Compiled
from onnx_autodiff.runtime.data.readers import Arrays
from onnx_autodiff.runtime.engine.ort import Session

State = Mapping[str, Array]
# The state that checkpoints of release 0.1.0 lack. Zero is right for each, in mid-window too.
_LATER_ROLES = ("skipped", "accumulated_", "idle", "missed")
_OVERFLOW_ADVICE = (
    "Look for examples that give a NaN gradient, scale the data, or convert the model to float32."
)


class LastWindow:
    """Applies the runs that `--accumulate` has gathered since the last update."""

    def __init__(self, compiled: Compiled) -> None:
        self._manifest, self._closing = compiled.manifest, compiled.closing

    def applied(self, state: Arrays, learning_rate: float) -> Arrays:
        """`state` with the weights and the counts of updates after that. It is for TUNED, not to train on."""
        manifest, closing = self._manifest, self._closing
        if closing is None or not _counter(manifest, state, "accumulated"):
            return state
        session = Session(to_proto(closing.model).SerializeToString(), threads=1, optimize=False, arena=False)
        results = session.run(state | {manifest.learning_rate: np.array(learning_rate, np.float32)})
        return state | dict(zip(closing.updated, results.values(), strict=True))


def count_updates(manifest: Manifest, state: State) -> tuple[int, int]:
    """How many were applied, and how many were skipped because float16 overflowed."""
    return _counter(manifest, state, "step"), _counter(manifest, state, "skipped")


def review_updates(manifest: Manifest, state: State) -> list[str]:
    """Warnings about the updates of a finished run. It is an error if all were skipped."""
    applied, skipped = count_updates(manifest, state)
    cause = "the float16 gradients overflowed or were NaN"
    if skipped and not applied:
        scale = float(state[manifest.update["scalars"]["loss_scale"]])
        raise AutodiffError(
            f"Nothing was trained: every update ({skipped:,}) was skipped, because {cause}. The loss scale "
            f"fell to {scale:g}; a short run may need a lower loss_scale in --optimizer. {_OVERFLOW_ADVICE}"
        )
    if not skipped:
        return []
    return [
        f"{skipped:,} of {applied + skipped:,} updates were skipped, because {cause}. A few are usual while "
        f"the loss scale settles. If there are many: {_OVERFLOW_ADVICE[0].lower()}{_OVERFLOW_ADVICE[1:]}"
    ]


def migrate_state(manifest: Manifest, saved: State, fresh: State) -> Arrays:
    """`saved`, with the state that release 0.1.0 did not have. `fresh` is the state of a new run."""
    groups = [manifest.update["scalars"], *manifest.update["slots"].values()]
    later = [name for group in groups for role, name in group.items() if role.startswith(_LATER_ROLES)]
    return dict(saved) | {name: np.zeros_like(fresh[name]) for name in later if name not in saved}


def _counter(manifest: Manifest, state: State, role: str) -> int:
    name = manifest.update["scalars"].get(role)
    return 0 if name is None else int(state[name])
