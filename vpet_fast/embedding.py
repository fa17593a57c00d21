"""`embed`: the cached features of images under frozen backbones."""

import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from vpet_fast import atomic, encoders
from vpet_fast.cache import Cache, default_cache
from vpet_fast.config import Settings
from vpet_fast.data import Images, PassedOver, Unreadable, find_images
from vpet_fast.data.given import open_images
from vpet_fast.data.splits import some
from vpet_fast.errors import VPetError
from vpet_fast.jobs import Features, Pixels
from vpet_fast.launch import open_launcher
from vpet_fast.launch.scheduler import ResultLookup, Scheduler, Stage, Stages
from vpet_fast.recipes import resolve
from vpet_fast.recipes.builder import allows_int8
from vpet_fast.runs.files import check_output


class Embedded(NamedTuple):
    """The features of the readable ones among some images."""

    features: list[np.ndarray]  # float16 [n, D] for each backbone
    rows: np.ndarray  # [n]: the images that they belong to
    skipped: list[tuple[int, str]]  # the row of each unreadable image, and the cause


class Embedder:
    """The frozen backbones of some settings. It shares its cached features with those settings' sweeps.

    Args:
        settings: name the backbones, the image size and the precision.
        cache: the cache folder; by default $VPET_CACHE or ~/.cache/vpet-fast.
        device: such as "cpu" or "cuda:0,cuda:2"; by default every GPU, or else the CPU.
        progress: whether to show a progress bar.
        slurm: sbatch's options, to run on a cluster.
    """

    def __init__(
        self,
        settings: Settings,
        cache: str | Path | None = None,
        device: str | Sequence[str] | None = None,
        progress: bool = False,
        slurm: str | None = None,
    ) -> None:
        self.settings, self.progress = settings, progress
        self.backbones = [
            encoders.refer(name, settings.image_size, settings.normalization) for name in settings.backbones
        ]
        self.launcher = open_launcher(Cache(cache or default_cache()), device, slurm)
        self.context = self.launcher.context

    def _jobs(self, images: Images) -> list[Features]:
        settings = self.settings
        precision = self.launcher.runtime.precision if settings.precision == "auto" else settings.precision
        engine = None if settings.engine == "auto" else settings.engine
        return [
            Features(
                b, precision, Pixels(images, b.arch.image_size), engine, allows_int8(settings, precision, b)
            )
            for b in self.backbones
        ]

    def __call__(self, images: Images) -> Embedded:
        """The features of `images`, of which only those are computed that the cache lacks."""
        jobs = self._jobs(images)

        def stages(lookup: ResultLookup) -> Stages[None]:
            yield Stage("Features", jobs)

        needed = sum(job.bytes * job.share_left(self.context) for job in self.context.missing(jobs))
        self.context.cache.make_room(needed, needed)
        Scheduler(self.launcher, self.progress).run(stages)
        entries = [self.context.read(job, "inputs") for job in jobs]
        skipped = entries[0].meta["skipped"]
        rows = np.delete(np.arange(len(images)), [row for row, _ in skipped])
        return Embedded([entry.arrays["inputs"][:] for entry in entries], rows, skipped)

    def cached(self, images: Images) -> np.ndarray:
        """[N] bool: true for the images that would cost no pass through a backbone."""
        return ~np.any([job.lacking(self.context) for job in self._jobs(images)], 0)

    def close(self) -> None:
        """Ends any worker processes."""
        self.launcher.close()


def embed(
    images: Any,
    backbone: str = "dinov2",
    *,
    cache: str | Path | None = None,
    image_size: int = 224,
    value_range: str | Sequence[float] | None = None,
    precision: str = "auto",
    engine: str = "auto",
    devices: str | Sequence[str] | None = None,
    slurm: str | None = None,
    progress: bool = False,
) -> np.ndarray:
    """Returns float32 [N, D]: a frozen backbone's features of each image, in order, from the cache if it can.

    An unreadable image raises `VPetError`, after the others have been cached.

    Args:
        images: a path, a file's bytes, a PIL image or an array [H, W] or [H, W, C]; a folder, whose images
            come in the order of `vpet_fast.data.find_images`; or an iterable of any of these.
        backbone: any backbone that a sweep takes.
        cache: the cache folder; by default $VPET_CACHE or ~/.cache/vpet-fast.
        image_size: the side that images are resized to.
        value_range: the sample values, as (low, high), that become black and white in images of more than
            8 bits; by default they are chosen from `images`.
        precision: "auto" for the device's fastest, which on an x86 CPU is int8; "fp32" is exact.
        engine: "auto", or "plain" for no fast path.
        devices: such as "cuda:0,cuda:2" or "cpu"; by default every GPU, or else the CPU.
        slurm: sbatch's options as "NAME=VALUE ...", to run on Slurm.
        progress: whether to show a progress bar.
    """
    opened, ((features,), _, skipped) = _embed(
        images,
        cache,
        value_range,
        devices,
        slurm,
        progress,
        backbones=[backbone],
        image_size=image_size,
        precision=precision,
        engine=engine,
    )
    if skipped:
        (row, reason), more = skipped[0], f" (and {len(skipped) - 1:,} more)" * (len(skipped) > 1)
        raise VPetError(f"cannot read {Unreadable(opened.names[row], reason)}{more}")
    return features.astype(np.float32)


def write_embeddings(
    paths: Sequence[Path], out: Path, force: bool, warn: Callable[[str], None], backbone: str, **options: Any
) -> int:
    """Writes an .npz file with the arrays "paths" and "features", and returns the number of images in it.

    Args:
        paths: image files, and folders to search at any depth.
        out: the file to write.
        force: whether to replace an existing `out`.
        warn: receives a line for each unreadable image, and for each kind of file that is left out.
        backbone: as in `embed`, like the `options`.
    """
    check_output(out, force)
    passed = PassedOver()
    if not (files := list(find_images(paths, passed))):
        raise VPetError(" ".join([f"no images in {some(paths)}.", *passed.notes()]))
    opened, ((features,), rows, skipped) = _embed(files, progress=True, backbones=[backbone], **options)
    for line in (*passed.notes(), *(f"Unreadable: {files[row]}: {reason}" for row, reason in skipped)):
        warn(line)
    if not len(rows):
        raise VPetError(f"no image could be read, so {out} is not written")
    try:
        with atomic.replacing(out.resolve()) as scratch, scratch.open("wb") as file:
            np.savez(file, paths=np.array(opened.take(rows).names), features=features.astype(np.float32))
    except OSError as error:
        raise VPetError(f"cannot write {out}: {error.strerror}") from error
    return len(rows)


def _embed(
    images: Any,
    cache: str | Path | None,
    value_range: str | Sequence[float] | None,
    devices: str | Sequence[str] | None,
    slurm: str | None,
    progress: bool,
    **settings: Any,
) -> tuple[Images, Embedded]:
    with contextlib.closing(Embedder(resolve(**settings), cache, devices, progress, slurm)) as embedder:
        opened = open_images(images, embedder.context.cache.root, value_range)
        return opened, embedder(opened)
