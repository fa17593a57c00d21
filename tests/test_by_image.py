"""The cache finds results by image: whoever asks, each image is decoded and run once."""

import errno
import os
import resource
import shutil
import sys
import threading
import time
import tracemalloc
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageSequence

import vpet_fast
from conftest import tinted, write_classes
from finished_runs import command
from vpet_fast import VPetError, recipes
from vpet_fast.cache import Cache, segments, store
from vpet_fast.data import Images, decoders, find_images, images, load_image
from vpet_fast.data.decoding import formats
from vpet_fast.data.index import HASH, hash_bytes
from vpet_fast.embedding import Embedder
from vpet_fast.engine import InferenceModel, Trainer, loader
from vpet_fast.jobs import JobContext, Pixels
from vpet_fast.launch import Launcher


@pytest.fixture
def work(monkeypatch):
    """Counts the images that are decoded, and those that go through a backbone outside training."""
    tally, decode, stream = Counter(), images.load_image, InferenceModel.stream
    decoded = []
    monkeypatch.setattr(images, "load_image", lambda *a, **k: decoded.append(1) or decode(*a, **k))
    monkeypatch.setattr(InferenceModel, "stream", lambda m, x: tally.update(run=len(x)) or stream(m, x))
    monkeypatch.setattr(segments, "ROWS", 16)

    def since_last():
        counts = len(decoded), tally.pop("run", 0)
        decoded.clear()
        return counts

    return since_last


@pytest.fixture
def photos(tmp_path):
    write_classes(tmp_path / "photos/labeled", count=2)
    write_classes(tmp_path / "photos/unlabeled", count=14, seed=1)
    return tmp_path / "photos"


@pytest.fixture
def embed(tiny_dino, tmp_path):
    return lambda images, **options: vpet_fast.embed(
        images, tiny_dino, **{"cache": tmp_path / "cache", "image_size": 16, "precision": "fp32"} | options
    )


def hashes(numbers):
    return np.array([hash_bytes(str(number).encode()) for number in numbers], HASH)


@settings(max_examples=15, deadline=None, derandomize=True)
@given(
    st.lists(st.sets(st.integers(0, 99), min_size=1, max_size=9), max_size=40), st.lists(st.integers(0, 99))
)
def test_a_table_behaves_like_a_dict_whatever_is_merged(tmp_path_factory, additions, asked):
    table = Cache(tmp_path_factory.mktemp("table")).table("features", "0" * 32)
    for numbers in additions:
        good, bad = ([n for n in numbers if bool(n % 7) == kind] for kind in (True, False))
        reasons = dict(zip(hashes(bad), map(str, bad), strict=True))
        table.add(hashes(good), {"x": np.array(good, np.float32).reshape(-1, 1) * [1, -1]}, reasons)
        table.merge_small()
    assert len(table.segments()) <= segments.MOST_SMALL
    places, known = table.locate(hashes(asked)), set().union(*additions)
    assert places.found.tolist() == [n in known for n in asked]
    assert places.reasons() == {i: str(n) for i, n in enumerate(asked) if n in known and not n % 7}
    expected = [[n, -n] for n in asked if n in known and n % 7]
    assert places.take(places.readable).read("x", np.empty((len(expected), 2))).tolist() == expected


def test_embed_gives_timms_features_for_every_form_of_image(embed, photos, tiny_dino):
    paths = list(find_images([photos / "labeled"]))
    model = timm.create_model(tiny_dino, pretrained=True, num_classes=0).eval()
    mean, std = (torch.tensor(model.pretrained_cfg[name])[:, None, None] for name in ("mean", "std"))
    arrays = np.stack([np.array(Image.open(path)) for path in paths])
    expected = model((torch.tensor(arrays).permute(0, 3, 1, 2) / 255 - mean) / std).detach()
    forms = [paths, photos / "labeled", arrays, torch.tensor(arrays), map(Image.fromarray, arrays)]
    for form in (*forms, map(Image.open, paths), map(Path.read_bytes, paths)):
        np.testing.assert_allclose(embed(form), expected, atol=3e-3)
    assert (
        embed(paths[0]).shape == (1, 32) and embed([]).shape == (0, 32) and embed(paths).dtype == np.float32
    )
    with pytest.raises(VPetError, match="not int"):
        embed([1])


def test_added_moved_and_copied_images_cost_only_themselves(embed, photos, work, tmp_path):
    first = embed(photos)
    assert work() == (48, 48) and {entry.kind for entry in Cache(tmp_path / "cache").listing()} == {
        "features"
    }
    moved = shutil.move(photos, tmp_path / "elsewhere")
    paths = list(find_images([moved]))
    new = list(find_images([write_classes(tmp_path / "new", count=1, seed=5)]))
    again = embed([*new, *paths[::-2], *new])
    assert work() == (3, 3)
    np.testing.assert_array_equal(again[3:-3], first[::-2])
    np.testing.assert_array_equal(again[:3], again[-3:])


