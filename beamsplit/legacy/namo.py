"""Converts Namo-500M V1 to a Qwen2 checkpoint with a tower and a connector beside it."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from beamsplit.errors import ConfigError
from beamsplit.families import Family, Geometry
from beamsplit.hub import read_optional_json
from beamsplit.legacy.conversion import Conversion
from beamsplit.legacy.shards import Shard, rename
from beamsplit.settings import ModelSettings

NAMO = Family(
    "namo",
    geometry=Geometry("beamsplit.legacy.namo_geometry:read_edges", ("LlavaProcessor",)),
    model_class="beamsplit.legacy.namo_model:NamoModel",
    model_inputs="beamsplit.legacy.namo_model:build_namo_inputs",
)
PLACEHOLDER = "<image>"
LONGEST_EDGE, SHORTEST_EDGE = 714, 28
SHORTEST_EDGE_UNDER_A_STATED_LONGEST = 42
TOWER_SIZES = {
    "hidden_size": 1024,
    "intermediate_size": 2816,
    "num_attention_heads": 8,
    "patch_size": 14,
    "rms_norm_eps": 1e-5,
}

TOWER = r"namo\.ve\.vision_tower\."
BLOCK, LAYER = TOWER + r"trunk\.blocks\.(\d+)\.", r"tower.encoder.layers.\1."
# Some of Namo's releases have a `0.` in these names, and others do not.
CONNECTOR = r"namo\.conn_ve_llm\.layers\.(?:0\.)?linear_proj\."
NAMES = {
    r"namo\.llm\.": "model.",
    r"lm_head\.": "lm_head.",
    TOWER + r"preprocessor\.patchifier\.proj": "tower.embeddings.patch_embed",
    TOWER + r"preprocessor\.patchifier\.norm": "tower.embeddings.rms_norm",
    TOWER + r"trunk\.post_trunk_norm": None,
    BLOCK + r"attn\.qkv": LAYER + "attention.qkv_proj",
    BLOCK + r"attn\.proj": LAYER + "attention.out_proj",
    BLOCK + r"mlp\.fc1": LAYER + "ffn.gate_proj",
    BLOCK + r"mlp\.fc3": LAYER + "ffn.up_proj",
    BLOCK + r"mlp\.fc2": LAYER + "ffn.down_proj",
    BLOCK + r"norm_(\d)": LAYER + r"rms_norm\2",
    CONNECTOR + "linear_proj": "connector.merge",
    CONNECTOR + "norm1": "connector.norm",
    CONNECTOR + "gate_proj": "connector.gate",
    CONNECTOR + "dense_h_to_4h": "connector.up",
    CONNECTOR + "dense_4h_to_h": "connector.down",
}


class Namo(Conversion):
    family = NAMO

    @staticmethod
    def recognises(config: dict[str, Any]) -> bool:
        return config.get("model_type") == "namo"

    def __init__(self, settings: ModelSettings, source: Path, config: dict[str, Any]) -> None:
        super().__init__(settings, source, config)
        self._text, self._vision = (config.get(f"{k}_config") or {} for k in ("text", "vision"))
        tower = f"{self._vision.get('model_type')} {self._vision.get('_name_or_path')}".lower()
        if "siglip" in tower:
            raise ConfigError(
                f"{settings.source} has a SigLIP tower, as Namo V2 does. Too little of that design "
                "is published to rebuild it; use Namo-500M-V1"
            )
        if not settings.spec.takes_custom_models:
            raise ConfigError(f"{settings.engine} cannot run Namo; use the transformers engine")
        self._require("tower", self._vision.get("model_type"), "aimv2")
        for key in ("qkv_bias", "use_bias"):
            self._require(key, self._vision.get(key, False), False)
        self._require("language model", self._text.get("model_type"), "qwen2")
        self._require("conn_ve_llm_type", config.get("conn_ve_llm_type"), "pixelshuffle_2x")
        strategy = config.get("vision_feature_select_strategy", "same")
        self._require("vision_feature_select_strategy", strategy, "same")

    def _write_small_files(self, folder: Path) -> None:
        from transformers import CLIPImageProcessor, LlavaProcessor, Qwen2Config

        config = Qwen2Config.from_dict(self._text)
        tokenizer = self._load_tokenizer(config)
        tokenizer.add_tokens([PLACEHOLDER], special_tokens=True)
        images = read_optional_json(self.source / "preprocessor_config.json")
        tower = {key: self._vision.get(key, usual) for key, usual in TOWER_SIZES.items()}
        # The blocks after the one whose output is used are left out.
        blocks = range(1, self._vision.get("num_hidden_layers", 24) + 1)
        tower["num_hidden_layers"] = blocks[self.config.get("vision_feature_layer", -2)]
        config.update(
            {
                "tower": tower,
                "image_token_id": tokenizer.convert_tokens_to_ids(PLACEHOLDER),
                "image_cell": 2 * tower["patch_size"],
                "image_edges": self._choose_edges(images.get("size") or {}),
                "dtype": self.config.get("dtype") or self.config.get("torch_dtype"),
            }
        )
        config.save_pretrained(folder)
        # The media tier has sized the image, so the processor only normalises it.
        colours = {key: images[key] for key in ("image_mean", "image_std") if key in images}
        LlavaProcessor(
            CLIPImageProcessor(do_resize=False, do_center_crop=False, **colours),
            tokenizer,
            chat_template=tokenizer.chat_template,
        ).save_pretrained(folder)
        defaults = read_optional_json(self.source / "generation_config.json")
        (folder / "generation_config.json").write_text(json.dumps(defaults))

    def _choose_edges(self, size: dict[str, int]) -> list[int]:
        shortest = size.get("shortest_edge", SHORTEST_EDGE)
        if longest := self.config.get("longest_edge"):
            shortest = SHORTEST_EDGE_UNDER_A_STATED_LONGEST
        return [
            self.config.get("shortest_edge") or shortest,
            longest or size.get("longest_edge", LONGEST_EDGE),
        ]

    def _convert_shards(self, converted: dict[str, Any]) -> Iterator[Shard]:
        used = "|".join(map(str, range(converted["tower"]["num_hidden_layers"])))
        names = {TOWER + rf"trunk\.blocks\.(?!({used})\.)": None, **NAMES}
        for original in self._read_source_shards(self.settings.source, self.source):
            shard = rename(original, names)
            for name in [name for name in shard if "qkv_proj" in name]:
                for letter, part in zip("qkv", shard.pop(name).chunk(3), strict=True):
                    shard[name.replace("qkv", letter)] = part.clone()
            yield shard
