"""How many tokens a model takes, from the files that say so."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.hub.companions import Companions

# The limit where no file states one. transformers writes 1e30 for that.
MAX_TOKENS = 2**20

# These number their positions from the padding id plus one, so the first rows of their table are not used.
_OFFSET_POSITIONS = {
    "camembert",
    "data2vec-text",
    "ibert",
    "longformer",
    "mpnet",
    "roberta",
    "roberta-prelayernorm",
    "xlm-roberta",
    "xlm-roberta-xl",
    "xmod",
}
# These have relative positions only, whatever `n_positions` says.
_RELATIVE_POSITIONS = {"mt5", "t5"}


def length_limit(companions: Companions, settings: Mapping[str, Any], max_length: int | None) -> int:
    """Return `max_length` if the model has that many positions, or the least limit that its files state."""
    positions = _positions(companions)
    if max_length is None:
        trained_on = companions.json("sentence_bert_config.json").get("max_seq_length")
        return _least(positions, settings.get("model_max_length", settings.get("max_len")), trained_on)
    if max_length > positions:
        raise AutodiffError(
            f"--max-length is {max_length:,}, and the model takes at most {positions:,} tokens."
        )
    return max_length


def _positions(companions: Companions) -> int:
    config = companions.config
    model_type = config.get("model_type")
    if model_type in _RELATIVE_POSITIONS:
        return MAX_TOKENS
    positions = _least(config.get("max_position_embeddings"), config.get("n_positions"))
    if model_type in _OFFSET_POSITIONS:
        pad_id = config.get("pad_token_id")
        positions -= 1 + (pad_id if isinstance(pad_id, int) else 1)
    return _least(positions, companions.json("genai_config.json").get("model", {}).get("context_length"))


def _least(*limits: object) -> int:
    return int(
        min([MAX_TOKENS, *(limit for limit in limits if isinstance(limit, int | float) and limit >= 1)])
    )
