"""How every kernel is compiled.

Kernels are serial and release the GIL: numba's own parallelism aborts when entered from several
threads and breaks after a fork. Full ``fastmath`` would delete the tests for NaN.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import numba
from numba.core.errors import NumbaError
from numba.extending import intrinsic
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Function = TypeVar("Function", bound=Callable[..., Any])


def _survive_bad_cache(cached: Any, uncached: Callable[[], Any]) -> None:
    """numba raises, in every later run, if a cache file is corrupt or cannot be written."""
    compile_cached = cached.compile

    def compile_anyway(signature: Any) -> Any:
        try:
            return compile_cached(signature)
        except NumbaError:
            raise
        except Exception:  # Unpickling a damaged file can raise anything.
            for path in Path(cached.stats.cache_path).glob(f"*.{cached.__name__}-*.nb[ic]"):
                with suppress(OSError):
                    path.unlink()
        if signature not in cached.overloads:
            (fresh := uncached()).compile(signature)
            cached.add_overload(fresh.overloads[signature])
        return cached.overloads[signature].entry_point

    cached.compile = compile_anyway


def _compiler(**options: Any) -> Callable[[Function], Function]:
    jit = partial(numba.njit, nogil=True, error_model="numpy", no_cfunc_wrapper=True, **options)

    def compile_lazily(function: Function) -> Function:
        if numba.config.DISABLE_JIT:
            return function
        try:
            cached = jit(function, cache=True)
        except RuntimeError:  # No writable folder: compile in each process instead.
            return jit(function)
        _survive_bad_cache(cached, cache(partial(jit, function)))  # Its code must stay alive.
        return cached

    return compile_lazily


def intrinsic_or(fallback: Callable[..., Any]) -> Callable[[Any], Any]:
    """numba's `intrinsic`, with a `fallback` for NUMBA_DISABLE_JIT=1."""
    return lambda generator: fallback if numba.config.DISABLE_JIT else intrinsic(generator)


kernel = _compiler(fastmath={"contract"})
# May reorder additions, which lets a sum use vector instructions.
summing_kernel = _compiler(fastmath={"contract", "reassoc"})
# A loop vectorises only if the functions that it calls are merged into it.
scalar_kernel = _compiler(fastmath={"contract"}, forceinline=True)
