"""Layout assignment: the memory order of every tensor, selected globally for the graph.

layouts.py                the memory layout of one tensor
axis_order.py             the axis order of one op, which determines the layouts of its tensors
boundary.py               the selection of channels-last inputs and outputs
control_flow.py           channels-last order for loop-carried and branch values
candidates.py             the candidate orders of each op
solver.py, ilp.py         the minimum-cost selection among the candidates
assign.py                 the pass that records the selection in the IR
transpose_folding.py      local simplification of transposes after lowering
boundary_permutations.py  removal of the transposes at a lowered function's inputs and outputs
"""
