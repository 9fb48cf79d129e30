"""Gated recurrent units: one step on a projected input, a cell, and a stack of layers."""

from ..ops.gru_unit import GRUUnitOutput, gru_unit
from .conversion import convert, to_torch
from .layers import GRU, GRUCell
from .unit import GRUUnit

__all__ = ["GRU", "GRUCell", "GRUUnit", "GRUUnitOutput", "convert", "gru_unit", "to_torch"]
