"""The exported model's forward pass on onnxruntime. A gradient costs about three of them."""

from workloads import Case

from onnx_autodiff.runtime.engine.ort import Session


def load(case: Case):
    session, (inputs, _) = Session(case.adapted_model, threads=case.threads), case.batch()

    def forward():
        session.run(inputs)
        return 0.0, {}

    return forward
