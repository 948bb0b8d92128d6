"""Converts LLaVA's original format, which Functionary's vision model has, to Hugging Face's."""

import ast
import re
import shutil
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from beamsplit import families, hub
from beamsplit.errors import ConfigError
from beamsplit.legacy.conversion import Conversion
from beamsplit.legacy.shards import Shard, rename
from beamsplit.settings import ModelSettings

FUNCTIONARY_PLACEHOLDER = "<|reserved_special_token_250|>"
EMBEDDINGS, HEAD = "language_model.model.embed_tokens.weight", "language_model.lm_head.weight"
TOWER = "vision_tower.vision_model."
# These are the names on the hub, which vLLM needs and transformers translates.
NAMES = {
    r".*\.(inv_freq|position_ids)$": None,
    r"model\.vision_tower\.vision_tower\.(vision_model\.)?": TOWER,
    r"model\.mm_projector\.0\.": "multi_modal_projector.linear_1.",
    r"model\.mm_projector\.2\.": "multi_modal_projector.linear_2.",
    r"model\.image_newline": "image_newline",
    r"(?=model\.(embed_tokens|layers|norm)\.|lm_head\.)": "language_model.",
}
CLIP_NAMES = {
    r".*\.position_ids$": None,
    r"vision_model\.|(?=embeddings|encoder|pre_layrnorm|post_layernorm)": TOWER,
    r"": None,
}
# Checkpoints built on Vicuna have no template: their prompt was in LLaVA's code.
VICUNA_TEMPLATE = (
    "{% for m in messages %}{{ '' if m.role == 'system' else m.role | upper ~ ': ' }}"
    "{{ m.content }}{{ eos_token if m.role == 'assistant' else ' ' }}{% endfor %}"
    "{{ 'ASSISTANT:' if add_generation_prompt }}"
)


