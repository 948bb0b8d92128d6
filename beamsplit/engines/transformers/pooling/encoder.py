"""One forward pass of an embedding model or a cross-encoder, from inputs to vectors."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModel, AutoModelForSequenceClassification, AutoModelForTextEncoding

from beamsplit.checkpoint import Checkpoint
from beamsplit.engines.transformers.loading import load_model
from beamsplit.engines.transformers.model import LoadedModel
from beamsplit.engines.transformers.pooling.layers import load_layers
from beamsplit.engines.transformers.spec import TransformersArgs
from beamsplit.generation import PoolingInput, Vectors

# Only the encoder of these embeds.
ENCODER_DECODERS = ("t5", "mt5", "umt5")


def _weighted_mean(states: Tensor, start: int) -> Tensor:
    weights = torch.arange(start + 1, start + len(states) + 1, device=states.device)
    return (states * weights[:, None]).sum(0) / weights.sum()


# Each takes the states of one input's pooled tokens, and the position of the first of them.
POOLERS: dict[str, Callable[[Tensor, int], Tensor]] = {
    "cls": lambda states, _: states[0],
    "max": lambda states, _: states.amax(0),
    "mean": lambda states, _: states.mean(0),
    "mean_sqrt_len_tokens": lambda states, _: states.sum(0) / len(states) ** 0.5,
    "weightedmean": _weighted_mean,
    "lasttoken": lambda states, _: states[-1],
}


class Encoder:
    def __init__(self, checkpoint: Checkpoint, args: TransformersArgs) -> None:
        self._checkpoint, self._modes = checkpoint, checkpoint.pooling.modes
        self._model = load_model(checkpoint, args, _choose_loader(checkpoint))
        self._model.config.use_cache = False
        LoadedModel(self._model).store_weights_by_column()
        self.device: torch.device = self._model.device
        self._layers = load_layers(checkpoint).to(self.device)
        # RoBERTa finds its positions, and a decoder its last token, by looking for this one.
        self._pad_id = getattr(self._model.config.get_text_config(), "pad_token_id", None)
        if checkpoint.family.dual_encoder:
            self._image_processor = checkpoint.processor.image_processor

    @torch.inference_mode()
    def run(self, inputs: Sequence[PoolingInput]) -> Vectors:
        """Runs one batch. The inputs are all text, or all images."""
        if images := [item.image.pixels for item in inputs if item.image]:
            pixels = self._image_processor(images, return_tensors="pt")["pixel_values"]
            output = self._model.get_image_features(pixels.to(self.device, self._model.dtype))
            pooled = output.pooler_output
        elif self._checkpoint.family.dual_encoder:
            pooled = self._model.get_text_features(**self._make_batch(inputs)).pooler_output
        elif self._checkpoint.pooling.answers:
            pooled = self._compare_answers(inputs)
        elif not self._modes:
            pooled = self._model(**self._make_batch(inputs)).logits
        else:
            states = self._model(**self._make_batch(inputs)).last_hidden_state.to(self.device)
            pooled = self._layers(torch.stack(list(map(self._pool, states, inputs))))
        vectors: Vectors = pooled.float().cpu().numpy()
        return vectors

    def _compare_answers(self, inputs: Sequence[PoolingInput]) -> Tensor:
        """Computes how far the logit of yes is above that of no, after each input's last token."""
        rows, last = list(range(len(inputs))), [item.tokens - 1 for item in inputs]
        # The head sees only those tokens: the logits of all of them would take gigabytes.
        head = self._model.get_output_embeddings()
        with head.register_forward_pre_hook(lambda _, states: states[0][rows, last][:, None]):
            logits = self._model(**self._make_batch(inputs)).logits
        answers: Tensor = logits[:, 0, list(self._checkpoint.answer_ids)].float()
        return answers[:, :1] - answers[:, 1:].sum(1, keepdim=True)

    def _pool(self, states: Tensor, item: PoolingInput) -> Tensor:
        own = states[item.pooled_from : item.tokens].float()
        return torch.cat([POOLERS[mode](own, item.pooled_from) for mode in self._modes])

    def _make_batch(self, inputs: Sequence[PoolingInput]) -> dict[str, Tensor]:
        """Pads inputs into one batch.

        Padding goes on the right, where it moves no token's position."""
        ids = _pad([item.token_ids for item in inputs], self._choose_padding(inputs))
        lengths = torch.tensor([item.tokens for item in inputs])
        mask = torch.arange(ids.shape[1]) < lengths[:, None]
        batch = {"input_ids": ids, "attention_mask": mask.long()}
        if inputs[0].token_types:
            batch["token_type_ids"] = _pad([item.token_types for item in inputs], 0)
        return {name: values.to(self.device) for name, values in batch.items()}

    def _choose_padding(self, inputs: Sequence[PoolingInput]) -> int:
        """Gives a model with no padding token one that ends none of these inputs."""
        if self._pad_id is not None:
            return int(self._pad_id)
        pad_id = min(set(range(len(inputs) + 1)) - {item.token_ids[-1] for item in inputs})
        self._model.config.get_text_config().pad_token_id = pad_id
        return pad_id


def _pad(rows: list[tuple[int, ...]], filler: int) -> Tensor:
    return pad_sequence(list(map(torch.tensor, rows)), batch_first=True, padding_value=filler)


def _choose_loader(checkpoint: Checkpoint) -> Any:
    if checkpoint.pooling.answers:
        return None
    if checkpoint.task == "rerank" and not checkpoint.pooling.modes:
        return AutoModelForSequenceClassification
    is_half = checkpoint.model_config.model_type in ENCODER_DECODERS
    return AutoModelForTextEncoding if is_half else AutoModel
