"""The options of quantization. The command line validates the options before reading the model."""

from dataclasses import dataclass
from numbers import Real
from typing import TYPE_CHECKING

from xdsl.passes import ModulePass

from opt_tool.dialects.core.diagnostics import UsageError, format_unknown_name
from opt_tool.quantization.float16_models import PromoteFloat16Model
from opt_tool.transforms.quantization.preparation import PrepareQuantization

if TYPE_CHECKING:
    from opt_tool.quantization.samples import Calibration

QUANTIZATION_MODES = ("fp16", "int8", "int8-full", "int4")
DEFAULT_MIN_SNR_DB = 20.0
_MAX_SNR_MAGNITUDE_DB = 300


@dataclass(frozen=True)
class QuantizationOptions:
    mode: str
    calibration: Calibration | None
    min_snr: float | None
    int8_io: bool
    format: str
    has_signatures: bool

    def __post_init__(self) -> None:
        if self.mode not in QUANTIZATION_MODES:
            raise UsageError(
                format_unknown_name("quantization mode", str(self.mode), QUANTIZATION_MODES)
            )
        if self.has_signatures and (
            self.calibration is not None or self.min_snr is not None or self.mode == "int8-full"
        ):
            raise UsageError(
                "--calibration, --min-snr and int8-full are not supported for a model with"
                " signatures; keep the dimensions dynamic, or write one file for each size"
            )
        if self.min_snr is not None:
            if not isinstance(self.min_snr, Real) or not abs(self.min_snr) <= _MAX_SNR_MAGNITUDE_DB:
                raise UsageError(
                    f"--min-snr must be from -{_MAX_SNR_MAGNITUDE_DB} to {_MAX_SNR_MAGNITUDE_DB}"
                    f" dB, not {self.min_snr!r}"
                )
            if self.calibration is None:
                raise UsageError("--min-snr requires --calibration, which provides the samples")
        if self.mode == "int8-full" and self.calibration is None:
            raise UsageError("--quantize int8-full requires --calibration")
        if self.int8_io and self.mode != "int8-full":
            raise UsageError("--int8-io requires --quantize int8-full")
        if self.format == "nn" and self.mode != "fp16":
            raise UsageError(
                f"--quantize must be fp16 for .nn, not {self.mode}:"
                " Barracuda has no integer kernels"
            )

    def get_preparation_passes(self, is_lowered: bool) -> list[str | ModulePass]:
        """Return the passes that precede quantization."""
        passes: list[str | ModulePass] = []
        if not is_lowered:
            passes.append("layout-nhwc{io=keep}" if self.format == "onnx" else "layout-nhwc")
        if self.mode != "fp16":
            is_static, is_integer_only = self.calibration is not None, self.mode == "int8-full"
            passes += [PromoteFloat16Model(), PrepareQuantization(is_static, is_integer_only)]
        return passes

    @property
    def min_snr_db(self) -> float:
        return DEFAULT_MIN_SNR_DB if self.min_snr is None else float(self.min_snr)
