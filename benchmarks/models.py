"""Discovery of the models in a directory, and generation of their inputs."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

Arrays = dict[str, NDArray[Any]]

DEFAULT_TOLERANCE = 1e-3  # of an output's largest magnitude


@dataclass(frozen=True)
class InputSpec:
    name: str
    shape: tuple[int, ...]
    dtype: str
    min_value: float
    max_value: float


@dataclass(frozen=True)
class Model:
    name: str
    path: Path
    inputs: tuple[InputSpec, ...]
    has_dynamic_shapes: bool = False
    tolerance: float = DEFAULT_TOLERANCE
    best_peer_bytes: int | None = None

    def make_feeds(self) -> Arrays:
        rng = np.random.default_rng(7)
        feeds = {}
        for spec in self.inputs:
            elements: NDArray[Any]
            if np.dtype(spec.dtype).kind == "f":
                elements = rng.uniform(spec.min_value, spec.max_value, spec.shape)
            else:
                elements = rng.integers(
                    int(spec.min_value), int(spec.max_value), spec.shape, endpoint=True
                )
            feeds[spec.name] = np.asarray(elements, spec.dtype)
        return feeds

    def format_shape_arguments(self, name_separator: str, dim_separator: str) -> list[str]:
        """Format the input shapes as arguments, such as `x=1x3`. Empty for a static model."""
        dynamic_inputs = [spec for spec in self.inputs if self.has_dynamic_shapes and spec.shape]
        return [
            spec.name + name_separator + dim_separator.join(map(str, spec.shape))
            for spec in dynamic_inputs
        ]

    def read_symbol_sizes(self) -> dict[str, int]:
        """Return the size of each named input dimension that has a single size."""
        shapes = {spec.name: spec.shape for spec in self.inputs}
        sizes_by_symbol: dict[str, set[int]] = {}
        for graph_input in _read_graph(self.path).input:
            dims = graph_input.type.tensor_type.shape.dim
            for dim, size in zip(dims, shapes.get(graph_input.name, ()), strict=False):
                if dim.dim_param:
                    sizes_by_symbol.setdefault(dim.dim_param, set()).add(size)
        # Some exporters give every dynamic dimension the same name.
        return {symbol: sizes.pop() for symbol, sizes in sizes_by_symbol.items() if len(sizes) == 1}

    def read_output_names(self) -> list[str]:
        return [output.name for output in _read_graph(self.path).output]


def _read_graph(path: Path) -> onnx.GraphProto:
    return onnx.load(path, load_external_data=False).graph


def find_models(directory: Path, model_names: list[str], default_size: int) -> list[Model]:
    """Return the models of `directory` that are in `model_names`, or all if that is empty."""
    manifest_path = directory / "manifest.json"
    manifest = json.loads(manifest_path.read_bytes()) if manifest_path.is_file() else {}
    manifest_paths = {
        name: directory / manifest_entry["file"] for name, manifest_entry in manifest.items()
    }
    model_paths = {
        path.stem: path for path in directory.glob("*.onnx") if path not in manifest_paths.values()
    } | manifest_paths
    return [
        parse_manifest_entry(name, model_paths[name], manifest[name])
        if name in manifest
        else read_model_description(model_paths[name], default_size)
        for name in sorted(model_paths)
        if name in model_names or not model_names
    ]


def parse_manifest_entry(name: str, path: Path, manifest_entry: dict[str, Any]) -> Model:
    inputs = tuple(
        InputSpec(input_name, tuple(spec["shape"]), spec["dtype"], spec["low"], spec["high"])
        for input_name, spec in manifest_entry["inputs"].items()
    )
    has_dynamic_shapes, tolerance = (
        manifest_entry.get("dynamic", False),
        manifest_entry.get("tolerance", DEFAULT_TOLERANCE),
    )
    return Model(
        name, path, inputs, has_dynamic_shapes, tolerance, manifest_entry.get("best_peer_bytes")
    )


def read_model_description(path: Path, default_size: int) -> Model:
    """Read the inputs of `path`. A dynamic dimension is 1 on axis 0, otherwise `default_size`."""
    graph = _read_graph(path)
    initializer_names = {tensor.name for tensor in graph.initializer}
    inputs, has_dynamic_shapes = [], False
    for graph_input in graph.input:
        if graph_input.name in initializer_names:
            continue
        tensor_type = graph_input.type.tensor_type
        declared_sizes = [dim.dim_value for dim in tensor_type.shape.dim]
        has_dynamic_shapes |= any(size <= 0 for size in declared_sizes)
        shape = tuple(
            dim_size if dim_size > 0 else default_size if axis else 1
            for axis, dim_size in enumerate(declared_sizes)
        )
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor_type.elem_type)
        # 0 and 1 are valid as token ids, masks and flags alike.
        inputs.append(
            InputSpec(graph_input.name, shape, dtype.name, -1 if dtype.kind == "f" else 0, 1)
        )
    return Model(path.stem, path, tuple(inputs), has_dynamic_shapes)
