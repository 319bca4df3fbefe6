"""Makes a tiny random model of each family with onnxruntime-genai's builder, and compiles and checks it.

Writes the table of docs/families.md or, for some families only, prints their rows.
"""

import argparse
import contextlib
import io
import json
import re
import sys
import tempfile
import traceback
from pathlib import Path
from typing import Any

from onnx_autodiff.cli.main import main as autodiff

PAGE = Path(__file__).parents[1] / "docs" / "families.md"
MARK = "<!-- Everything below is generated. -->\n"
PRECISIONS = "int4", "fp32"
FLAGS = "--lora", "rank=2", "--loss", "cross-entropy,of=logits,shift"

TOKENS = {"vocab_size": 288, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
TEXT = TOKENS | {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "max_position_embeddings": 64,
    "initializer_range": 0.1,
}
WINDOW = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
LFM2 = TEXT | {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False}
GEMMA4 = TEXT | WINDOW | {"global_head_dim": 64, "num_global_key_value_heads": 1, "attention_k_eq_v": True}
GEMMA4_EXPERTS = {"enable_moe_block": True, "top_k_experts": 2, "hidden_size_per_layer_input": 0}
LONG_ROPE = {
    "type": "longrope",
    "rope_type": "longrope",
    "short_factor": [1.0] * 16,
    "long_factor": [2.0] * 16,
}
QWEN35 = TEXT | {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
EYES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
QWEN_EYES = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 1, "out_hidden_size": 64}
WHISPER = TOKENS | {"d_model": 64, "decoder_start_token_id": 0, "max_source_positions": 1500}
WHISPER |= {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 2, "attention_heads": 2, "ffn_dim": 64}.items()
}


def seeing(text: dict, vision: dict | None = EYES) -> dict:
    return {"text_config": text, "vision_config": vision}


def sections(*counts: int, **more: object) -> dict:
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(counts)}
    return {"rope_parameters": rope | more}


QWEN35 |= sections(2, 1, 1, mrope_interleaved=True, partial_rotary_factor=0.25)
# Each family's class in transformers, and its configuration.
FAMILIES = {
    "ERNIE 4.5": ("Ernie4_5ForCausalLM", TEXT),
    "Gemma": ("GemmaForCausalLM", TEXT),
    "Gemma 2": ("Gemma2ForCausalLM", TEXT | WINDOW),
    "Gemma 3": ("Gemma3ForCausalLM", TEXT | WINDOW),
    "Gemma 3 with vision": ("Gemma3ForConditionalGeneration", seeing(TEXT | WINDOW)),
    "Gemma 4": ("Gemma4UnifiedForConditionalGeneration", seeing(GEMMA4, None)),
    "Gemma 4 MoE": ("Gemma4ForConditionalGeneration", seeing(GEMMA4 | EXPERTS | GEMMA4_EXPERTS, None)),
    "gpt-oss": ("GptOssForCausalLM", TEXT | WINDOW | LOCAL_EXPERTS),
    "Granite": ("GraniteForCausalLM", TEXT),
    "Granite MoE hybrid": (
        "GraniteMoeHybridForCausalLM",
        TEXT
        | LOCAL_EXPERTS
        | {
            "layer_types": ["attention"] * 2,
            "position_embedding_type": "rope",
            "shared_intermediate_size": 64,
        },
    ),
    "Hunyuan dense": ("HunYuanDenseV1ForCausalLM", TEXT),
    "LFM2": ("Lfm2ForCausalLM", LFM2),
    "LFM2 MoE": ("Lfm2MoeForCausalLM", LFM2 | EXPERTS | {"num_dense_layers": 1}),
    "LFM2-VL": ("Lfm2VlForConditionalGeneration", seeing(LFM2) | {"projector_hidden_size": 16}),
    "Llama": ("LlamaForCausalLM", TEXT),
    "Mistral": ("MistralForCausalLM", TEXT | {"sliding_window": 4}),
    "Mistral 3": ("Mistral3ForConditionalGeneration", seeing(TEXT | {"model_type": "mistral"})),
    "Nemotron": ("NemotronForCausalLM", TEXT),
    "OLMo": ("OlmoForCausalLM", TEXT),
    "Phi-2": ("PhiForCausalLM", TEXT),
    "Phi-3, Phi-4": ("Phi3ForCausalLM", TEXT | {"original_max_position_embeddings": 64}),
    "Phi-3 with LongRoPE": (
        "Phi3ForCausalLM",
        TEXT | {"original_max_position_embeddings": 32, "rope_parameters": LONG_ROPE},
    ),
    "Qwen2": ("Qwen2ForCausalLM", TEXT),
    "Qwen2.5-VL": ("Qwen2_5_VLForConditionalGeneration", seeing(TEXT | sections(4, 6, 6), QWEN_EYES)),
    "Qwen3": ("Qwen3ForCausalLM", TEXT),
    "Qwen3-VL": (
        "Qwen3VLForConditionalGeneration",
        seeing(TEXT | sections(6, 5, 5, mrope_interleaved=True), QWEN_EYES),
    ),
    "Qwen3.5": ("Qwen3_5ForConditionalGeneration", seeing(QWEN35, QWEN_EYES)),
    "Qwen3.5 MoE": (
        "Qwen3_5MoeForConditionalGeneration",
        seeing(QWEN35 | EXPERTS | {"shared_expert_intermediate_size": 32}, QWEN_EYES),
    ),
    "SmolLM3": ("SmolLM3ForCausalLM", TEXT | {"no_rope_layer_interval": 2}),
    "Whisper": ("WhisperForConditionalGeneration", WHISPER),
}


