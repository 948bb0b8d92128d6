"""Reads sentence-transformers' modules.json, and the config of each module after the first."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from beamsplit.checkpoints.ignored import name_unread_keys
from beamsplit.errors import ConfigError
from beamsplit.hub import read_optional_json

# Older files have a switch for each mode. The vectors of several are joined in this order.
POOLING_SWITCHES = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
WIRING = ("module_input_name", "module_output_name")
WIDTH_KEYS = ("embedding_dimension", "word_embedding_dimension")
# The keys that each module's config.json can hold. All are honoured.
KEYS = {
    "Pooling": {*POOLING_SWITCHES, *WIDTH_KEYS, "pooling_mode", "include_prompt"},
    "Dense": {
        *WIRING,
        "in_features",
        "out_features",
        "bias",
        "activation_function",
        "use_residual",
    },
    "LayerNorm": {"dimension"},
    "Normalize": {*WIRING},
    "LogitScore": {"true_token_id", "false_token_id", "module_input_name"},
}
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")


@dataclass(frozen=True)
class Module:
    kind: str
    """The name of its class."""
    path: str
    options: Mapping[str, Any]


@dataclass(frozen=True)
class Layer:
    """A layer that follows the pooling."""

    kind: Literal["Dense", "LayerNorm"]
    path: str
    """Its folder, inside the checkpoint's."""
    width: int
    activation: str | None = None
    """The full name of a class in `torch.nn`. A Dense layer that names none has Tanh."""
    has_residual: bool = False

    def find_weights(self, folder: Path) -> Path:
        for name in WEIGHT_FILES:
            if (path := folder / self.path / name).exists():
                return path
        raise ConfigError(
            f"{folder / self.path / WEIGHT_FILES[0]} is missing; "
            "save the model again with sentence-transformers"
        )


def read_modules(folder: Path) -> list[Module]:
    """Reads the modules in the order that they run.

    Dropout does nothing outside training, and is left out."""
    modules = []
    for listed in read_optional_json(folder / "modules.json"):
        kind, path = read_class_name(listed["type"]), listed["path"]
        if not listed["type"].startswith("sentence_transformers."):
            raise ConfigError(
                f"its modules.json lists {listed['type']}, and only sentence-transformers' own "
                "modules are served"
            )
        if kind == "Transformer" and path:
            raise ConfigError(
                f"its transformer is in the folder {path}; "
                "save the model again with sentence-transformers"
            )
        options = read_optional_json(folder / path / "config.json") if kind in KEYS else {}
        if kind != "Dropout":
            modules.append(Module(kind, path, options))
    return modules


def name_ignored(modules: list[Module]) -> Iterator[str]:
    for module in modules:
        known = KEYS.get(module.kind, ())
        yield from name_unread_keys(f"{module.path}/config.json", module.options, known)


def read_modes(pooling: Module) -> tuple[str, ...]:
    switched_on = [mode for switch, mode in POOLING_SWITCHES.items() if pooling.options.get(switch)]
    stated = pooling.options.get("pooling_mode") or switched_on or "mean"
    modes = (stated,) if isinstance(stated, str) else tuple(stated)
    if unknown := set(modes) - set(POOLING_SWITCHES.values()):
        known = ", ".join(POOLING_SWITCHES.values())
        raise ConfigError(f"its pooling_mode is {min(unknown)!r}; these are served: {known}")
    return modes


def read_layers(modules: list[Module], result: str) -> tuple[Layer, ...]:
    """Reads the layers that follow the pooling. The last must write the feature `result`."""
    written = "sentence_embedding"
    for module in modules:
        if (read := module.options.get(WIRING[0], "sentence_embedding")) != written:
            raise ConfigError(f"its module {module.path} reads {read}, and not {written}")
        written = module.options.get(WIRING[1]) or read
    if written != result:
        raise ConfigError(f"its last module writes {written}, and not {result}")
    return tuple(_read_layer(module) for module in modules if module.kind != "Normalize")


def _read_layer(module: Module) -> Layer:
    options, width = module.options, "dimension" if module.kind == "LayerNorm" else "out_features"
    if width not in options:
        raise ConfigError(f"{module.path}/config.json is missing, or has no {width}")
    if module.kind == "LayerNorm":
        return Layer("LayerNorm", module.path, options[width])
    activation = options.get("activation_function")
    if activation and not activation.startswith("torch.nn."):
        raise ConfigError(f"the activation of {module.path} is {activation}, not one of torch.nn")
    return Layer(
        "Dense", module.path, options[width], activation, bool(options.get("use_residual"))
    )


def read_class_name(path: str) -> str:
    return path.rpartition(".")[2]