class OriginalLlava(Conversion):
    @staticmethod
    def recognises(config: dict[str, Any]) -> bool:
        return "LlavaLlamaForCausalLM" in (config.get("architectures") or ())

    def __init__(self, settings: ModelSettings, source: Path, config: dict[str, Any]) -> None:
        super().__init__(settings, source, config)
        self._shape = config.get("image_aspect_ratio") or "square"
        self._feature = config.get("mm_vision_select_feature", "patch")
        self._tiled = self._shape == "anyres"
        self.family = families.LLAVA_NEXT if self._tiled else families.LLAVA
        merge = config.get("mm_patch_merge_type", "flat")
        self._require("image_aspect_ratio", self._shape, "anyres", "pad", "square")
        self._require("mm_patch_merge_type", merge, "spatial_unpad" if self._tiled else "flat")
        self._require("mm_vision_select_feature", self._feature, "patch", "cls_patch")
        self._require("mm_projector_type", config.get("mm_projector_type"), "mlp2x_gelu")
        self._require("mm_use_im_start_end", config.get("mm_use_im_start_end", False), False)
        for key in ("mm_vision_tower", *(["image_grid_pinpoints"] if self._tiled else [])):
            if not config.get(key):
                raise ConfigError(f"{settings.source} cannot be converted: it has no {key}")

    @cached_property
    def _tower(self) -> Path:
        try:
            return hub.fetch_small_files(self.config["mm_vision_tower"])
        except ConfigError as error:
            raise ConfigError(f"mm_vision_tower in {self.source}/config.json: {error}") from None

    def _list_inputs(self) -> list[Path]:
        return [*super()._list_inputs(), self._tower]

    def _write_small_files(self, folder: Path) -> None:
        import transformers

        text, vision = self._build_text_config(), self._load_vision_config()
        tokenizer = self._load_tokenizer(text)
        is_functionary = FUNCTIONARY_PLACEHOLDER in tokenizer.get_added_vocab()
        placeholder = FUNCTIONARY_PLACEHOLDER if is_functionary else "<image>"
        tokenizer.add_tokens([placeholder], special_tokens=True)
        if len(tokenizer) > text.vocab_size:
            text.vocab_size = -(-len(tokenizer) // 64) * 64

        prefix = "LlavaNext" if self._tiled else "Llava"
        strategy = "default" if self._feature == "patch" else "full"
        grids = {"image_grid_pinpoints": self._list_grids(vision.image_size)} if self._tiled else {}
        getattr(transformers, f"{prefix}Config")(
            architectures=[f"{prefix}ForConditionalGeneration"],
            text_config=text,
            vision_config=vision,
            image_token_index=tokenizer.convert_tokens_to_ids(placeholder),
            image_seq_length=(vision.image_size // vision.patch_size) ** 2,
            vision_feature_layer=self.config.get("mm_vision_select_layer", -2),
            vision_feature_select_strategy=strategy,
            tie_word_embeddings=False,
            dtype=text.dtype,
            **grids,
        ).save_pretrained(folder)
        images = getattr(transformers, f"{prefix}ImageProcessor").from_pretrained(
            self._tower, do_pad=self._shape != "square", **grids
        )
        getattr(transformers, f"{prefix}Processor")(
            images,
            tokenizer,
            chat_template=tokenizer.chat_template or VICUNA_TEMPLATE,
            image_token=placeholder,
            patch_size=vision.patch_size,
            num_additional_image_tokens=1,
            vision_feature_select_strategy=strategy,
        ).save_pretrained(folder)
        if (defaults := self.source / "generation_config.json").exists():
            shutil.copyfile(defaults, folder / defaults.name)

    def _build_text_config(self) -> Any:
        from transformers import LlamaConfig

        known = {*LlamaConfig().to_dict(), "rope_theta", "rope_scaling", "torch_dtype"}
        kept = {key: self.config[key] for key in (known - {"model_type"}) & self.config.keys()}
        own = {"architectures": ["LlamaForCausalLM"], "tie_word_embeddings": False}
        return LlamaConfig.from_dict(kept | own)

    def _load_vision_config(self) -> Any:
        from transformers import CLIPVisionConfig

        stated, _ = CLIPVisionConfig.get_config_dict(self._tower)
        self._require("vision tower", stated.get("model_type"), "clip", "clip_vision_model")
        return CLIPVisionConfig.from_pretrained(self._tower)

    def _list_grids(self, tile: int) -> list[list[int]]:
        """Lists heights and widths. The original has widths first, or a range: (1x1),...,(3x3)."""
        stated = self.config["image_grid_pinpoints"]
        if isinstance(stated, str) and (ends := re.findall(r"\((\d+)x(\d+)\)", stated)):
            columns, rows = (range(int(ends[0][i]), int(ends[-1][i]) + 1) for i in (0, 1))
            stated = [(across * tile, down * tile) for across in columns for down in rows]
        elif isinstance(stated, str):
            stated = ast.literal_eval(stated)
        return [[height, width] for width, height in stated]

    def _convert_shards(self, converted: dict[str, Any]) -> Iterator[Shard]:
        names: set[str] = set()
        head: Shard = {}
        for original in self._read_source_shards(self.settings.source, self.source):
            shard = rename(original, NAMES)
            for name in shard.keys() & {EMBEDDINGS, HEAD}:
                shard[name] = _grow(shard[name], converted["text_config"]["vocab_size"])
            if EMBEDDINGS in shard:
                head = {HEAD: shard[EMBEDDINGS]}
            names |= shard.keys()
            yield shard
        if HEAD not in names:
            yield head
        # A tower that was not trained is not saved with the checkpoint.
        if not any(name.startswith(TOWER) for name in names):
            for original in self._read_source_shards(self.config["mm_vision_tower"], self._tower):
                yield rename(original, CLIP_NAMES)


def _grow(table: Any, rows: int) -> Any:
    """Adds rows. Each is the mean of the old ones, so that its logit is never the highest."""
    import torch

    if len(table) >= rows:
        return table
    mean = table.mean(0, dtype=torch.float32).to(table.dtype)
    return torch.cat([table, mean.expand(rows - len(table), -1)])
