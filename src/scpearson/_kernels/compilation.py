"""How every kernel is compiled.

Kernels are serial and release the GIL: numba's own parallelism aborts when entered from several
threads and breaks after a fork. Full ``fastmath`` would delete the tests for NaN.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeAlias, TypeVar

import numba
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Function = TypeVar("Function", bound=Callable[..., Any])


def _compiler(**options: Any) -> Callable[[Function], Function]:
    def compile_lazily(function: Function) -> Function:
        compiled = numba.njit(nogil=True, error_model="numpy", no_cfunc_wrapper=True, **options)(
            function
        )
        with suppress(RuntimeError):  # No writable folder: compile in each process instead.
            compiled.enable_caching()
        return compiled

    return compile_lazily


kernel = _compiler(fastmath={"contract"})
# May reorder additions, which lets a sum use vector instructions.
summing_kernel = _compiler(fastmath={"contract", "reassoc"})
# A loop vectorises only if the functions that it calls are merged into it.
scalar_kernel = _compiler(fastmath={"contract"}, forceinline=True)
