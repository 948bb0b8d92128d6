"""The layers that follow an embedding model's pooling, as sentence-transformers saves them."""

from torch import Tensor, nn

from beamsplit.checkpoint import Checkpoint
from beamsplit.checkpoints.modules import Layer, read_class_name
from beamsplit.checkpoints.weights import read_weights


class Dense(nn.Module):
    def __init__(self, layer: Layer, weights: dict[str, Tensor]) -> None:
        super().__init__()
        inputs = weights["linear.weight"].shape[1]
        self.linear = nn.Linear(inputs, layer.width, bias="linear.bias" in weights)
        self.activation = getattr(nn, read_class_name(layer.activation or "Tanh"))().eval()
        self.residual: nn.Module | None = None
        if layer.has_residual:
            is_square = inputs == layer.width
            self.residual = nn.Identity() if is_square else nn.Linear(inputs, layer.width, False)
        self.load_state_dict(weights)

    def forward(self, vectors: Tensor) -> Tensor:
        output: Tensor = self.activation(self.linear(vectors))
        return output if self.residual is None else output + self.residual(vectors)


def load_layers(checkpoint: Checkpoint) -> nn.Sequential:
    layers, folder = nn.Sequential(), checkpoint.weights_folder()
    for layer in checkpoint.pooling.layers:
        weights = read_weights(layer.find_weights(folder))
        if layer.kind == "Dense":
            layers.append(Dense(layer, weights))
        else:
            layers.append(norm := nn.LayerNorm(layer.width))
            norm.load_state_dict({key.removeprefix("norm."): weights[key] for key in weights})
    return layers
