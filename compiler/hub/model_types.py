"""What transformers assumes of a `model_type`, where config.json is silent."""

from __future__ import annotations

import re

# The families whose output layer is a weight of its own. Versions and variants follow their family.
_UNTIED = re.compile(
    r"(apertus|arcee|bamba|bitnet|codegen|dbrx|deepseek|diffllama|eurobert|exaone|falcon_h1|fsmt|git|glm4|"
    r"gpt_oss|gptj|granitemoe|helium|hunyuan|internlm|jamba|llama|mamba2|minimax|ministral|mistral|mixtral|"
    r"nanochat|nemotron|olmo|persimmon|phi|qwen|reformer|rembert|rwkv|seed_oss|stablelm|xlstm).*"
    r"|glm|gpt_neox|granite"
)


def ties_by_default(model_type: object) -> bool:
    """The default of `tie_word_embeddings`. Before version 5, transformers left it out when it was true."""
    return isinstance(model_type, str) and not _UNTIED.fullmatch(model_type)
