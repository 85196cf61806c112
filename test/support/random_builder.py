"""A builder of ONNX models with seeded random shapes, attributes and data."""

import numpy as np
from onnx import helper, numpy_helper


class RandomModelBuilder:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.nodes, self.constants, self.feeds, self._name_count = [], [], {}, 0

    def choose_option(self, *options):
        return options[self.rng.integers(len(options))]

    def sample_int(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def sample_ints(self, low, high, sample_count):
        return [self.sample_int(low, high) for _ in range(sample_count)]

    def sample_shape(self, min_rank=1, max_rank=5):
        rank = self.choose_option(*range(min_rank, max_rank + 1), self.sample_int(min_rank, 8))
        return self.sample_ints(1, 5 if rank < 6 else 3, rank)

    def sample_array(self, shape, dtype="float32", low=-2, high=2):
        if np.dtype(dtype).kind == "f":
            return np.asarray(self.rng.uniform(low, high, shape), dtype)
        return np.asarray(self.rng.integers(low, high + 1, shape)).astype(dtype)

    def create_name(self):
        self._name_count += 1
        return f"t{self._name_count}"

    def add_feed(self, array):
        self.feeds[name := self.create_name()] = array
        return name

    def add_input(self, *arguments, **keywords):
        return self.add_feed(self.sample_array(*arguments, **keywords))

    def add_constant(self, values, dtype=None):
        self.constants.append(
            numpy_helper.from_array(np.asarray(values, dtype), self.create_name())
        )
        return self.constants[-1].name

    def add_weights(self, *arguments, **keywords):
        return self.add_constant(self.sample_array(*arguments, **keywords))

    def add_input_or_weights(self, *arguments, **keywords):
        return self.choose_option(self.add_input, self.add_weights)(*arguments, **keywords)

    def add_node(self, op_type, *inputs, result_count=1, **attributes):
        outputs = [self.create_name() for _ in range(result_count)]
        self.nodes.append(helper.make_node(op_type, inputs, outputs, **attributes))
        return outputs if result_count > 1 else outputs[0]

    def sample_broadcastable_shape(self, shape):
        return [self.choose_option(size, size, 1) for size in shape][
            self.sample_int(0, len(shape)) :
        ]

    def build_onnx_model(self, outputs, has_dynamic_batch=False):
        """Build the ModelProto. `has_dynamic_batch` makes axis 0 of the first input dynamic."""
        input_infos = [
            helper.make_tensor_value_info(
                name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape
            )
            for name, array in self.feeds.items()
        ]
        if has_dynamic_batch and input_infos[0].type.tensor_type.shape.dim:
            input_infos[0].type.tensor_type.shape.dim[0].dim_param = "batch"
        output_names = [outputs] if isinstance(outputs, str) else outputs
        output_infos = [helper.make_empty_tensor_value_info(name) for name in output_names]
        graph = helper.make_graph(self.nodes, "layer", input_infos, output_infos, self.constants)
        return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])
