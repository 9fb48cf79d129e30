"""Gated recurrent units: one step on a projected input, a cell, and a stack of layers."""

from .layers import GRU, GRUCell
from .unit import GRUUnit, GRUUnitOutput, gru_unit

__all__ = ["GRU", "GRUCell", "GRUUnit", "GRUUnitOutput", "gru_unit"]
