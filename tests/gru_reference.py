"""The GRU equations, one sequence and one step at a time, and what the GRU tests share."""

import torch

ACTIVATIONS = {
    "identity": lambda x: x,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "relu": torch.relu,
    "hard_sigmoid": lambda x: (x / 6 + 0.5).clamp(0, 1),
    "hard_sigmoid_keras2": lambda x: (x / 5 + 0.5).clamp(0, 1),
}


def step(layer, suffix, x, h):
    gate, activation = ACTIVATIONS[layer.gate_activation], ACTIVATIONS[layer.activation]
    w_r, w_z, w_c = getattr(layer, f"weight_hh{suffix}").chunk(3)
    b_r, b_z, b_c = getattr(layer, f"bias_hh{suffix}").chunk(3) if layer.bias else (0, 0, 0)
    x = getattr(layer, f"weight_ih{suffix}") @ x + (getattr(layer, f"bias_ih{suffix}") if layer.bias else 0)
    x_r, x_z, x_c = x.chunk(3)
    r, z = gate(x_r + w_r @ h + b_r), gate(x_z + w_z @ h + b_z)
    c = activation(x_c + (r * (w_c @ h + b_c) if layer.reset_after else w_c @ (r * h) + b_c))
    return z * h + (1 - z) * c


def one_sequence(layer, suffix, inputs, h, begins, reverse):
    outputs, before = [torch.zeros_like(h)] * len(inputs), None
    for t in reversed(range(len(begins))) if reverse else range(len(begins)):
        if (before is not None and begins[before]) if reverse else begins[t]:
            h = torch.zeros_like(h)
        outputs[t] = h = step(layer, suffix, inputs[t], h)
        before = t
    return torch.stack(outputs), h


def run_layers(layer, input, hx, lengths, reset):
    """What `layer` should give for a time-major input."""
    directions = [("", False), ("_reverse", True)] if layer.bidirectional else [("", layer.reverse)]
    states = []
    for depth in range(layer.num_layers):
        outputs = []
        for suffix, reverse in directions:
            rows = [
                one_sequence(layer, f"_l{depth}{suffix}", input[:, n], h, reset[:length, n].tolist(), reverse)
                for n, (h, length) in enumerate(zip(hx[len(states)], lengths))
            ]
            outputs.append(torch.stack([output for output, _ in rows], 1))
            states.append(torch.stack([h for _, h in rows]))
        input = torch.cat(outputs, -1)
    return input, torch.stack(states)


def with_gradients(outputs, leaves):
    """The outputs, and then the gradients of a fixed random mixture of them."""
    generator = torch.Generator().manual_seed(1)
    total = sum((out * torch.randn(out.shape, generator=generator).to(out)).sum() for out in outputs)
    return *outputs, *torch.autograd.grad(total, list(leaves), materialize_grads=True)


def fill(module, **values):
    """Sets the named parameters, and all others to zero."""
    with torch.no_grad():
        for name, parameter in module.named_parameters():
            parameter.copy_(torch.tensor(values.get(name.removesuffix("_l0"), 0.0)))
    return module
