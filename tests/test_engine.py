import copy
import itertools
import math
from dataclasses import replace

import numpy as np
import peft
import pytest
import timm
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from conftest import DEVICES, tinted
from stacks import DATA, LABELS, PIXELS, model, network, normalised, random_params, stacked, train
from vpet_fast.config import Trial
from vpet_fast.data.augment import augment
from vpet_fast.devices import Runtime, runtime
from vpet_fast.encoders import create_encoder
from vpet_fast.encoders.block import SharedDraws
from vpet_fast.engine import Trainer, stack_depth
from vpet_fast.engine.loader import BatchLoader, shuffled
from vpet_fast.engine.optimizer import schedule
from vpet_fast.objectives import OBJECTIVES
from vpet_fast.tuners import TUNERS, Block, Tuner

METHODS = [(name, "supervised") for name in TUNERS] + [
    ("lora", name) for name in OBJECTIVES if name != "supervised"
]


def trial(peft="lora", objective="supervised", **changes):
    lr = 1e-3 if TUNERS[peft].kind == "full" else 3e-3
    return replace(Trial(peft, lr, objective=objective, batch=6, epochs=2, epoch_steps=2), **changes)


def assert_same(first, second, **tolerance):
    assert first.keys() == second.keys()
    for name in first:
        np.testing.assert_allclose(first[name], second[name], err_msg=name, **tolerance)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("peft", "objective"), METHODS)
def test_every_method_starts_unchanged_learns_and_stacks(tiny_dino, peft, objective, device):
    net, first = network(tiny_dino, device), trial(peft, objective, epochs=15)
    frozen = net.features(PIXELS[None].to(device), Tuner(), {})
    start = net.features(PIXELS[None].to(device), TUNERS[peft], Trainer(net, [first], DATA).params)
    assert torch.allclose(start, frozen, atol=1e-5) == (peft != "vpt-deep")

    alone = train(net, [first])
    predicted = model(alone)(torch.from_numpy(tinted(LABELS, seed=9)))[1].argmax(1).cpu().numpy()
    # Chance is a third. Strong views change the colours that tell these classes apart, which misleads SSL.
    assert (predicted == LABELS).mean() > (0.9 if objective == "supervised" else 0.6)
    begun = Trainer(net, [first], DATA).params
    assert all((alone.params[name] != p).any() for name, p in begun.items()), "a trainable never moved"

    rank = TUNERS[peft].rank and 2
    short = replace(first, epochs=2)
    trials = [replace(short, lr=short.lr / 3, seed=1, augment="strong", drop_path=0.3, rank=rank), short]
    stack = train(net, trials)
    for t, each in enumerate(trials):
        single = train(net, [each])
        assert_close(stack.losses[t], single.losses[0], atol=1e-5, rtol=1e-4)
        assert_close(model(stack, t)(PIXELS), model(single)(PIXELS), atol=2e-4, rtol=1e-3)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp32-int8"])
@pytest.mark.parametrize("peft", ["lora", "adaptformer", "full"])
def test_a_diverging_trial_leaves_its_neighbours_unchanged(tiny_clip, peft, precision, device):
    net, good = network(tiny_clip, device, precision), trial(peft)
    calm, wild = (train(net, [good, replace(good, lr=lr), replace(good, seed=1)]) for lr in (1e-3, 1e38))
    assert not wild.losses[1].isfinite().all()
    for t in (0, 2):
        assert_same(
            calm.save(t),
            wild.save(t),
            rtol=0 if device == "cpu" else 0.05,
            atol=0 if device == "cpu" else 2e-2,
        )


