"""Random graphs of layout-sensitive operators, for end-to-end tests of the compiler."""

from support.random_graphs.builder import GRAPH_STEPS, RandomGraphBuilder

# The import order sets the order of `GRAPH_STEPS`, which determines the graph of each seed.
from support.random_graphs import feature_maps, reshaping, arithmetic, slicing, control_flow  # isort: skip

_REGISTERING_MODULES = (feature_maps, reshaping, arithmetic, slicing, control_flow)


def make_random_graph(seed, is_dynamic=False, step_count=12, excluded_steps=()):
    """Return a random model of `step_count` steps, and its inputs."""
    builder = RandomGraphBuilder(seed, is_dynamic, excluded_steps)
    builder.tensors.append(builder.add_feature_map())
    for _ in range(step_count):
        builder.append_step(
            builder.choose_option(
                builder.tensors[-1],
                builder.tensors[-1],
                builder.tensors[-1],
                builder.choose_option(*builder.tensors),
            )
        )
    return builder.build_model([builder.tensors[-1], builder.choose_option(*builder.tensors[1:])])


def make_graph_between_convs(step_name, seed, is_dynamic=False):
    builder = RandomGraphBuilder(seed, is_dynamic)
    while len((x := builder.add_feature_map()).shape) not in GRAPH_STEPS[step_name][0]:
        builder = RandomGraphBuilder(builder.rng.integers(1 << 30), is_dynamic)
    x = builder.append_step(builder.append_step(x, "append_conv"), step_name)
    return builder.build_model(
        [builder.append_step(x, "append_conv") if 3 <= len(x.shape) <= 5 else x]
    )
