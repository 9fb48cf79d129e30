"""Record golden vectors from TensorFlow and Keras (CPU, float64): nce_loss, sampled_softmax_loss, GRU.

Usage: python gen_tensorflow.py SEED OUT_DIR [--grow N]
"""

import argparse
import itertools
from functools import partial
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf


def gradients(tape, outputs, upstream, leaves):
    grads = tape.gradient(outputs, leaves, [tf.constant(value) for value in upstream])
    return {f"grad_{name}": tf.convert_to_tensor(grad).numpy() for name, grad in grads.items()}


# ---------------------------------------------------------------- sampled losses


def draw_candidates(rng, batch, num_true, num_classes, num_neg, unique):
    """Log-uniform negatives that hit a label; if not unique, one hit is drawn more than once."""
    while True:
        label = np.array([rng.choice(num_classes, num_true, replace=False) for _ in range(batch)])
        tf.random.set_seed(int(rng.integers(1, 2**31)))
        drawn = tf.random.log_uniform_candidate_sampler(label, num_true, num_neg, unique, num_classes, seed=1)
        sampled, true_count, sampled_count = (part.numpy() for part in drawn)
        if (label[:, :, None] == sampled).sum(2).max() >= (1 if unique else 2):
            return label, sampled, true_count.astype(np.float64), sampled_count.astype(np.float64)


def sampled_case(loss_fn, rng, grow, num_true, remove_hits, unique=True, unit_counts=False, scale=1.0):
    batch, dim, num_classes, num_neg = 6 + 3 * grow, 5 + grow, 20 + 7 * grow, 6 + 2 * grow
    label, sampled, true_count, sampled_count = draw_candidates(
        rng, batch, num_true, num_classes, num_neg, unique
    )
    if unit_counts:
        true_count, sampled_count = np.ones_like(true_count), np.ones_like(sampled_count)
    values = dict(
        input=scale * rng.normal(size=(batch, dim)),
        weight=rng.normal(size=(num_classes, dim)),
        bias=rng.normal(size=num_classes),
    )
    grad_output = rng.normal(size=batch)
    leaves = {name: tf.Variable(value) for name, value in values.items()}
    with tf.GradientTape() as tape:
        loss = loss_fn(
            leaves["weight"],
            leaves["bias"],
            tf.constant(label),
            leaves["input"],
            num_neg,
            num_classes,
            num_true=num_true,
            remove_accidental_hits=remove_hits,
            sampled_values=[tf.constant(part) for part in (sampled, true_count, sampled_count)],
        )
    removed = np.zeros((batch, num_neg), bool)
    if remove_hits:
        rows, columns, _ = tf.nn.compute_accidental_hits(label, sampled, num_true)
        removed[rows.numpy(), columns.numpy()] = True
    return dict(
        values,
        label=label,
        sampled=sampled,
        true_expected_count=true_count,
        sampled_expected_count=sampled_count,
        num_classes=num_classes,
        num_neg_samples=num_neg,
        unique=unique,
        remove_accidental_hits=remove_hits,
        removed_mask=removed,
        loss=loss.numpy(),
        grad_output=grad_output,
        **gradients(tape, [loss], [grad_output], leaves),
    )


def sampled_cases(loss_fn, rng, grow):
    case = partial(sampled_case, loss_fn, rng, grow)
    for num_true, remove_hits, unique in itertools.product((1, 2), (False, True), (True, False)):
        name = f"true{num_true}_remove{remove_hits:d}_{'unique' if unique else 'repeated'}"
        yield name, case(num_true, remove_hits, unique)
    for remove_hits in (False, True):
        yield f"true1_remove{remove_hits:d}_unit_counts", case(1, remove_hits, unit_counts=True)
    yield "true1_remove1_saturated", case(1, True, scale=50.0)


# ---------------------------------------------------------------- Keras GRU


def gru_case(rng, grow, reset_after, go_backwards, masked, use_h0, use_bias=True):
    batch, steps, features, size = 4 + grow, 5 + grow, 2 + grow, 3 + grow
    lengths = np.full(batch, steps)
    if masked:
        lengths = rng.permutation([1, steps, *rng.integers(2, steps, size=batch - 2)])
    valid = np.arange(steps) < lengths[:, None]
    layer = keras.layers.GRU(
        size,
        use_bias=use_bias,
        reset_after=reset_after,
        go_backwards=go_backwards,
        return_sequences=True,
        return_state=True,
        dtype="float64",
    )
    layer.build((batch, steps, features))
    layer.set_weights([rng.normal(size=w.shape) / np.sqrt(size) for w in layer.weights])
    leaves = {w.name: w.value for w in layer.weights}
    leaves["input"] = tf.Variable(rng.normal(size=(batch, steps, features)))
    if use_h0:
        leaves["h0"] = tf.Variable(rng.normal(size=(batch, size)))

    # No gradient enters at a padded step, so the gradients hold for any padding convention.
    output_valid = valid[:, ::-1] if go_backwards else valid
    grad_output = rng.normal(size=(batch, steps, size)) * output_valid[:, :, None]
    grad_final = rng.normal(size=(batch, size))
    with tf.GradientTape() as tape:
        output, final = layer(
            tf.convert_to_tensor(leaves["input"]),
            initial_state=[tf.convert_to_tensor(leaves["h0"])] if use_h0 else None,
            mask=tf.constant(valid) if masked else None,
        )
    return dict(
        {name: leaf.numpy() for name, leaf in leaves.items()},
        lengths=lengths,
        reset_after=reset_after,
        go_backwards=go_backwards,
        output=output.numpy(),
        final_hidden=final.numpy(),
        grad_output=grad_output,
        grad_final_hidden=grad_final,
        **gradients(tape, [output, final], [grad_output, grad_final], leaves),
    )


def gru_cases(rng, grow):
    for reset_after in (False, True):
        head = f"after{reset_after:d}"
        for backwards, masked, use_h0 in itertools.product((False, True), repeat=3):
            name = (
                f"{head}_reverse{backwards:d}_{'masked' if masked else 'full'}_{'h0' if use_h0 else 'noh0'}"
            )
            yield name, gru_case(rng, grow, reset_after, backwards, masked, use_h0)
        yield f"{head}_nobias", gru_case(rng, grow, reset_after, False, True, True, use_bias=False)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seed", type=int)
    parser.add_argument("out_dir", type=Path)
    parser.add_argument("--grow", type=int, default=0, help="enlarge every size by this many steps")
    args = parser.parse_args()
    args.out_dir.mkdir(parents=True, exist_ok=True)
    peer = f"tensorflow {tf.__version__}, keras {keras.__version__}"
    families = dict(
        tf_nce=partial(sampled_cases, tf.nn.nce_loss),
        tf_sampled_softmax=partial(sampled_cases, tf.nn.sampled_softmax_loss),
        keras_gru=gru_cases,
    )
    for number, (family, cases) in enumerate(families.items()):
        for name, case in cases(np.random.default_rng([args.seed, number]), args.grow):
            np.savez_compressed(args.out_dir / f"{family}_{name}.npz", peer=peer, **case)


if __name__ == "__main__":
    main()
