"""Record golden vectors from PaddlePaddle 3.x (CPU, float64): hsigmoid_loss, nce, gru_unit, gru.

Usage: python gen_paddle.py SEED OUT_DIR [--grow N]
"""

import argparse
import contextlib
import heapq
import io
import itertools
import os
from pathlib import Path

os.environ["FLAGS_enable_pir_api"] = "0"  # nce and the GRU ops need the older static graph

import numpy as np
import paddle

ACTIVATIONS = ("identity", "sigmoid", "tanh", "relu")  # position = gru_unit's integer code
CPU = paddle.CPUPlace()


def run_op(op, inputs, attrs, outputs, wrt, grad_output, lengths=None):
    """Run one static-graph op; return (outputs, gradients of outputs[0]), each by slot name."""
    inputs = {name: value for name, value in inputs.items() if value is not None}
    wrt = [name for name in wrt if name in inputs]
    feed = dict(inputs, upstream=grad_output)
    if lengths is not None:
        feed["Input"] = paddle.base.create_lod_tensor(inputs["Input"], [lengths.tolist()], CPU)
    program = paddle.static.Program()
    with paddle.static.program_guard(program, paddle.static.Program()):
        block = program.global_block()
        ins = {}
        for name, value in inputs.items():
            ragged = lengths is not None and name == "Input"
            ins[name] = paddle.static.data(name, value.shape, value.dtype, lod_level=int(ragged))
            ins[name].stop_gradient = name not in wrt
        outs = {name: block.create_var(name=name, dtype=grad_output.dtype) for name in outputs}
        block.append_op(type=op, inputs=ins, outputs=outs, attrs=dict(attrs))
        upstream = paddle.static.data("upstream", grad_output.shape, grad_output.dtype)
        grads = paddle.static.gradients([outs[outputs[0]]], [ins[n] for n in wrt], [upstream])
    fetched = paddle.static.Executor(CPU).run(
        program, feed=feed, fetch_list=[*outs.values(), *grads], return_numpy=False
    )
    fetched = [np.array(tensor) for tensor in fetched]
    return dict(zip(outputs, fetched)), dict(zip(wrt, fetched[len(outputs) :]))


# ---------------------------------------------------------------- hierarchical sigmoid


def pad_rows(rows, width):
    return np.array([list(row) + [-1] * (width - len(row)) for row in rows], dtype=np.int64)