def test_a_large_list_is_not_held_in_memory_by_a_pass(tiny_dino, tmp_path, monkeypatch):
    monkeypatch.setattr(segments, "ROWS", 8)
    arrays = np.random.default_rng(0).integers(0, 256, (400, 4, 4, 3), np.uint8)
    embedder = Embedder(recipes.resolve(backbones=[tiny_dino], image_size=64), tmp_path)
    embedder(Images.from_arrays(arrays[:8], "x"))
    tracemalloc.start()
    try:
        embedder(Images.from_arrays(arrays, "x"))
        assert tracemalloc.get_traced_memory()[1] < 400 * 3 * 64**2 / 2
    finally:
        tracemalloc.stop()


def test_a_killed_pass_loses_one_segment_and_gives_the_same_bits(embed, photos, work, monkeypatch, tmp_path):
    expected, add, calls = embed(photos, cache=tmp_path / "other"), segments.Table.add, iter(range(9))

    def dying(*arguments):
        if next(calls) == 2:
            raise KeyboardInterrupt
        add(*arguments)

    monkeypatch.setattr(segments.Table, "add", dying)
    with pytest.raises(KeyboardInterrupt):
        embed(photos)
    work()
    np.testing.assert_array_equal(embed(photos), expected)
    assert work() == (16, 16)


def test_an_unreadable_image_is_named_by_its_own_cause(embed, photos, work, tmp_path, tiny_dino):
    (photos / "a.jpg").write_text("text")
    (photos / "b.jpg").touch()
    for _ in range(2):
        with pytest.raises(VPetError, match=r"a.jpg: not an image.*\(and 1 more\)"):
            embed(photos)
    assert work()[1] == 48
    out, how = (
        tmp_path / "f.npz",
        ["--backbone", tiny_dino, "--image-size", 16, "--cache", tmp_path / "cache"],
    )
    result = command("embed", photos, "--out", out, "--precision", "fp32", *how)
    assert "b.jpg: empty file" in result.output and "48 images" in result.output and work()[1] == 0
    with np.load(out) as stored:
        np.testing.assert_array_equal(stored["features"], embed(stored["paths"].tolist()))
    assert "exists" in command("embed", photos, "--out", out, *how).output


@pytest.mark.parametrize("preset", ["small", "instant"])
def test_a_sweep_runs_only_the_new_images_and_plans_so(preset, photos, work, tiny_dino, tiny_clip, tmp_path):
    def sweep(**options):
        how = {"preset": preset, "backbones": [tiny_dino, tiny_clip], "image_size": 16, "progress": False}
        return vpet_fast.sweep(photos, teachers={"epochs": 2}, cache=tmp_path / "cache", **how | options)

    cold = sweep(dry_run=True)
    sweep(out=tmp_path / "first", keep_images=False)
    stored = sum(entry.bytes for entry in Cache(tmp_path / "cache").listing())
    assert stored / 2 < cold["disk"]["to_store"] < 2 * stored
    warm = sweep(dry_run=True)
    assert warm["jobs"]["to_compute"] == warm["disk"]["to_store"] == warm["backbone_flops"] == 0
    write_classes(photos / "unlabeled/new", count=1, seed=7)
    assert 0 < sweep(dry_run=True)["backbone_flops"] < cold["backbone_flops"] / 5
    work()
    sweep(out=tmp_path / "second", keep_images=False)
    assert work() == (3, 3 * 2)  # through each teacher


def test_a_pass_is_spread_over_devices(photos, tiny_dino, tmp_path, monkeypatch):
    monkeypatch.setattr(segments, "ROWS", 8)
    wanted = recipes.resolve(backbones=[tiny_dino], image_size=16, precision="fp32")
    opened, tasks = Images.from_sources(find_images([photos]), tmp_path), []
    one, three = Embedder(wanted, tmp_path / "one"), Embedder(wanted, tmp_path / "three")
    three.launcher.slots, run = 3, three.launcher.run
    three.launcher.run = lambda some, report: (tasks.extend(some), run(some, report))
    np.testing.assert_array_equal(three(opened).features[0], one(opened).features[0])
    assert [job.count for (job,) in tasks] == [16, 16, 16] and len(three.context.computed) == 1
    assert three.cached(opened).all()


