"""A tokenizer's files, combined as transformers combines them.

For the common tokenizer classes transformers takes the vocabulary from tokenizer.json, and the steps before
it from the class and tokenizer_config.json. For other classes tokenizer.json holds as it is written.
"""

from __future__ import annotations

from dataclasses import dataclass
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.extras import require_extra
from onnx_autodiff.compiler.hub.companions import Companions

if TYPE_CHECKING:
    import tokenizers


Settings = dict[str, Any]


@dataclass(frozen=True)
class _Family:
    classes: str
    model_types: str
    tokens: dict[str, str]


_BERT = _Family(
    "Bert ConvBert DistilBert Electra MobileBert SqueezeBert",
    "bert convbert distilbert electra ernie megatron-bert mobilebert nomic_bert squeezebert",
    {"unk": "[UNK]", "sep": "[SEP]", "pad": "[PAD]", "cls": "[CLS]", "mask": "[MASK]"},
)
_ROBERTA = _Family(
    "Roberta Bart Longformer",
    "roberta bart data2vec-text ibert longformer roberta-prelayernorm",
    {
        "bos": "<s>",
        "eos": "</s>",
        "unk": "<unk>",
        "sep": "</s>",
        "pad": "<pad>",
        "cls": "<s>",
        "mask": "<mask>",
    },
)
_MPNET = _Family("MPNet", "mpnet", _ROBERTA.tokens | {"unk": "[UNK]"})
_XLM_ROBERTA = _Family("XLMRoberta", "xlm-roberta xmod", _ROBERTA.tokens)
_T5 = _Family("T5", "t5 mt5", {"eos": "</s>", "unk": "<unk>", "pad": "<pad>"})
_GPT2 = _Family(
    "GPT2", "gpt2 gpt_neo gptj opt starcoder2", dict.fromkeys(["bos", "eos", "unk"], "<|endoftext|>")
)
_LLAMA = _Family("Llama", "llama", {"bos": "<s>", "eos": "</s>", "unk": "<unk>"})
_FAMILIES = _BERT, _ROBERTA, _MPNET, _XLM_ROBERTA, _T5, _GPT2, _LLAMA

_TOKEN_FLAGS = "single_word", "lstrip", "rstrip", "normalized", "special"


@dataclass(frozen=True)
class TokenizerFiles:
    backend: tokenizers.Tokenizer  # It neither pads nor cuts.
    settings: Settings  # Those of tokenizer_config.json, with the defaults that the other files give.
    special_tokens: dict[str, str]  # Such as "eos_token".


def read_tokenizer(companions: Companions) -> TokenizerFiles:
    require_extra("data", "tokenizers", "Text")
    if not (release := version("tokenizers")).startswith("0."):
        raise AutodiffError(
            f"Text needs tokenizers below 1, and this is {release}: pip install 'tokenizers<1'."
        )
    settings = dict(companions.json("tokenizer_config.json"))
    if "added_tokens_decoder" not in settings:  # Older folders keep their tokens in files of their own.
        settings |= companions.json("special_tokens_map.json")
    family, trusted = _family(settings, companions.config)
    added_tokens = companions.json("added_tokens.json")
    has_file = companions.path("tokenizer.json") is not None
    try:
        backend = _open(companions, family, settings)
        if family and (trusted or not has_file) and _rebuild(backend, family, settings):
            settings = {f"{name}_token": token for name, token in family.tokens.items()} | settings
        special_tokens = _add_tokens(backend, settings, added_tokens)
        if not has_file:
            _frame(backend, family, settings, special_tokens)
        elif backend.post_processor is None:
            _frame(backend, None, {}, special_tokens)
    except AutodiffError:
        raise
    except Exception as error:  # The library raises Exception itself.
        raise AutodiffError(
            f"The tokenizer in {companions.folder} cannot be read: {error}. "
            "Download it again, or name another with --processor."
        ) from error
    if backend.truncation:
        settings.setdefault("truncation_side", backend.truncation["direction"])
    if backend.padding:
        special_tokens.setdefault("pad_token", backend.padding["pad_token"])
    backend.no_truncation()
    backend.no_padding()
    backend.encode_special_tokens = bool(settings.get("split_special_tokens"))
    return TokenizerFiles(backend, settings, special_tokens)


def _family(settings: Settings, config: Settings) -> tuple[_Family | None, bool]:
    """Return the family of the tokenizer's class, and whether transformers trusts it over tokenizer.json."""
    model_type = config.get("model_type")
    by_model = next((family for family in _FAMILIES if model_type in family.model_types.split()), None)
    declared = settings.get("tokenizer_class") or config.get("tokenizer_class")
    if not declared:
        return by_model, by_model is not _LLAMA
    name = str(declared).removesuffix("Fast").removesuffix("Tokenizer")
    by_class = next((family for family in _FAMILIES if name in family.classes.split()), None)
    return by_class, by_model is not None or not model_type


