"""How every kernel is compiled.

Kernels are serial and release the GIL: numba's own parallelism aborts when entered from several
threads and breaks after a fork. Full ``fastmath`` would delete the tests for NaN.

Most kernels allocate nothing, and so do without reference counts. Those are atomic operations on
every slice of an array: threads contend for them, and they take long to compile.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import numba
from numba.core.caching import FunctionCache
from numba.extending import intrinsic
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Function = TypeVar("Function", bound=Callable[..., Any])
_SOURCE = sha256(b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py")))))


class _Cache(FunctionCache):
    """numba's own raises, in every later run, if a file is corrupt or cannot be written.

    It also looks only at a kernel's own file, though the code holds all the kernels that it calls.
    """

    def __init__(self, function: Any) -> None:
        super().__init__(function)
        self._cache_file._source_stamp = _SOURCE.hexdigest(), numba.config.BOUNDSCHECK

    def load_overload(self, *arguments: Any) -> Any:
        try:
            return super().load_overload(*arguments)
        except Exception:  # Unpickling a damaged file can raise anything.
            with suppress(OSError):
                self.flush()

    def save_overload(self, *arguments: Any) -> None:
        with suppress(OSError):
            super().save_overload(*arguments)


def _compiler(
    *fastmath: str, allocates: bool = False, **options: Any
) -> Callable[[Function], Function]:
    options |= {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": allocates}
    jit = partial(numba.njit, fastmath={"contract", *fastmath}, **options)

    def compile_lazily(function: Function) -> Function:
        if function.__name__.startswith("_"):  # Only other kernels call it, and they hold its code.
            return jit(function, no_cpython_wrapper=True)
        compiled = jit(function)
        if "forceinline" not in options:
            with suppress(RuntimeError):  # With no writable folder, each process compiles.
                compiled._cache = _Cache(function)
        return compiled

    return compile_lazily


def intrinsic_or(fallback: Callable[..., Any]) -> Callable[[Any], Any]:
    """numba's `intrinsic`, with a `fallback` for NUMBA_DISABLE_JIT=1."""
    return lambda generator: fallback if numba.config.DISABLE_JIT else intrinsic(generator)


kernel, allocating_kernel = _compiler(), _compiler(allocates=True)
# May reorder additions, which lets a sum use vector instructions.
summing_kernel, allocating_sum = _compiler("reassoc"), _compiler("reassoc", allocates=True)
# A loop vectorises only if the functions that it calls are merged into it.
scalar_kernel = _compiler(forceinline=True)
