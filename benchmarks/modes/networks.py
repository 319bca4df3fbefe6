"""Three small networks, each written once for PyTorch and for JAX. `f` holds the framework's functions."""

import math
from dataclasses import dataclass

import numpy as np

WIDTH, HEADS, TOKENS = 64, 4, 16
ATOMS, BASES, FEATURES, CUTOFF = 21, 20, 32, 5.0


def linear(f, p, name, x):
    return f.linear(x, p[f"{name}_weight"], p[f"{name}_bias"])


def mlp(f, p, x):
    for name in "first", "second":
        x = f.tanh(linear(f, p, name, x))
    return linear(f, p, "last", x)


def block(f, p, x):
    def heads(name):
        return f.swap(linear(f, p, name, normed).reshape(-1, TOKENS, HEADS, WIDTH // HEADS), 1, 2)

    normed = f.layer_norm(x, p["before_weight"], p["before_bias"])
    scores = heads("query") @ f.swap(heads("key"), 2, 3) / math.sqrt(WIDTH // HEADS)
    x = x + linear(f, p, "out", f.swap(f.softmax(scores) @ heads("value"), 1, 2).reshape(-1, TOKENS, WIDTH))
    hidden = f.gelu(linear(f, p, "up", f.layer_norm(x, p["after_weight"], p["after_bias"])))
    return x + linear(f, p, "down", hidden)


def potential(f, p, positions):
    """SchNet with two interactions: filters of the distances weigh each atom's neighbours."""
    offsets = positions[:, :, None] - positions[:, None]
    distances = f.sqrt((offsets * offsets).sum(-1) + 1e-6)[..., None]
    bases = f.exp(-10 * (distances - f.constant(np.linspace(0, CUTOFF, BASES))) ** 2)
    others = f.constant(1 - np.eye(ATOMS)[..., None])
    features = p["atoms"][None]
    for step in "01":
        filters = linear(f, p, f"filter{step}", f.softplus(linear(f, p, f"bases{step}", bases))) * others
        messages = (filters * linear(f, p, f"send{step}", features)[:, None]).sum(2)
        features = features + linear(f, p, f"update{step}", f.softplus(messages))
    return linear(f, p, "energy", f.softplus(features)).sum(1)


@dataclass(frozen=True)
class Network:
    title: str
    function: object
    example: tuple
    batch: int
    # The examples of a Jacobian or a Hessian.
    few: int
    # Each linear layer's outputs and inputs, each norm's width, or a table's shape in a list.
    layers: dict

    def parameters(self):
        random, found = np.random.default_rng(0), {}
        for name, shape in self.layers.items():
            if isinstance(shape, list):
                found[name] = random.standard_normal(shape)
                continue
            found[f"{name}_weight"] = random.standard_normal(shape) * shape[-1] ** -0.5 + (len(shape) == 1)
            found[f"{name}_bias"] = 0.1 * random.standard_normal(shape[0])
        return {name: x.astype(np.float32) for name, x in found.items()}


_SQUARE = (FEATURES, FEATURES)
NETWORKS = {
    "mlp": Network("MLP", mlp, (64,), 64, 8, {"first": (256, 64), "second": (256, 256), "last": (10, 256)}),
    "block": Network(
        "Transformer block",
        block,
        (TOKENS, WIDTH),
        16,
        1,
        dict.fromkeys(("query", "key", "value", "out"), (WIDTH, WIDTH))
        | {"before": (WIDTH,), "after": (WIDTH,), "up": (4 * WIDTH, WIDTH), "down": (WIDTH, 4 * WIDTH)},
    ),
    "potential": Network(
        "Potential",
        potential,
        (ATOMS, 3),
        16,
        2,
        {f"{name}{step}": _SQUARE for name in ("filter", "send", "update") for step in "01"}
        | {"bases0": (FEATURES, BASES), "bases1": (FEATURES, BASES), "energy": (1, FEATURES)}
        | {"atoms": [ATOMS, FEATURES]},
    ),
}
