"""Takes the place of Triton's CUDA driver: it loads the PTX, and hands each launch to the mock `torch.cuda`."""

import functools

from triton.backends.compiler import GPUTarget

from tests.support.machine_code import SHARED_KIB
from tests.support.ptx.launch import Launch, flat_arguments
from tests.support.ptx.program import Program

_MOST_THREADS = 1024


@functools.cache
def _program(ptx, edit):
    return Program(edit(ptx) if edit else ptx)


class Driver:
    """The names of its methods are Triton's."""

    def __init__(self, cuda):
        self.utils = self
        self.edit = None  # a test sets this function of a kernel's PTX, to plant a fault
        self._cuda = cuda

    def get_current_device(self):
        return self._cuda.current_device()

    def get_current_target(self):
        return GPUTarget("cuda", self._cuda.capabilities[self.get_current_device()], 32)

    def get_current_stream(self, device):
        return 0

    def get_device_properties(self, device):
        return {"max_shared_mem": SHARED_KIB[self._cuda.capabilities[device]] * 1024}

    def load_binary(self, name, binary, shared_bytes, device):
        """Return the module, the function, the registers, the spills and the most threads. The binary is PTX here."""
        self._cuda.refuse_during_capture(f"{name} was loaded")
        ptx = binary.decode()
        return ptx, ptx, 0, 0, _MOST_THREADS

    def unload_module(self, module):
        pass

    def launcher_cls(self, source, metadata):
        def launch(x, y, z, stream, ptx, packed_metadata, launch_metadata, enter_hook, exit_hook, *values):
            arguments = list(flat_arguments(source.signature.values(), values))
            tensors = [value for kind, value in arguments if kind[0] == "*"]
            self._cuda.enqueue(Launch(_program(ptx, self.edit), (x, y, z), arguments, metadata), tensors)

        return launch
