"""One model of every module that serves, taken out of the library and refused where it cannot be."""

import os
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import torch_ops
from tests import shipping

V = 23


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        counts = torch.arange(V) % 7
        self.bucketize = torch_ops.BatchBucketize.from_quantiles(torch.randn(50, 2), 4)
        self.buckets = torch_ops.BucketEmbedding(self.bucketize, 3, interpolate=True)
        self.bags = torch_ops.EmbeddingBags([5, 9], 3)
        self.gru = torch_ops.GRU(12, 4, batch_first=True, reverse=True, reset_after=False)
        self.cell = torch_ops.GRUCell(4, 4)
        self.unit = torch_ops.GRUUnit(4)
        self.tree = torch_ops.HierarchicalSigmoid(4, V, tree=torch_ops.Tree.huffman(counts + 1))
        self.cosine = torch_ops.SampledSoftmax(
            4, V, sampler=torch_ops.UnigramSampler(counts), normalize=True, temperature=0.2
        )
        self.labels = torch_ops.SampledSigmoid(4, V)
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=0.5)

    def forward(self, features, ids, lengths):
        columns = torch.cat([self.buckets(features), self.bags(ids)], -2).flatten(-2)
        states, last = self.gru(columns, lengths=lengths)
        h = self.unit(last[0].repeat(1, 3), self.cell(last[0])).hidden
        heads = self.tree.topk(h, 3), self.cosine.topk(h, 3), self.cosine.predict(h), self.labels.log_prob(h)
        return self.bucketize(features), states, heads


def batch(count, steps):
    features = torch.randn(count, steps, 2)
    features[0, 0, 1] = torch.nan
    return features, torch.randint(-1, 5, (count, steps, 2)), torch.randint(1, steps + 1, (count,))


WITHOUT_THE_LIBRARY = """
import sys, torch
sys.modules["torch_ops"] = None
program = torch.export.load("model.pt2")
quickly = {"aot_inductor.compile_wrapper_opt_level": "O0", "aot_inductor.precompile_headers": False}
package = torch._inductor.aoti_compile_and_package(program, inductor_configs=quickly)
compiled = torch._inductor.aoti_load_package(package)
with torch.no_grad():
    torch.save([[run(inputs) for inputs in torch.load("inputs.pt")] for run in (program.module(), compiled)], "out.pt")
"""


@pytest.mark.thorough
def test_a_program_loads_and_compiles_without_the_library(tmp_path):
    model, others = shipping.Serving(Everything()), [batch(7, 2), batch(2, 9), batch(1, 1)]
    torch.export.save(shipping.to_portable(model, batch(3, 5), others), tmp_path / "model.pt2")
    torch.save(others, tmp_path / "inputs.pt")
    # Inductor takes CXX for one program's name, with no launcher such as ccache before it.
    environment = os.environ | {"CXX": os.environ.get("CXX", "c++").split()[-1]}
    subprocess.run([sys.executable, "-c", WITHOUT_THE_LIBRARY], cwd=tmp_path, env=environment, check=True)
    for results in torch.load(tmp_path / "out.pt"):
        assert_close(results, [model(inputs) for inputs in others], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("export", [shipping.to_onnx, shipping.to_portable])
def test_training_is_refused_by_name(export):
    model = shipping.Serving(Everything(), lambda model, input, target: model.cosine(input, target)).train()
    with pytest.raises(RuntimeError, match=r"Layer 'layer.cosine[.\w]*' \(\w+\): \w+ has no"):
        export(model, (torch.randn(3, 4), torch.arange(1, 4)))


TRACED = {
    "bucketize": lambda model, x: model.bucketize(x[..., :2]),
    "buckets": lambda model, x: model.buckets(x[..., :2]),
    "bags": lambda model, x: model.bags(x[..., :2].abs().long().clamp(max=4)),
    "gru": lambda model, x: model.gru(x.repeat(1, 1, 3))[0],
    "cell": lambda model, x: model.cell(x[0]),
    "unit": lambda model, x: model.unit(x[0].repeat(1, 3), x[0]).hidden,
    **{
        f"{head}.{call}": lambda model, x, head=head, call=call: getattr(getattr(model, head), call)(x)
        for head in ("tree", "cosine", "labels")
        for call in ("log_prob", "predict")
    },
}


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("name", TRACED)
def test_jit_trace_is_right_or_raises(cpu, name):
    model, other = shipping.Serving(Everything(), TRACED[name]), (torch.randn(5, 7, 4),)
    try:
        traced = torch.jit.trace(model, ((torch.randn(2, 3, 4),),))
    except NotImplementedError as error:
        assert f"Layer 'layer.{name.partition('.')[0]}" in str(error) and "torch.jit.trace" in str(error)
    else:
        assert_close(traced(other), model(other))
