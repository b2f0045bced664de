"""Each algorithm as its authors published it, written anew in plain torch.

These are the baselines for speed. They keep the published arithmetic, weaknesses included, but
not slips of interface. Do not train with them.
"""

from gradgauge_impl.published.categorical import CategoricalPd, CategoricalPdPytorch
from gradgauge_impl.published.grda import GRDA
from gradgauge_impl.published.rmsprop import FusedRMSprop
from gradgauge_impl.published.robust import conjugate_gradient, fisher_vector_product, sever
from gradgauge_impl.published.topk import SmoothTopkSVM, hard_topk_loss, log_esp, smooth_topk_loss

__all__ = [
    "GRDA",
    "CategoricalPd",
    "CategoricalPdPytorch",
    "FusedRMSprop",
    "SmoothTopkSVM",
    "conjugate_gradient",
    "fisher_vector_product",
    "hard_topk_loss",
    "log_esp",
    "sever",
    "smooth_topk_loss",
]
