"""`fuse_loss` on tiny models of many architectures, against each model's own loss."""

import copy
import inspect
import pickle
import subprocess
import sys
import threading

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from tests.example_runs import EXAMPLES
from torch_ops.huggingface import fuse_loss

transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")
V = 67
SIZES = dict(
    vocab_size=V, hidden_size=16, intermediate_size=24, num_hidden_layers=1, num_attention_heads=2,
    num_key_value_heads=2, head_dim=8, pad_token_id=0, bos_token_id=1, eos_token_id=2,
)  # fmt: skip
EXPERTS = dict(
    num_local_experts=3, num_experts_per_tok=2, output_router_logits=True, router_aux_loss_coef=0.5
)
ARCHITECTURES = {
    "llama": {},
    "gpt2": {},  # tied
    "opt": dict(ffn_dim=24, word_embed_proj_dim=8),
    "phi": {},  # a bias
    "gemma2": dict(final_logit_softcapping=1.5),
    "cohere": dict(logit_scale=0.3),
    "granite": dict(logits_scaling=3.0),
    "mixtral": EXPERTS,
    "granitemoe": EXPERTS | dict(logits_scaling=0.5),
    "mamba": dict(state_size=4),
    "bert": dict(is_decoder=True),  # a transform before the output layer
    "big_bird": dict(is_decoder=True),  # Its first call changes it.
    "bart": dict(decoder_layers=1, decoder_attention_heads=2, decoder_ffn_dim=24),  # its own CrossEntropyLoss
}


def tiny(name="llama", **options):
    sizes = SIZES | ARCHITECTURES.get(name, {}) | options
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(name, **sizes))
    for parameter in model.get_output_embeddings().parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    return model


def batch():
    ids = torch.randint(3, V, (3, 5), generator=torch.Generator().manual_seed(0))
    return dict(input_ids=ids, labels=ids.masked_fill(ids % 4 == 0, -100))


def results(model, **extras):
    torch.manual_seed(1)
    loss = model(**batch() | extras)[0]
    loss *= 3  # as Trainer does
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return loss, *torch.autograd.grad(loss, trained, materialize_grads=True)


def assert_same_loss(fused, plain, **extras):
    assert_close(results(fused, **extras), results(plain, **extras), rtol=1e-4, atol=1e-4)
    assert fused(**batch()).logits is None


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_gives_the_models_own_loss_and_gradients(name):
    plain = tiny(name)
    fused = fuse_loss(copy.deepcopy(plain))
    assert_same_loss(fused, plain)
    assert_same_loss(fused, plain, num_items_in_batch=torch.tensor(40))


def test_follows_the_options_of_a_call(cpu):
    plain = tiny("gemma2")
    fused, labels = fuse_loss(copy.deepcopy(plain)), batch()["labels"]
    for extras in [
        dict(shift_labels=labels.flip(1)),
        dict(labels=labels.clamp(min=5), ignore_index=5),
        dict(labels=labels[:, -2:], logits_to_keep=2),
        dict(return_dict=False),
    ]:
        assert_same_loss(fused, plain, **extras)
    arguments = inspect.signature(plain.forward).bind(**batch())
    arguments.apply_defaults()
    assert fused(*arguments.args).logits is None


def test_no_tensor_holds_all_logits():
    class Sizes(TorchDispatchMode):
        largest = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **(kwargs or {}))
            self.largest = max(self.largest, result.numel() if torch.is_tensor(result) else 0)
            return result

    model, ids = fuse_loss(tiny(vocab_size=100_000)), torch.randint(V, (64, 32))
    with Sizes() as sizes:
        model(ids, labels=ids).loss.backward()
    assert 0 < sizes.largest < ids.numel() * 100_000 / 10


@pytest.mark.parametrize("autocast", [False, True])
def test_half_precision_is_as_accurate_as_the_models_own(autocast):
    exact = tiny("phi").bfloat16().float()
    plain = copy.deepcopy(exact) if autocast else copy.deepcopy(exact).bfloat16()
    with torch.autocast("cpu", enabled=autocast):
        found = [results(model) for model in (fuse_loss(copy.deepcopy(plain)), plain)]
    mine, theirs, wanted = (
        torch.cat([part.float().flatten() for part in each]) for each in (*found, results(exact))
    )
    assert (mine - wanted).norm() <= 1.2 * (theirs - wanted).norm()


def test_everything_else_is_as_before(tmp_path):
    plain = tiny(tie_word_embeddings=True).eval()
    fused, ids = fuse_loss(fuse_loss(copy.deepcopy(plain))), batch()["input_ids"]
    assert torch.equal(fused(ids).logits, plain(ids).logits)
    assert torch.equal(*(model.generate(ids, max_new_tokens=3) for model in (fused, plain)))
    assert inspect.signature(fused.forward) == inspect.signature(plain.forward) and repr(fused) == repr(plain)
    for twin in (copy.deepcopy(fused), pickle.loads(pickle.dumps(fused))):
        assert_same_loss(twin, plain)
    assert len(fused(**batch(), output_hidden_states=True).hidden_states) == 2

    fused.resize_token_embeddings(V + 5, mean_resizing=False)
    assert fused.lm_head.weight is fused.get_input_embeddings().weight
    fused.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert loaded.config.architectures == ["LlamaForCausalLM"] and loaded(**batch()).logits.shape[-1] == V + 5
    assert_same_loss(fused, loaded)


def test_another_thread_still_gets_logits():
    model, seen = fuse_loss(tiny()), []

    def meanwhile(*_):
        hook.remove()
        thread = threading.Thread(target=lambda: seen.append(model(batch()["input_ids"]).logits))
        thread.start()
        thread.join()

    hook = model.model.register_forward_hook(meanwhile)
    assert model(**batch()).logits is None and seen[0].shape == (3, 5, V)


