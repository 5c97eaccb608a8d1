"""Tiny random vision-language models, and their scores by transformers' own processor and forward."""

import json
from unittest.mock import patch

import tiny
import torch
import transformers as T
from PIL import Image
from transformers.models.auto.image_processing_auto import AutoImageProcessor

# gemma4-small is built as E2B and E4B are, and gemma4 as the larger ones.
KINDS = ("qwen2_5_vl", "qwen3_vl", "qwen3_5", "smolvlm", "gemma3", "gemma4", "gemma4-small")
EXPERTS = ("qwen3_vl_moe", "qwen3_5_moe")
TEMPLATE = "<|im_start|>Query:\n{query}\nDocument:\n{document}\n<|im_end|>\n"
IMAGE, START, END = 5, 6, 7

_SIZES = {"hidden_size": 16, "intermediate_size": 23, "num_attention_heads": 2}
_TEXT = _SIZES | {"vocab_size": 384, "num_hidden_layers": 3, "num_key_value_heads": 1, "head_dim": 8}
_TEXT |= {"max_position_embeddings": 2048, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 4}
_SIGLIP = _SIZES | {"num_hidden_layers": 2, "image_size": 32, "patch_size": 8}


def _qwen(kind):
    rope = {"rope_type": "default", "mrope_section": [2, 1, 1], "rope_theta": 100.0}
    text = _TEXT | {"rope_parameters": rope}
    tower = {"depth": 3, "hidden_size": 16, "intermediate_size": 23, "out_hidden_size": 16, "num_heads": 2}
    tower["patch_size"] = 4
    if kind == "qwen2_5_vl":
        tower |= {"window_size": 16, "fullatt_block_indexes": [1]}
    else:
        tower["num_position_embeddings"] = 16
    if kind.startswith("qwen3_vl"):
        tower["deepstack_visual_indexes"] = [0, 1]
    if kind.startswith("qwen3_5"):
        rope["partial_rotary_factor"] = 1.0
        text["layer_types"] = ["linear_attention", "full_attention", "linear_attention"]
        text |= {"linear_key_head_dim": 4, "linear_value_head_dim": 4}
        text |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
    if kind.endswith("moe"):
        text |= {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
    marks = {"vision_start_token_id": START, "vision_end_token_id": END}
    processor = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 4}
    processor |= {"min_pixels": 6 * 64, "max_pixels": 4096 * 64}
    return {"text_config": text, "vision_config": tower, **marks}, processor


def _smolvlm(kind):
    config = {"text_config": _TEXT | {"model_type": "llama"}, "vision_config": _SIGLIP, "pad_token_id": 0}
    return config, {"image_processor_type": "SmolVLMImageProcessor", "max_image_size": {"longest_edge": 32}}


def _gemma3(kind):
    layers = ["sliding_attention", "full_attention", "sliding_attention"]
    text = _TEXT | {"sliding_window": 3, "layer_types": layers, "query_pre_attn_scalar": 8}
    config = {"text_config": text, "vision_config": _SIGLIP | {"vision_use_head": False}, "mm_tokens_per_image": 4}
    config |= {"boi_token_index": START, "eoi_token_index": END, "image_token_index": IMAGE}
    return config, {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 32, "width": 32}}


def _gemma4(kind):
    text = _TEXT | {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
    text |= {"sliding_window": 30, "global_head_dim": 8, "final_logit_softcapping": 3.0}
    tower = _SIZES | {"num_hidden_layers": 2, "num_key_value_heads": 2, "head_dim": 8, "patch_size": 2}
    tower |= {"pooling_kernel_size": 2, "position_embedding_size": 300}
    config = {"text_config": text, "vision_config": tower, "boi_token_id": START, "eoi_token_id": END}
    if kind == "gemma4-small":
        text |= {"hidden_size_per_layer_input": 4, "vocab_size_per_layer_input": 384, "num_kv_shared_layers": 2}
        tower["use_clipped_linears"] = True
        sound = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "output_proj_dims": 8}
        config["audio_config"] = sound | {"subsampling_conv_channels": [4, 4]}
    else:
        text |= {"hidden_size_per_layer_input": 0, "use_bidirectional_attention": "vision"}
        tower["standardize"] = True
    processor = {"image_processor_type": "Gemma4ImageProcessor", "patch_size": 2, "pooling_kernel_size": 2}
    return config, processor | {"max_soft_tokens": 140}


