import itertools
import json
import os
import sys

import pytest
import tokenizers
from folders import byte_level_folder, companions, wordpiece_folder, write_json

from onnx_autodiff import AutodiffError
from onnx_autodiff.runtime.prepare.tokenizer import MAX_CHARACTERS, Tokenizer
from onnx_autodiff.runtime.prepare.tokens import BadExample


@pytest.fixture
def encoder(tmp_path):
    return wordpiece_folder(tmp_path)


@pytest.fixture
def decoder(tmp_path):
    return byte_level_folder(tmp_path)


def opened(folder, max_length=None, **settings):
    write_json(folder / "tokenizer_config.json", **settings)
    return Tokenizer(companions(folder), max_length)


def library(folder):
    return tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))


def counted_text(tokenizer, example):
    return tokenizer.decode(list(itertools.compress(example.ids, example.counted)))


def test_the_files_own_padding_and_truncation_are_ignored(encoder):
    fixed = library(encoder)
    fixed.enable_padding(length=20)
    fixed.enable_truncation(4)
    fixed.save(str(encoder / "tokenizer.json"))
    tokenizer = opened(encoder)
    (example,) = tokenizer.texts(["Where is my card"])
    assert tokenizer.decode(example.ids) == "[CLS] where is my card [SEP]"
    assert (example.type_ids, example.counted, example.was_cut) == (None, None, False)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("limit", [8, 9])
def test_texts_and_pairs_are_cut_as_the_library_cuts_them(encoder, side, limit):
    reference = library(encoder)
    reference.enable_truncation(limit, direction=side)
    texts = [" ".join("abcdefghijk"[:count]) for count in range(12)]
    pairs = list(itertools.product(texts, repeat=2))
    tokenizer = opened(encoder, limit, truncation_side=side)
    found = tokenizer.texts(texts) + tokenizer.texts(*zip(*pairs, strict=True))
    for example, given in zip(found, [(text,) for text in texts] + pairs, strict=True):
        expected = reference.encode(*given)
        assert (example.ids, example.type_ids or [0] * len(example.ids)) == (expected.ids, expected.type_ids)
        assert example.was_cut == (len(" ".join(given).split()) + 1 + len(given) > limit)


def test_a_pair_of_long_texts_does_not_multiply_its_pieces(encoder):
    examples = opened(encoder, 7).texts(["a " * 60_000, "b"], ["c " * 60_000, "d"])
    assert [example.type_ids for example in examples] == [[0, 0, 0, 0, 1, 1, 1], [0, 0, 0, 1, 1]]


def test_a_model_with_one_token_type_gets_no_second(encoder):
    assert Tokenizer(companions(encoder, type_vocab_size=1)).texts(["a"], ["b"])[0].type_ids is None


def test_a_document_ends_with_one_end_token_unless_it_is_cut(decoder):
    tokenizer = opened(decoder, 4)
    examples = tokenizer.documents(["yes", "yes<|end|>", "", "#$%&*"])
    assert [tokenizer.decode(example.ids) for example in examples] == ["yes<|end|>"] * 2 + ["<|end|>", "#$%&"]
    assert [example.was_cut for example in examples] == [False, False, False, True]


@pytest.mark.parametrize(
    ("prompt", "completion", "counted"),
    [
        ("Is it here?", " yes", " yes"),
        ("Is it ", "the card", " the card"),  # One token holds the space and the word.
        ("Née 😀", "😀 é ", "😀 é "),
        ("", "yes", "yes"),
        ("Nothing", "", ""),
        ("Done<|end|>", "", ""),
    ],
)
def test_the_completion_and_the_end_token_count(decoder, prompt, completion, counted):
    tokenizer = opened(decoder)
    (example,) = tokenizer.completions([prompt], [completion])
    assert example.ids == [*library(decoder).encode(prompt + completion).ids, 0]
    assert counted_text(tokenizer, example) == f"{counted}<|end|>"


def test_a_leading_token_stays_uncounted_and_survives_a_cut_on_the_left(decoder):
    framed = library(decoder)
    framed.post_processor = tokenizers.processors.TemplateProcessing(
        "<|start|> $A <|end|>", special_tokens=[("<|start|>", 1), ("<|end|>", 0)]
    )
    framed.save(str(decoder / "tokenizer.json"))
    tokenizer = opened(decoder, 4, truncation_side="left")
    (example,) = tokenizer.completions(["#$%"], ["&"])
    assert tokenizer.decode(example.ids) == "<|start|>%&<|end|>"
    assert (example.counted, example.was_cut) == ([False, False, True, True], True)


def test_spaces_that_an_added_token_swallows_do_not_make_it_count(decoder):
    tokenizer = opened(decoder, added_tokens_decoder={"320": {"content": "<|reply|>", "rstrip": True}})
    assert counted_text(tokenizer, *tokenizer.completions(["Well?<|reply|>"], [" yes"])) == "yes<|end|>"


