"""Designs from formulas, column names, obsm entries, arrays and DataFrames."""

import re
from collections.abc import Callable
from functools import partial
from keyword import iskeyword
from math import prod
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse

from .._kernels.compilation import Array
from .._models.design import LARGEST_VALUE, Design, require_few_columns
from .arguments import aligned, require_complete, vector
from .places import annotations, in_memory, is_place, keys, locate, read, suggest

# Quoted text, a name, or a function's name with its bracket.
_NAMES = re.compile(r"""`[^`]*`|"[^"]*"|'[^']*'|[\w.]+\(?""")
_QUOTING = "A column name with spaces or signs, or a Python keyword, goes in `backticks`."


class DesignSpec(NamedTuple):
    """A design that has been checked. Its matrix is built once the cells that take part are
    known, since a covariate such as log depth has no value in an empty cell."""

    text: str
    on_rows: Callable[[Array], Design]
    nuisance: bool = False  # Regressed out with the mean, so that only the columns' span matters.

    def build(self, active: Array) -> Design:
        """With rows of zeros for the cells that are not `active`."""
        rows = np.flatnonzero(active)
        design = self.on_rows(rows)
        matrix = design.matrix
        if not design.columns:
            raise ValueError(
                f"The design {self.text!r} has no columns. For an intercept alone, use '~ 1'."
            )
        if (faulty := matrix.indices[~(np.abs(matrix.data) <= LARGEST_VALUE)]).size:
            raise ValueError(
                f"The design's column {design.columns[faulty[0]]!r} is missing or infinite for "
                f"{np.count_nonzero(faulty == faulty[0]):,} cell(s). Fix the values, or drop those "
                "cells."
            )
        if self.nuisance:
            if "Intercept" not in design.columns:
                design = Design.intercept(len(rows)).hstack(design)
            matrix = design.centred.design.matrix
        indptr = matrix.indptr[np.concatenate([[0], np.cumsum(active)])]
        buffers = matrix.data, matrix.indices, indptr
        return Design(
            sparse.csr_array(buffers, shape=(len(active), matrix.shape[1])), design.columns
        )


def _is_factor(column: pd.Series) -> bool:
    return not pd.api.types.is_numeric_dtype(column.infer_objects())


def _is_boolean(column: pd.Series) -> bool:
    return pd.api.types.infer_dtype(column) == "boolean"


def _clean_columns(frame: pd.DataFrame, rows: Array) -> pd.DataFrame:
    """Complete columns of floats, booleans and categories that all occur."""
    columns = {}
    for name, column in frame.reset_index(drop=True).iloc[rows].items():
        require_complete(column.rename(f"The design's column {name!r}"))
        if column.dtype.kind in "mM":
            raise ValueError(
                f"The design's column {name!r} holds times. Convert it to numbers for a trend, or "
                "with `.astype(str)` for a factor."
            )
        if _is_factor(column):
            columns[name] = column.astype("category").cat.remove_unused_categories().array
        else:
            columns[name] = column.to_numpy(bool if _is_boolean(column) else np.float64)
    return pd.DataFrame(columns, index=pd.RangeIndex(len(rows)))


def _from_frame(frame: pd.DataFrame, rows: Array) -> Design:
    """Numbers as they are, and a column for every level of a factor."""
    matrices, names = [], []
    for name, column in _clean_columns(frame, rows).items():
        if _is_factor(column):
            require_few_columns(len(column.cat.categories), f"The factor {name!r}")
            matrices.append(Design.indicators(column.cat.codes.to_numpy()).matrix)
            names += [f"{name}[{level}]" for level in column.cat.categories]
        else:
            matrices.append(sparse.csr_array(column.to_numpy(np.float64)[:, None]))
            names.append(name)
    return Design.of(sparse.hstack(matrices or [sparse.csr_array((len(rows), 0))]), names)


def _quote(known: list[str], name: re.Match[str]) -> str:
    """Inside a call, Python would read orig.ident as an attribute, and formulaic drops the
    backticks of a keyword such as `class`."""
    bare, before = name[0].strip("`"), name.string[: name.start()]
    if bare != name[0] and iskeyword(bare) and before.count("(") > before.count(")"):
        return f"Q({bare!r})"
    return f"`{bare}`" if "." in bare and name[0] in known else name[0]


def _evaluate(factor: Any, data: pd.DataFrame) -> Any:
    """The values of one factor of a formula. formulaic alone would take booleans for numbers, and
    put a missing category into the baseline."""
    from formulaic.transforms import TRANSFORMS
    from formulaic.utils.layered_mapping import LayeredMapping
    from formulaic.utils.stateful_transforms import stateful_eval

    def categorical(values: Any, *arguments: Any, levels: Any = None, **keywords: Any) -> Any:
        if levels is not None:
            values = pd.Series(values).where(lambda each: each.isin(levels))
        return TRANSFORMS["C"](values, *arguments, levels=levels, **keywords)

    invalid: list[str] = []
    if factor.eval_method.value == "lookup":
        values = data[factor.expr]
    else:
        names = LayeredMapping(LayeredMapping(data, name="data"), {"C": categorical}, TRANSFORMS)
        with np.errstate(all="ignore", invalid="call", call=lambda kind, _: invalid.append(kind)):
            values = stateful_eval(factor.expr, names, None, {}, None)
    bare = getattr(values, "__wrapped__", values)
    if isinstance(bare, dict) or np.ndim(bare) != 1:  # such as splines, which `build` checks
        return values
    column = pd.Series(bare)
    if (missing := column.isna()).any():
        raise ValueError(f"it is missing or infinite for {missing.sum():,} cell(s)")
    if invalid and _is_boolean(column):  # A comparison hides NaN as False.
        raise ValueError("it compares a value that is NaN for some cells")
    if bare is values and (_is_boolean(column) or _is_factor(column)):
        return column.astype("category")
    return values


