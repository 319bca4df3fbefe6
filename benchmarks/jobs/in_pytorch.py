"""The jobs as PyTorch scripts: fused AdamW at onnx-autodiff's default rates, and no dropout.

The ordinary script pads each random batch to its longest text. The careful one also puts texts of a like
length together, and keeps a frozen network's features.
"""

import argparse
import json
from pathlib import Path

import torch
import transformers
from sources import CHAT, ENCODER, VISION
from torch.nn.functional import cross_entropy

IGNORED = -100
BATCHES_SORTED = 50


def read_lines(path: Path) -> list[dict]:
    return list(map(json.loads, path.read_text().splitlines()))


def class_numbers(labels: list[str]) -> torch.Tensor:
    return torch.tensor(list(map(sorted(set(labels)).index, labels)))


def padded(sequences: list[list[int]], rows: list[int], filler: int) -> torch.Tensor:
    chosen = [torch.tensor(sequences[row]) for row in rows]
    return torch.nn.utils.rnn.pad_sequence(chosen, batch_first=True, padding_value=filler)


class Messages(torch.nn.Module):
    def __init__(self, path: Path, is_careful: bool) -> None:
        super().__init__()
        rows = read_lines(path)
        self.ids = transformers.AutoTokenizer.from_pretrained(ENCODER)([x["text"] for x in rows]).input_ids
        self.lengths, self.labels = list(map(len, self.ids)), class_numbers([x["label"] for x in rows])
        self.encoder = transformers.BertModel.from_pretrained(ENCODER, add_pooling_layer=False)
        self.head = torch.nn.Linear(self.encoder.config.hidden_size, int(self.labels.max()) + 1)
        self.rates = {self.encoder: 1e-4, self.head: 2e-2}

    def forward(self, rows: list[int]) -> torch.Tensor:
        is_real = (ids := padded(self.ids, rows, 0)) != 0
        hidden = self.encoder(ids, attention_mask=is_real).last_hidden_state
        means = torch.einsum("btw,bt->bw", hidden, is_real / is_real.sum(1, keepdim=True))
        return cross_entropy(self.head(means), self.labels[rows])


class Chats(torch.nn.Module):
    def __init__(self, path: Path, is_careful: bool) -> None:
        import peft

        super().__init__()
        render = transformers.AutoTokenizer.from_pretrained(CHAT).apply_chat_template
        self.ids, self.labels = [], []
        for turns in (row["messages"] for row in read_lines(path)):
            start = len(render(turns[:-1], add_generation_prompt=True, return_dict=True).input_ids)
            self.ids.append(ids := render(turns, return_dict=True).input_ids)
            self.labels.append([IGNORED if place < start else token for place, token in enumerate(ids)])
        self.lengths = list(map(len, self.ids))
        frozen = transformers.AutoModelForCausalLM.from_pretrained(CHAT, dtype="float32", use_cache=False)
        self.decoder = peft.get_peft_model(
            frozen, peft.LoraConfig(target_modules="all-linear", r=8, lora_alpha=16)
        )
        self.rates = {self.decoder: 1e-3}

    def forward(self, rows: list[int]) -> torch.Tensor:
        return self.decoder(padded(self.ids, rows, 0), labels=padded(self.labels, rows, IGNORED)).loss


class Pictures(torch.nn.Module):
    def __init__(self, path: Path, is_careful: bool) -> None:
        super().__init__()
        self.files, self.features, self.keeps_features = sorted(path.glob("*/*.jpg")), {}, is_careful
        self.lengths, self.labels = [0] * len(self.files), class_numbers([x.parent.name for x in self.files])
        self.processor = transformers.AutoImageProcessor.from_pretrained(VISION)
        self.network = transformers.ResNetModel.from_pretrained(VISION).requires_grad_(False)
        self.head = torch.nn.Linear(self.network.config.hidden_sizes[-1], int(self.labels.max()) + 1)
        self.rates = {self.head: 1e-2}

    def forward(self, rows: list[int]) -> torch.Tensor:
        if not self.keeps_features or not self.features.keys() >= set(rows):
            pictures = [transformers.image_utils.load_image(str(self.files[row])) for row in rows]
            pixels = self.processor(pictures, return_tensors="pt").pixel_values
            self.features |= zip(rows, self.network(pixels).pooler_output[..., 0, 0], strict=True)
        return cross_entropy(self.head(torch.stack([self.features[row] for row in rows])), self.labels[rows])


def shuffled_batches(lengths: list[int], size: int, is_sorted: bool) -> list[list[int]]:
    order = torch.randperm(len(lengths))
    if is_sorted:
        pools = order.split(BATCHES_SORTED * size)
        order = torch.cat([pool[torch.tensor(lengths)[pool].argsort(stable=True)] for pool in pools])
    batches = order.split(size)
    return [batches[index].tolist() for index in torch.randperm(len(batches))]


def fit(job: torch.nn.Module, options: argparse.Namespace) -> None:
    epochs = (
        shuffled_batches(job.lengths, options.batch_size, options.careful) for _ in range(options.epochs)
    )
    batches = [rows for epoch in epochs for rows in epoch]
    groups = [
        {"params": [x for x in part.parameters() if x.requires_grad], "lr": rate}
        for part, rate in job.rates.items()
    ]
    optimizer = torch.optim.AdamW(groups, fused=True)
    scheduler = transformers.get_scheduler("linear", optimizer, round(len(batches) / 10), len(batches))
    for rows in batches:
        optimizer.zero_grad()
        job(rows).backward()
        optimizer.step()
        scheduler.step()
    torch.save({name: x for name, x in job.named_parameters() if x.requires_grad}, options.weights)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    kinds = {"messages": Messages, "chats": Chats, "pictures": Pictures}
    parser.add_argument("kind", choices=kinds)
    for flag, kind in ("--data", Path), ("--weights", Path), ("--batch-size", int), ("--epochs", int):
        parser.add_argument(flag, type=kind)
    action = parser.add_mutually_exclusive_group(required=True)
    for flag in "--ordinary", "--careful", "--evaluate":
        action.add_argument(flag, action="store_true")
    options = parser.parse_args()
    torch.manual_seed(0)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    job = kinds[options.kind](options.data, options.careful).eval()
    if not options.evaluate:
        fit(job, options)
        return
    job.load_state_dict(torch.load(options.weights), strict=False)
    with torch.no_grad():
        print(job(list(range(len(job.lengths)))).item())


if __name__ == "__main__":
    main()