def test_the_pool_decodes_while_teachers_train(photos, tiny_dino, tmp_path, monkeypatch):
    monkeypatch.setattr(Launcher, "has_idle_cores", True)
    monkeypatch.setattr("vpet_fast.data.dataset.VALIDATION_IMAGES", 3)
    cache, train, seen = Cache(tmp_path / "cache"), Trainer.run, []
    everything = Pixels(Images.from_sources(find_images([photos]), tmp_path), 16)

    def waiting(trainer):
        for thread in set(threading.enumerate()) - before:
            thread.join(5 * thread.name.endswith("(decode)"))
        seen.append(everything.lacking(JobContext(cache)).sum())
        yield from train(trainer)

    before = set(threading.enumerate())
    monkeypatch.setattr(Trainer, "run", waiting)
    options = {"preset": "small", "backbones": [tiny_dino], "image_size": 16, "teachers": {"epochs": 1}}
    vpet_fast.sweep(photos, cache=cache.root, out=tmp_path / "run", progress=False, **options)
    assert seen == [0]


def test_training_streams_from_more_segments_than_files_may_be_open(tmp_path, monkeypatch):
    monkeypatch.setattr(segments, "ROWS", 1)
    pixels, context = tinted(np.arange(150) % 3), JobContext(Cache(tmp_path), "cpu")
    rows = context.read(Pixels(Images.from_arrays(pixels.transpose(0, 2, 3, 1), "x"), 16), "inputs").arrays[
        "inputs"
    ]
    source = loader.BatchLoader([rows], Launcher(context.cache, "cpu").runtime, random_reads=450)
    order, limits = (
        np.random.default_rng(0).permutation(150).reshape(2, 75),
        resource.getrlimit(resource.RLIMIT_NOFILE),
    )
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(list(Path("/dev/fd").iterdir())) + 40, limits[1]))
    try:
        np.testing.assert_array_equal(source(order)[1], pixels[order])
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    context.cache.prune()
    np.testing.assert_array_equal(source(order)[1], pixels[order])


def test_helper_processes_decode_what_threads_would(photos, tmp_path, monkeypatch):
    monkeypatch.setattr(images, "MANY", 1)
    monkeypatch.setattr(images, "cores", lambda: 2)
    (photos / "bad.png").write_text("text")
    paths = list(find_images([photos]))
    opened = Images.from_sources(paths, tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(images, "_apply", None)  # which only this process would notice
        found = list(opened.read(24))
    assert found.pop(paths.index(photos / "bad.png")).reason.startswith("not an image")
    np.testing.assert_array_equal(found, [load_image(path, 24) for path in paths if path.stem != "bad"])
    paths[20].write_text("changed")
    with pytest.raises(VPetError, match="has changed"):
        list(opened.read(24))


def test_helpers_are_few_and_unharmed_by_what_python_prints_as_it_starts(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("print('Welcome', flush=True)")
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path, tmp_path])
    monkeypatch.setattr(decoders, "MOST", 1)
    helpers, beyond = decoders.Decoders(), []
    try:
        assert [helpers(abs, -n) for n in range(4)] == [0, 1, 2, 3]
        helper = helpers(os.getpid)
        assert helper != os.getpid()
        (thread := threading.Thread(target=lambda: beyond.append(helpers(os.getpid)))).start()
        thread.join()
        os.kill(helper, 9)
        assert beyond == [helpers(os.getpid)] == [helpers(os.getpid)] == [os.getpid()]
    finally:
        helpers.close()


@pytest.mark.parametrize("form", ["buffer", "gif", "tiff", "deep tiff"])
def test_frames_that_share_one_object_each_get_their_own_row(embed, form, tmp_path):
    arrays = np.random.default_rng(0).integers(0, 256, (3, 16, 16), np.uint8)
    if form == "buffer":
        buffer = np.empty_like(arrays[0])
        frames = (np.positive(array, out=buffer) for array in arrays)
    else:
        arrays = arrays * np.uint16(257) if form == "deep tiff" else arrays
        first, *others = map(Image.fromarray, arrays)
        first.save(file := tmp_path / f"stack.{form[-4:]}", save_all=True, append_images=others)
        frames = ImageSequence.Iterator(stack := Image.open(file))
    np.testing.assert_allclose(embed(frames), embed(list(arrays)), atol=3e-3)
    if form != "buffer":
        stack.close()
        for closed in ([stack], iter([stack])):
            with pytest.raises(VPetError, match="closed"):
                embed(closed)


def test_a_bf16_tensor_is_read_as_floats(embed):
    image = torch.rand(16, 16, 3, generator=torch.Generator().manual_seed(0)).bfloat16()
    np.testing.assert_array_equal(embed(image), embed(image.float()))