def save(kind, folder):
    """The model with its tokenizer and its image processor's settings."""
    family = {"qwen": _qwen, "smol": _smolvlm, "gemm": _gemma3 if kind == "gemma3" else _gemma4}[kind[:4]]
    config, processor = family(kind)
    torch.manual_seed(0)
    config = T.AutoConfig.for_model(kind.removesuffix("-small"), image_token_id=IMAGE, **config)
    model = T.AutoModelForImageTextToText.from_config(config)
    with torch.no_grad():  # many weights start at zero or one, where a part that is left out would not show
        for parameter in model.parameters():
            parameter += 0.2 * torch.randn_like(parameter)
        for name, buffer in model.named_buffers():
            if name.endswith(("std_bias", "std_scale", "put_max")):
                buffer.uniform_(0.5, 1.5)
            elif name.endswith("put_min"):
                buffer.uniform_(-1.5, -0.5)
    model.save_pretrained(folder)
    tokenizer = tiny.tokenizer("llava")
    tokenizer.add_tokens(["\n\n", "\n\n\n"])  # as Gemma has
    tokenizer.pad_token = "<pad>"
    tokenizer.save_pretrained(folder)
    if kind.startswith("gemma4"):  # newer models keep it within their processor's file
        (folder / "processor_config.json").write_text(json.dumps({"image_processor": processor}))
    else:
        (folder / "preprocessor_config.json").write_text(json.dumps(processor))


def budget(kind):
    """--image-tokens for the tests, and the stock processor's settings that say the same."""
    if kind.startswith("qwen"):
        return 20, {"size": {"shortest_edge": 6 * 64, "longest_edge": 20 * 64}}
    if kind.startswith("gemma4"):
        return 100, {"max_soft_tokens": 70}
    if kind == "smolvlm":
        return 20, {"do_image_splitting": True, "size": {"longest_edge": 64}}
    return 4, {}


def stock_processor(folder):
    """The family's own, without its parts for video and sound, which need torchvision. And its mark for a picture."""
    kind = T.AutoConfig.from_pretrained(folder).model_type
    names = {"image_token": "<image>", "boi_token": "<vs>", "eoi_token": "<ve>"}
    names |= {"boa_token": "[CLS]", "eoa_token": "[SEP]"}
    tokenizer = T.AutoTokenizer.from_pretrained(folder, extra_special_tokens=names)
    images = AutoImageProcessor.from_pretrained(folder, backend="pil")
    with (
        patch.object(T.ProcessorMixin, "check_argument_for_proper_class"),
        patch("transformers.models.smolvlm.processing_smolvlm.num2words", str),
    ):
        if kind == "smolvlm":
            from transformers.models.smolvlm.processing_smolvlm import SmolVLMProcessor

            return SmolVLMProcessor(images, tokenizer, None, image_seq_len=4), "<image>"
        if kind == "gemma3":
            return T.Gemma3Processor(images, tokenizer, image_seq_length=4), "<vs>"
        if kind == "gemma4":
            from transformers.models.gemma4.processing_gemma4 import Gemma4Processor

            return Gemma4Processor(None, images, tokenizer, None), "<image>"
        whole = T.Qwen2_5_VLProcessor if kind == "qwen2_5_vl" else T.Qwen3VLProcessor
        return whole(images, tokenizer, None), "<vs><image><ve>"


def stock_encoder(base, folder, **settings):
    """A function from a query and a document, whose pictures are in `folder`, to the model's inputs."""
    processor, mark = stock_processor(base)

    def encode(*items):
        items = [item if isinstance(item, dict) else {"text": item} for item in items]
        query, document = (mark * ("image" in item) + item.get("text", "") for item in items)
        images = [Image.open(folder / item["image"]) for item in items if "image" in item]
        text = TEMPLATE.format(query=query, document=document)
        return processor(text=[text], images=[images] if images else None, return_tensors="pt", **settings)

    return encode


def stock_scorer(model, base, folder, **settings):
    """A function from a query and a document to their score."""
    encode = stock_encoder(base, folder, **settings)
    yes, no = T.AutoTokenizer.from_pretrained(base).convert_tokens_to_ids(["yes", "no"])

    def score(query, document):
        logits = model(**encode(query, document)).logits[0, -1]
        return logits[yes] - logits[no]

    return score
