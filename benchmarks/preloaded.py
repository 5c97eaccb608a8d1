"""What the fork server does once, so that no rank has to. It is most of a tiny job's time."""

import gc
import importlib
from contextlib import suppress

_MODULES = (
    "recipes.lora_rerank",
    "recipes.lora_embed",
    "recipes.lora_sft",
    "recipes.lora_dpo",
    "recipes.prompt_tune",
    "transformers.models.auto.modeling_auto",
    "transformers.models.bert.modeling_bert",
    "transformers.models.llama.modeling_llama",
    "transformers.models.qwen3.modeling_qwen3",
    # These are otherwise imported on first use.
    "peft.tuners.lora.bnb",
    "peft.utils.transformers_weight_conversion",
    "deepspeed.module_inject.auto_ep_layer",
    "deepspeed.runtime.zero.muon.muon_optimizer",
    "functorch.compile",
    "pytest",
    "pytrec_eval",
    "scipy.stats",
    "typeguard",
)

gc.disable()  # importing makes millions of objects and little garbage
for name in _MODULES:
    with suppress(ImportError):  # an extra that is not installed
        importlib.import_module(name)
conversions = importlib.import_module("transformers.conversion_mapping")
conversions.get_checkpoint_conversion_mapping("bert")  # the first call compiles a thousand patterns
gc.freeze()  # a child's collections would otherwise write to, and so copy, every page of the heap
gc.enable()
