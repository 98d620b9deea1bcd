"""The checker: a function mode that sees every operation and hands it to the part that types it."""

import functools
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from types import FrameType
from typing import Any, Literal
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack

from lamella.errors import UserError
from lamella.spmd import aliases, functions, gradients, mesh, patches, raw, report, state
from lamella.spmd.agreement import require_equal
from lamella.spmd.inference import Scope
from lamella.spmd.mesh import Axis, MeshAxis
from lamella.spmd.moves import Move
from lamella.spmd.operations import rebind, run_operation
from lamella.spmd.operators import operator_of
from lamella.spmd.tensor_type import TensorType, UntypedError, Value, parse, set_type, tensors_in, type_of
from lamella.spmd.transitions import expect, type_transition
from lamella.spmd.types import AxisType, SpmdTypeError

__all__ = ["typecheck"]

Handler = Callable[["Checker", Any, tuple, dict[str, Any]], Any]


class Checker(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.strict = True
        self.local = True
        self.numeric = False
        self.paused = False
        self.optimizer_step: FrameType | None = None  # nothing is checked while this frame runs
        # The backward of a well-typed forward needs no checking, so only what touches `.grad` is followed there.
        self.in_backward = False
        self.in_function = False  # inside a Function that autograd will differentiate, though it is off in there
        self.local_axes: frozenset[MeshAxis] = frozenset()
        self.vmapped_axes: dict[int, tuple[MeshAxis, ...]] = {}
        self.shared_generators: frozenset[MeshAxis] = frozenset()
        self.declared: list[tuple[nn.Module, str, str, Any]] = []  # owner, attribute, full name, declaration
        self.used: set[int] = set()  # the tensors that the running rule has accounted for
        self.watched: set[int] = set()  # the parameters whose gradient accumulation has a hook
        self.aliased: WeakValueDictionary[int, Tensor] = WeakValueDictionary()  # they share memory with another
        self.derived: dict[Hashable, TensorType] = {}
        self.cleanup = ExitStack()

    def __torch_function__(self, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        handler = None if self.is_paused() else _handler_of(function)
        if handler is None or (self.in_backward and handler not in _FOLLOWED_IN_BACKWARD):
            return function(*args, **kwargs)
        try:
            return handler(self, function, args, kwargs)
        except SpmdTypeError as error:
            report.locate(error, report.describe_call(operator_of(function).name, args, kwargs))
            if error.__traceback__ is not None and handler is not _backward:
                error.__traceback__ = None
            raise

    @contextmanager
    def setting(self, **values: Any) -> Iterator[None]:
        outer = {name: getattr(self, name) for name in values}
        vars(self).update(values)
        try:
            yield
        finally:
            vars(self).update(outer)

    def pause(self) -> AbstractContextManager[None]:
        return self.setting(paused=True)

    def inside_function(self) -> AbstractContextManager[None]:
        return self.setting(in_function=self.in_function or torch.is_grad_enabled())

    def is_paused(self) -> bool:
        if self.optimizer_step is not None and not report.is_running(self.optimizer_step):
            self.optimizer_step = None
        return self.paused or self.optimizer_step is not None

    def is_on_stack(self) -> bool:
        """False on other threads, and inside an operation that is being handled."""
        return self in _get_current_function_mode_stack()

    def is_checking(self) -> bool:
        return self.is_on_stack() and not self.in_backward and not self.is_paused()

    def scope(self) -> Scope:
        local_axes = self.local_axes.union(mesh.current().local_axes, *self.vmapped_axes.values())
        return Scope(self.strict, self.local, local_axes, self.in_function or torch.is_grad_enabled())

    def _declaration(self, tensor: Any) -> tuple[str, Any]:
        for owner, attribute, name, declaration in self.declared:
            if owner._parameters.get(attribute) is tensor or owner._buffers.get(attribute) is tensor:
                return name, declaration
        return "", None

    def name_of(self, tensor: Tensor) -> str:
        return self._declaration(tensor)[0]

    def find_type(self, tensor: Any) -> TensorType | None:
        type_ = type_of(tensor)
        if type_ is None and (declaration := self._declaration(tensor)[1]) is not None:
            type_ = parse(declaration, tensor.ndim)
            set_type(tensor, type_)
        return type_

    def is_live(self, tensor: Any) -> bool:
        if getattr(tensor, "requires_grad", False):
            return True
        hidden = self.in_function or torch._C._are_functorch_transforms_active()
        return hidden and (type_ := type_of(tensor)) is not None and type_.live

    def value(self, operand: Any) -> Value:
        type_ = self.find_type(operand)
        if type_ is None:
            raise UntypedError(
                f"an operand has no type: {report.describe(operand)}",
                'spmd.assert_type(x, {axis: ...}) where it is made, or spmd.typecheck(strict_mode="permissive")',
            )
        return Value(type_, getattr(operand, "shape", ()), self.is_live(operand))

    def passes_over(self, error: SpmdTypeError) -> bool:
        return (
            (isinstance(error, UntypedError) and not self.strict) or self.in_backward or report.called_by_trusted_code()
        )

    def record(self, name: str, args: tuple, kwargs: dict[str, Any], result: Any) -> None:
        if state.log is not None:
            state.log(f"{report.user_line()}: {report.describe_call(name, args, kwargs)} -> {report.describe(result)}")

    def finish(self, name: str, args: tuple, kwargs: dict[str, Any], result: Any) -> None:
        """Trace, and in numeric mode verify, a call that has been typed."""
        tensors = tensors_in(result)
        aliases.note(args[0] if args else None, tensors)
        self.record(name, args, kwargs, result)
        if self.numeric and not self.in_backward and not report.called_by_trusted_code():
            try:
                for tensor in tensors:
                    require_equal(tensor)
            except SpmdTypeError as error:
                report.locate(error, report.describe_call(name, args, kwargs))
                raise

    def transition(
        self, run: Callable[..., Tensor], x: Tensor, move: Move, axis: Axis, src: AxisType, dst: AxisType
    ) -> Tensor:
        if not self.is_on_stack() or self.is_paused():
            return run(x, move)

        def typer(checker: Checker, call: functions.Call) -> None:
            with torch._C.DisableTorchFunction(), self.pause():
                changes_ndim = not move.row.startswith(("reinterpret", "all_to_all", "all_reduce"))
                stacks = changes_ndim and move.src.stacked and not move.row.startswith("reduce_scatter")
                ndim = x.ndim + stacks - (changes_ndim and move.dst.stacked)
                new_dim = move.src.dim if stacks else move.dst.dim
                type_ = type_transition(move.row, self.value(x), axis, src, dst, ndim, new_dim, self.scope())
                result = call.run()
                (aliases.write if result is x else set_type)(result, type_)

        shown = {"src": src, "dst": dst}
        call = functions.Call(move.row.split()[0], lambda: run(x, move), (x, MeshAxis.of(axis)), shown, dict)
        return functions.run_typed(self, typer, call)

    def expect(self, x: Tensor, axis: Axis, type_: AxisType) -> None:
        if self.is_checking():
            with self.pause(), suppress(*(() if self.strict else (UntypedError,))):
                for part in mesh.factors(axis):
                    report.located(expect)(self.value(x), part, type_)


def _operation(checker: Checker, function: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    return run_operation(checker, operator_of(function), function, args, kwargs)


def _custom_operator(checker: Checker, function: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    typer = functions.find_typer(function)
    if typer is None and not tensors_in((args, kwargs)):
        return function(*args, **kwargs)
    run = functools.partial(function, *args, **kwargs)
    call = functions.Call(
        str(function), run, args, kwargs, lambda: functions.operator_arguments(function, args, kwargs)
    )
    with checker:  # a decomposition has to be seen
        return functions.run_typed(checker, typer or functions.without_rule, call)


def _read_grad(checker: Checker, function: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    gradient = function(*args)
    gradients.type_gradient(checker, args[0], gradient)
    return gradient


def _assign_grad(checker: Checker, function: Any, args: tuple, kwargs: dict[str, Any]) -> None:
    function(*args)
    gradients.type_gradient(checker, *args)


def _assign_data(checker: Checker, function: Any, args: tuple, kwargs: dict[str, Any]) -> None:
    rebind(checker, *args)
    function(*args)


def _raw_collective(checker: Checker, function: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    try:
        raw.type_raw_collective(checker, function, args, kwargs)
    except SpmdTypeError as error:
        if not checker.passes_over(error):
            raise
    checker.record(f"dist.{function.__name__}", args, kwargs, args[:1])
    return function(*args, **kwargs)


def _backward(checker: Checker, function: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    given = [kwargs.get(name) for name in ("gradient", "grad_tensors", "grad_outputs")]
    gradients.check_roots(checker, args[0], next((value for value in given if value is not None), None))
    with checker.setting(in_backward=True):
        result = function(*args, **kwargs)
    if function is torch.autograd.grad:
        for source, gradient in zip(args[1], result, strict=True):
            if gradient is not None and (type_ := checker.find_type(source)) is not None:
                set_type(gradient, type_.gradient())
    return result


_FOLLOWED_IN_BACKWARD = (_read_grad, _raw_collective)
# These give no new tensor. Most of the calls that a mode sees are of this kind.
_QUERIES = frozenset(
    {"shape", "ndim", "dtype", "device", "size", "dim", "numel", "stride", "is_cuda", "base", "repr", "format"}
)
_ATTRIBUTES: dict[str, Handler] = {"grad": _read_grad, "grad=": _assign_grad, "data=": _assign_data}


@functools.lru_cache(maxsize=4096)
def _handler_of(function: Any) -> Handler | None:
    name = operator_of(function).name
    if function in (Tensor.backward, torch.autograd.backward, torch.autograd.grad):
        return _backward
    if raw.is_raw_collective(function):
        return _raw_collective
    if name in _ATTRIBUTES:
        return _ATTRIBUTES[name]
    if name in _QUERIES or name.endswith("=") or name.startswith("profiler."):
        return None
    return _custom_operator if "." in name else _operation


@contextmanager
def typecheck(
    strict_mode: Literal["strict", "permissive"] | None = None,
    local: bool | None = None,
    *,
    numeric: bool | None = None,
) -> Iterator[None]:
    """Check everything that runs inside. When nested, the options that are not given stay as they are.

    `local=False` is global mode. Permissive mode passes over what has no type or rule. `numeric=True` also compares,
    on real ranks, every value that is typed R or I.
    """
    if strict_mode not in (None, "strict", "permissive"):
        raise UserError(f'strict_mode is "strict" or "permissive", not {strict_mode!r}')
    options = {"strict": strict_mode and strict_mode == "strict", "local": local, "numeric": numeric, "paused": False}
    with ExitStack() as stack:
        if state.checker is None:
            state.checker = Checker()
            stack.callback(setattr, state, "checker", None)
            stack.enter_context(state.checker.cleanup)
            patches.install(state.checker)
            stack.enter_context(state.checker)
        stack.enter_context(state.checker.setting(**{k: v for k, v in options.items() if v is not None}))
        try:
            yield
        except SpmdTypeError as error:
            report.hide_our_frames(error)
            raise
