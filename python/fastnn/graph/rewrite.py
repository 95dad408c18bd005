"""Passes, and the construction of a pass from rewrites of single nodes."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from .graph import Graph
from .nodes import Node, Op, OwnerScope
from .op import OpKind
from .target import Target
from .verify import InvalidGraphError

# Returns whether it changed an edge. It must preserve every value that is consumed, up to rounding. It may
# leave dead nodes in `Graph.consumers`, which only prevents other rewrites until the next pass.
type RewriteFunction = Callable[[Graph, Node, Target], bool]


class Pass(NamedTuple):
    name: str
    run: Callable[[Graph, Target], None]
    is_optimization: bool = True  # whether the graph can run without it


class Rewrite(NamedTuple):
    """A function that applies to the nodes of some ops, or of some kinds of op."""

    patterns: tuple[Op | OpKind, ...]
    function: RewriteFunction


def match_ops(*patterns: Op | OpKind) -> Callable[[RewriteFunction], Rewrite]:
    """Return a decorator that turns a function into a `Rewrite` for `patterns`."""
    return lambda function: Rewrite(patterns, function)


def create_pass(name: str, *rewrites: Rewrite) -> Pass:
    """Return a pass that visits the nodes in order, and applies the matching `rewrites` to each in order."""

    @cache
    def find_functions(op: Op) -> list[RewriteFunction]:
        return [function for patterns, function in rewrites if op in patterns or op.kind in patterns]

    def run_rewrites(graph: Graph, target: Target) -> None:
        is_changed = False
        for node in graph.nodes:
            if functions := find_functions(node.op):
                with OwnerScope(node.owner):
                    for function in functions:
                        is_changed |= function(graph, node, target)
        if is_changed:
            graph.refresh_nodes()

    return Pass(name, run_rewrites)


def add_verification(graph_pass: Pass) -> Pass:
    """Return `graph_pass` followed by `Graph.verify`, for tests and debugging."""

    def run_and_verify(graph: Graph, target: Target) -> None:
        graph_pass.run(graph, target)
        try:
            graph.verify()
        except InvalidGraphError as error:
            error.add_note(f"after the pass {graph_pass.name!r}:\n{graph}")
            raise

    return graph_pass._replace(run=run_and_verify)