def test_special_ids_come_from_the_model_where_the_tokenizer_has_none(decoder):
    with pytest.raises(AutodiffError, match=r"end-of-sequence.*--processor"):
        opened(decoder, eos_token=None).documents(["yes"])
    tokenizer = Tokenizer(companions(decoder, eos_token_id=[1, 0], pad_token_id=-1))
    assert (tokenizer.documents([""])[0].ids, tokenizer.pad_id) == ([1], 1)


@pytest.mark.parametrize(
    ("text", "reason"),
    [(None, "missing"), (7, "not a string"), ("\ud83d", "half"), ("a" * (MAX_CHARACTERS + 1), "limit is")],
    ids=["none", "number", "surrogate", "long"],
)
def test_a_bad_text_is_named_by_its_index(decoder, text, reason):
    tokenizer, good, bad = opened(decoder), ["a", "b"], ["a", text]
    for method, *columns in [
        (tokenizer.texts, bad),
        (tokenizer.texts, good, bad),
        (tokenizer.documents, bad),
        (tokenizer.completions, bad, good),
        (tokenizer.completions, good, bad),
    ]:
        with pytest.raises(BadExample, match=reason) as caught:
            method(*columns)
        assert caught.value.index == 1


@pytest.mark.parametrize(
    ("files", "limit", "most"),
    [
        ({"config": {"max_position_embeddings": 40}}, 32, 40),
        ({"config": {"n_positions": 20}, "tokenizer_config": {"model_max_length": int(1e30)}}, 20, 20),
        ({"config": {"model_type": "roberta", "max_position_embeddings": 22, "pad_token_id": 1}}, 20, 20),
        ({"genai_config": {"model": {"context_length": 24}}}, 24, 24),
        ({"config": {"max_position_embeddings": 40}, "sentence_bert_config": {"max_seq_length": 16}}, 16, 40),
        ({"config": {"model_type": "t5", "n_positions": 32}}, 32, 2**20),
    ],
)
def test_the_limit_and_how_far_it_can_be_raised(encoder, files, limit, most):
    for name, values in files.items():
        write_json(encoder / f"{name}.json", **values)
    assert (opened(encoder).limit, opened(encoder, most).limit) == (limit, most)
    with pytest.raises(AutodiffError, match=f"--max-length.*at most {most:,}"):
        opened(encoder, most + 1)


def test_a_length_must_leave_room_for_text(encoder):
    with pytest.raises(AutodiffError, match="--max-length above 3"):
        opened(encoder, 3).texts(["a"], ["b"])


def test_the_tokenizers_config_overrides_its_file(encoder):
    assert opened(encoder, do_lower_case=False).texts(["Card"])[0].ids == [2, 1, 3]
    tokenizer = opened(encoder, additional_special_tokens=["<new>"])
    assert tokenizer.texts(["<new>"])[0].ids == [2, tokenizer.vocabulary_size - 1, 3]


@pytest.mark.parametrize(("build", "model_type"), [(wordpiece_folder, "bert"), (byte_level_folder, "gpt2")])
def test_vocabulary_files_stand_in_for_tokenizer_json(tmp_path, build, model_type):
    whole = library(build(tmp_path))
    whole.model.save(str(tmp_path))
    for name in "tokenizer.json", "tokenizer_config.json":
        (tmp_path / name).unlink()
    (example,) = Tokenizer(companions(tmp_path, model_type=model_type)).texts(["My Cärd?"], ["yes"])
    expected = whole.encode("My Cärd?", "yes")
    assert (example.ids, example.type_ids[-1]) == (expected.ids, 1)


def test_what_is_missing_or_damaged_is_named(encoder, monkeypatch):
    file = encoder / "tokenizer.json"
    file.write_text(json.dumps({"model": 3}))
    with pytest.raises(AutodiffError, match=r"cannot be read.*--processor"):
        opened(encoder)
    file.unlink()
    with pytest.raises(AutodiffError, match=r"no tokenizer\.json.*--processor"):
        opened(encoder)
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(AutodiffError, match=r"tokenizers: pip install.*data"):
        opened(encoder)


def test_a_release_of_the_library_with_another_interface_is_refused(encoder, monkeypatch):
    monkeypatch.setattr("onnx_autodiff.runtime.prepare.tokenizer_files.version", lambda _: "1.0.1")
    with pytest.raises(AutodiffError, match="pip install 'tokenizers<1'"):
        opened(encoder)


def test_the_environment_is_left_as_it_was(encoder, monkeypatch):
    monkeypatch.delenv("TOKENIZERS_PARALLELISM", raising=False)
    opened(encoder).texts(["a"])
    assert "TOKENIZERS_PARALLELISM" not in os.environ
