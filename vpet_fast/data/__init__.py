"""Data sets and image files. Only `augment`, which is not imported here, needs PyTorch."""

from vpet_fast.data.dataset import Dataset, open_dataset
from vpet_fast.data.decode import MAX_PIXELS, Unreadable, load_image, read_images
from vpet_fast.data.images import Images
from vpet_fast.data.inspection import Inspection, inspect_dataset
from vpet_fast.data.sources.benchmark import BENCHMARK, Benchmark
from vpet_fast.data.tables import write_csv
from vpet_fast.data.walk import PassedOver, find_images

__all__ = [
    "BENCHMARK",
    "MAX_PIXELS",
    "Benchmark",
    "Dataset",
    "Images",
    "Inspection",
    "PassedOver",
    "Unreadable",
    "find_images",
    "inspect_dataset",
    "load_image",
    "open_dataset",
    "read_images",
    "write_csv",
]
