"""Training and scoring on a Ray cluster. Ray does the scheduling, the transport and the retries."""

from pyfmrt.util.extras import missing

try:
    import ray.data  # noqa: F401
except ImportError as error:
    raise ImportError(missing("ray", __name__)) from error

from pyfmrt.integrations.ray.connection import cluster
from pyfmrt.integrations.ray.scoring import score
from pyfmrt.integrations.ray.training import fit

__all__ = ["cluster", "fit", "score"]
