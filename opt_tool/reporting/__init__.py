"""The report: data about a compiled model, and its JSON and HTML renderings.

summary.py       the report data
explanations.py  the cause of each remaining transpose, and a suggested fix
conflicts.py     the search for the nodes that constrain the axis order around a transpose
constraints.py   each op's constraint on the axis order, derived from its axis rule
descriptions.py  the text that describes a constraint
split_points.py  a shape-independent representation of a transpose
renderers.py     the renderer for each file extension
page.py          the HTML page
graph_rows.py    the rows of the graph diagram, and their colors
graph_svg.py     the SVG of the graph diagram
markup.py        HTML construction with escaping
"""
