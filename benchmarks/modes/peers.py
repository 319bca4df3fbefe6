"""Each task in torch.func and in jitted JAX. Of several ways to write one, the fastest counts."""

import io
from types import SimpleNamespace

import jax
import numpy as np
import onnx
import torch
from torch.nn import functional


def jitted(function):
    compiled = jax.jit(function)
    return lambda *given: jax.block_until_ready(compiled(*given))


TORCH = SimpleNamespace(
    **{name: getattr(torch, name) for name in ("tanh", "sqrt", "exp")},
    **{name: getattr(functional, name) for name in ("linear", "gelu", "softplus")},
    swap=torch.transpose,
    softmax=lambda x: x.softmax(-1),
    layer_norm=lambda x, weight, bias: functional.layer_norm(x, weight.shape, weight, bias),
    constant=lambda x: torch.from_numpy(x.astype(np.float32)),
    transforms=torch.func,
    array=torch.from_numpy,
    compiled=lambda function: function,
)
JAX = SimpleNamespace(
    **{name: getattr(jax.numpy, name) for name in ("tanh", "sqrt", "exp")},
    softplus=jax.nn.softplus,
    softmax=jax.nn.softmax,
    linear=lambda x, weight, bias: x @ weight.T + bias,
    gelu=lambda x: jax.nn.gelu(x, approximate=False),
    swap=jax.numpy.swapaxes,
    layer_norm=lambda x, weight, bias: jax.nn.standardize(x, epsilon=1e-5) * weight + bias,
    constant=lambda x: x.astype(np.float32),
    transforms=jax,
    array=jax.numpy.asarray,
    compiled=jitted,
)


def ways(f, network, task, arrays):
    """Return functions that do `task` on `arrays`: p, x, the target, and the tangents of p and of x."""
    t = f.transforms

    def model(p, x):
        return network.function(f, p, x)

    def loss(p, x, target):
        return ((model(p, x) - target) ** 2).mean()

    def one(function):
        return lambda p, *example: function(p, *(x[None] for x in example))

    def each(function):
        return lambda p, x, target, *_: t.vmap(function, (None, 0, 0))(p, x, target)

    def example(p, x, _):
        return model(p, x[None])[0]

    written = {
        "tangent of x": [lambda p, x, _, __, dx: t.jvp(lambda x: model(p, x), (x,), (dx,))[1]],
        "tangent of weights": [lambda p, x, _, dp, __: t.jvp(lambda p: model(p, x), (p,), (dp,))[1]],
        "jacobian": [each(way(example, 1)) for way in (t.jacrev, t.jacfwd)],
        "hvp": [lambda p, x, y, dp, _: t.jvp(lambda p: t.grad(loss)(p, x, y), (p,), (dp,))[1]],
        "hessian": [each(way(t.jacrev(one(loss), 1), 1)) for way in (t.jacrev, t.jacfwd)],
        "per-example": [each(t.grad(one(loss)))],
    }
    given = jax.tree.map(f.array, arrays)
    return [lambda run=run: run(*given) for run in map(f.compiled, written[task])]


def exported(network, parameters, x):
    """Return the network as an ONNX model with a dynamic batch."""

    class Module(torch.nn.Module):
        def forward(self, x):
            return network.function(TORCH, dict(self.named_parameters()), x)

    module = Module().eval()
    for name, value in parameters.items():
        module.register_parameter(name, torch.nn.Parameter(torch.from_numpy(value)))
    file = io.BytesIO()
    axes = {"x": {0: "batch"}, "y": {0: "batch"}}
    names = {"input_names": ["x"], "output_names": ["y"], "dynamic_axes": axes, "opset_version": 20}
    torch.onnx.export(module, (torch.from_numpy(x),), file, dynamo=False, do_constant_folding=False, **names)
    return onnx.load_from_string(file.getvalue())
