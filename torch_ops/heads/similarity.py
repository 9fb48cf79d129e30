"""How a head compares an input with a class's row: by their product, or their cosine, over a temperature."""

import math
import numbers

import torch
from torch import Tensor, nn

from .._core.checks import accumulator_dtype
from ..ops.logits import inverse_lengths

Temperature = float | nn.Parameter | None


def unit_rows(rows: Tensor) -> Tensor:
    return rows * inverse_lengths(rows)[..., None]


class Similarity:
    """The part of a module that has `temperature` and `normalize`. Its constructor calls `_set_similarity`."""

    temperature: Temperature
    normalize: bool

    def _set_similarity(self, temperature: Temperature, normalize: bool) -> None:
        is_learnt = isinstance(temperature, nn.Parameter) and temperature.dim() == 0
        if not (temperature is None or is_learnt or isinstance(temperature, numbers.Real)):
            raise TypeError(f"temperature must be a number or a scalar nn.Parameter, got {temperature!r}")
        if normalize and temperature is None:
            raise ValueError(
                "normalize=True needs a temperature, such as 0.05, since cosines lie in [-1, 1]; got None"
            )
        start = temperature
        if isinstance(start, Tensor):
            start = None if start.is_meta else start.item()  # Made on meta, it has to be loaded.
        if start is not None and not 0 < start < math.inf:
            raise ValueError(f"temperature must be positive and finite, got {start}")
        self._starting_temperature = None if start is None else float(start)
        self.temperature = temperature if is_learnt else self._starting_temperature
        self.normalize = bool(normalize)

    def _reset_temperature(self) -> None:
        if isinstance(self.temperature, Tensor):
            nn.init.constant_(self.temperature, self._starting_temperature or 1.0)

    def _rescales_logits(self) -> bool:
        return self.normalize or isinstance(self.temperature, Tensor) or self.temperature not in (None, 1)

    def _scales(self, input: Tensor) -> Tensor | float | None:
        """What multiplies each example's products. It broadcasts to (*)."""
        temperature = self.temperature
        if temperature is None:
            return None
        if isinstance(temperature, Tensor):
            temperature = temperature.to(input.device, accumulator_dtype(input.dtype))  # type: ignore[assignment]
        if not self.normalize:
            return 1 / temperature
        return inverse_lengths(input.to(accumulator_dtype(input.dtype))) / temperature

    def _scaled(self, input: Tensor) -> Tensor:
        """The input whose plain products with the rows are the logits."""
        if (scales := self._scales(input)) is None:
            return input
        input = input.to(accumulator_dtype(input.dtype))
        return input * (scales[..., None] if torch.is_tensor(scales) else scales)

    def _describe_similarity(self) -> str:
        if self.temperature is None:
            return ""
        temperature = "learnt" if isinstance(self.temperature, Tensor) else self.temperature
        return f", temperature={temperature}, normalize={self.normalize}"
