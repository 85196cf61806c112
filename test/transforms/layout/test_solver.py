import itertools
import random

import pytest

import opt_tool
from opt_tool.transforms.layout import ilp, solver
from support.round_trips import build_model


def make_random_problem(seed, node_count):
    rng, nodes = random.Random(seed), []
    for index in range(node_count):
        read_values = [
            rng.randrange(max(index - 4, 0), index) for _ in range(rng.randint(1, 3) * (index > 0))
        ]
        choice_indices = range(rng.choice([1, 2, 3, 3]))
        states = [[rng.choice("abc") for _ in range(len(read_values) + 1)] for _ in choice_indices]
        nodes.append(
            solver.SolverNode(
                read_values, [index], [rng.choice([0, 0, 3]) for _ in choice_indices], states
            )
        )
    return nodes, [rng.randint(1, 20) for _ in nodes]


def is_two_step_conversion(source_state, target_state):
    return {source_state, target_state} == {"a", "c"}


def solve_problem(nodes, conversion_costs):
    return solver.solve_selection(nodes, conversion_costs, is_two_step_conversion)


def compute_cost(nodes, conversion_costs, selections):
    read_states, written_state_by_value = set(), {}
    for node, selection in zip(nodes, selections):
        *node_reads, (value, written_state_by_value[value]) = zip(
            (*node.reads, *node.writes), node.states[selection]
        )
        read_states.update(node_reads)
    choice_cost = sum(node.costs[selection] for node, selection in zip(nodes, selections))
    conversion_count_by_read = {
        (read_value, state): (state != written_state_by_value[read_value])
        + is_two_step_conversion(state, written_state_by_value[read_value])
        for read_value, state in read_states
    }
    return choice_cost + sum(
        conversion_costs[value] * conversion_count
        for (value, _), conversion_count in conversion_count_by_read.items()
    )


@pytest.mark.parametrize("seed", range(60))
def test_solver_matches_brute_force(seed):
    nodes, conversion_costs = make_random_problem(seed, 8)
    selections, is_optimal = solve_problem(nodes, conversion_costs)
    all_selections = itertools.product(*(range(len(node.costs)) for node in nodes))
    assert is_optimal
    assert compute_cost(nodes, conversion_costs, selections) == min(
        compute_cost(nodes, conversion_costs, candidate) for candidate in all_selections
    )


def test_solver_counts_shared_conversion_once():
    producer_node = solver.SolverNode([], [0], [0], [["a"]])
    consumer_node = solver.SolverNode([0], [], [6, 0], [["a"], ["b"]])
    assert solve_problem([producer_node, consumer_node], [10]).selections == [0, 0]
    assert solve_problem([producer_node, consumer_node, consumer_node], [10]).selections == [
        0,
        1,
        1,
    ]


@pytest.mark.parametrize(
    ("module", "limit_name"), [(solver, "MAX_WINDOW_CHOICE_COUNT"), (ilp, "_MAX_EXACT_VARIABLES")]
)
def test_solver_approximates_and_reports_non_optimal_above_limit(monkeypatch, module, limit_name):
    nodes, conversion_costs = make_random_problem(0, 200)
    monkeypatch.setattr(ilp, "_MAX_EXACT_VARIABLES", 10_000)
    optimal_solution = solve_problem(nodes, conversion_costs)
    monkeypatch.setattr(module, limit_name, 40)
    bounded_solution = solve_problem(nodes, conversion_costs)
    assert optimal_solution.is_optimal and not bounded_solution.is_optimal
    assert compute_cost(nodes, conversion_costs, bounded_solution.selections) <= 1.1 * compute_cost(
        nodes, conversion_costs, optimal_solution.selections
    )


def test_assignment_counts_two_step_conversion_twice():
    model_text = """g (float[1,4,6,8] x) => (y) <int64[4] shape = {6,4,8,1}> {
        t = Transpose<perm=[1,3,0,2]>(x)
        r = Reshape(t, shape)
        y = Transpose<perm=[0,2,3,1]>(r)
    }"""
    model = opt_tool.load(build_model(model_text))
    assert opt_tool.report(opt_tool.compile(model, "layout-nhwc{io=any}"))["transposes"] == []


@pytest.mark.parametrize(("max_row_iterations", "max_cost_ratio"), [(5_000, 1.1), (0, 1.6)])
def test_solver_shrinks_windows_above_work_limit(monkeypatch, max_row_iterations, max_cost_ratio):
    nodes, conversion_costs = make_random_problem(0, 200)
    monkeypatch.setattr(ilp, "_MAX_EXACT_VARIABLES", 10_000)
    optimal_solution = solve_problem(nodes, conversion_costs)
    monkeypatch.setattr(ilp, "_MAX_ROW_ITERATIONS", max_row_iterations)
    bounded_solution = solve_problem(nodes, conversion_costs)
    assert optimal_solution.is_optimal and not bounded_solution.is_optimal
    assert bounded_solution == solve_problem(nodes, conversion_costs)
    optimal_cost = compute_cost(nodes, conversion_costs, optimal_solution.selections)
    assert (
        compute_cost(nodes, conversion_costs, bounded_solution.selections)
        <= max_cost_ratio * optimal_cost
    )


def test_rounding_shares_iteration_limit_with_relaxation(monkeypatch):
    # A vertex cover problem: its LP relaxation assigns 0.5 to every variable.
    program = ilp.IntegerProgram()
    choice_variable_lists = [program.add_choice([0, 10]) for _ in range(9)]
    for lhs_variables, rhs_variables in itertools.combinations(choice_variable_lists, 2):
        program.add_implication([lhs_variables[0]], [program.add_variable(100), rhs_variables[1]])
    monkeypatch.setattr(ilp, "_MAX_EXACT_VARIABLES", 0)
    monkeypatch.setattr(ilp, "_ROUNDING_STEP_COUNT", 0)
    program.solve_program()
    relaxation_iteration_count = ilp._MAX_ITERATIONS - program._remaining_iterations
    monkeypatch.setattr(ilp, "_MAX_ITERATIONS", relaxation_iteration_count + 1)
    assert program.solve_program()[1] is False
    monkeypatch.setattr(ilp, "_ROUNDING_STEP_COUNT", 12)
    with pytest.raises(ilp.IterationLimitError):
        program.solve_program()


def test_result_above_work_limit_is_correct_and_reported_as_not_optimal(monkeypatch):
    model_text = """g (float[1,4,4,4] x, float[4,4,1,1] w) => (y) {
        t = Transpose<perm=[0,3,1,2]>(x)
        a = Add(x, t)
        r = Tanh(a)
        u = Transpose<perm=[0,2,1,3]>(r)
        b = Add(u, a)
        y = Conv(b, w)
    }"""
    model = opt_tool.load(build_model(model_text))
    compiled_model = opt_tool.compile(model)
    assert opt_tool.report(compiled_model)["optimal"] is True
    assert "not proved optimal" not in opt_tool.report_html(compiled_model)
    monkeypatch.setattr(ilp, "_MAX_ROW_ITERATIONS", 0)
    compiled_model = opt_tool.compile(model)
    opt_tool.check(compiled_model)
    assert opt_tool.report(compiled_model)["optimal"] is False
    assert "not proved optimal" in opt_tool.report_html(compiled_model)
