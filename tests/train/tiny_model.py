"""The tests train the same tiny GPT-2 as the survival tool."""

from tools.survival.tiny_model import POSITIONS, save_tiny_model

__all__ = ["POSITIONS", "save_tiny_model"]
