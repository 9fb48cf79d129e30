import torch
from torch import Tensor

from .._core.checks import check_integer
from ..ops.linear_cross_entropy import check_loss_options
from .head import collective
from .linear import LinearHead
from .resize import resize_table
from .similarity import Temperature
from .table import LocalTable


class FullSoftmax(LinearHead):
    """`nn.Linear` and `cross_entropy` in one layer, exact, and without the N x V logits.

    It trains on `linear_cross_entropy`, and has the `state_dict` of an `nn.Linear`. `Head` has the methods. In
    eval mode the loss is the plain `nll`, without smoothing or z-loss.

    Args:
        in_features: D, the size of an input.
        num_classes: V. `weight` is `(V, D)`.
        label_smoothing: in [0, 1], the share of each target that is spread over all classes.
        z_loss: adds this factor times `logsumexp(logits) ** 2` to each example's loss.
        softcap: turns each logit z into `softcap * tanh(z / softcap)`.
        temperature: makes the logit `input . weight / temperature + bias`. A scalar `nn.Parameter` is learnt.
        normalize: makes that product a cosine. It needs a temperature.
        bias: whether each class has a bias, which starts at zero.
        sparse: must be false, since every row has a gradient.
        ignore_index: a target that has no loss. If it is a class, that class is outside the model, so a tied
            padding row is never trained.
        reduction: "none", "sum", or "mean" over the examples that are not ignored.
        device: of the parameters.
        dtype: of the parameters.

    Example:
        >>> linear = torch.nn.Linear(16, 1000)
        >>> head = torch_ops.FullSoftmax.from_linear(linear)
        >>> input, target = torch.randn(4, 16), torch.tensor([3, 1, 4, 1])
        >>> torch.allclose(head(input, target), torch.nn.functional.cross_entropy(linear(input), target))
        True
    """

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        label_smoothing: float = 0.0,
        z_loss: float = 0.0,
        softcap: float | None = None,
        temperature: Temperature = None,
        normalize: bool = False,
        bias: bool = True,
        sparse: bool = False,
        ignore_index: int = -100,
        reduction: str = "mean",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        if sparse:
            raise ValueError(
                "sparse must be False, since a full softmax trains every row. Use SampledSoftmax."
            )
        check_loss_options(label_smoothing=label_smoothing, z_loss=z_loss, softcap=softcap)
        super().__init__(
            in_features,
            num_classes,
            bias=bias,
            sparse=False,
            ignore_index=ignore_index,
            reduction=reduction,
            device=device,
            dtype=dtype,
        )
        self.label_smoothing, self.z_loss = float(label_smoothing), float(z_loss)
        self.softcap = None if softcap is None else float(softcap)
        self._leaves_padding_out = True
        self._set_similarity(temperature, normalize)
        self.reset_parameters()

    @collective
    def resize(self, num_classes: int) -> "FullSoftmax":
        """Changes the number of classes in place, so that a tied embedding follows. Returns the head.

        The old classes keep their odds, and new ones start like the average old class. An optimizer from
        `torch_ops.optim` carries on, and one of PyTorch's raises at its next step.

        Args:
            num_classes: the new number. Classes are added or dropped at the end.
        """
        check_integer("num_classes", num_classes, 1)
        resize_table(self, num_classes, change_sampler=lambda: None)
        return self

    def extra_repr(self) -> str:
        options = dict(label_smoothing=self.label_smoothing, z_loss=self.z_loss, softcap=self.softcap)
        chosen = "".join(f", {name}={value}" for name, value in options.items() if value)
        return super().extra_repr() + chosen + self._describe_similarity()

    def _outside(self) -> Tensor | None:
        if not self._leaves_padding_out or (padding := self._padding_class()) is None:
            return None
        return torch.arange(self.num_classes, device=self.weight.device) == padding

    def _adopt_all_classes(self, has_sampler: bool) -> None:
        self._leaves_padding_out = False

    def _log_q(self, ids: Tensor) -> Tensor:
        return torch.zeros(ids.shape, device=ids.device)

    def _loss(
        self,
        table: LocalTable,
        input: Tensor,
        target: Tensor,
        sample_weight: Tensor | None,
        exclude: Tensor | None,
    ) -> Tensor:
        ids = self._target_ids(table, input, target)[:, 0]
        loss = table.cross_entropy(
            self._logits(table, self._without_ignored(input, target) if self.normalize else input, exclude),
            ids,
            sample_weight=None if sample_weight is None else sample_weight.flatten(),
            reduction=self.reduction,
            label_smoothing=self.label_smoothing if self.training else 0.0,
            z_loss=self.z_loss if self.training else 0.0,
        )
        return loss.view(target.shape) if self.reduction == "none" else loss
