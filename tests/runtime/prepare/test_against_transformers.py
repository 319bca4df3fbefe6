"""Token ids and pixel values equal those of transformers, to the bit."""

import random

import numpy as np
import pytest
import tokenizers
from folders import SENTENCES, byte_level_folder, companions, wordpiece_folder, write_json
from PIL import Image
from tokenizers import models, normalizers, pre_tokenizers, processors

from onnx_autodiff.runtime.prepare.image_processor import ImageProcessor
from onnx_autodiff.runtime.prepare.tokenizer import Tokenizer

transformers = pytest.importorskip("transformers", minversion="5.27")

PIECES = [
    *[
        "The",
        " card",
        "Cärd",
        " ",
        "  ",
        "\n",
        "\t",
        "\r\n",
        "é",
        "İß",
        "中文",
        "😀",
        "\x00",
        "\u200b",
        "\xa0",
        "ﬁ",
        " 123",
        "don't",
        "\ufeff",
        "▁",
    ]
]
PIECES += ["[SEP]", " <mask>", "<s>", "</s>", "<|end|>", "<|im_end|>", "<New> ", "<extra_id_0>"]
_random = random.Random(0)
TEXTS = ["".join(_random.choices(PIECES, k=count % 12)) for count in range(60)]


def assert_same_tokens(folder):
    reference = transformers.AutoTokenizer.from_pretrained(folder)
    for limit, pairs in (None, None), (12, None), (13, TEXTS[::-1]):
        tokenizer = Tokenizer(companions(folder), limit)
        expected = reference(
            TEXTS, pairs, truncation=True, max_length=tokenizer.limit, return_token_type_ids=True
        )
        found = tokenizer.texts(TEXTS, pairs)
        assert [example.ids for example in found] == expected["input_ids"]
        assert [example.type_ids or [0] * len(example.ids) for example in found] == expected["token_type_ids"]
    assert tokenizer.vocabulary_size == len(reference)
    assert tokenizer.eos_id == reference.eos_token_id
    assert reference.pad_token_id in (None, tokenizer.pad_id)
    if reference.chat_template:
        chats = [
            [{"role": role, "content": text} for role in ("user", "assistant") * 2] for text in TEXTS[:6]
        ]
        expected = reference.apply_chat_template(chats, return_dict=False)
        found = Tokenizer(companions(folder), 1_000).chats(chats)
        assert [example.ids for example in found] == expected


def sentencepiece_folder(folder):
    """Llama 2's kind of tokenizer, whose file puts a space before each piece of text."""
    letters = sorted(set("".join(SENTENCES).replace(" ", "▁")))
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *letters, "▁c", "▁T"]
    merges = [("▁", "c"), ("▁", "T")]
    model = models.BPE(
        {piece: i for i, piece in enumerate(pieces)}, merges, byte_fallback=True, fuse_unk=True
    )
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", "<s> $A <s>:1 $B:1", [("<s>", 1)])
    tokenizer.add_special_tokens(pieces[:3])
    write_json(folder / "tokenizer_config.json", tokenizer_class="LlamaTokenizer", model_max_length=128)
    tokenizer.save(str(folder / "tokenizer.json"))


def digits_folder(folder):
    tokenizer = tokenizers.Tokenizer.from_file(str(byte_level_folder(folder) / "tokenizer.json"))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), tokenizer.pre_tokenizer])
    tokenizer.save(str(folder / "tokenizer.json"))


def merges_folder(folder):
    file = byte_level_folder(folder) / "tokenizer.json"
    tokenizers.Tokenizer.from_file(str(file)).model.save(str(folder))
    file.unlink()
    write_json(folder / "added_tokens.json", **{"<New>": 320})


GPT2 = {"tokenizer_class": "GPT2Tokenizer"}


