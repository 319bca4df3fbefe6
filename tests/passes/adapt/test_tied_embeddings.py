import json

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import compile_model, manifest, normal, run
from weights import export, random_state, stored, with_weights

from onnx_autodiff.compiler.files.load import load_model
from onnx_autodiff.compiler.files.save import to_proto
from onnx_autodiff.compiler.options import Options
from onnx_autodiff.passes.pipeline import compile_source

TABLE, SQUARE = normal(7, 3), normal(3, 3)
IDS = {"ids": np.array([[2, 0, 5]])}
BODY = "e = Gather(table, ids)  a = MatMul(e, w)  h = MatMul(a, w_transposed)"


def decoder(head="logits = MatMul(h, head)", copy=TABLE.T, table=TABLE):
    text = f"g (int64[N, T] ids) => (float[N, T, 7] logits) {{ {BODY}  {head} }}"
    return with_weights(text, 14, table=table, w=SQUARE, w_transposed=SQUARE.T, head=copy)


def tied(source, **keywords):
    options = Options.parse(tie_embeddings=True, loss="cross-entropy", **keywords)
    return to_proto(compile_source(load_model(source), options).model)


def trained(model):
    return set(manifest(model)["gradients"])


@pytest.mark.parametrize(
    ("source", "transposed"),
    [(decoder(), True), (decoder("t = Transpose(head)  logits = MatMul(h, t)", TABLE), False)],
    ids=["transposed", "equal"],
)
def test_the_table_is_tied_with_its_copy_and_nothing_else(source, transposed):
    train = tied(source)
    assert trained(train) == {"table", "w", "w_transposed"}
    state = random_state(train)
    weights = stored(export(source, state, tie_embeddings=True))
    assert_array_equal(weights["head"], state["table"].T if transposed else state["table"])


@pytest.mark.parametrize(
    ("source", "untie"),
    [
        (decoder(copy=normal(3, 7, seed=1)), None),
        (decoder(copy=0 * TABLE.T, table=0 * TABLE), None),
        (decoder(), "head"),
        (decoder(), "tab*"),
    ],
    ids=["no copy", "zeros", "untie", "untie a glob"],
)
def test_nothing_is_tied(source, untie):
    assert {"table", "head"} < trained(tied(source, untie=untie))


def test_adapters_leave_both_alone():
    train = tied(decoder(), lora="rank=2")
    assert {name.split(".")[0] for name in trained(train)} == {"w", "w_transposed"}
    state = random_state(train)
    tuned = export(decoder(), state, tie_embeddings=True, lora="rank=2")
    wanted = run(train, IDS | state | {"logits_target": IDS["ids"]})["logits"]
    assert_allclose(run(tuned, IDS)["logits"], wanted, atol=1e-4)


def test_each_branch_may_have_its_own_table_and_copy():
    branch = (
        "{0} () => (float[N, T, 7] y{0}) {{ e{0} = Gather(table{0}, ids)  y{0} = MatMul(e{0}, head{0}) }}"
    )
    source = with_weights(
        f"""g (int64[N, T] ids, bool cached) => (float[N, T, 7] logits)
        {{ logits = If(cached) <then_branch = {branch.format("A")}, else_branch = {branch.format("B")}> }}"""
    )
    for graph in (x.g for x in source.graph.node[0].attribute):
        arrays = {f"table{graph.name}": TABLE, f"head{graph.name}": TABLE.T}
        graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in arrays.items())
    state = random_state(tied(source))
    (table,) = state.values()
    tuned = export(source, state, tie_embeddings=True)
    for cached in True, False:
        logits = run(tuned, IDS | {"cached": np.array(cached)})["logits"]
        assert_allclose(logits, table[IDS["ids"]] @ table.T, atol=1e-5)


@pytest.mark.parametrize(
    ("stated", "name", "is_tied"), [(True, "", True), (False, "", False), (True, "model.onnx", False)]
)
def test_a_folder_says_whether_to_tie(tmp_path, stated, name, is_tied):
    onnx.save(decoder(), tmp_path / "model.onnx")
    (tmp_path / "config.json").write_text(json.dumps({"tie_word_embeddings": stated}))
    assert ("head" not in trained(compile_model(tmp_path / name))) == is_tied
