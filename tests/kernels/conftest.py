import gc
import os

import pytest
import torch


@pytest.fixture(autouse=True, scope="package")
def mended_interpreter():
    """Triton 3.6's interpreter fails on loops under numpy 2.4, truncates to bf16, and multiplies bf16 as integers.

    It also loses the carry when it rounds to fp8.
    """
    if os.environ.get("TRITON_INTERPRET") != "1":
        yield
        return
    import triton.language as tl
    from triton.runtime import interpreter

    builder = interpreter.InterpreterBuilder
    patch_tensor, cast, dot = interpreter._patch_lang_tensor, builder.cast_impl, builder.create_dot

    def patch_tensor_and_index(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    def cast_to_nearest(self, source, dtype):
        if (source.dtype.scalar, dtype.scalar) == (tl.float32, tl.bfloat16):
            values = torch.from_numpy(source.data.copy()).bfloat16().view(torch.uint16)
        elif (source.dtype.scalar, dtype.scalar) == (tl.bfloat16, tl.float32):
            values = torch.from_numpy(source.data.copy()).view(torch.bfloat16).float()
        else:
            return cast(self, source, dtype)
        return interpreter.TensorHandle(values.numpy(), dtype.scalar)

    fp8, convert = {tl.float8e4nv: torch.float8_e4m3fn, tl.float8e5: torch.float8_e5m2}, builder.create_fp_to_fp

    def convert_to_nearest(self, source, dtype, rounding):
        if source.dtype.scalar != tl.float32 or dtype.scalar not in fp8:
            return convert(self, source, dtype, rounding)
        largest = torch.finfo(fp8[dtype.scalar]).max
        values = torch.from_numpy(source.data.copy()).clamp(-largest, largest).to(fp8[dtype.scalar])
        return interpreter.TensorHandle(values.view(torch.uint8).numpy(), dtype.scalar)

    def as_floats(self, x):
        if x.dtype.scalar in fp8:
            values = torch.from_numpy(x.data.copy()).view(fp8[x.dtype.scalar]).float()
            return interpreter.TensorHandle(values.numpy(), tl.float32)
        return self.cast_impl(x, tl.float32) if x.dtype.scalar == tl.bfloat16 else x

    def dot_of_floats(self, a, b, *rest):
        return dot(self, as_floats(self, a), as_floats(self, b), *rest)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(interpreter, "_patch_lang_tensor", patch_tensor_and_index)
        patch.setattr(builder, "cast_impl", cast_to_nearest)
        patch.setattr(builder, "create_fp_to_fp", convert_to_nearest)
        patch.setattr(builder, "create_dot", dot_of_floats)
        yield


@pytest.fixture
def hopper(monkeypatch):
    """Take Hopper's kernels in the interpreter."""
    from lamella.kernels import backend

    if not torch.cuda.is_available():
        monkeypatch.setattr(backend, "is_hopper", lambda device: True)
    elif not backend.is_hopper(torch.device("cuda")):
        pytest.skip("needs a Hopper GPU")


@pytest.fixture
def freed_memory():
    yield
    gc.collect()
    torch.cuda.empty_cache()
