import gc
import os

import pytest
import torch


@pytest.fixture(autouse=True, scope="package")
def mended_interpreter():
    """Triton 3.6's interpreter fails on loops under numpy 2.4, truncates to bf16, and multiplies bf16 as integers."""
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

    def dot_of_floats(self, a, b, *rest):
        return dot(
            self, *(self.cast_impl(x, tl.float32) if x.dtype.scalar == tl.bfloat16 else x for x in (a, b)), *rest
        )

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(interpreter, "_patch_lang_tensor", patch_tensor_and_index)
        patch.setattr(builder, "cast_impl", cast_to_nearest)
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
