"""What an image processor does to a picture, read from preprocessor_config.json or from timm's config."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from onnx_autodiff.compiler.errors import AutodiffError
from onnx_autodiff.compiler.hub.companions import Companions
from onnx_autodiff.compiler.messages import listing

Size = tuple[int, int]  # Height and width.

MAX_SIDE = 8_192  # Of a size in the settings.

_RESAMPLING = {"nearest": 0, "lanczos": 1, "bilinear": 2, "bicubic": 3, "box": 4, "hamming": 5}
_IMAGENET = {"image_mean": (0.485, 0.456, 0.406), "image_std": (0.229, 0.224, 0.225)}
_OPENAI = {
    "image_mean": (0.48145466, 0.4578275, 0.40821073),
    "image_std": (0.26862954, 0.26130258, 0.27577711),
}
_COMMON: dict[str, Any] = {
    "do_resize": True,
    "size": 224,
    "default_to_square": True,  # Whether one number is both sides, or the shorter one.
    "resample": _RESAMPLING["bicubic"],
    "do_center_crop": False,
    "crop_size": 224,
    "do_rescale": True,
    "rescale_factor": 1 / 255,
    "do_normalize": True,
    "image_mean": 0.5,
    "image_std": 0.5,
}
_CROPPING = {"default_to_square": False, "do_center_crop": True}
_MOBILENET = {**_CROPPING, "size": 256, "resample": _RESAMPLING["bilinear"]}
# What each processor of transformers assumes for a setting that its file leaves out.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "Beit": {},
    "Bit": _CROPPING | _OPENAI,
    "CLIP": _CROPPING | _OPENAI,
    "ConvNext": {"size": 384, "default_to_square": False, "crop_pct": 0.875},
    "DeiT": {"size": 256, "do_center_crop": True},
    "EfficientNet": {"size": 346, "crop_size": 289, "rescale_offset": False, "include_top": True},
    "Levit": _CROPPING | _IMAGENET,
    "MobileNetV1": _MOBILENET,
    "MobileNetV2": _MOBILENET,
    "MobileViT": {**_CROPPING, "crop_size": 256, "do_flip_channel_order": True},
    "PoolFormer": {**_CROPPING, **_IMAGENET, "crop_pct": 0.9},
    "Pvt": _IMAGENET,
    "Siglip": {"size": (224, 224), "default_to_square": False},
    "ViT": {"resample": _RESAMPLING["bilinear"]},
}
# For a file that names no processor. Other model types are their processor's name.
_MODEL_TYPES = {
    **dict.fromkeys(["convnextv2", "cvt", "regnet", "resnet"], "ConvNext"),
    **dict.fromkeys(["dinat", "ijepa", "swiftformer", "swin", "swinv2", "vit_mae", "vit_msn"], "ViT"),
    **dict.fromkeys(["dinov2", "focalnet", "hiera"], "Bit"),
    "data2vec-vision": "Beit",
    "mobilevitv2": "MobileViT",
    "pvt_v2": "Pvt",
}
# Pictures are RGB already, and the others concern segmentation maps.
_HARMLESS = {"do_convert_rgb", "do_reduce_labels", "do_flip_channels"}


@dataclass(frozen=True)
class ImageSettings:
    """The steps, in their order."""

    resize: int | Size | None  # One number is the shorter side.
    resample: int
    crops: tuple[Size, ...]  # Each at the centre.
    scale: float
    normalizations: tuple[tuple[Any, Any], ...]  # Means and deviations: one for each channel, or for all.
    bgr: bool = False
    rounds_crop: bool = False  # torchvision rounds the corner of a crop to even; transformers rounds it down.


def read_image_settings(companions: Companions, model_size: Size | None) -> ImageSettings:
    given = companions.json("preprocessor_config.json") or companions.json("processor_config.json").get(
        "image_processor"
    )
    timm = (given or companions.config).get("pretrained_cfg")
    if not (given or timm):
        raise AutodiffError(
            f"Pictures need the model's preprocessor_config.json, and {companions.folder} has none. "
            "Name a folder that has one with --processor DIR or --processor hf://OWNER/REPO."
        )
    try:
        return (
            _from_timm(timm, model_size) if timm else _from_transformers(dict(given or {}), companions.config)
        )
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        raise AutodiffError(
            f"The image processor in {companions.folder} cannot be used: {error}. "
            "Name another with --processor, or pass arrays that you have prepared."
        ) from error


def _processor(given: Mapping[str, Any], config: Mapping[str, Any]) -> str:
    model_type = str(config.get("model_type", "one without a name"))
    declared = given.get("image_processor_type") or given.get("feature_extractor_type")
    name = re.sub(
        "(ImageProcessor|FeatureExtractor)(Fast|Pil)?$|_",
        "",
        declared or _MODEL_TYPES.get(model_type, model_type),
    )
    for known in _DEFAULTS:
        if known.lower() == name.lower():
            return known
    raise ValueError(
        f"{declared or model_type} is not among the known ones, {listing(list(_DEFAULTS), len(_DEFAULTS))}"
    )


def _from_transformers(given: dict[str, Any], config: Mapping[str, Any]) -> ImageSettings:
    name = _processor(given, config)
    defaults = _COMMON | _DEFAULTS[name]
    for key, value in given.items():
        if (
            value
            and (key.startswith("do_") or key == "use_square_size")
            and key not in {*defaults, *_HARMLESS}
        ):
            raise ValueError(f"its setting {key} is not supported")
    settings = defaults | {key: value for key, value in given.items() if value is not None}

    resize: int | Size | None = None
    crops: list[Size] = []
    if settings["do_resize"]:
        resize, crops = _resize(name, _size(settings, "size", settings["default_to_square"]), settings)
    if settings["do_center_crop"]:
        crops.append(_both_sides(_size(settings, "crop_size", True)))
    mean, std = _channels(settings, "image_mean"), _channels(settings, "image_std")
    steps: list[tuple[Any, Any]] = [(mean, std)] if settings["do_normalize"] and name != "MobileViT" else []
    if name == "EfficientNet":
        offset = settings["do_rescale"] and settings["rescale_offset"]
        steps = [(1, 1)] * bool(offset) + steps + [(0, std)] * bool(settings["include_top"])
    if settings["resample"] not in _RESAMPLING.values():
        raise ValueError(f"its resample {settings['resample']!r} is not one of Pillow's filters")
    scale = float(settings["rescale_factor"]) if settings["do_rescale"] else 1.0
    bgr = name == "MobileViT" and bool(settings["do_flip_channel_order"])
    return ImageSettings(resize, int(settings["resample"]), tuple(crops), scale, tuple(steps), bgr)


def _resize(name: str, size: int | Size, settings: Mapping[str, Any]) -> tuple[int | Size, list[Size]]:
    """Return what a processor really resizes to for its `size`, and any crop that is part of that."""
    if name == "ConvNext":
        if not isinstance(size, int):
            raise ValueError("its size has no shortest_edge")
        return (_side(size / settings["crop_pct"]), [(size, size)]) if size < 384 else ((size, size), [])
    if name == "PoolFormer":
        height, width = (_side(side / settings["crop_pct"]) for side in _both_sides(size))
        return height if height == width else (height, width), []
    if name == "Levit" and isinstance(size, int):
        return _side(256 / 224 * size), []
    return size, []


def _from_timm(given: Mapping[str, Any], model_size: Size | None) -> ImageSettings:
    """Return timm's transform for evaluation, at the size that the model was exported for."""
    settings = {
        "input_size": (3, 224, 224),
        "mean": _IMAGENET["image_mean"],
        "std": _IMAGENET["image_std"],
        **given,
    }
    height, width = model_size or map(_side, settings["input_size"][1:])
    share, mode = settings.get("crop_pct") or 0.875, settings.get("crop_mode") or "center"
    enlarged = _side(height / share), _side(width / share)
    if mode != "squash" and (mode != "center" or height != width):
        raise ValueError(f"its crop_mode '{mode}' is not supported at {height} x {width}")
    interpolation = settings.get("interpolation") or "bicubic"
    if interpolation not in _RESAMPLING:
        raise ValueError(f"its interpolation '{interpolation}' is not one of Pillow's filters")
    normalization = _channels(settings, "mean"), _channels(settings, "std")
    resize = enlarged if mode == "squash" else enlarged[0]
    crop = height, width
    return ImageSettings(
        resize, _RESAMPLING[interpolation], (crop,), 1 / 255, (normalization,), rounds_crop=True
    )


def _size(settings: Mapping[str, Any], key: str, square: bool) -> int | Size:
    value = settings[key]
    if isinstance(value, dict):
        value = {name: side for name, side in value.items() if side is not None}
    match value:
        case int():
            return _both_sides(_side(value)) if square else _side(value)
        case {"shortest_edge": side} if len(value) == 1:
            return _side(side)
        case [height, width] | {"height": height, "width": width}:
            return _side(height), _side(width)
    raise ValueError(f"its {key} {value} is not supported")


def _side(pixels: float) -> int:
    if not 1 <= pixels <= MAX_SIDE:
        raise ValueError(f"a side of {pixels:g} pixels is not between 1 and {MAX_SIDE:,}")
    return int(pixels)


def _both_sides(size: int | Size) -> Size:
    return (size, size) if isinstance(size, int) else size


def _channels(settings: Mapping[str, Any], key: str) -> tuple[float, ...]:
    values = settings[key] if isinstance(settings[key], list | tuple) else [settings[key]] * 3
    if len(values) != 3 or (key.endswith("std") and not all(values)):
        raise ValueError(f"its {key} {settings[key]} does not suit three channels")
    return tuple(map(float, values))