def test_training_equals_a_plain_timm_and_peft_loop(tiny_dino, monkeypatch):
    monkeypatch.setattr(Block, "mask", lambda *_: None)
    net, spec = network(tiny_dino), trial(augment="none", epochs=5, weight_decay=0.5, warmup=0.2)
    start = Trainer(net, [spec], DATA).params
    vit = timm.create_model(tiny_dino, pretrained=True, num_classes=0)
    vit = peft.get_peft_model(vit, peft.LoraConfig(r=4, lora_alpha=4, target_modules=["qkv"]))
    head = torch.nn.Linear(32, 3)
    with torch.no_grad():
        head.weight.zero_(), head.bias.zero_()
        for i, block in enumerate(vit.blocks):
            block.attn.qkv.lora_A["default"].weight.copy_(start[f"blocks.{i}.lora.a"][0])
    matrices = [head.weight, *(p for p in vit.parameters() if p.requires_grad)]
    optimizer = torch.optim.AdamW(
        [{"params": matrices}, {"params": [head.bias], "weight_decay": 0}], weight_decay=0.5
    )
    losses = []
    for step, rows in zip(range(10), shuffled(12, 6, (0, 0)), strict=False):
        factor = (step + 1) / 3 if step < 2 else math.cos(7 / 16 * math.pi * (step - 2) / 8)
        for group in optimizer.param_groups:
            group["lr"] = spec.lr * factor
        logits = head(vit(normalised(torch.from_numpy(DATA.labeled[rows]), net.arch)))
        losses.append(F.cross_entropy(logits, torch.from_numpy(LABELS[rows])))
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    ours = train(net, [spec])
    assert_close(ours.losses[0], torch.stack(losses), atol=1e-5, rtol=1e-4)
    assert_close(model(ours)(PIXELS)[1], head(vit(normalised(PIXELS, net.arch))), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("device", DEVICES)
def test_fp16_scales_each_trials_loss_and_skips_only_its_overflow(tiny_clip, device):
    spec = trial(epochs=6)
    exact = train(network(tiny_clip, device), [spec])
    trainer = Trainer(network(tiny_clip, device, "fp16"), [spec, spec], DATA._replace(unlabeled=None))
    trainer.load(0, {"loss_scale": np.float32(1024)})
    trainer.load(1, {"loss_scale": np.float32(2.0**40)})
    list(trainer.run())
    assert_close(trainer.losses[0], exact.losses[0], atol=0.02, rtol=0.02)
    first, second = trainer.save(0, resumable=True), trainer.save(1, resumable=True)
    assert first["loss_scale"] == 1024 and first["step/head.bias"] == 12
    assert second["loss_scale"] == 2.0**29 and second["step/head.bias"] == 1  # a zero head passes no gradient
    assert all(np.isfinite(array).all() for array in second.values())


@pytest.mark.parametrize("objective", ["supervised", "flexmatch", "finessl-one-head"])
def test_a_trial_resumes_exactly(tiny_dino, objective):
    net, spec = network(tiny_dino), trial(objective=objective, augment="strong", drop_path=0.2, epochs=4)
    broken, resumed = Trainer(net, [spec], DATA), Trainer(net, [spec], DATA)
    resumed.done = list(itertools.islice(broken.run(), 3))[-1]
    resumed.load(0, broken.save(0, resumable=True))
    list(resumed.run())
    whole = Trainer(net, [spec], DATA)
    list(whole.run())
    assert_same(resumed.save(0, resumable=True), whole.save(0, resumable=True), rtol=0)


class Watch(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names, self.views = [], 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.append(func.__name__.split(".")[0])
        self.views += func.is_view
        return func(*args, **kwargs or {})


@pytest.mark.parametrize(("peft", "objective"), METHODS)
def test_a_step_never_reads_the_device_or_copies_from_the_host(tiny_dino, peft, objective):
    """The meta device has no values, so a host read raises; both would break a CUDA graph."""
    cpu = network(tiny_dino)
    trials = [trial(peft, objective, augment="strong", drop_path=0.1), trial(peft, objective, seed=1)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("vpet_fast.engine.train.StackOptimizer", lambda *_: None)  # fused ones refuse meta
        trainer = Trainer(create_encoder(cpu.backbone, Runtime(torch.device("meta"), "bf16")), trials, DATA)

    class Backward:
        def step(self, losses, step):
            self.grads = torch.autograd.grad(losses.sum(), list(trainer.params.values()))

    trainer.optimizer = Backward()
    inputs = [x.to("meta") for loader in trainer.loaders.values() for x in loader(np.zeros((2, 6), np.int64))]
    keys = trainer._keys(0)[0]
    with Watch() as watch:
        trainer._step(keys, *inputs)
    assert len(trainer.optimizer.grads) == len(trainer.params)
    assert not {"lift_fresh", "nonzero", "_local_scalar_dense"} & set(watch.names)


@pytest.mark.parametrize("peft", ["lora", "adaptformer"])
def test_the_compiled_path_is_whole_graphs_made_once(tmp_path, monkeypatch, peft):
    from torch._dynamo.testing import CompileCounterWithBackend

    from conftest import write_backbone

    counter, real = CompileCounterWithBackend("aot_eager"), torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda f, **options: real(f, backend=counter, fullgraph=True, **options)
    )
    monkeypatch.setattr("vpet_fast.encoders.vit.pack", lambda *_: None)  # as on a GPU
    monkeypatch.setattr("vpet_fast.engine.train.LONG_RUN", 0)
    monkeypatch.setattr("vpet_fast.engine.train.WORTH_COMPILING", 0)
    monkeypatch.setattr("vpet_fast.engine.infer.WORTH_COMPILING", 0)
    monkeypatch.setattr("vpet_fast.engine.infer.CPU_VALUES", 8 * 21 * 128)
    runtime._compile.cache_clear()
    torch._dynamo.reset()
    eager = network(write_backbone(tmp_path, "vit_small_patch14_reg4_dinov2", depth=4))
    compiled = create_encoder(eager.backbone, replace(eager.runtime, allowed=("compile",)))
    trials = [trial(peft, drop_path=0.2, rank=4), trial(peft, rank=2)]
    ours = train(compiled, trials)
    assert counter.frame_count == 3  # the augmentation, the stem, and one for three blocks
    assert_close(ours.losses, train(eager, trials).losses)
    train(compiled, [replace(each, lr=0.1, seed=3) for each in trials])
    assert counter.frame_count == 3
    [(features, logits)] = model(ours).stream(DATA.unlabeled)  # 8 + 8 + 4 images
    assert counter.frame_count == 5
    assert_close((torch.tensor(features), torch.tensor(logits)), model(ours)(torch.tensor(DATA.unlabeled)))
    runtime._compile.cache_clear()


@pytest.mark.skipif("cuda" not in DEVICES, reason="needs a GPU")
@pytest.mark.parametrize("peft", ["lora", "adaptformer", "vpt-deep"])
def test_the_compiled_and_graphed_gpu_path_follows_the_cpu(tiny_dino, monkeypatch, peft):
    for name in ("train.LONG_RUN", "train.WORTH_COMPILING", "infer.WORTH_COMPILING"):
        monkeypatch.setattr(f"vpet_fast.engine.{name}", 0)
    trials = [trial(peft, epochs=4, drop_path=0.2, augment="strong"), trial(peft, epochs=4, rank=2)]
    cpu, gpu = (train(network(tiny_dino, device), trials) for device in DEVICES)
    assert gpu.compiled and gpu.graphed.graph is not None
    assert_close(gpu.losses.cpu(), cpu.losses, atol=1e-3, rtol=1e-3)
    [expected], [actual] = (model(trainer).stream(DATA.unlabeled) for trainer in (cpu, gpu))
    np.testing.assert_allclose(actual[1], expected[1], atol=1e-2)


def test_a_weak_view_runs_without_a_graph(tiny_dino, monkeypatch):
    net, seen = network(tiny_dino), []
    real = net.features
    monkeypatch.setattr(net, "features", lambda *a: seen.append(real(*a)) or seen[-1])
    train(net, [trial(objective="fixmatch", epochs=1, epoch_steps=1)])
    assert [(x.shape[1], x.requires_grad) for x in seen] == [(6, False), (12, True)]


def test_stack_depth_follows_free_memory(monkeypatch):
    from vpet_fast import encoders

    net = copy.copy(network("in21k-s@random"))
    net.arch, net.runtime = (
        encoders.load("dinov2", weights=False).arch,
        Runtime(torch.device("cuda"), "bf16"),
    )
    depths = []
    for gibibytes in (1, 15, 40, 78):
        monkeypatch.setattr(Runtime, "free_memory", lambda self, size=gibibytes: size * 2**30)
        depths.append(stack_depth(net, Trial("lora", 1e-3), 24, 47))
    assert depths == [1, 4, 12, 24]


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.integers(1, 40), st.integers(1, 50), st.integers(0, 20))
def test_batches_are_full_cover_every_epoch_and_resume(count, batch, start):
    batches = list(itertools.islice(shuffled(count, batch, (7,)), start + 2 * count))
    assert {len(rows) for rows in batches} == {batch}
    epochs = np.concatenate(batches)[: 2 * count].reshape(2, count)
    assert (np.sort(epochs) == np.arange(count)).all()
    assert (next(shuffled(count, batch, (7,), start)) == batches[start]).all()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("reads", [0, 200])
def test_a_feed_gives_the_rows_asked_for(device, reads):
    loader = BatchLoader([DATA.labeled, LABELS], Runtime.on(device), reads)
    asked = np.random.default_rng(0).integers(0, 12, (20, 2, 5))
    for rows, batch in zip(asked, [loader(rows) for rows in asked], strict=True):
        for tensor, expected in zip(batch, (rows, DATA.labeled[rows], LABELS[rows]), strict=True):
            assert (tensor.cpu().numpy() == expected).all()


def test_the_schedule_warms_up_over_a_fortieth_and_ends_near_a_fifth():
    factors = schedule(400, 0.025)
    assert factors.argmax() == 10 and factors[10] == 1
    assert_close(factors[:11].diff(), torch.full((10,), 1 / 11))
    assert factors[-1] == pytest.approx(math.cos(7 / 16 * math.pi), abs=0.005)


@pytest.mark.parametrize("peft", ["lora", "fact-tt", "vpt-deep", "full"])
def test_leaving_out_dropped_images_changes_nothing(tiny_dino, monkeypatch, peft):
    net, spec, sizes = network(tiny_dino), trial(peft, drop_path=0.5), set()
    real = Block.linear
    monkeypatch.setattr(Block, "linear", lambda block, name, x: sizes.add(x.shape[1]) or real(block, name, x))
    skipping = train(net, [spec])
    assert len(sizes) > 2
    monkeypatch.setattr("vpet_fast.encoders.block.may_branch", lambda x: False)
    assert_close(model(skipping)(PIXELS), model(train(net, [spec]))(PIXELS), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("peft", [name for name, tuner in TUNERS.items() if tuner.kind == "probe"])
def test_a_probes_bits_do_not_depend_on_its_stack(tiny_dino, peft):
    net, features = network(tiny_dino), np.random.default_rng(0).normal(size=(90, 32)).astype(np.float16)
    data = DATA._replace(labeled=features, targets=np.arange(90) % 47, classes=47)
    trials = [trial(peft, lr=lr, batch=32, epochs=5) for lr in (1e-2, 1e-3, 1e-4)]
    assert stack_depth(net, trials[0], 3, 47) == 3
    stack = train(net, trials, data)
    for t, each in enumerate(trials):
        assert_same(stack.save(t, resumable=True), train(net, [each], data).save(0, resumable=True), rtol=0)


def test_a_gpus_step_spends_few_operations_on_views_and_masks():
    """Each is a kernel launch there. The masks of all blocks are drawn together."""

    def count(function, *arguments):
        with Watch() as watch:
            function(*arguments)
        return len(watch.names) - watch.views

    keys = torch.empty(12, 1, dtype=torch.int64, device="meta")
    assert (
        count(augment, torch.empty(8, 3, 16, 16, dtype=torch.uint8, device="meta"), keys[0, 0], "mild", True)
        < 280
    )
    draws = SharedDraws(keys, None)
    blocks = [Block(None, {}, {}, key, shared=(draws, i)) for i, key in enumerate(keys)]
    assert count(lambda: [block.mask(40, 32) for block in blocks]) < 40


@pytest.mark.parametrize("peft", ["lora", "adaptformer", "fact-tt"])
def test_blocks_draw_together_what_each_would_alone(tiny_dino, peft):
    net, keys = network(tiny_dino), torch.arange(6).view(3, 2)
    params = stacked(*(random_params(net, peft, seed=seed) for seed in range(2)))
    inputs = PIXELS.expand(2, *PIXELS.shape), TUNERS[peft], params, keys, torch.full((2, 2), 0.3)
    assert_close(net.features(*inputs), net.features(*inputs, compiled=True))  # whose blocks draw alone
