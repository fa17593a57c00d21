"""Has Inductor write its CUDA code, and Triton build that for an H100, on a machine without a GPU.

Autograd needs a real device, so a model runs on the meta device and its graphs are then moved to a fake GPU.
"""

import contextlib
import copy
import re
from types import SimpleNamespace
from unittest import mock

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._inductor import config
from torch._inductor.codecache import PyCodeCache
from torch._inductor.debug import DebugContext
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import V
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.fx.passes.fake_tensor_prop import FakeTensorProp

GPU = torch.device("cuda", 0)
H100 = SimpleNamespace(
    name="H100", gcnArchName="H100", major=9, minor=0, multi_processor_count=132, warp_size=32,
    regs_per_multiprocessor=65536, max_threads_per_multi_processor=2048, max_threads_per_block=1024,
    total_memory=80 * 2**30, L2_cache_size=50 * 2**20, shared_memory_per_block_optin=227 * 1024,
)  # fmt: skip


@contextlib.contextmanager
def _an_h100():
    interface = "torch._dynamo.device_interface.CudaInterface"
    answers = {
        "torch.cuda.get_device_properties": H100,
        "torch.cuda.get_device_capability": (9, 0),
        f"{interface}.get_device_properties": H100,
        f"{interface}.get_compute_capability": 90,
        "torch._inductor.scheduler.has_triton": True,
        "torch.utils._triton.triton_hash_with_backend": "sm_90",
        "torch._inductor.runtime.triton_helpers.set_driver_to_gpu": None,
    }
    with contextlib.ExitStack() as stack:
        for name, answer in answers.items():
            stack.enter_context(mock.patch(name, return_value=answer))
        stack.enter_context(config.patch(use_static_cuda_launcher=False, autotune_local_cache=False))
        yield


def _cuda_code(module, inputs):
    module, mode = copy.deepcopy(module), FakeTensorMode(shape_env=ShapeEnv())
    for node in module.graph.nodes:
        if "device" in node.kwargs:
            node.update_kwarg("device", GPU)
        node.meta.pop("val", None)
    module.recompile()
    with mode:
        inputs = [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=GPU) for x in inputs]
    with torch.no_grad(), V.set_fake_mode(mode), DebugContext():
        FakeTensorProp(module, mode).propagate_dont_convert_inputs(*inputs)
        graph = GraphLowering(module, inputs, mode.shape_env)
        with V.set_graph_handler(graph), V.set_extern_kernel_nodes([]):
            graph.run(*inputs)
            return graph.codegen()[0].value


def recording_backend(graphs):
    """A torch.compile backend that appends each forward and backward graph, as Inductor would get it."""

    def record(module, inputs):
        graphs.append((module, inputs))
        return make_boxed_func(module.forward)

    return aot_autograd(
        fw_compiler=record,
        decompositions=select_decomp_table(),
        partition_fn=min_cut_rematerialization_partition,
    )


def build(module, inputs):
    """Returns the code that would launch a recorded graph, and the binaries of its kernels."""
    with _an_h100():
        code = _cuda_code(module, inputs)
        sources = re.findall(
            r"^(import triton\n[^']*?^@triton_heuristics.*?^def (\w+).*?)^(?=\S)", code, re.S | re.M
        )
        kernels = [getattr(PyCodeCache.load(source), name) for source, name in sources]
        return code, [kernel._precompile_config(kernel.configs[0]).kernel for kernel in kernels]
