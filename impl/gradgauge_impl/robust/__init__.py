"""Natural-gradient directions that withstand corrupted samples."""

from gradgauge_impl.robust.filtering import SeverResult, sever
from gradgauge_impl.robust.fisher import conjugate_gradient, fisher_vector_product

__all__ = ["SeverResult", "conjugate_gradient", "fisher_vector_product", "sever"]
