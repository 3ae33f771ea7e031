"""The ways to fit a model. A new one is a file with a `Method`, and a line here."""

from .analytic import ANALYTIC
from .glm.fit import GLM
from .method import FitData, Method, default_clip
from .sctransform import SCT_V1, SCT_V2

METHODS: dict[str, Method] = {"analytic": ANALYTIC, "glm": GLM, "sct_v2": SCT_V2, "sct_v1": SCT_V1}

__all__ = ["METHODS", "FitData", "Method", "default_clip"]
