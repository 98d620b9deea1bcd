"""A pass over Inductor's graphs that moves additions into Lamella's operators, which the compiler cannot look inside.

A transformers block adds its residual stream in its own code, and autograd adds the gradients. Only the graph shows
these sums beside the norms, whatever the family.
"""

from collections.abc import Callable
from operator import getitem
from typing import Any

import torch
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch.fx import Graph, Node

from lamella.kernels.residual_norm import residual_norm, residual_norm_backward


def _summands(node: Node) -> list[tuple[Node, Node]]:
    """Both orders of an addition's operands, unless it scales, broadcasts, promotes or mixes layouts."""
    if node.target is not torch.ops.aten.add.Tensor or node.kwargs or len(node.args) != 2:
        return []
    a, b = node.args
    if not (isinstance(a, Node) and isinstance(b, Node)):
        return []
    values = [each.meta.get("val") for each in (node, a, b)]
    if not all(isinstance(value, torch.Tensor) and all(type(size) is int for size in value.shape) for value in values):
        return []
    kinds = {(value.shape, value.dtype, value.device, value.is_contiguous()) for value in values if value is not None}
    return [(a, b), (b, a)] if len(kinds) == 1 and a is not b else []


def _call_behind(result: Any, operator: Any) -> Any:
    """The call of `operator` whose first result this is, or None."""
    return (
        result.args[0]
        if result.target is getitem and result.args[1] == 0 and result.args[0].target is operator
        else None
    )


def _replace(results: list[Any], before: Node, operator: Any, *args: Any) -> None:
    """Let a new call make `results`. Those that nothing uses are None."""
    graph = before.graph
    with graph.inserting_before(before):
        call = graph.call_function(operator, args)
        values = torch.fx.node.map_arg(args, lambda node: node.meta["val"])
        with values[0].fake_mode:
            call.meta["val"] = operator(*values)
        for index, old in enumerate(results):
            if old is not None:
                new = graph.call_function(getitem, (call, index))
                new.meta["val"] = call.meta["val"][index]
                old.replace_all_uses_with(new)


def _sum_after_norm(node: Node) -> None:
    """`x + norm(branch)`, as in Gemma and OLMo."""
    for x, normed in _summands(node):
        if (call := _call_behind(normed, residual_norm)) and call.args[1] is None and len(normed.users) == 1:
            branch, _, _, weight, *settings = call.args
            return _replace([node], node, residual_norm, x, branch, weight, None, *settings)


def _sum_before_norm(node: Node) -> None:
    """`norm(x + branch)`, where the branch may have been normed itself."""
    if not (call := _call_behind(node, residual_norm)) or call.args[1] is not None:
        return
    total, _, _, weight, *settings = call.args
    if _summands(total) and weight < total:
        _replace([total, node], total, residual_norm, *total.args, None, weight, *settings)
    elif (first := _call_behind(total, residual_norm)) and first.args[3:] == (None, *settings) and weight < total:
        _replace([total, node], total, residual_norm, *first.args[:3], weight, *settings)


def _sum_after_norm_backward(node: Node) -> None:
    """The residual stream's gradient and the one that comes back through a norm."""
    for bypass, grad in _summands(node):
        call = _call_behind(grad, residual_norm_backward)
        if call and call.args[1] is None and len(grad.users) == 1 and bypass < call:
            grad_weight = next((user for user in call.users if user.args[1] == 1), None)
            return _replace([node, grad_weight], call, residual_norm_backward, call.args[0], bypass, *call.args[2:])


RULES: list[Callable[[Node], None]] = [_sum_after_norm, _sum_before_norm, _sum_after_norm_backward]


class FuseSums(CustomGraphPass):
    def __call__(self, graph: Graph) -> None:
        for rule in RULES:
            for node in list(graph.nodes):
                rule(node)
            graph.eliminate_dead_code()

    def uuid(self) -> bytes:
        """Part of the key under which PyTorch caches a compiled graph."""
        return get_hash_for_files((__file__,))


INDUCTOR_OPTIONS = {"post_grad_custom_pre_pass": FuseSums()}
