"""PEFT methods by name. To add one, subclass `Tuner` and put an instance in `TUNERS`."""

from vpet_fast.encoders import Weights
from vpet_fast.encoders.block import Block
from vpet_fast.tuners.adaptformer import AdaptFormer
from vpet_fast.tuners.base import Tuner, per_block
from vpet_fast.tuners.convpass import ConvPass
from vpet_fast.tuners.fact import FacTTT
from vpet_fast.tuners.lora import LoRA
from vpet_fast.tuners.probes import LinearProbe, MLPProbe
from vpet_fast.tuners.selective import BitFit, Full
from vpet_fast.tuners.vpt import VPTDeep

__all__ = ["TUNERS", "Block", "Tuner", "Weights", "per_block"]

TUNERS: dict[str, Tuner] = {
    "lora": LoRA(),
    "adaptformer": AdaptFormer(),
    "convpass": ConvPass(),
    "bitfit": BitFit(),
    "vpt-deep": VPTDeep(),
    "fact-tt": FacTTT(),
    "full": Full(),
    "linear": LinearProbe(),
    "mlp-96": MLPProbe(96),
    "mlp-768": MLPProbe(768),
}
