"""Seeds for the kernels' counter-based random numbers, and the ATen twin of `csrc/common/random.h`."""

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .registration import Kernel


def draw_seed(device: torch.device, generator: torch.Generator | None) -> Tensor:
    """One draw from PyTorch's random state, left on the device."""
    if generator is None:
        return torch.randint(2**63 - 1, (), device=device)
    if not isinstance(generator, torch.Generator):
        raise TypeError(f"generator must be a torch.Generator, got {type(generator).__name__}")
    if generator.device.type != device.type:
        raise ValueError(f"generator must be on device {device}, got {generator.device}")
    return torch.randint(2**63 - 1, (), device=device, generator=generator)


def top_bits(bits: Tensor, count: int) -> Tensor:
    return (bits >> (64 - count)) & (2**count - 1)


def _mixed_bits(seed: Tensor, positions: Tensor) -> Tensor:
    bits = seed + positions * (0x9E3779B97F4A7C15 - 2**64)
    bits = (bits ^ top_bits(bits, 34)) * (0xBF58476D1CE4E5B9 - 2**64)
    bits = (bits ^ top_bits(bits, 37)) * (0x94D049BB133111EB - 2**64)
    return bits ^ top_bits(bits, 33)


_random_bits = Kernel(
    "_random_bits(Tensor seed, Tensor positions) -> Tensor",
    fake=lambda seed, positions: positions.new_empty(positions.shape),
    aten=lambda seed, positions: _mixed_bits(seed, positions).contiguous(),
    portable="its integers overflow on purpose, which compiled C++ may not",
)


def random_bits(seed: Tensor, positions: Tensor) -> Tensor:
    """The products wrap around. In Inductor's C++ that is undefined, and can remove a loop's end."""
    return _random_bits(seed, positions) if is_compiling() else _mixed_bits(seed, positions)


def random_uniform(seed: Tensor, positions: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
    """Uniform on [0, 1). In float32 it is the kernels' number, rounded down to 24 bits."""
    count = 53 if dtype == torch.float64 else 24
    return top_bits(random_bits(seed, positions), count).to(dtype) * 2.0**-count
