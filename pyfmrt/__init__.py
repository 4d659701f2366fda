"""Click prediction with factorization machines: microsecond scoring, and learning in place."""

# NumPy imports these when they are first used. A child forked just then would wait for that import for ever.
import numpy.ma
import numpy.random  # noqa: F401

from pyfmrt import convert
from pyfmrt.data.dataset import Dataset, read
from pyfmrt.errors import Error, GuardError, InputError, ModelFileError, PrivacyBudgetError
from pyfmrt.evaluation import evaluate
from pyfmrt.kernels._dispatch import simd
from pyfmrt.loading import load
from pyfmrt.merging import merge
from pyfmrt.model import FFM, FM, DeepFM, Model
from pyfmrt.optimizers import DPSGD, SGD, AdaGrad, Adam, DPAdam
from pyfmrt.recommender import Recommender
from pyfmrt.runtime.replica import Replica
from pyfmrt.runtime.runtime import Runtime
from pyfmrt.schema import Binned
from pyfmrt.switch import SpaceSwitch
from pyfmrt.tuning import tune

__version__ = "0.2.0"
__all__ = [
    "DPSGD",
    "FFM",
    "FM",
    "SGD",
    "AdaGrad",
    "Adam",
    "Binned",
    "DPAdam",
    "Dataset",
    "DeepFM",
    "Error",
    "GuardError",
    "InputError",
    "Model",
    "ModelFileError",
    "PrivacyBudgetError",
    "Recommender",
    "Replica",
    "Runtime",
    "SpaceSwitch",
    "convert",
    "evaluate",
    "load",
    "merge",
    "read",
    "simd",
    "tune",
]
