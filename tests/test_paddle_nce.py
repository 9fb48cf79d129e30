import copy

import pytest
import torch
from torch.testing import assert_close

from tests import golden_files
from tests.contract import ModuleContract, exported
from tests.test_samplers import assert_drawn_from
from torch_ops import paddle


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("name", golden_files.names("paddle_nce_*"))
def test_paddle_vectors(device, name, sparse):
    case = golden_files.load(name, device)
    leaves = {key: case[key].requires_grad_() for key in ("input", "weight", "bias") if key in case}
    options = {
        key: case[key]
        for key in ("label", "sample_weight", "num_neg_samples", "sampler", "custom_dist")
        if key in case
    }
    negatives = case.get("custom_neg_classes", case["sample_labels"][:, case["label"].shape[1] :])
    cost, logits, labels = paddle.nce(**leaves, **options, custom_neg_classes=negatives, is_sparse=sparse)
    close = dict(rtol=1e-6, atol=1e-6)  # Paddle holds q in float32.
    assert_close(
        (cost, logits, labels), (case["loss"], case["sample_logits"], case["sample_labels"]), **close
    )
    for key, grad in zip(leaves, torch.autograd.grad(cost, list(leaves.values()), case["grad_output"])):
        assert_close(grad.to_dense(), case[f"grad_{key}"], **close)


@pytest.mark.parametrize("name", golden_files.names("paddle_sampler_*"))
def test_draws_follow_paddles_distribution(device, name):
    case = golden_files.load(name, device)
    input, weight = torch.zeros(100, 1, device=device), torch.zeros(case["num_classes"], 1, device=device)
    options = dict(num_neg_samples=300, sampler=case["sampler"], custom_dist=case.get("custom_dist"))
    labels = paddle.nce(input, input.long(), weight, **options)[2]
    assert_drawn_from(labels[:, 1:], case["noise_prob"] * (case["draw_count"] > 0))


class TestLayer(ModuleContract):
    repr_shows = "num_neg_samples=3"
    seed = 0

    def build(self, **factory):
        return paddle.NCE(
            9,
            4,
            num_neg_samples=3,
            sampler="custom_dist",
            custom_dist=torch.rand(9),
            seed=self.seed,
            **factory,
        )

    def inputs(self, dtype):
        return torch.randn(5, 4).to(dtype), torch.randint(9, (5, 1))

    @pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
    def test_casts_leave_buffers_alone(self, device, dtype):
        with pytest.raises(TypeError, match="input must have dtype"):  # As in Paddle.
            self.answers(self.build(device=device).to(dtype), device, dtype)


class TestSeededLayer(TestLayer):
    seed = 1

    def test_compile_and_export(self, device):
        torch.compiler.reset()
        layer = self.build(device=device)
        compiled = torch.compile(copy.deepcopy(layer), fullgraph=True, backend="aot_eager")
        inputs = tuple(tensor.to(device) for tensor in self.inputs(torch.float32))
        program = exported(copy.deepcopy(layer), inputs, ships=False).module()
        for _ in range(2):
            assert_close(compiled(*inputs), layer(*inputs))
        assert not torch.equal(program(*inputs), program(*inputs))

    def answers(self, module, *args):
        """Every call starts the stream again."""
        results = super().answers(module, *args)
        getattr(module, "module", module).steps.zero_()
        return results


def test_layer_divides_the_cost_by_k_plus_one(device):
    layer, input = paddle.NCE(9, 4, num_neg_samples=3, device=device), torch.randn(5, 4, device=device)
    label = torch.arange(5, device=device)[:, None]
    torch.manual_seed(1)
    cost = paddle.nce(input, label, layer.weight, layer.bias, num_neg_samples=3)[0]
    torch.manual_seed(1)
    assert_close(layer(input, label), cost / 4)


def test_a_seed_starts_one_stream(device):
    input, label = torch.randn(5, 4, device=device), torch.arange(5, device=device)[:, None]
    first, second = (paddle.NCE(99, 4, seed=7, device=device) for _ in range(2))
    second.load_state_dict(first.state_dict())
    steps = [first(input, label), first(input, label)]
    assert not torch.equal(*steps)
    assert_close([second(input, label), second(input, label)], steps)
    assert_close(*(paddle.nce(input, label, first.weight, seed=7) for _ in range(2)))


def test_costs_stay_finite(device):
    input, label = (
        torch.full((1, 1), -800.0, device=device),
        torch.zeros(1, 1, dtype=torch.int64, device=device),
    )
    options = dict(sampler=2, custom_dist=[1, 0], custom_neg_classes=[1])
    assert paddle.nce(input, label, torch.ones(2, 1, device=device), **options)[0].isfinite().all()


@pytest.mark.parametrize(
    ("error", "change"),
    [
        (TypeError, dict(input=torch.zeros(2, 3).half())),
        (TypeError, dict(input=[[0.0] * 3] * 2)),
        (TypeError, dict(label=torch.zeros(2, 1).int())),
        (IndexError, dict(label=torch.full((2, 1), 5))),
        (IndexError, dict(custom_neg_classes=[5])),
        (ValueError, dict(sampler="zipf")),
        (ValueError, dict(custom_dist=[1, 2], sampler=2)),
        (ValueError, dict(num_neg_samples=0)),
    ],
)
def test_bad_input(cpu, error, change):
    with pytest.raises(error, match=next(iter(change))):
        paddle.nce(
            **dict(input=torch.zeros(2, 3), label=torch.zeros(2, 1).long(), weight=torch.zeros(5, 3)) | change
        )


@pytest.mark.parametrize("options", [{}, dict(sampler="custom_dist", custom_dist=[0.5, 0.2, 0.3])], ids=str)
def test_the_function_compiles(options):
    input, label, weight = torch.randn(4, 2), torch.arange(4) % 3, torch.randn(3, 2)

    def cost():
        return paddle.nce(input, label, weight, custom_neg_classes=torch.tensor([0, 2]), **options)[0]

    torch.compiler.reset()
    torch.testing.assert_close(torch.compile(cost, backend="aot_eager")(), cost())