@pytest.mark.parametrize(
    ("build", "model_type", "settings"),
    [
        (wordpiece_folder, "bert", {"do_lower_case": False, "strip_accents": True}),
        (wordpiece_folder, "bert", {"tokenize_chinese_chars": False, "truncation_side": "left"}),
        (wordpiece_folder, "bert", {"split_special_tokens": True}),
        (wordpiece_folder, "bert", {"added_tokens_decoder": {"500": {"content": "<New>", "special": False}}}),
        (byte_level_folder, "llama", {"add_bos_token": True, "bos_token": "<|start|>", "pad_token": "<New>"}),
        (byte_level_folder, "llama", {"tokenizer_class": "LlamaTokenizerFast"}),
        (byte_level_folder, "gpt2", GPT2 | {"add_prefix_space": True}),
        (digits_folder, "llama", GPT2),
        (digits_folder, "granite", GPT2),
        (merges_folder, "gpt2", GPT2 | {"add_bos_token": True}),
        (sentencepiece_folder, "llama", {}),
        (sentencepiece_folder, "llama", {"legacy": True, "add_eos_token": True}),
        (sentencepiece_folder, "llama", {"add_prefix_space": False}),
        (sentencepiece_folder, "phi3", {"eos_token": "</s>"}),
    ],
)
def test_settings_override_the_file_as_in_transformers(tmp_path, build, model_type, settings):
    build(tmp_path)
    write_json(tmp_path / "tokenizer_config.json", **settings)
    write_json(tmp_path / "config.json", model_type=model_type)
    assert_same_tokens(tmp_path)


def assert_same_pixels(folder, name):
    reference = getattr(transformers, f"{name}ImageProcessorPil").from_pretrained(folder)
    processor = ImageProcessor(companions(folder))
    for shape in (37, 50), (61, 20):
        picture = Image.fromarray(np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8))
        np.testing.assert_array_equal(processor(picture), reference(picture)["pixel_values"][0], strict=True)


NAMES = ["Beit", "Bit", "CLIP", "ConvNext", "DeiT", "EfficientNet", "Levit", "MobileNetV1", "MobileNetV2"]
NAMES += ["MobileViT", "PoolFormer", "Pvt", "Siglip", "ViT"]


@pytest.mark.parametrize("name", NAMES)
def test_image_processors(tmp_path, name):
    crop = {"do_center_crop": True, "crop_size": {"height": 27, "width": 12}}
    variants = [
        {"image_processor_type": f"{name}ImageProcessor"},
        {"feature_extractor_type": f"{name}FeatureExtractor", "size": 24, "resample": 0, **crop},
        {"image_processor_type": f"{name}ImageProcessorFast", "size": {"shortest_edge": 16}, **crop}
        | {
            "rescale_offset": True,
            "rescale_factor": 1 / 127.5,
            "image_std": [0.2, 0.3, 0.4],
            "crop_pct": 0.7,
        },
    ]
    for index, settings in enumerate(variants):
        write_json(tmp_path / str(index) / "preprocessor_config.json", **settings)
        assert_same_pixels(tmp_path / str(index), name)


def downloaded(repository, folder, *names):
    from huggingface_hub import hf_hub_download

    for name in "config.json", *names:
        hf_hub_download(repository, name, local_dir=folder)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(
    "repository",
    [
        "Xenova/all-MiniLM-L6-v2",
        "sentence-transformers/all-mpnet-base-v2",
        "google-bert/bert-base-cased",
        "FacebookAI/roberta-base",
        "FacebookAI/xlm-roberta-base",
        "openai-community/gpt2",
        "google-t5/t5-small",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
    ],
)
def test_published_tokenizers(tmp_path, repository):
    assert_same_tokens(downloaded(repository, tmp_path, "tokenizer.json", "tokenizer_config.json"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("repository", "name"),
    [
        ("microsoft/resnet-50", "ConvNext"),
        ("google/vit-base-patch16-224", "ViT"),
        ("facebook/dinov2-small", "Bit"),
    ],
)
def test_published_image_processors(tmp_path, repository, name):
    assert_same_pixels(downloaded(repository, tmp_path, "preprocessor_config.json"), name)