def _count_levels(values: Any) -> int:
    """Of one evaluated factor, where a number counts as one."""
    kind = getattr(getattr(values, "__formulaic_metadata__", None), "kind", None)
    if kind is not None and kind.value == "categorical":  # as from C()
        return pd.Series(values.__wrapped__).nunique()
    return values.nunique() if isinstance(values, pd.Series) and _is_factor(values) else 1


def _from_formula(text: str, formula: Any, frame: pd.DataFrame, rows: Array) -> Design:
    from formulaic import SimpleFormula
    from formulaic.errors import FormulaicError
    from formulaic.parser.types import Factor, Term

    data, values, terms = _clean_columns(frame, rows), {}, []
    for term in formula:
        for factor in term.factors:
            if factor.eval_method.value != "literal" and factor.expr not in values:
                try:
                    values[factor.expr] = _evaluate(factor, data)
                except Exception as error:  # A formula can run any code.
                    raise ValueError(
                        f"Cannot compute {factor.expr!r} in the design {text!r}: {error}. "
                        "Fix the formula or the values in `adata.obs`."
                    ) from None
        n_columns = prod(_count_levels(values.get(factor.expr)) for factor in term.factors)
        require_few_columns(n_columns, f"The term '{term}'")
        terms.append(Term([Factor(f.expr) if f.expr in values else f for f in term.factors]))
    try:
        with np.errstate(all="ignore"):  # Values that are not finite get an error of their own.
            matrix = SimpleFormula(terms).get_model_matrix(
                data[[]], context=values, output="sparse", na_action="ignore"
            )
    except FormulaicError as error:
        raise ValueError(f"Cannot build the design {text!r} from `adata.obs`: {error}") from None
    return Design.of(matrix.__wrapped__, matrix.model_spec.column_names)


def _formula(adata: AnnData, text: str) -> DesignSpec:
    from formulaic import Formula, SimpleFormula
    from formulaic.errors import FormulaicError

    known = keys(adata, "obs")
    quoted = _NAMES.sub(partial(_quote, known), text)
    try:
        formula = Formula(quoted)
    except (FormulaicError, SyntaxError) as error:
        reason = str(error).splitlines()[0]  # The rest is coloured for a terminal.
        raise ValueError(
            f"Cannot read the design {text!r}: {reason.rstrip('.')}. {_QUOTING}"
        ) from None
    if not isinstance(formula, SimpleFormula):
        raise ValueError(f"A design is one right-hand side, such as '~ batch', not {text!r}.")
    for term in formula:
        for factor in term.factors:
            if factor.eval_method.value == "lookup" and factor.expr not in known:
                raise KeyError(
                    f"The design {text!r} names {factor.expr!r}, which is not in `adata.obs`. "
                    f"{suggest(factor.expr, known)} {_QUOTING}"
                )
    named = {name.strip("`\"'") for name in _NAMES.findall(quoted)}
    named |= {name.partition(".")[0] for name in _NAMES.findall(quoted)}  # as in age.round()
    frame = annotations(adata, "obs")[[name for name in known if name in named]]
    return DesignSpec(text, partial(_from_formula, text, formula, frame))


def read_design(adata: AnnData, value: Any, argument: str = "design") -> DesignSpec:
    text = "array"
    if isinstance(value, str) and (
        "~" in value or ("+" in value and value not in keys(adata, "obs"))
    ):
        return _formula(adata, value)
    if is_place(value):
        place = locate(adata, value, argument, ("obs", "obsm"))
        text, value = str(place), in_memory(read(adata, place))
        if place.container == "obs":
            return _formula(adata, f"~ `{place.key}`")
    if isinstance(value, pd.Series | pd.DataFrame):
        frame = pd.DataFrame(aligned(adata, value, argument, "obs"))
        if not frame.columns.is_unique:
            frame = frame.set_axis([f"{name} ({at})" for at, name in enumerate(frame)], axis=1)
        return DesignSpec(text, partial(_from_frame, frame))
    matrix = value.tocsr() if sparse.issparse(value) else np.asarray(value)
    matrix = matrix[:, None] if matrix.ndim == 1 else matrix
    if matrix.ndim != 2 or matrix.shape[0] != adata.n_obs or matrix.dtype.kind not in "biuf":
        raise ValueError(
            f"`{argument}` must be a formula such as '~ batch + age', or numbers with one row per "
            f"cell ({adata.n_obs:,}), but it has shape {np.shape(value)} and dtype {matrix.dtype}."
        )
    require_few_columns(matrix.shape[1])
    return DesignSpec(text, lambda rows: Design.of(matrix[rows]))


def read_regressors(adata: AnnData, value: Any) -> DesignSpec | None:
    """As `read_design`, and also a list of obs columns."""
    if value is None or (isinstance(value, list | tuple) and not value):
        return None
    if isinstance(value, list | tuple | pd.Index) and all(map(is_place, value)):
        columns = [vector(adata, name, "regress_out", "obs") for name in value]
        frame = pd.DataFrame({column.name: column.array for column in columns})
        return DesignSpec(", ".join(frame.columns), partial(_from_frame, frame), nuisance=True)
    return read_design(adata, value, "regress_out")._replace(nuisance=True)