def save_source(family: str, folder: Path) -> None:
    import tokenizers
    import torch
    import transformers

    name, settings = FAMILIES[family]
    architecture = getattr(transformers, name)
    torch.manual_seed(0)
    architecture(architecture.config_class(**json.loads(json.dumps(settings)))).save_pretrained(folder)
    words = tokenizers.Tokenizer(tokenizers.models.BPE({"<end>": 0, "a": 1}, []))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>").save_pretrained(folder)


def add_mxfp4_experts(folder: Path) -> None:
    """The builder quantizes gpt-oss's experts from the 4-bit floats in which they are published."""
    import torch
    from safetensors.torch import load_file, save_file

    weights = load_file(folder / "model.safetensors")
    for name in [name for name in weights if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = weights[name].shape
        blocks = experts, outputs, inputs // 32
        weights[f"{name}_blocks"] = torch.randint(256, (*blocks, 16), dtype=torch.uint8)
        weights[f"{name}_scales"] = torch.full(blocks, 127 - 5, dtype=torch.uint8)
    save_file(weights, folder / "both.safetensors", {"format": "pt"})
    (folder / "both.safetensors").replace(folder / "model.safetensors")


def spell_as_published(family: str, config: Any) -> None:
    """Give Gemma's settings the names that the builder reads, which transformers has since changed."""
    text = config.get_text_config()
    if family.startswith("Gemma 3"):
        ropes = text.rope_parameters
        config.rope_local_base_freq = ropes["sliding_attention"]["rope_theta"]
        text.rope_parameters = ropes["full_attention"]
    if family.startswith("Gemma 4"):
        config.allow_global_per_layer_attribute_access = True
        for name in "head_dim", "num_key_value_heads", "global_head_dim", "num_global_key_value_heads":
            setattr(config, name, GEMMA4[name])


def build(family: str, precision: str, folder: Path) -> Path:
    """Return the family's decoder in `folder`, where it is built unless it is there."""
    source, built = folder / "source", folder / precision
    if not (built / "genai_config.json").exists():
        from onnxruntime_genai import models

        # The builder imports its own modules as a script does.
        sys.path.append(str(Path(models.__file__).parent))
        from onnxruntime_genai.models import builder

        save_source(family, source)
        if family == "gpt-oss" and precision == "int4":
            add_mxfp4_experts(source)
        arguments = None, str(source), str(built), precision, "cpu", str(folder / "cache")
        options = builder.parse_extra_options(*arguments, ["hf_token=false"])
        spell_as_published(family, options["hf_details"]["hf_config"])
        builder.create_model(*arguments, **options)
    return built / json.loads((built / "genai_config.json").read_text())["model"]["decoder"]["filename"]


def verdict(family: str, precision: str, folder: Path) -> str:
    said, complaints = io.StringIO(), io.StringIO()
    try:
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            model = build(family, precision, folder)
    except Exception:
        traceback.print_exc(limit=-1)
        return "the builder fails"
    with contextlib.redirect_stdout(said), contextlib.redirect_stderr(complaints):
        status = autodiff([str(model), "-o", str(folder / f"{precision}.train.onnx"), *FLAGS, "--json"])
    if status == 0:
        check = json.loads(said.getvalue())["check"]["status"]
        return "trains" if check == "passed" else f"compiles, and the check is {check}"
    print(complaints.getvalue(), file=sys.stderr)
    missing = dict.fromkeys(re.findall(r"node '[^']*' \((?:[\w.]+::)?(\w+)\)", complaints.getvalue()))
    return "the check fails" if status == 3 else f"refused: {', '.join(missing)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", metavar="FAMILY", help="by default, all")
    parser.add_argument("--folder", type=Path, help="keeps the built models for the next run")
    options = parser.parse_args()
    lines = ["", f"| Family | Architecture | {' | '.join(PRECISIONS)} |", "|---|---|---|---|"]
    with tempfile.TemporaryDirectory() as scratch:
        for family in options.families or FAMILIES:
            folder = (options.folder or Path(scratch)) / re.sub(r"\W+", "_", family)
            cells = [verdict(family, precision, folder) for precision in PRECISIONS]
            lines.append(f"| {family} | `{FAMILIES[family][0]}` | {' | '.join(cells)} |")
            print(lines[-1], flush=True)
    if not options.families:
        head = PAGE.read_text(encoding="utf-8").partition(MARK)[0]
        PAGE.write_text(head + MARK + "\n".join(lines) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