@pytest.mark.parametrize("fault", [OSError(errno.EIO, "Input/output error"), ImportError("no codec")])
def test_a_passing_fault_is_not_cached_as_an_unreadable_image(embed, photos, monkeypatch, fault):
    def failing(source):
        raise fault

    with monkeypatch.context() as patch:
        patch.setattr(formats, "open_file", failing)
        with pytest.raises(VPetError):
            embed(photos / "labeled", value_range=(0, 255))
    assert len(embed(photos / "labeled", value_range=(0, 255))) == 6


def test_optional_pixels_leave_room_for_other_tasks_and_for_what_must_be_stored(tmp_path, monkeypatch):
    monkeypatch.setattr(segments, "ROWS", 4)
    monkeypatch.setattr(Cache, "free_bytes", lambda cache: store.RESERVE_BYTES + 8000)
    context, pool = JobContext(Cache(tmp_path), "cpu"), Pixels(Images.placeholder(16, "x"), 16, keep=True)
    parts = [part for task in Pixels.divide([pool], 4, context) for part in task]
    assert [part.spare_bytes(context) for part in parts] == [2000] * 4
    context.cache.make_room(3000, 3000)
    assert pool.spare_bytes(context) == 5000
    monkeypatch.setenv("VPET_CACHE_GB", "8e-6")
    assert [part.spare_bytes(context) for part in parts] == pytest.approx([1000] * 4)


def test_eviction_spares_the_pixels_that_a_plan_counts_on(photos, tmp_path, monkeypatch):
    context = JobContext(cache := Cache(tmp_path / "cache"), "cpu")
    context.read(pool := Pixels(Images.from_sources(find_images([photos]), tmp_path), 16))
    for entry in cache.listing():
        os.utime(cache.path(entry.kind, entry.key), (0, 0))
    assert pool.share_left(context) == 0
    monkeypatch.setenv("VPET_CACHE_GB", "0")
    cache.make_room(1, 1)
    assert pool.share_left(context) == 0


def test_eviction_passes_over_what_it_may_not_remove(tmp_path, monkeypatch):
    def unlink(path, missing_ok=False):
        if path.stem == "a" * 32:
            raise PermissionError(errno.EACCES, "Permission denied")
        os.unlink(path)  # noqa: PTH108

    for name, days in zip("abc", (3, 2, 1), strict=True):
        fill(Cache(tmp_path), "pixels", name, days)
    monkeypatch.setenv("VPET_CACHE_GB", "0.0025")
    monkeypatch.setattr(Path, "unlink", unlink)
    Cache(tmp_path).make_room(1, 1)
    assert [entry.key[0] for entry in Cache(tmp_path).listing()] == ["c", "a"]


def fill(cache, kind, name, days):
    with cache.write(kind, name * 32) as entry:
        entry.add("x", np.zeros(10**6, np.uint8))
    os.utime(cache.path(kind, name * 32), (time.time() - days * 86400,) * 2)


@pytest.mark.parametrize(
    ("gigabytes", "left"), [(1, "abcdef"), (0.0056, "bcdef"), (0.0036, "def"), (0, "def")]
)
def test_eviction_takes_pixels_then_features_and_never_models_or_labels(
    tmp_path, monkeypatch, gigabytes, left
):
    monkeypatch.setenv("VPET_CACHE_GB", str(gigabytes))
    kinds = ["pixels", "pixels", "features", "trained", "pseudo-labels", "pixels"]
    for kind, name, days in zip(kinds, "abcdef", (2, 1, 9, 99, 99, 0), strict=True):
        fill(Cache(tmp_path), kind, name, days)
    Cache(tmp_path).make_room(1000, 1000)
    assert "".join(sorted(entry.key[0] for entry in Cache(tmp_path).listing())) == left


def test_a_sweep_that_cannot_fit_is_refused_and_optional_pixels_are_left_out(
    photos, tiny_dino, tmp_path, monkeypatch
):
    monkeypatch.setattr("vpet_fast.data.dataset.VALIDATION_IMAGES", 3)
    cache = Cache(tmp_path / "cache")
    options = {"preset": "small", "backbones": [tiny_dino], "image_size": 16, "teachers": {"epochs": 1}}
    options |= {"cache": cache.root, "out": tmp_path / "run", "progress": False, "keep_images": False}
    monkeypatch.setattr(Cache, "free_bytes", lambda cache: 1000)
    with pytest.raises(VPetError, match=r"stores 0.\d MB in the cache .* has room for 0.0 MB"):
        vpet_fast.sweep(photos, **options)
    assert not cache.listing()
    monkeypatch.setattr(Cache, "free_bytes", lambda cache: 10**8)
    vpet_fast.sweep(photos, **options)
    pool = Pixels(Images.from_sources(find_images([photos]), tmp_path), 16)
    assert pool.lacking(JobContext(cache)).sum() == 48 - 6 - 30
