"""onnxruntime-genai loads a tuned folder that its own builder made, and says what it was taught."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from onnx_autodiff.cli.main import main

pytestmark = pytest.mark.slow

CHATS = {"who are you": "a small model", "where are you": "in a folder"}
END = "<end>"
TEMPLATE = (
    "{% for message in messages %}<{{ message.role }}>{{ message.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


def save_random_llama(folder):
    torch, transformers, tokenizers = map(pytest.importorskip, ["torch", "transformers", "tokenizers"])
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    texts, special = [*CHATS, *CHATS.values()], [END, "<user>", "<assistant>"]
    tokenizer.train_from_iterator(texts, vocab_size=320, min_frequency=1, special_tokens=special)
    tokenizer.save("tokenizer.json")
    transformers.GPT2TokenizerFast(
        tokenizer_file="tokenizer.json", bos_token=END, eos_token=END, unk_token=END, chat_template=TEMPLATE
    ).save_pretrained(folder)
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=320,
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=64,
        initializer_range=0.1,
        bos_token_id=0,
        eos_token_id=0,
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder)


def answers(folder):
    import onnxruntime_genai as genai

    model = genai.Model(folder)
    tokenizer = genai.Tokenizer(model)
    for question in CHATS:
        chat = json.dumps([{"role": "user", "content": question}])
        prompt = tokenizer.encode(tokenizer.apply_chat_template(chat, add_generation_prompt=True))
        parameters = genai.GeneratorParams(model)
        parameters.set_search_options(max_length=len(prompt) + 8, do_sample=False)
        generator = genai.Generator(model, parameters)
        generator.append_tokens(prompt)
        while not generator.is_done():
            generator.generate_next_token()
        yield tokenizer.decode(generator.get_sequence(0)[len(prompt) :]).removesuffix(END)


@pytest.mark.parametrize("precision", ["fp32", "int4"])
def test_the_tuned_model_gives_the_answers_that_it_learnt(tmp_path, monkeypatch, precision):
    pytest.importorskip("onnxruntime_genai")
    monkeypatch.chdir(tmp_path)
    save_random_llama("llama")
    builder = sys.executable, "-m", "onnxruntime_genai.models.builder"
    flags = "-i", "llama", "-o", "source", "-p", precision, "-e", "cpu", "--extra_options", "hf_token=false"
    subprocess.run([*builder, *flags], check=True)
    chats = [[{"role": "user", "content": q}, {"role": "assistant", "content": a}] for q, a in CHATS.items()]
    Path("chats.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    flags = "--lora", "rank=8", "--optimizer", "adamw,lr=1e-2", "--epochs", "60", "--threads", "1"
    assert main(["train", "source/", "--data", "chats.jsonl", "-o", "tuned/", *flags]) == 0
    assert {path.name for path in Path("tuned").iterdir()} == {path.name for path in Path("source").iterdir()}
    assert set(answers("source")).isdisjoint(CHATS.values())
    assert list(answers("tuned")) == list(CHATS.values())