def default_tree(num_classes):
    """Leaf-to-root node ids and bits of the heap-ordered tree, padded with -1."""
    nodes, bits = [], []
    for leaf in range(num_classes, 2 * num_classes):
        chain = [leaf >> up for up in range(leaf.bit_length() - 1)]
        nodes.append([child // 2 - 1 for child in chain])
        bits.append([child % 2 for child in chain])
    width = (num_classes - 1).bit_length()
    return pad_rows(nodes, width), pad_rows(bits, width)


def huffman_tree(counts, spare_columns=0):
    """Leaf-to-root node ids and bits of a Huffman tree, padded with -1."""
    nodes, bits = [[] for _ in counts], [[] for _ in counts]
    heap = sorted((count, [leaf]) for leaf, count in enumerate(counts))
    for node in range(len(counts) - 1):
        pair = heapq.heappop(heap), heapq.heappop(heap)
        for bit, (_, leaves) in enumerate(pair):
            for leaf in leaves:
                nodes[leaf].append(node)
                bits[leaf].append(bit)
        heapq.heappush(heap, (pair[0][0] + pair[1][0], pair[0][1] + pair[1][1]))
    width = max(map(len, nodes)) + spare_columns
    return pad_rows(nodes, width), pad_rows(bits, width)


def hsigmoid_case(rng, x, label, num_classes, use_bias=True, tree=None):
    weight = rng.normal(size=(num_classes - 1, x.shape[1]))
    bias = rng.normal(size=(num_classes - 1, 1)) if use_bias else None
    grad_output = rng.normal(size=(len(x), 1))
    table, code = (part[label] for part in tree or default_tree(num_classes))

    leaves = {"input": x, "weight": weight, "bias": bias}
    leaves = {k: paddle.to_tensor(v, stop_gradient=False) for k, v in leaves.items() if v is not None}
    paths = [paddle.to_tensor(table), paddle.to_tensor(code)] if tree else [None, None]
    loss = paddle.nn.functional.hsigmoid_loss(
        leaves["input"],
        paddle.to_tensor(label[:, None]),
        num_classes,
        leaves["weight"],
        leaves.get("bias"),
        *paths,
    )
    loss.backward(paddle.to_tensor(grad_output))

    # What separates Paddle's loss from the plain negative log-likelihood.
    live = np.cumprod(table >= 0, axis=1).astype(bool)
    logits = np.einsum("bd,bld->bl", x, weight[table]) + (bias[table, 0] if use_bias else 0)
    against = np.where(code != 0, -logits, logits)
    case = dict(
        input=x,
        label=label[:, None],
        weight=weight,
        bias=bias,
        num_classes=num_classes,
        loss=loss.numpy(),
        grad_output=grad_output,
        pad_count=(~live).sum(1, keepdims=True),
        clip_excess=(np.maximum(against - 40, 0) * live).sum(1, keepdims=True),
        **{f"grad_{name}": leaf.grad.numpy() for name, leaf in leaves.items()},
    )
    if tree:
        case.update(path_table=table, path_code=code, class_path_table=tree[0], class_path_code=tree[1])
    return case


def hsigmoid_cases(rng, grow):
    batch, dim = 12 + 3 * grow, 4 + grow

    def draw(num_classes):
        """Inputs and labels; the labels hold both end classes, or all classes where they fit."""
        label = rng.integers(num_classes, size=batch)
        sure = np.arange(num_classes) if num_classes <= batch else [0, num_classes - 1]
        label[: len(sure)] = sure
        return rng.normal(size=(batch, dim)), rng.permutation(label), num_classes

    for num_classes in (2, 3, 6, 8, 9, 33 + 31 * grow, 100, 1000):
        for use_bias in (True, False):
            name = f"default_v{num_classes}_{'bias' if use_bias else 'nobias'}"
            yield name, hsigmoid_case(rng, *draw(num_classes), use_bias)

    num_classes = 11 + 2 * grow
    counts = rng.permutation(1 / np.arange(1, num_classes + 1) ** 1.5)
    tree = huffman_tree(counts)
    yield "custom_bias", hsigmoid_case(rng, *draw(num_classes), tree=tree)
    yield "custom_nobias", hsigmoid_case(rng, *draw(num_classes), False, tree)
    yield "custom_wide", hsigmoid_case(rng, *draw(num_classes), tree=huffman_tree(counts, 2))

    table, code = tree[0].copy(), tree[1]
    by_depth = np.argsort((table >= 0).sum(1))
    table[by_depth[0]] = -1  # an empty path
    table[by_depth[-1], 1] = -1  # a gap in the middle of a path
    yield "custom_gap", hsigmoid_case(rng, *draw(num_classes), tree=(table, code))

    for kind, paths in (("default", None), ("custom", tree)):
        x, label, _ = draw(num_classes)
        yield f"{kind}_saturated", hsigmoid_case(rng, 40 * x, label, num_classes, tree=paths)
        same_x = np.repeat(x[:1], num_classes, axis=0)
        yield (
            f"{kind}_all_classes",
            hsigmoid_case(rng, same_x, np.arange(num_classes), num_classes, tree=paths),
        )


# ---------------------------------------------------------------- nce


def run_nce(x, label, weight, bias, sample_weight, grad_output, negatives=None, **options):
    """Run paddle.static.nn.nce; return its three outputs and the gradients by key name."""
    feed = dict(input=x, label=label, sample_weight=sample_weight, upstream=grad_output)
    feed = {name: value for name, value in feed.items() if value is not None}
    params = {"weight": weight} if bias is None else {"weight": weight, "bias": bias}
    program, startup = paddle.static.Program(), paddle.static.Program()
    with paddle.static.program_guard(program, startup), contextlib.redirect_stdout(io.StringIO()):
        block = program.global_block()
        ins = {name: paddle.static.data(name, v.shape, v.dtype) for name, v in feed.items()}
        ins["input"].stop_gradient = False
        layer_output = paddle.static.nn.nce(
            ins["input"],
            ins["label"],
            len(weight),
            ins.get("sample_weight"),
            param_attr="weight",
            bias_attr=False if bias is None else "bias",
            **options,
        )
        op = next(op for op in block.ops if op.type == "nce")
        if negatives is not None:
            op._set_attr("custom_neg_classes", [int(c) for c in negatives])
        slots = dict(loss="Cost", sample_logits="SampleLogits", sample_labels="SampleLabels")
        fetch = {key: block.var(op.output(slot)[0]) for key, slot in slots.items()}
        fetch["layer_output"] = layer_output
        wrt = ["input", *params]
        grads = paddle.static.gradients([fetch["loss"]], [block.var(n) for n in wrt], [ins["upstream"]])
        fetch.update({f"grad_{name}": grad for name, grad in zip(wrt, grads)})
    scope, executor = paddle.static.Scope(), paddle.static.Executor(CPU)
    with paddle.static.scope_guard(scope):
        executor.run(startup)
        for name, value in params.items():
            scope.find_var(name).get_tensor().set(value, CPU)
        return dict(zip(fetch, executor.run(program, feed=feed, fetch_list=list(fetch.values()))))


def noise_prob(sampler, num_classes, custom_dist):
    """The float32 probability that Paddle's cost assigns to each class."""
    if sampler == "uniform":
        return np.full(num_classes, 1 / num_classes, np.float32)
    if sampler == "log_uniform":
        ranks = np.arange(num_classes)
        normaliser = float(np.float32(np.log(num_classes)))
        return (np.log((ranks + 2) / (ranks + 1)) / normaliser).astype(np.float32)
    return custom_dist.astype(np.float32)


def nce_case(rng, grow, sampler, num_true, use_bias=True, weighted=False, fixed=False, scale=1.0):
    batch, dim, num_classes, num_neg = 6 + 3 * grow, 5 + grow, 20 + 7 * grow, 5 + 2 * grow
    case = dict(
        input=scale * rng.normal(size=(batch, dim)),
        label=rng.integers(num_classes, size=(batch, num_true)),
        weight=rng.normal(size=(num_classes, dim)),
        bias=rng.normal(size=(num_classes, 1)) if use_bias else None,
        sample_weight=rng.normal(size=(batch, 1)) if weighted else None,
        grad_output=rng.normal(size=(batch, 1)),
    )
    case["label"][:2, 0] = 0, num_classes - 1
    custom_dist = rng.dirichlet(np.ones(num_classes)) if sampler == "custom_dist" else None
    negatives = np.arange(num_neg) if fixed else None
    result = run_nce(
        *case.values(),
        negatives,
        num_neg_samples=num_neg,
        sampler=sampler,
        custom_dist=custom_dist,
        seed=int(rng.integers(1, 2**31)),
    )
    prob = noise_prob(sampler, num_classes, custom_dist)
    return dict(
        case,
        **result,
        num_classes=num_classes,
        num_neg_samples=num_neg,
        sampler=sampler,
        custom_dist=custom_dist,
        custom_neg_classes=negatives,
        noise_prob=prob,
        expected_count=(prob * np.float32(num_neg))[result["sample_labels"]].astype(np.float64),
    )


def nce_cases(rng, grow):
    for num_true in (1, 2):
        tail = f"true{num_true}"
        yield f"fixed_{tail}_weighted", nce_case(rng, grow, "uniform", num_true, weighted=True, fixed=True)
        for sampler in ("uniform", "log_uniform", "custom_dist"):
            yield f"{sampler}_{tail}", nce_case(rng, grow, sampler, num_true)
            yield f"{sampler}_{tail}_weighted", nce_case(rng, grow, sampler, num_true, weighted=True)
            yield f"{sampler}_{tail}_nobias", nce_case(rng, grow, sampler, num_true, use_bias=False)
    yield "uniform_true1_saturated", nce_case(rng, grow, "uniform", 1, scale=20.0)


def sampler_cases(rng, grow):
    """Histograms of what each nce sampler draws."""
    num_classes, rows, num_neg = 20 + 7 * grow, 1000, 200
    for sampler in ("uniform", "log_uniform", "custom_dist"):
        custom_dist = rng.dirichlet(np.ones(num_classes)) if sampler == "custom_dist" else None
        column = np.zeros((rows, 1))
        result = run_nce(
            column,
            column.astype(np.int64),
            np.zeros((num_classes, 1)),
            None,
            None,
            column,
            num_neg_samples=num_neg,
            sampler=sampler,
            custom_dist=custom_dist,
            seed=int(rng.integers(1, 2**31)),
        )
        yield (
            sampler,
            dict(
                sampler=sampler,
                num_classes=num_classes,
                custom_dist=custom_dist,
                noise_prob=noise_prob(sampler, num_classes, custom_dist),
                draw_count=np.bincount(result["sample_labels"][:, 1:].ravel(), minlength=num_classes),
            ),
        )


# ---------------------------------------------------------------- gru_unit and gru


def gru_unit_cases(rng, grow):
    batch, size = 3 + grow, 4 + grow
    for gate, candidate, origin_mode, use_bias in itertools.product(
        ACTIVATIONS, ACTIVATIONS, (True, False), (True, False)
    ):
        x, hidden_prev = rng.normal(size=(batch, 3 * size)), rng.normal(size=(batch, size))
        weight = rng.normal(size=(size, 3 * size)) / np.sqrt(size)
        bias = rng.normal(size=(1, 3 * size)) if use_bias else None
        grad_output = rng.normal(size=(batch, size))
        inputs = {"Input": x, "HiddenPrev": hidden_prev, "Weight": weight, "Bias": bias}
        attrs = dict(
            gate_activation=ACTIVATIONS.index(gate),
            activation=ACTIVATIONS.index(candidate),
            origin_mode=origin_mode,
        )
        out, grad = run_op(
            "gru_unit", inputs, attrs, ["Hidden", "Gate", "ResetHiddenPrev"], inputs, grad_output
        )
        name = f"{gate}_{candidate}_origin{origin_mode:d}_{'bias' if use_bias else 'nobias'}"
        yield (
            name,
            dict(
                input=x,
                hidden_prev=hidden_prev,
                weight=weight,
                bias=bias,
                gate_activation=gate,
                activation=candidate,
                origin_mode=origin_mode,
                hidden=out["Hidden"],
                gate=out["Gate"],
                reset_hidden_prev=out["ResetHiddenPrev"],
                grad_output=grad_output,
                grad_input=grad["Input"],
                grad_hidden_prev=grad["HiddenPrev"],
                grad_weight=grad["Weight"],
                grad_bias=grad.get("Bias"),
            ),
        )


def gru_case(
    rng, grow, origin_mode, is_reverse, use_h0, use_bias=True, gate="sigmoid", candidate="tanh", scale=1.0
):
    batch, steps, size = 4 + grow, 5 + grow, 3 + grow
    lengths = rng.permutation([1, steps, *rng.integers(2, steps, size=batch - 2)])
    valid = np.arange(steps) < lengths[:, None]

    def padded(rows):
        full = np.zeros((batch, steps, rows.shape[1]))
        full[valid] = rows
        return full

    x = scale * rng.normal(size=(lengths.sum(), 3 * size))
    h0 = rng.normal(size=(batch, size)) if use_h0 else None
    weight = rng.normal(size=(size, 3 * size)) / np.sqrt(size)
    bias = rng.normal(size=(1, 3 * size)) if use_bias else None
    grad_output = rng.normal(size=(lengths.sum(), size))
    inputs = {"Input": x, "H0": h0, "Weight": weight, "Bias": bias}
    attrs = dict(gate_activation=gate, activation=candidate, origin_mode=origin_mode, is_reverse=is_reverse)
    outputs = ["Hidden", "BatchGate", "BatchResetHiddenPrev", "BatchHidden"]
    out, grad = run_op("gru", inputs, attrs, outputs, inputs, grad_output, lengths)
    return dict(
        attrs,
        input=padded(x),
        lengths=lengths,
        h0=h0,
        weight=weight,
        bias=bias,
        output=padded(out["Hidden"]),
        grad_output=padded(grad_output),
        grad_input=padded(grad["Input"]),
        grad_h0=grad.get("H0"),
        grad_weight=grad["Weight"],
        grad_bias=grad.get("Bias"),
    )


def gru_cases(rng, grow):
    for origin_mode, is_reverse, use_h0 in itertools.product((True, False), repeat=3):
        name = f"origin{origin_mode:d}_reverse{is_reverse:d}_{'h0' if use_h0 else 'noh0'}"
        yield name, gru_case(rng, grow, origin_mode, is_reverse, use_h0)
    for origin_mode in (True, False):
        head, args = f"origin{origin_mode:d}", (rng, grow, origin_mode, False, True)
        yield f"{head}_nobias", gru_case(*args, use_bias=False)
        yield f"{head}_sigmoid_relu", gru_case(*args, candidate="relu")
        yield f"{head}_tanh_identity", gru_case(*args, gate="tanh", candidate="identity")
    yield "origin1_saturated", gru_case(rng, grow, True, False, True, scale=20.0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seed", type=int)
    parser.add_argument("out_dir", type=Path)
    parser.add_argument("--grow", type=int, default=0, help="enlarge every size by this many steps")
    args = parser.parse_args()
    args.out_dir.mkdir(parents=True, exist_ok=True)
    families = dict(
        hsigmoid=hsigmoid_cases,
        nce=nce_cases,
        sampler=sampler_cases,
        gru_unit=gru_unit_cases,
        gru_seq=gru_cases,
    )
    for number, (family, cases) in enumerate(families.items()):
        if family != "hsigmoid":
            paddle.enable_static()
        for name, case in cases(np.random.default_rng([args.seed, number]), args.grow):
            arrays = {key: value for key, value in case.items() if value is not None}
            path = args.out_dir / f"paddle_{family}_{name}.npz"
            np.savez_compressed(path, peer=f"paddlepaddle {paddle.__version__}", **arrays)


if __name__ == "__main__":
    main()
