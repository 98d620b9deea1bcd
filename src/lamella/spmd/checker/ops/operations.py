"""Types one call of an ordinary PyTorch operation."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from lamella.spmd import mesh
from lamella.spmd.checker import aliases, report
from lamella.spmd.checker.agreement import require_shared_generator
from lamella.spmd.checker.context import Checker
from lamella.spmd.checker.inference import WHOLE, Scope, infer
from lamella.spmd.checker.ops import operators, signatures
from lamella.spmd.checker.ops.operators import Operator
from lamella.spmd.checker.ops.signatures import Signature
from lamella.spmd.checker.regroup import grouped_like
from lamella.spmd.errors import SpmdTypeError
from lamella.spmd.tensor_type import CONSTANT, TensorType, Value, operands_in, set_type, tensors_in, type_of
from lamella.spmd.types import I, P, R, V

_NUMPY_SPELLINGS = {"axis": "dim", "keepdims": "keepdim"}
_PLAIN = frozenset({int, float, bool, str, type(None), type(...), torch.dtype, torch.device, torch.memory_format})
_CACHE_SIZE = 10_000


def _shape_alone(type_: TensorType | None, like: Tensor, scope: Scope) -> Value:
    """Zeros of the shape of `like`, which differ between ranks only by being pieces."""
    shards = type_.shards if type_ else {}
    kinds = {axis: V for axes in shards.values() for axis in axes if scope.is_global(axis)}
    return Value(TensorType(kinds, shards, constant=True), like.shape, False)


def _value(checker: Checker, operand: Any) -> Value:
    if checker.hook_errors == [] and checker.find_type(operand) is None:  # A hook's own state needs no annotation.
        return Value(CONSTANT, operand.shape, False)
    return checker.value(operand)


def _result_type(
    checker: Checker, name: str, signature: Signature, operands: list[Any], new_target: Any, scope: Scope
) -> TensorType:
    """`new_target` is written in place, and had no gradient before that."""
    listed = [*(x for x, _ in signature.operands), *signature.ignored, *(signature.addend or ())[:1]]
    others = [x for x in operands if not any(x is known for known in listed)]
    ordered = [x for x, _ in signature.operands] + others
    values = [_value(checker, x)._replace(live=False) if x is new_target else _value(checker, x) for x in ordered]
    labels = [own for _, own in signature.operands] + [[WHOLE] * x.ndim for x in values[len(signature.operands) :]]
    if name in operators.LIKE:
        kinds = {axis: R if kind is P else kind for axis, kind in values[0].type.kinds.items()}
        values[0] = Value(TensorType(kinds, values[0].type.shards, values[0].type.constant), values[0].shape, False)
    if (like := signature.shaped_like) is not None and (shape := _shape_alone(type_of(like), like, scope)).type.kinds:
        values, labels = [*values, shape], [*labels, signature.output]
    result = infer(values, labels, signature.output, signature.linear, scope)
    if signature.addend is None:
        return result
    bias, own = signature.addend
    dims = range(len(signature.output))
    matmul = Value(result, (-1,) * len(dims), result.live)
    return infer([matmul, _value(checker, bias)], [dims, own], dims, signatures.together(2), scope)


def _overwritten(old: TensorType, new: TensorType, was_live: bool) -> TensorType:
    """The type of a tensor after a write in place. Other references to it rely on its old type."""
    old, kinds = grouped_like(old, new), dict(new.kinds)
    for axis in {**old.kinds, **new.kinds}:
        before, after = old.kind(axis), new.kind(axis)
        if before is None or after is None:
            continue
        if before in (R, I) and after in (R, I) and (was_live or not new.live):
            kinds[axis] = before
        elif before is not after and (was_live or before not in (R, I) or after is P):
            raise aliases.in_place_error(axis, before, after)
    return TensorType(kinds, new.shards or old.shards, new.constant, new.live or was_live, new.origin)


def rebind(checker: Checker, target: Tensor, value: Any) -> None:
    """Type `target.data = value`."""
    old, new = checker.find_type(target), type_of(value)
    if old is None or new is None or report.called_by_trusted_code():
        return
    if not checker.is_live(target):
        set_type(target, replace(new, live=False))
        return
    old = grouped_like(old, new)
    for axis, after in new.kinds.items():
        if (before := old.kind(axis)) not in (None, after) and (after in (V, P) or before is P):
            raise aliases.in_place_error(axis, before, after)


def _takes_gradient(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _cache_key(checker: Checker, value: Any) -> Any:
    if isinstance(value, Tensor):
        type_ = checker.find_type(value)
        return type_ and type_.key, value.shape, value.dtype, checker.is_live(value)
    if isinstance(value, list | tuple):
        return type(value), *[_cache_key(checker, item) for item in value]
    if type(value) in _PLAIN:
        return type(value), value
    return repr(value) if isinstance(value, slice) and not operands_in([value]) else object()  # equal to no other


def _infer_call(
    checker: Checker, operator: Operator, args: tuple, kwargs: dict[str, Any], out: Tensor, new_target: Any
) -> TensorType | None:
    """The type of the results, or None if they get none."""
    name, signature_of = operator.name, operator.signature
    args = (args[1], args[0]) if operator.reflected else args
    kwargs = {_NUMPY_SPELLINGS.get(key, key): value for key, value in kwargs.items() if key != "out"}
    operands = operands_in((*args[1 if name in operators.CONSTANTS else 0 :], *kwargs.values()))
    is_random = name in operators.IS_RANDOM and operators.IS_RANDOM[name](*args, **kwargs)
    untyped = operands and isinstance(operands[0], Tensor) and checker.find_type(operands[0]) is None
    if name in operators.UNINITIALIZED or (is_random and (not operands or (untyped and operator.in_place))):
        return None
    if untyped and name in operators.OVERWRITES:
        if isinstance(out, nn.Parameter):  # its first values say nothing of how it will be used
            return None
        operands, signature_of = operands[1:], signatures.opaque
    elif untyped and signature_of is signatures.cast and not is_random:
        return None
    if checker.hook_errors is not None and operands and not any(map(checker.find_type, operands)):
        return None
    if not operands:
        return None if report.called_by_trusted_code() else CONSTANT  # FSDP2 makes buffers to receive into

    try:
        signature = signature_of(out, *args, **kwargs)
    except (TypeError, ValueError, IndexError, AttributeError, ZeroDivisionError):
        # a spelling of the call that its signature does not know
        signature = signatures.opaque(out)
    scope = checker.scope()
    if not _takes_gradient(out):
        scope = scope._replace(gradients=False)
    type_ = _result_type(
        checker, name, signature._replace(linear=()) if is_random else signature, operands, new_target, scope
    )
    if is_random:
        equal = [axis for axis, kind in type_.all_kinds().items() if kind in (R, I)]
        require_shared_generator(checker.shared_generators, equal, out.device, kwargs.get("generator"))
    return replace(type_, live=False) if name in operators.DETACHING else type_


def _infer_cached(
    checker: Checker, operator: Operator, args: tuple, kwargs: dict[str, Any], out: Tensor
) -> TensorType | None:
    """A model's layers repeat the same few calls, so their types are cached."""
    key = (operator, checker.scope(), mesh.current().key, out.dtype, _cache_key(checker, (args, *kwargs.items())))
    if (type_ := checker.cache.get(key)) is not None:
        return type_
    type_ = _infer_call(checker, operator, args, kwargs, out, None)
    is_random = operator.name in operators.IS_RANDOM and operators.IS_RANDOM[operator.name](*args, **kwargs)
    if type_ is not None and type_ is not CONSTANT and not type_.origin and not is_random:
        if len(checker.cache) > _CACHE_SIZE:
            checker.cache.clear()
        checker.cache[key] = type_
    return type_


