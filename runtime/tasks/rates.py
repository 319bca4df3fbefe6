"""The learning rates that suit a pretrained model, for a run without `--optimizer`."""

from __future__ import annotations

from dataclasses import dataclass, replace

from onnx_autodiff.compiler.options import Options

WARMUP, SCHEDULE = 0.1, "linear"
# Adam's best rate falls about as a transformer widens, so each job's is given for this width.
_REFERENCE_WIDTH = 384
_USUAL_WIDTH = 768
_MOST_SPEED_UP = 2


@dataclass(frozen=True)
class Rates:
    weights: float
    adapters: float
    # A new head starts from nothing, and so needs far more.
    head: float

    def for_width(self, width: int | None) -> Rates:
        factor = min(_REFERENCE_WIDTH / (width or _USUAL_WIDTH), _MOST_SPEED_UP)
        return Rates(factor * self.weights, factor * self.adapters, factor * self.head)

    def applied_to(self, options: Options) -> Options:
        rate = float(f"{self.adapters if options.lora else self.weights:.2g}")
        head = 1.0 if options.new_head is None else float(f"{self.head / rate:.2g}")
        return replace(options, optimizer=f"adamw,lr={rate:g}", head_lr_scale=head)


TEXT_RATES = {
    "classify": Rates(1e-4, 1e-3, 2e-2),
    "regress": Rates(1e-4, 1e-3, 2e-3),
    "embed": Rates(4e-5, 5e-4, 2e-3),
    "generate": Rates(1e-4, 1.5e-3, 2e-3),
}
PICTURE_RATES = Rates(1e-4, 1e-3, 1e-2)
