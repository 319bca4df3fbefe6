import numpy as np
import pytest

from onnx_autodiff import Trainer, differentiate

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
hub = pytest.importorskip("huggingface_hub")


@pytest.fixture
def published():
    """The path of the ONNX export, and its PyTorch original."""
    try:
        path = hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
        hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "tokenizer.json")
        return path, transformers.AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2").eval()
    except OSError as error:
        pytest.skip(f"MiniLM cannot be downloaded: {error}")


def adapt(model, state, scale):
    """Freezes the model, gives it the adapters in `state`, and returns their factors."""
    model.requires_grad_(False)
    factors = []
    for layer in (name.removesuffix(".weight.lora_A") for name in state if name.endswith(".lora_A")):
        a, b = (torch.tensor(state[f"{layer}.weight.lora_{x}"], requires_grad=True) for x in "AB")
        model.get_submodule(layer).register_forward_hook(lambda _, x, y, a=a, b=b: y + x[0] @ a @ b * scale)
        factors += [a, b]
    return factors


def embed(model, tokens):
    tensors = {name: torch.from_numpy(array) for name, array in tokens.items()}
    mask = tensors["attention_mask"][..., None]
    return (model(**tensors).last_hidden_state * mask).sum(1) / mask.sum(1)


def test_the_loss_follows_pytorch_and_the_merged_model_keeps_it(published, script):
    path, original = published
    torch.set_num_threads(1)
    example = script("lora_minilm.py", "tuned.onnx")
    ours = [float(line.split()[-1]) for line in example.printed if line.startswith("step")]

    slang, meanings = example.tokenize(example.MEANINGS), example.tokenize(example.MEANINGS.values())
    targets = embed(original, meanings).detach()
    start = Trainer(differentiate(path, lora=example.LORA, loss="mse", optimizer="sgd")).state
    factors = adapt(original, start, scale=16 / 8)
    assert len(factors) == 6 * 2 * 2
    optimizer, theirs = torch.optim.AdamW(factors, lr=1e-3), []
    for _ in range(21):
        optimizer.zero_grad()
        loss = 1 - torch.cosine_similarity(embed(original, slang), targets).mean()
        loss.backward()
        optimizer.step()
        theirs.append(loss.item())

    np.testing.assert_allclose(ours, theirs[:20], rtol=0.01)
    assert ours[-1] < ours[0] / 2
    merged = torch.from_numpy(example.embed("tuned.onnx", example.MEANINGS))
    assert 1 - torch.cosine_similarity(merged, targets).mean().item() == pytest.approx(theirs[20], rel=0.01)
