"""Berrada, Zisserman and Kumar, "Smooth Loss Functions for Deep Top-k Classification" (2018)."""

from gradgauge_impl.topk.losses import SmoothTopkSVM, hard_topk_loss, smooth_topk_loss
from gradgauge_impl.topk.symmetric import log_esp

__all__ = ["SmoothTopkSVM", "hard_topk_loss", "log_esp", "smooth_topk_loss"]
