"""Binary trees over classes, for the hierarchical sigmoid."""

from .tree import Tree

__all__ = ["Tree"]
