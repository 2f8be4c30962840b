"""Stand-ins for a card: Triton's interpreter for values, and its compiler for legality and resources."""

import functools

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from runtime.backends.backend import Mailbox


class SeparateMailbox(Mailbox):
    """Host and device memory differ, as on a card, so a missing `send` or `receive` shows."""

    def __init__(self, tensor):
        self.tensor, self.host = tensor, np.zeros(tensor.shape, np.int32)

    def send(self, start=0, stop=None):
        self.tensor[start:stop] = torch.from_numpy(self.host[start:stop])

    def receive(self):
        self.host[:] = self.tensor.numpy()


class StandIn:
    """Does each thing as it is asked, so there is never anything to wait for."""

    def wait(self):
        pass

    def condition(self):
        return ""


class InterpretedCard(StandIn):
    """Needs TRITON_INTERPRET=1. A capture freezes each launch's grid and arguments, as a CUDA graph does."""

    device, name = torch.device("cpu"), "interpreter"
    mailbox = SeparateMailbox

    def __init__(self, capability=90):
        self.capability, self._recording = capability, None
        self._allowed = _patch_interpreter()

    def launch(self, kernel, grid, *arguments, **options):
        def run():
            self._allowed[:] = [_extent(x) for x in tree_leaves(arguments) if torch.is_tensor(x)]
            with np.errstate(all="ignore"):
                kernel[grid](*arguments, **options)

        if self._recording is None:
            run()
        else:
            self._recording.append(run)

    def capture(self, step):
        launches = self._recording = []
        step()
        self._recording = None
        return lambda: [run() for run in launches]


def _extent(tensor):
    return tensor.data_ptr(), tensor.data_ptr() + len(tensor) * tensor.stride(0) * tensor.element_size()


@functools.cache
def _patch_interpreter():
    """Make it check every access against the returned list of address ranges, which a card would not do."""
    from triton.language import core
    from triton.runtime import interpreter

    allowed = []

    def checked(access, mask_index):
        def check(builder, pointers, *rest, **named):
            addresses = pointers.data[np.broadcast_to(rest[mask_index].data, pointers.data.shape).astype(bool)]
            if addresses.size:
                low, high = addresses.min(), addresses.max()
                assert any(start <= low and high < end for start, end in allowed), "access outside every argument"
            return access(builder, pointers, *rest, **named)

        return check

    builder = interpreter.InterpreterBuilder
    builder.create_masked_load = checked(builder.create_masked_load, 0)
    builder.create_masked_store = checked(builder.create_masked_store, 1)

    def dot(builder, a, b, total, *_):  # numpy's BLAS rounds a row by where it lies in the tile, and a card does not
        products = a.data.astype(np.float32)[:, :, None] * b.data.astype(np.float32)[None, :, :]
        return interpreter.TensorHandle(products.sum(1) + total.data, total.dtype.scalar)

    builder.create_dot = dot

    splat = builder.create_splat

    def splat_keeping_truth(builder, kind, value):  # it would spread a comparison's result as its operands' type
        is_truth = value.data.dtype == bool
        return splat(builder, kind, interpreter.TensorHandle(value.data, core.int1) if is_truth else value)

    builder.create_splat = splat_keeping_truth

    patch_and_call = interpreter.InterpretedFunction.__call__

    def call(function, *arguments, **named):  # Triton patches its whole language again for each helper, which is slow
        if hasattr(core.full, "__triton_builtin__"):
            return patch_and_call(function, *arguments, **named)
        return function.rewrite()(*arguments, **named)

    interpreter.InterpretedFunction.__call__ = call

    patch_tensor = interpreter._patch_lang_tensor

    def patch_with_index(tensor, scope):  # Triton 3.6 converts loop bounds in a way that numpy 2.4 refuses
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    interpreter._patch_lang_tensor = patch_with_index
    return allowed


class CompilingCard(StandIn):
    """Compiles every launch for a target, with its real specialization. It takes over Triton's driver for good."""

    device, name = torch.device("cpu"), "compiler"
    mailbox = Mailbox

    def __init__(self, capability):
        import triton

        self.capability, self.kernels = capability, {}
        triton.runtime.driver.set_active(self)

    def get_current_target(self):
        from triton.backends.compiler import GPUTarget

        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return self.capability

    def get_current_stream(self, device):
        return 0

    def launch(self, kernel, grid, *arguments, **options):
        assert grid[0] < 2**31 and all(size < 2**16 for size in grid[1:]), grid
        compiled = kernel.warmup(*arguments, grid=grid, **options)
        self.kernels[compiled.hash] = compiled, options

    def capture(self, step):
        step()
        return step
