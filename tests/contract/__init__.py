from .modules import ModuleContract
from .operators import OperatorContract
from .tools import (
    FLOATS,
    ElementCounts,
    KernelCalls,
    WithoutFloat64,
    assert_accurate,
    assert_identical,
    assert_survives_bad_arguments,
    cotangent,
    exported,
    fixed_entries,
    scattered,
)

__all__ = [
    "FLOATS",
    "ElementCounts",
    "KernelCalls",
    "ModuleContract",
    "OperatorContract",
    "WithoutFloat64",
    "assert_accurate",
    "assert_identical",
    "assert_survives_bad_arguments",
    "cotangent",
    "exported",
    "fixed_entries",
    "scattered",
]