def _type_results(
    checker: Checker,
    operator: Operator,
    args: tuple,
    kwargs: dict[str, Any],
    outputs: list[Tensor],
    was_live: bool | None,
) -> None:
    """`was_live` is None unless the call wrote to `outputs`. It then says whether they had a gradient before."""
    if was_live is None and checker.hook_errors is None:
        type_ = _infer_cached(checker, operator, args, kwargs, outputs[0])
    else:
        type_ = _infer_call(checker, operator, args, kwargs, outputs[0], outputs[0] if was_live is False else None)
    if type_ is None:
        return
    for output in outputs:
        own = type_ if not type_.live or _takes_gradient(output) else replace(type_, live=False)
        if (old := type_of(output)) is None:
            set_type(output, own)
        elif was_live is not None:
            aliases.write(output, _overwritten(old, own, was_live))
    if operator.name == "batch_norm" and kwargs.get("training"):
        for statistic in tensors_in(args[1:3]):  # the running mean and variance take in this rank's batch
            if (old := type_of(statistic)) is not None:
                aliases.write(statistic, _overwritten(old, replace(type_, live=False), False))


def _restride(checker: Checker, name: str, function: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    """`resize_` and `as_strided_`, which lay a tensor over its memory anew."""
    target, shape = args[0], args[0].shape
    type_ = checker.find_type(target)
    keeps_shape = name == "resize" and (args[1:] or kwargs.get("size")) in (shape, (shape,))
    if type_ is not None and not keeps_shape and not report.called_by_trusted_code():
        type_ = infer([checker.value(target)], [()], (), signatures.FIRST, checker.scope())
    function(*args, **kwargs)
    is_uninitialized = name != "as_strided" and target.numel() > shape.numel()
    return set_type(target, None if is_uninitialized else type_)


def _type_as_zeros(checker: Checker, target: Tensor, sources: list[Tensor]) -> None:
    if checker.find_type(target) is None:
        kinds = (checker.find_type(sources[-1]) or CONSTANT).kinds if sources else {}
        set_type(target, TensorType({axis: P for axis, kind in kinds.items() if kind is P}, constant=True))


def _fill_slice(checker: Checker, view: Tensor, source: Tensor) -> Tensor:
    """`whole[index].copy_(source)` is typed as `whole[index] = source`."""
    whole, index = checker.unfilled.pop(view)
    run_operation(checker, Tensor.__setitem__, (whole, index, source), {})
    return run_operation(checker, Tensor.__getitem__, (whole, index), {})


def run_operation(checker: Checker, function: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    operator = operators.operator_of(function)
    if operator.name == "getitem" and id(args[0]) in checker.uninitialized and checker.find_type(args[0]) is None:
        view = function(*args)
        if view._base is args[0]:
            checker.unfilled[view] = args
            return view
    if function is Tensor.copy_ and len(args) > 1 and args[0] in checker.unfilled:
        return _fill_slice(checker, *args[:2])
    if operator.in_place and operator.name in operators.REARRANGING:  # The call destroys the operand's old shape.
        view = run_operation(checker, getattr(Tensor, operator.name), args, kwargs)
        set_type(function(*args, **kwargs), type_of(view))
        return args[0]
    if operator.in_place and operator.name in operators.RESTRIDING:
        return _restride(checker, operator.name, function, args, kwargs)
    written = kwargs.get("out")
    if written is None and operator.in_place:
        written = args[0] if args else kwargs.get("tensor")
    targets = [] if written is None else tensors_in(written)
    were_live = [checker.is_live(target) for target in targets]
    if targets and operator.name in operators.FILLS and checker.uninitialized.pop(id(targets[0]), None) is not None:
        _type_as_zeros(checker, targets[0], tensors_in((args[1:], kwargs)))
    shapes = [target.shape for target in targets]
    result = function(*args, **kwargs)
    for target, shape in zip(targets, shapes, strict=True):
        if target.shape != shape:  # `out=` was resized
            set_type(target, None)
    outputs = targets or tensors_in(result)
    if not outputs or hasattr(outputs[0], "placements"):  # DTensor tracks its own
        return result
    if operator.name in operators.UNINITIALIZED:
        checker.uninitialized[id(outputs[0])] = outputs[0]
    calls = [(args, outputs, any(were_live) if targets else None)]
    if operator.each:
        columns = [arg if isinstance(arg, list | tuple) else [arg] * len(outputs) for arg in args]
        calls = [
            (tuple(column[at] for column in columns), [output], were_live[at] if targets else None)
            for at, output in enumerate(outputs)
        ]
    for own_args, own_outputs, was_live in calls:
        try:
            _type_results(checker, operator, own_args, kwargs, own_outputs, was_live)
        except SpmdTypeError as error:
            if not checker.tolerates(error, is_local=True):
                report.locate(error, report.describe_call(operator.name, own_args, kwargs))
                raise
            for target in own_outputs if targets else ():
                if report.called_by_trusted_code():
                    set_type(target, None)
                else:
                    aliases.forget(target)
    checker.finish(operator.name, args, kwargs, targets or result)
    return result
