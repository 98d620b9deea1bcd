"""Types one call of an ordinary PyTorch operation."""

from typing import TYPE_CHECKING, Any

from torch import Tensor

from lamella.spmd import operators, report, signatures
from lamella.spmd.agreement import require_shared_generator
from lamella.spmd.inference import WHOLE, infer
from lamella.spmd.operators import Operator
from lamella.spmd.signatures import Signature, is_operand
from lamella.spmd.tensor_type import CONSTANT, TensorType, Value, set_type, tensors_in, type_of
from lamella.spmd.types import I, P, R, SpmdTypeError, V

if TYPE_CHECKING:
    from lamella.spmd.checker import Checker

_NUMPY_SPELLINGS = {"axis": "dim", "keepdims": "keepdim"}


def operands_in(values: Any) -> list[Any]:
    found = []
    for value in values:
        if isinstance(value, list | tuple):
            found += operands_in(value)
        elif isinstance(value, slice):
            found += operands_in((value.start, value.stop))
        elif is_operand(value):
            found.append(value)
    return found


def _result_type(checker: "Checker", name: str, signature: Signature, operands: list[Any], blank: Any) -> TensorType:
    """`blank` had no gradient until this operation wrote to it."""
    scope = checker.scope()
    listed = [*(x for x, _ in signature.operands), *signature.ignored, *(signature.addend or ())[:1]]
    others = [x for x in operands if not any(x is known for known in listed)]
    ordered = [x for x, _ in signature.operands] + others
    values = [checker.value(x)._replace(live=False) if x is blank else checker.value(x) for x in ordered]
    labels = [own for _, own in signature.operands] + [[WHOLE] * x.ndim for x in values[len(signature.operands) :]]
    if name in operators.LIKE:
        kinds = {axis: R if kind is P else kind for axis, kind in values[0].type.kinds.items()}
        values[0] = Value(TensorType(kinds, values[0].type.shards, values[0].type.constant), values[0].shape, False)
    result = infer(values, labels, signature.output, signature.linear, scope)
    if signature.addend is None:
        return result
    bias, own = signature.addend
    dims = range(len(signature.output))
    product = Value(result, (-1,) * len(dims), result.live)
    return infer([product, checker.value(bias)], [dims, own], dims, signatures.together(2), scope)


def _overwritten(old: TensorType, new: TensorType, was_live: bool) -> TensorType:
    """The type of a tensor after it has been written to. Its other users must still be able to trust the old one."""
    kinds = dict(new.kinds)
    for axis in {**old.kinds, **new.kinds}:
        before, after = old.kind(axis), new.kind(axis)
        if before is None or after is None:
            continue
        if before in (R, I) and after in (R, I) and (was_live or not new.live):
            kinds[axis] = before
        elif before is not after and (was_live or before not in (R, I) or after is P):
            raise SpmdTypeError(
                f"writing in place would change the tensor from {before} to {after} on {axis}",
                "use the operation's out-of-place form",
            )
    return TensorType(kinds, new.shards or old.shards, new.constant, new.live or was_live, new.origin)


def write(target: Tensor, type_: TensorType) -> None:
    """Retype a tensor that was changed in place, and the tensor that it is a view of."""
    old, base = type_of(target), target._base
    set_type(target, type_)
    if base is None or old is None:
        return
    base_type = type_of(base)
    for axis, kind in type_.kinds.items():
        if base_type is not None and kind is not old.kind(axis) and (kind is V or base.numel() == target.numel()):
            base_type = base_type.changed(axis, kind)
            set_type(base, base_type)


def type_operation(
    checker: "Checker", operator: Operator, args: tuple, kwargs: dict[str, Any], result: Any, was_live: bool
) -> None:
    """`was_live`: the tensor written to, if any, could receive a gradient before the call."""
    name = operator.name
    if operator.reflected:
        args = (args[1], args[0])
    if kwargs:
        kwargs = {_NUMPY_SPELLINGS.get(key, key): value for key, value in kwargs.items() if key != "out"}
    outputs = tensors_in(result)
    operands = operands_in((*args[name in operators.CONSTANTS :], *kwargs.values()))
    draws = name in operators.DRAWS and operators.DRAWS[name](*args, **kwargs)
    untyped = operands and isinstance(operands[0], Tensor) and checker.find_type(operands[0]) is None
    if name in operators.UNINITIALISED or (draws and (not operands or (untyped and operator.in_place))):
        return
    if untyped and name in operators.OVERWRITES:
        operands = operands[1:]
        operator = operator._replace(signature=signatures.opaque)
    elif untyped and operator.signature is signatures.same and not draws:
        return

    if not operands and report.called_by_trusted_code():
        return  # a buffer that is about to receive something

    type_ = CONSTANT
    if operands:
        signature = operator.signature(outputs[0], *args, **kwargs)
        if draws:
            signature = signature._replace(linear=())
        type_ = _result_type(
            checker, name, signature, operands, outputs[0] if operator.in_place and not was_live else None
        )
    if draws:
        equal = [axis for axis, kind in type_.all_kinds().items() if kind in (R, I)]
        require_shared_generator(checker.shared_generators, equal, outputs[0].device, kwargs.get("generator"))

    for output in outputs:
        own = type_
        if own.live and (
            name in ("detach", "data", "zeros_like") or not (output.is_floating_point() or output.is_complex())
        ):
            own = TensorType(own.kinds, own.shards, own.constant, False, own.origin)
        if (old := type_of(output)) is None:
            set_type(output, own)
        elif operator.in_place:
            write(output, _overwritten(old, own, was_live))
    if checker.numeric and not report.called_by_trusted_code():
        checker.verify(outputs)


def run_operation(checker: "Checker", operator: Operator, function: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    written = kwargs.get("out") if kwargs else None
    if written is None and operator.in_place:
        written = args[0] if args else kwargs.get("tensor")
    targets = () if written is None else tensors_in(written)
    was_live = [checker.is_live(target) for target in targets]
    result = function(*args, **kwargs)
    outputs = targets or tensors_in(result)
    if not outputs or hasattr(outputs[0], "placements"):  # DTensor tracks its own
        return result
    operator = operator._replace(in_place=True) if targets and not operator.in_place else operator
    calls: Any = [(args, outputs, any(was_live))]
    if operator.each:
        calls = [
            (
                tuple(arg[index] if isinstance(arg, list | tuple) else arg for arg in args),
                output,
                any(was_live[index : index + 1]),
            )
            for index, output in enumerate(outputs)
        ]
    for own_args, own_outputs, live in calls:
        try:
            type_operation(checker, operator, own_args, kwargs, own_outputs, live)
        except SpmdTypeError as error:
            if not checker.passes_over(error):
                report.locate(error, report.describe_call(operator.name, own_args, kwargs))
                raise
            for target in tensors_in(own_outputs) if targets else ():
                set_type(target, None)
    checker.record(operator.name, args, kwargs, written if result is None else result)
    return result
