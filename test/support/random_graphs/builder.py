"""The registry of graph steps, and the builder that appends randomly chosen steps."""

from math import prod
from typing import NamedTuple

from support.random_builder import RandomModelBuilder

GRAPH_STEPS = {}
MAX_ELEMENT_COUNT = 20_000
_FREQUENT_STEP_NAMES = (
    "append_conv",
    "append_transpose",
    "append_axis_merge",
    "append_axis_split",
    "append_elementwise_op",
    "append_matmul",
)


class Tensor(NamedTuple):
    name: str
    shape: tuple


def register_step(min_rank=1, max_rank=8):
    """Register a function that appends ops to a tensor of rank `min_rank` to `max_rank`."""

    def register_function(step_function):
        GRAPH_STEPS[step_function.__name__] = (range(min_rank, max_rank + 1), step_function)
        return step_function

    return register_function


def replace_dim(shape, axis, size):
    return (*shape[:axis], size, *shape[axis:][1:])


def get_divisors(size):
    return [divisor for divisor in range(1, size + 1) if size % divisor == 0]


class RandomGraphBuilder(RandomModelBuilder):
    def __init__(self, seed, is_dynamic=False, excluded_steps=()):
        super().__init__(seed)
        self.is_dynamic, self.tensors = is_dynamic, []
        self.step_names = [name for name in GRAPH_STEPS if name not in excluded_steps]

    def add_feature_map(self):
        spatial_sizes = [
            self.choose_option(2, 3, 4, 6, 8) for _ in range(self.choose_option(1, 2, 2, 2, 2, 3))
        ]
        shape = (
            self.choose_option(1, 1, 2),
            self.choose_option(1, 3, 4, 8, 12, 32),
            *spatial_sizes,
        )
        return Tensor(self.add_input(shape), shape)

    def sample_axis(self, x):
        """Return a random axis of `x`, and an equivalent attribute value that may be negative."""
        axis = self.sample_int(0, len(x.shape) - 1)
        return axis, self.choose_option(axis, axis - len(x.shape))

    def add_ints(self, *values):
        return self.add_constant(values, "i8")

    def add_scaled_weights(self, shape, fan_in):
        return self.add_constant(self.sample_array(shape) / fan_in**0.5, "f4")

    def add_shape(self, x, dim_groups):
        """Add a shape. Each of `dim_groups` is a size or a slice of `x.shape` to multiply."""
        if not self.is_dynamic:
            return self.add_ints(
                *(
                    dim_group if type(dim_group) is int else prod(x.shape[dim_group])
                    for dim_group in dim_groups
                )
            )
        dims = [
            self.add_ints(dim_group)
            if type(dim_group) is int
            else self.add_node(
                "ReduceProd",
                self.add_node("Shape", x.name, start=dim_group.start, end=dim_group.stop),
            )
            for dim_group in dim_groups
        ]
        return self.add_node("Concat", *dims, axis=0)

    def append_step(self, x, step_name=None):
        candidate_names = [name for name in self.step_names if len(x.shape) in GRAPH_STEPS[name][0]]
        frequent_names = [name for name in candidate_names if name in _FREQUENT_STEP_NAMES]
        step_name = step_name or self.choose_option(*candidate_names, *frequent_names)
        result = Tensor(*GRAPH_STEPS[step_name][1](self, x))
        result = result._replace(shape=tuple(result.shape))
        if result.shape and prod(result.shape) <= MAX_ELEMENT_COUNT:
            self.tensors.append(result)
        return result

    def build_model(self, outputs):
        model = self.build_onnx_model(list(dict.fromkeys(tensor.name for tensor in outputs)))
        for axis, dim in enumerate(model.graph.input[0].type.tensor_type.shape.dim):
            if self.is_dynamic and axis != 1:
                dim.dim_param = f"size{axis}"
        return model, self.feeds
