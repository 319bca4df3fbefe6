"""The companions of tiny models, and folders of drawn pictures."""

import json

import numpy as np
import pytest

from onnx_autodiff.compiler.hub.companions import Companions

SENTENCES = [
    "Where is my new card?",
    "The card has not arrived yet.",
    "What is the exchange rate today?",
    "How old must I be to open an account?",
    "Please tell me the rate for euros, thank you!",
    "system user assistant yes no 0 1 2 3 4 5 6 7 8 9",
]
CHAT_TEMPLATE = (
    "{% for turn in messages %}{{ '<|start|>' + turn.role + '\\n' + turn.content + '<|end|>\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|start|>assistant\\n' }}{% endif %}"
)
COLOURS = {"red": (220, 30, 30), "green": (30, 220, 30), "blue": (30, 30, 220)}


def write_json(path, **values):
    """Sets keys of a JSON file, and makes the file and its folder where they are missing."""
    path.parent.mkdir(parents=True, exist_ok=True)
    earlier = json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}
    path.write_text(json.dumps(earlier | values), encoding="utf-8")


def wordpiece_folder(folder, limit=32):
    """BERT's kind of tokenizer, with under 128 ids: [PAD] 0, [UNK] 1, [CLS] 2, [SEP] 3."""
    from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    letters = "abcdefghijklmnopqrstuvwxyz"
    words = [word.strip("?.,!") for sentence in SENTENCES for word in sentence.lower().split()]
    pieces = dict.fromkeys([*special, *"?.,!", *letters, *(f"##{letter}" for letter in letters), *words])
    tokenizer = Tokenizer(models.WordPiece({piece: i for i, piece in enumerate(pieces)}, unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokenizer.decoder = decoders.WordPiece()
    tokenizer.add_special_tokens(special)
    write_json(folder / "tokenizer_config.json", tokenizer_class="BertTokenizer", model_max_length=limit)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def byte_level_folder(folder, limit=128, template=CHAT_TEMPLATE):
    """A chat model's kind of tokenizer, with 320 ids: <|end|> 0, which also pads, and <|start|> 1."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=320,
        special_tokens=["<|end|>", "<|start|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    with pytest.MonkeyPatch.context() as patch:  # Threads would draw a warning at each later fork.
        patch.setenv("TOKENIZERS_PARALLELISM", "false")
        tokenizer.train_from_iterator(SENTENCES, trainer)
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": "<|end|>",
        "model_max_length": limit,
    }
    write_json(folder / "tokenizer_config.json", **settings)
    tokenizer.save(str(folder / "tokenizer.json"))
    if template:
        (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
    return folder


def image_processor_folder(folder, side=8):
    """ViT's processor, which gives [3, side, side] between -1 and 1."""
    write_json(folder / "preprocessor_config.json", image_processor_type="ViTImageProcessor", size=side)
    return folder


def picture_folder(folder, each=4, seed=0):
    """A folder for each of COLOURS, with noisy PNG and JPEG pictures of that colour in various sizes."""
    from PIL import Image

    random = np.random.default_rng(seed)
    for name, colour in COLOURS.items():
        (folder / name).mkdir(parents=True)
        for index in range(each):
            pixels = colour + random.integers(-30, 30, (*random.integers(12, 24, 2), 3))
            Image.fromarray(pixels.astype(np.uint8)).save(
                folder / name / f"{index}.{'jpg' if index % 2 else 'png'}"
            )
    return folder


def companions(folder, **config):
    """The companions in `folder`, after `config` is written to its config.json."""
    if config:
        write_json(folder / "config.json", **config)
    return Companions(folder, {path.name: path for path in folder.iterdir()})