def _open(companions: Companions, family: _Family | None, settings: Settings) -> Any:
    from tokenizers import Tokenizer, decoders, models

    if path := companions.path("tokenizer.json"):
        return Tokenizer.from_file(str(path))
    words, vocabulary, merges = map(companions.path, ["vocab.txt", "vocab.json", "merges.txt"])
    backend: Any
    if words and family in (_BERT, _MPNET):
        unknown = _text(settings.get("unk_token", "[UNK]"))
        backend = Tokenizer(models.WordPiece.from_file(str(words), unk_token=unknown))
        backend.decoder = decoders.WordPiece()
    elif vocabulary and merges and family in (_ROBERTA, _GPT2):
        backend = Tokenizer(models.BPE.from_file(str(vocabulary), str(merges)))
        backend.decoder = decoders.ByteLevel()
    else:
        raise AutodiffError(
            f"Text needs the model's tokenizer, and {companions.folder} has no tokenizer.json. Name a folder "
            "that has one with --processor DIR or --processor hf://OWNER/REPO. "
            "AutoTokenizer's save_pretrained writes it from a tokenizer's other files."
        )
    return backend


def _rebuild(backend: Any, family: _Family, settings: Settings) -> bool:
    """Set the class's normalizer and pre-tokenizer. Return False if the vocabulary is of another kind."""
    from tokenizers import decoders, models, normalizers, pre_tokenizers

    byte_level = isinstance(backend.decoder, decoders.ByteLevel)
    prefix_space = settings.get("add_prefix_space")
    if family in (_BERT, _MPNET) and isinstance(backend.model, models.WordPiece):
        backend.normalizer = normalizers.BertNormalizer(
            handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
            strip_accents=settings.get("strip_accents"),
            lowercase=settings.get("do_lower_case", True),
        )
        backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    elif family in (_ROBERTA, _GPT2) and byte_level:
        backend.normalizer = normalizers.Sequence([])
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(prefix_space))
    elif family is _LLAMA and isinstance(backend.model, models.BPE) and not byte_level:
        scheme = "never" if prefix_space is False else "always" if settings.get("legacy") else "first"
        backend.normalizer = normalizers.Sequence([])
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    elif family in (_XLM_ROBERTA, _T5) and isinstance(backend.model, models.Unigram):
        scheme = "never" if family is _XLM_ROBERTA and prefix_space is False else "always"
        steps = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(prepend_scheme=scheme)]
        backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
    else:
        return False
    return True


def _text(token: str | Settings) -> str:
    return token if isinstance(token, str) else str(token["content"])


def _add_tokens(backend: Any, settings: Settings, added_tokens: dict[str, int]) -> dict[str, str]:
    """Add the tokens that the settings list, and return the special ones that have names."""
    from tokenizers import AddedToken

    def added(token: str | Settings, **flags: bool) -> Any:
        given = (
            {} if isinstance(token, str) else {flag: token[flag] for flag in _TOKEN_FLAGS if flag in token}
        )
        return AddedToken(_text(token), **(given | flags))

    named = {name: token for name, token in settings.items() if name.endswith("_token")}
    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
    if isinstance(extra, dict):
        named, extra = named | extra, []
    named = {name: token for name, token in named.items() if token and isinstance(token, str | dict)}
    special = {_text(token): token for token in [*named.values(), *extra]}

    known = {token.content for token in backend.get_added_tokens_decoder().values()}
    listed = settings.get("added_tokens_decoder") or {
        index: {"content": text, "special": text in special, "normalized": text not in special}
        for text, index in added_tokens.items()
        if text not in known
    }
    backend.add_tokens([added(listed[index]) for index in sorted(listed, key=int)])
    known |= {_text(token) for token in listed.values()}
    backend.add_tokens([added(token, special=True) for text, token in special.items() if text not in known])
    return {name: _text(token) for name, token in named.items()}


def _frame(backend: Any, family: _Family | None, settings: Settings, tokens: dict[str, str]) -> None:
    """Say which special tokens go around a text, where tokenizer.json does not."""
    from tokenizers import processors

    def with_id(name: str) -> tuple[str, int]:
        return tokens[f"{name}_token"], backend.token_to_id(tokens[f"{name}_token"])

    if family is _BERT:
        backend.post_processor = processors.BertProcessing(with_id("sep"), with_id("cls"))
    elif family in (_ROBERTA, _MPNET):
        backend.post_processor = processors.RobertaProcessing(with_id("sep"), with_id("cls"))
    else:
        before, after = (
            [with_id(name)] if settings.get(f"add_{name}_token") else [] for name in ("bos", "eos")
        )
        first, second = ([*dict(before), text, *dict(after)] for text in ("$A", "$B"))
        pair = [*first, *(f"{piece}:1" for piece in second)]
        backend.post_processor = processors.TemplateProcessing(
            first, pair, list(dict(before + after).items())
        )
