import numpy as np
import onnx
import pytest
from published import model_folder
from support import normal, runner

from onnx_autodiff import Trainer, differentiate, export

pytestmark = pytest.mark.usefixtures("in_a_folder")


def test_a_trainer_knows_its_adapters_and_its_head():
    shaping = {"lora": "rank=2,alpha=16,target=kernels", "new_head": 5}
    trainer = Trainer(
        differentiate(model_folder("vision"), loss="cross-entropy", optimizer="adamw,lr=0.1", **shaping)
    )
    batch = {"pixel_values": normal(4, 3, 8, 8), "logits_target": np.arange(4)}
    for _ in range(3):
        trainer.step(batch)
    first, *_ = export("vision", state=trainer, output="tuned/")
    (second,) = export("vision", state=dict(trainer.state), output="tuned.onnx", **shaping)
    wanted = trainer.step(batch)["logits"]
    for path in first, second:
        np.testing.assert_allclose(runner(onnx.load(path))(batch)["logits"], wanted, atol=1e-5)
