"""The workloads' networks in PyTorch. Each takes its inputs in order and returns one tensor."""

import torch
from torch import nn
from workloads import LORA_ALPHA, LORA_RANK, Workload

CLASSES = 10


class Residual(nn.Module):
    def __init__(self, branch: nn.Module, shortcut: nn.Module | None = None) -> None:
        super().__init__()
        self.branch, self.shortcut = branch, shortcut or nn.Identity()

    def forward(self, x):
        return self.branch(x) + self.shortcut(x)


class Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm = nn.LSTM(256, 256, num_layers=2, batch_first=True)

    def forward(self, x):
        return self.lstm(x)[0]


class Encoder(nn.Module):
    def __init__(self) -> None:
        from transformers import AutoModel  # Here, so that it weighs on no other network's memory.

        super().__init__()
        self.model = AutoModel.from_pretrained(
            "sentence-transformers/all-MiniLM-L6-v2", add_pooling_layer=False
        )

    def forward(self, input_ids, attention_mask, token_type_ids):
        return self.model(input_ids, attention_mask, token_type_ids).last_hidden_state


class LanguageModel(nn.Module):
    def __init__(self) -> None:
        from transformers import AutoModelForCausalLM

        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")

    def forward(self, input_ids, attention_mask):
        return self.model(input_ids, attention_mask=attention_mask, use_cache=False).logits


class Adapted(nn.Module):
    """A frozen layer with a low-rank adapter. Neither factor is zero, so that both have a gradient."""

    def __init__(self, base: nn.Module) -> None:
        super().__init__()
        self.base = base
        inputs, outputs = base.weight.shape
        self.lora_A = nn.Parameter(torch.randn(inputs, LORA_RANK) * inputs**-0.5)
        self.lora_B = nn.Parameter(torch.randn(LORA_RANK, outputs) * 0.01)

    def forward(self, x):
        return self.base(x) + (x @ self.lora_A * (LORA_ALPHA / LORA_RANK)) @ self.lora_B


def mlp() -> nn.Module:
    return nn.Sequential(
        nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, CLASSES)
    )


def resnet() -> nn.Module:
    layers = [*_conv_norm(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
    before = 64
    for width in 64, 64, 128, 128, 256, 256, 512, 512:
        stride = width // before
        branch = [*_conv_norm(before, width, 3, stride), nn.ReLU(inplace=True), *_conv_norm(width, width, 3)]
        shortcut = nn.Sequential(*_conv_norm(before, width, 1, stride)) if stride > 1 else None
        layers += [Residual(nn.Sequential(*branch), shortcut), nn.ReLU(inplace=True)]
        before = width
    return _classifier(layers, before)


def mobilenet() -> nn.Module:
    layers = [*_conv_norm(3, 32, 3, 2), nn.ReLU6(inplace=True), _bottleneck(32, 16, 1, expansion=1)]
    before = 16
    for width, blocks, stride in (24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1):
        layers.append(_bottleneck(before, width, stride))
        layers += [Residual(_bottleneck(width, width, 1)) for _ in range(blocks - 1)]
        before = width
    return _classifier([*layers, *_conv_norm(before, 1280, 1), nn.ReLU6(inplace=True)], 1280)


NETWORKS = {
    "mlp": mlp,
    "minilm": Encoder,
    "resnet": resnet,
    "gpt2": LanguageModel,
    "mobilenet": mobilenet,
    "lstm": Recurrent,
}


def build(workload: Workload) -> nn.Module:
    """Return the network, with the same weights in every process."""
    torch.manual_seed(0)
    network = NETWORKS[workload.network]()
    norms = [module for module in network.modules() if isinstance(module, nn.BatchNorm2d)]
    for norm in norms:  # The exporter would merge equal weights into one.
        nn.init.uniform_(norm.weight, 0.5, 1.0)
        nn.init.normal_(norm.bias, std=0.1)
    return network.train(workload.options.get("batch_norm") == "train")


def add_adapters(network: nn.Module) -> None:
    """Freeze a GPT-2 and adapt every linear layer of its blocks."""
    torch.manual_seed(0)
    network.requires_grad_(False)
    for name, module in list(network.named_modules()):
        if name.endswith(("c_attn", "c_proj", "c_fc")):
            network.set_submodule(name, Adapted(module).eval())


def _conv_norm(inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1) -> list[nn.Module]:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return [conv, nn.BatchNorm2d(outputs)]


def _bottleneck(inputs: int, outputs: int, stride: int, expansion: int = 6) -> nn.Module:
    wide = inputs * expansion
    widen = [*_conv_norm(inputs, wide, 1), nn.ReLU6(inplace=True)] if expansion > 1 else []
    depthwise = [*_conv_norm(wide, wide, 3, stride, groups=wide), nn.ReLU6(inplace=True)]
    return nn.Sequential(*widen, *depthwise, *_conv_norm(wide, outputs, 1))


def _classifier(layers: list[nn.Module], width: int) -> nn.Module:
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, CLASSES))
