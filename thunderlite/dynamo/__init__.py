"""The backend for `torch.compile`. It loads Dynamo, so `thunderlite` itself doesn't import it."""

from thunderlite.dynamo.compiler import SubgraphInfo, ThunderliteCompiler, backend
from thunderlite.dynamo.support import SplitReason

__all__ = ["SplitReason", "SubgraphInfo", "ThunderliteCompiler", "backend"]
