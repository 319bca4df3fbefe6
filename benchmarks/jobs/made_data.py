"""Makes up the jobs' data: messages around those of examples/intents.csv, and pictures of textures."""

import csv
import json
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

INTENTS = Path(__file__).parents[2] / "examples/intents.csv"
GREETINGS = "", "", "Hello.", "Hi there!", "Good morning,"
ASIDES = (
    "Thanks in advance.",
    "I have been a customer for years.",
    "It is rather urgent, as I am going away on Friday.",
    "I wrote about this last week, and have heard nothing since.",
    "You can reach me by email.",
)
# After each sentence, so that most messages are short and a few are long.
CHANCE_OF_AN_ASIDE = 0.3
TEXTURES: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    "stripes": lambda u, v: np.sin(u) > 0,
    "checks": lambda u, v: np.sin(u) * np.sin(v) > 0,
    "dots": lambda u, v: np.sin(u) + np.sin(v) > 1,
    "waves": lambda u, v: np.sin(u + 2 * np.sin(v)) > 0,
}


@dataclass(frozen=True)
class Data:
    train: Path
    held_out: Path
    batch_size: int
    epochs: int = 1


def labelled(count: int, is_held_out: bool) -> Iterator[tuple[str, str]]:
    """Yield messages and their labels. Every fifth message of the example file is only ever held out."""
    with INTENTS.open(newline="") as file:
        rows = [row for index, row in enumerate(csv.DictReader(file)) if (index % 5 == 0) == is_held_out]
    chance = random.Random(is_held_out)
    for row in chance.choices(rows, k=count):
        sentences = [chance.choice(GREETINGS), row["text"]]
        while chance.random() < CHANCE_OF_AN_ASIDE:
            sentences.append(chance.choice(ASIDES))
        yield " ".join(sentences).strip(), row["label"]


def write_lines(path: Path, count: int, as_row: Callable[[str, str], dict], is_held_out: bool) -> Path:
    path.write_text("".join(f"{json.dumps(as_row(*x))}\n" for x in labelled(count, is_held_out)))
    return path


def messages(folder: Path, scale: float) -> Data:
    def as_row(text: str, label: str) -> dict:
        return {"text": text, "label": label}

    train = write_lines(folder / "messages.jsonl", round(3200 * scale), as_row, False)
    return Data(train, write_lines(folder / "held_out_messages.jsonl", 200, as_row, True), 32)


def chats(folder: Path, scale: float) -> Data:
    def as_row(text: str, label: str) -> dict:
        answer = f"Sorry to hear that. Our {label.replace('_', ' ')} desk will write to you today."
        return {"messages": [{"role": "user", "content": text}, {"role": "assistant", "content": answer}]}

    train = write_lines(folder / "chats.jsonl", round(192 * scale), as_row, False)
    return Data(train, write_lines(folder / "held_out_chats.jsonl", 24, as_row, True), 8)


def draw_textures(folder: Path, each: int, seed: int) -> Path:
    chance, (y, x) = np.random.default_rng(seed), np.mgrid[:240, :320]
    for name, texture in TEXTURES.items():
        (folder / name).mkdir(parents=True)
        for number in range(each):
            turned = (x + 1j * y) * chance.uniform(0.1, 0.3) * np.exp(2j * np.pi * chance.random())
            dark, light = chance.integers([[0], [150]], [[100], [256]], (2, 3))
            pixels = np.where(texture(turned.real, turned.imag)[..., None], light, dark)
            Image.fromarray(pixels.astype(np.uint8)).save(folder / name / f"{number}.jpg")
    return folder


def pictures(folder: Path, scale: float) -> Data:
    train = draw_textures(folder / "pictures", round(24 * scale), 0)
    return Data(train, draw_textures(folder / "held_out_pictures", 10, 1), 16, epochs=5)


KINDS = {"messages": messages, "chats": chats, "pictures": pictures}
