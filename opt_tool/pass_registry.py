"""Maps pass names to classes. The module of a pass is imported on first use."""

from importlib import import_module

from xdsl.passes import ModulePass

_CLASS_PATHS_BY_PASS_NAME = {
    "layout-nhwc": "pipelines.LayoutNhwc",
    "layout-nchw": "pipelines.LayoutNchw",
    "optimize-onnx": "pipelines.OptimizeOnnx",
    "infer-shapes": "transforms.infer_shapes.InferShapes",
    "simplify": "transforms.canonicalization.Simplify",
    "fold-constants": "transforms.canonicalization.FoldConstants",
    "remove-no-ops": "transforms.canonicalization.RemoveNoOps",
    "contract-layers": "transforms.canonicalization.ContractLayers",
    "contract-shapes": "transforms.canonicalization.ContractShapes",
    "squeeze-to-reshape": "transforms.canonicalization.SqueezeToReshape",
    "carry-channels-last": "transforms.layout.control_flow.CarryChannelsLast",
    "assign-layout": "transforms.layout.assign.AssignLayout",
    "convert-onnx-to-barracuda": "transforms.lowering.ConvertOnnxToBarracuda",
    "fold-transposes": "transforms.layout.transpose_folding.FoldTransposes",
    "eliminate-boundary-permutations": (
        "transforms.layout.boundary_permutations.EliminateBoundaryPermutations"
    ),
    "convert-barracuda-to-onnx": "transforms.raising.ConvertBarracudaToOnnx",
    "decompose": "transforms.decomposition.Decompose",
    "set-profile": "targets.litert.profile_selection.SetProfile",
    "enable-fast-math": "transforms.fast_math.EnableFastMath",
    "quantize-fp16": "transforms.quantization.float16.QuantizeFloat16",
    "prepare-quantization": "transforms.quantization.preparation.PrepareQuantization",
    "apply-quantization": "transforms.quantization.plan.ApplyQuantization",
    "prepare-litert": "targets.litert.passes.PrepareLiteRt",
    "litert-types": "targets.litert.passes.LiteRtTypes",
    "litert-tune": "targets.litert.passes.LiteRtTune",
    "litert-gpu": "targets.litert.passes.LiteRtGpu",
    "litert-layers": "targets.litert.passes.LiteRtLayers",
    "litert-int8": "targets.litert.int8_selection.LiteRtInt8",
    "expand-quantized": "transforms.recognition.quantized.ExpandQuantized",
    "expand-contrib": "transforms.contrib.ExpandContrib",
    "expand-formulas": "transforms.expansion.ExpandFormulas",
    "expand-operators": "transforms.recognition.ExpandOperators",
    "recognize-spatial": "transforms.recognition.RecognizeSpatial",
    "recognize-composites": "transforms.recognition.RecognizeComposites",
    "fuse-linear": "transforms.fusion.FuseLinear",
    "fold-padding": "transforms.fusion.FoldPadding",
    "split-dense": "transforms.fusion.SplitDense",
    "select-rows-early": "transforms.fusion.SelectRowsEarly",
    "fuse-dense-bias": "transforms.fusion.FuseDenseBias",
    "fuse-activations": "transforms.fusion.FuseActivations",
    "share-weights": "transforms.fusion.weight_sharing.ShareWeights",
    "prepare-nn": "targets.nn.passes.PrepareNn",
    "validate-nchw": "transforms.validate.ValidateNchw",
    "validate-nhwc": "transforms.validate.ValidateNhwc",
    "preserve": "transforms.surgery.Preserve",
    "cut": "transforms.surgery.Cut",
    "bind": "transforms.surgery.Bind",
    "fix-input-shapes": "transforms.surgery.FixInputShapes",
    "approximate": "transforms.surgery.Approximate",
}
PASS_NAMES = tuple(_CLASS_PATHS_BY_PASS_NAME)


def get_pass_class(pass_name: str) -> type[ModulePass]:
    module_name, _, class_name = _CLASS_PATHS_BY_PASS_NAME[pass_name].rpartition(".")
    pass_class: type[ModulePass] = getattr(import_module(f"opt_tool.{module_name}"), class_name)
    return pass_class
