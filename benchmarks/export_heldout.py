"""Export the held-out models: export_heldout.py OUTPUT_DIRECTORY

opt-tool is not tuned on these architectures. Weights are random and seeded, so nothing is
downloaded. Requires torch, torchvision, timm, transformers and onnxscript.
"""

import json
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import timm
import torch
import torchvision
import transformers
from timm.models.mlp_mixer import MlpMixer
from torch import nn
from torchvision.models.segmentation.deeplabv3 import DeepLabHead

CLASS_COUNT = 100
VOCABULARY_SIZE = 4000
STATISTICS_BATCH_SIZE = 4
PARAMETER_NOISE_STD = 0.1


@dataclass(frozen=True)
class Architecture:
    create_module: Callable[[], nn.Module]
    input_shape: tuple[int, ...]
    has_token_input: bool = False
    is_traced: bool = False  # exported through TorchScript instead of torch.export

    def generate_input(self, batch_size: int) -> torch.Tensor:
        shape = (batch_size, *self.input_shape[1:])
        if self.has_token_input:
            return torch.randint(VOCABULARY_SIZE, shape)
        return torch.empty(shape).uniform_(-1, 1)

    def describe_input(self) -> dict[str, object]:
        """Return the input's specification in the format of manifest.json."""
        dtype, min_value, max_value = (
            ("int64", 0, VOCABULARY_SIZE - 1) if self.has_token_input else ("float32", -1, 1)
        )
        return {"shape": self.input_shape, "dtype": dtype, "low": min_value, "high": max_value}


class FirstOutputSelector(nn.Module):
    """Selects the first output of a module that returns several."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.module(x)[0]


def create_timm_model(timm_name: str) -> nn.Module:
    return timm.create_model(timm_name, num_classes=CLASS_COUNT)


def create_densenet() -> nn.Module:
    return torchvision.models.DenseNet(24, (4, 6, 8, 6), num_classes=CLASS_COUNT)


def create_googlenet() -> nn.Module:
    return torchvision.models.GoogLeNet(CLASS_COUNT, aux_logits=False, init_weights=False)


def create_mlp_mixer() -> nn.Module:
    return MlpMixer(CLASS_COUNT, img_size=160, num_blocks=6, embed_dim=192)


def create_deeplabv3() -> nn.Module:
    backbone = timm.create_model(
        "regnetx_002", features_only=True, out_indices=[4], output_stride=16
    )
    return nn.Sequential(
        FirstOutputSelector(backbone),
        DeepLabHead(backbone.feature_info.channels()[0], 21, atrous_rates=(6, 12, 18)),
        nn.Upsample(scale_factor=16, mode="bilinear"),
    )


def create_wav2vec2() -> nn.Module:
    config = transformers.Wav2Vec2Config(
        hidden_size=256,
        num_hidden_layers=3,
        num_attention_heads=4,
        intermediate_size=1024,
        conv_dim=(128,) * 7,
    )
    return FirstOutputSelector(transformers.Wav2Vec2Model(config))


def create_encodec_decoder() -> nn.Module:
    return transformers.EncodecModel(transformers.EncodecConfig(num_filters=16)).decoder


def create_t5_encoder() -> nn.Module:
    config = transformers.T5Config(
        vocab_size=VOCABULARY_SIZE, d_model=256, d_ff=1024, num_layers=4, num_heads=4
    )
    return FirstOutputSelector(transformers.T5EncoderModel(config))


HELDOUT_ARCHITECTURES = {
    "deeplabv3": Architecture(create_deeplabv3, (1, 3, 256, 256)),
    "densenet": Architecture(create_densenet, (1, 3, 160, 160)),
    "encodec_decoder": Architecture(create_encodec_decoder, (1, 128, 25), is_traced=True),
    "ghostnet": Architecture(lambda: create_timm_model("ghostnet_100"), (1, 3, 224, 224)),
    "googlenet": Architecture(create_googlenet, (1, 3, 160, 160)),
    "mlp_mixer": Architecture(create_mlp_mixer, (1, 3, 160, 160)),
    "mobilevit": Architecture(lambda: create_timm_model("mobilevit_xxs"), (1, 3, 192, 192)),
    "regnety": Architecture(lambda: create_timm_model("regnety_004"), (1, 3, 224, 224)),
    "t5_encoder": Architecture(create_t5_encoder, (1, 64), has_token_input=True, is_traced=True),
    "wav2vec2": Architecture(create_wav2vec2, (1, 16000), is_traced=True),
}


@torch.no_grad()
def initialize_weight_statistics(module: nn.Module, input_batch: torch.Tensor) -> None:
    """Randomize the constant parameters of `module`, and fit its BatchNorms to `input_batch`.

    Zero biases and unit scales would allow simplifications that trained weights do not.
    """
    for parameter in module.parameters():
        if parameter.min() == parameter.max():
            parameter += PARAMETER_NOISE_STD * torch.randn_like(parameter)
    module.eval()
    for submodule in module.modules():
        if isinstance(submodule, nn.BatchNorm2d):
            submodule.train()
            submodule.momentum = 1.0
    module(input_batch)
    module.eval()


def export_models(output_directory: Path) -> None:
    output_directory.mkdir(parents=True, exist_ok=True)
    manifest = {}
    for name, architecture in HELDOUT_ARCHITECTURES.items():
        torch.manual_seed(0)
        module = architecture.create_module()
        initialize_weight_statistics(module, architecture.generate_input(STATISTICS_BATCH_SIZE))
        torch.onnx.export(
            module,
            (architecture.generate_input(1),),
            output_directory / f"{name}.onnx",
            input_names=["x"],
            output_names=["y"],
            external_data=False,
            dynamo=not architecture.is_traced,
        )
        manifest[name] = {"file": f"{name}.onnx", "inputs": {"x": architecture.describe_input()}}
    (output_directory / "manifest.json").write_text(json.dumps(manifest) + "\n", encoding="utf-8")


if __name__ == "__main__":
    if len(sys.argv) != 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    export_models(Path(sys.argv[1]))
