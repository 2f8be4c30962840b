"""Makes Triton's interpreter stricter about memory, and closer to a card where the two differ."""

import dataclasses
import functools
import types

import numpy as np


@functools.cache
def patch_interpreter():
    """Return a list of address ranges. Every access that a kernel makes must lie within one of them."""
    from triton.language import core
    from triton.runtime import interpreter

    builder, allowed = interpreter.InterpreterBuilder, []

    def checked(access, pointer_index, mask_index):
        def check(builder, *arguments, **named):
            pointers = arguments[pointer_index].data
            addresses = pointers[np.broadcast_to(arguments[mask_index].data, pointers.shape).astype(bool)]
            if addresses.size:
                low, high = addresses.min(), addresses.max()
                assert any(start <= low and high < end for start, end in allowed), "access outside every argument"
            return access(builder, *arguments, **named)

        return check

    builder.create_masked_load = checked(builder.create_masked_load, 0, 1)
    builder.create_masked_store = checked(builder.create_masked_store, 0, 2)
    builder.create_atomic_rmw = checked(builder.create_atomic_rmw, 1, 3)

    def dot(builder, a, b, total, *_):
        """Add the products one by one, in order. numpy's own sums change their order with the tile's shape."""
        result = total.data.astype(np.float32)
        for products in a.data.astype(np.float32).T[:, :, None] * b.data.astype(np.float32)[:, None, :]:
            result += products
        return interpreter.TensorHandle(result, total.dtype.scalar)

    builder.create_dot = dot

    def inline_asm(builder, text, constraints, operands, *_):
        result = _INSTRUCTIONS[text](*np.broadcast_arrays(*(operand.data.astype(np.int32) for operand in operands)))
        return types.SimpleNamespace(get_result=lambda _: interpreter.TensorHandle(result, core.int32))

    builder.create_inline_asm = inline_asm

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

    # A third of the interpreter's time would go to looking for integer overflows, which it reports only in debug mode.
    shared = interpreter.interpreter_builder
    shared.options = dataclasses.replace(shared.options, sanitize_overflow=False)
    return allowed


def _permute_bytes(low, high, selector):
    """PTX's `prmt.b32`. A nibble's top bit asks for the chosen byte's sign in all eight bits."""
    source = low.astype(np.uint32).astype(np.uint64) | high.astype(np.uint32).astype(np.uint64) << 32
    result = np.zeros(source.shape, np.uint64)
    for place in range(4):
        nibble = (selector >> 4 * place & 15).astype(np.uint64)
        byte = source >> 8 * (nibble & 7) & 255
        result |= np.where(nibble & 8, (byte >> 7) * 255, byte) << 8 * place
    return result.astype(np.int32)


def _multiply_add_pairs(*operands):
    """PTX's `fma.rn.f16x2`, which rounds once."""
    a, b, c = (np.ascontiguousarray(x).view(np.float16).astype(np.float64) for x in operands)
    return (a * b + c).astype(np.float16).view(np.int32)


_INSTRUCTIONS = {"prmt.b32 $0, $1, $2, $3;": _permute_bytes, "fma.rn.f16x2 $0, $1, $2, $3;": _multiply_add_pairs}
