"""Fast, accurate optimizers and gradient routines for PyTorch."""

from gradgauge_impl import published
from gradgauge_impl.categorical import CategoricalPd, CategoricalPdPytorch, Pd
from gradgauge_impl.optim import GRDA, FusedRMSprop
from gradgauge_impl.robust import SeverResult, conjugate_gradient, fisher_vector_product, sever
from gradgauge_impl.topk import SmoothTopkSVM, hard_topk_loss, log_esp, smooth_topk_loss

__version__ = "0.3.0"

__all__ = [
    "GRDA",
    "CategoricalPd",
    "CategoricalPdPytorch",
    "FusedRMSprop",
    "Pd",
    "SeverResult",
    "SmoothTopkSVM",
    "conjugate_gradient",
    "fisher_vector_product",
    "hard_topk_loss",
    "log_esp",
    "published",
    "sever",
    "smooth_topk_loss",
]