@pytest.mark.filterwarnings("ignore:::peft")
@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize(
    "options", [{}, dict(modules_to_save=["lm_head"]), dict(target_modules=["q_proj", "lm_head"])], ids=str
)
def test_peft(first, options):
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(2)
        config = peft.LoraConfig(
            task_type="CAUSAL_LM",
            r=2,
            lora_alpha=3,
            init_lora_weights=False,
            **dict(target_modules="all-linear") | options,
        )
        return peft.get_peft_model(model, config)

    base = tiny("granite")
    fused = adapted(fuse_loss(copy.deepcopy(base))) if first else fuse_loss(adapted(copy.deepcopy(base)))
    plain = adapted(base)
    assert_same_loss(fused, plain)
    assert_same_loss(*(model.merge_and_unload().requires_grad_() for model in (fused, plain)))


def test_a_model_that_accelerate_has_wrapped():
    hooks, plain = pytest.importorskip("accelerate.hooks"), tiny()
    model = copy.deepcopy(plain)
    for part in (model, model.lm_head):
        hooks.add_hook_to_module(part, hooks.AlignDevicesHook("cpu", io_same_device=True))
    assert_same_loss(fuse_loss(model), plain)


def test_ddp_and_activation_checkpointing(tmp_path):
    plain = tiny(tie_word_embeddings=True)
    model = copy.deepcopy(plain)
    model.gradient_checkpointing_enable()
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        replica = fuse_loss(torch.nn.parallel.DistributedDataParallel(model))
        for _ in range(2):  # The second step raises if the first left a gradient out.
            replica.zero_grad()
            output = replica(**batch())
            (3 * output.loss).backward()
    finally:
        torch.distributed.destroy_process_group()
    assert output.logits is None
    assert_close(
        [parameter.grad for parameter in model.parameters()], results(plain)[1:], rtol=1e-4, atol=1e-4
    )


def test_trainer_accumulates_and_evaluates_as_without(tmp_path):
    plain, losses = tiny(), []
    fused = fuse_loss(copy.deepcopy(plain))
    data = [dict(zip(batch(), rows), unused="text") for rows in zip(*batch().values())]
    for model in (fused, plain):
        arguments = transformers.TrainingArguments(
            tmp_path, per_device_train_batch_size=1, gradient_accumulation_steps=3, max_steps=2, optim="sgd",
            learning_rate=0.5, use_cpu=True, report_to=[], save_strategy="no", disable_tqdm=True,
        )  # fmt: skip
        trainer = transformers.Trainer(model, arguments, train_dataset=data, eval_dataset=data)
        losses.append([trainer.train().training_loss, trainer.evaluate()["eval_loss"]])
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)
    assert_close(fused.state_dict(), plain.state_dict())


def test_compiles():
    torch.compiler.reset()
    plain = tiny("gemma2")
    compiled, ids = torch.compile(fuse_loss(copy.deepcopy(plain)), backend="eager"), batch()["input_ids"]
    assert_same_loss(compiled, plain)
    assert_close(compiled(ids).logits, plain(ids).logits)


@pytest.mark.parametrize(
    "change",
    [
        lambda logits: logits[..., :V],
        lambda logits: 2 * torch.tanh(logits * 0.7),
        lambda logits: logits + torch.arange(V) / 9,
    ],
)
def test_follows_what_a_model_does_to_its_logits(change):
    plain = tiny("phi")
    plain.lm_head.register_forward_hook(lambda layer, input, logits: change(logits))
    assert_same_loss(fuse_loss(copy.deepcopy(plain)), plain)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda logits: logits.clamp(-1, 1), "clamp"),
        (torch.sigmoid, "sigmoid"),
        (lambda logits: logits * torch.rand(V), "factor"),
        (lambda logits: logits - 1, "-"),
        (lambda logits: logits.tanh() + torch.rand(V), "sum"),
    ],
)
def test_refuses_what_it_does_not_know(change, reason):
    model = tiny()
    model.lm_head.register_forward_hook(lambda layer, input, logits: change(logits))
    with pytest.raises(ValueError, match=f"cannot reproduce .* {reason}"):
        fuse_loss(model)
    assert model.training and model(**batch()).logits.shape == (3, 5, V)


def test_refuses_a_later_change_and_other_models():
    model = fuse_loss(tiny())
    model.loss_function = lambda logits, **_: logits.logsumexp(-1).mean()
    with pytest.raises(ValueError, match="needs the logits for logsumexp"):
        model(**batch())
    for other in (model.model, torch.nn.Linear(2, 3)):
        with pytest.raises(ValueError, match="AutoModelForCausalLM"):
            fuse_loss(other)


@pytest.mark.thorough
def test_the_example_learns_a_text(tmp_path):
    words = ["every", "day", "is", "like", "the", "last"]
    (tmp_path / "text.txt").write_text(" ".join(words * 200))
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: id for id, word in enumerate(words)}, "day")
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path)
    tiny("gpt2").save_pretrained(tmp_path)
    options = f"--model {tmp_path} --text {tmp_path}/text.txt --steps 40 --length 16 --lr 0.03 --save {tmp_path}/out"
    output = subprocess.check_output(
        [sys.executable, EXAMPLES / "finetune.py", "--fused-only", *options.split()], text=True
    )
    before, after = map(float, output.splitlines()[-1].split()[1:3])
    assert after < 0.5 < before
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out").config.model_type == "gpt2"
