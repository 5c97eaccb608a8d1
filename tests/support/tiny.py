"""Tiny random models with their tokenizers, and data for them. Everything is seeded."""

import json
import random

import peft
import torch
import transformers as T
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

WORDS = ["cat", "dog", "bird", "fish", "tree", "rock", "sun", "moon", "red", "blue", "green", "fast", "slow", "big"]
WORDS += ["small", "runs", "eats", "sees", "the", "a"]
SPECIAL = ["<pad>", "[CLS]", "[SEP]", "<|im_start|>", "<|im_end|>", "<image>", "<vs>", "<ve>", "<global-img>"]
SPECIAL += ["<fake_token_around_image>", "<end_of_utterance>"]
CHAT = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content if m.content is string else m.content[0].text }}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TEMPLATE = "<|im_start|>Query: {query}\nDocument: {document}<|im_end|>\n"


def tokenizer(kind):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        special_tokens=SPECIAL, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    words = [*WORDS, "yes", "no", "Yes", "No", "Query", "Document", "user", "assistant"]
    backend.train_from_iterator([*words, " " + " ".join(words)], trainer)
    names = ["input_ids", "attention_mask"] + ["token_type_ids"] * (kind in ("bert", "electra"))
    if kind not in DECODERS + VISION:
        frame = {"single": "[CLS] $A [SEP]", "pair": "[CLS] $A [SEP] $B:1 [SEP]:1"}
        backend.post_processor = processors.TemplateProcessing(**frame, special_tokens=[("[CLS]", 1), ("[SEP]", 2)])
        return T.PreTrainedTokenizerFast(
            tokenizer_object=backend, pad_token="<pad>", eos_token="[SEP]", model_input_names=names
        )
    return T.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|im_end|>", chat_template=CHAT, model_input_names=names
    )


ENCODERS = ("bert", "roberta", "xlm-roberta", "electra", "modernbert", "modernbert-mean", "deberta-v2", "distilbert")
DECODERS = ("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gpt2")
VISION = ("idefics3", "llava", "qwen2_vl")


def build(kind, vocabulary=384, seed=0):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 16, "intermediate_size": 23, "num_hidden_layers": 2, "num_attention_heads": 2}
    text = sizes | {"vocab_size": vocabulary, "max_position_embeddings": 256, "initializer_range": 0.2}
    text |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    decoder = text | {
        "num_key_value_heads": 1,
        "head_dim": 8,
        "tie_word_embeddings": True,
        "pad_token_id": None,
        "eos_token_id": 4,
    }
    if kind in ENCODERS:
        more = (
            {"local_attention": 6, "global_attn_every_n_layers": 2, "cls_token_id": 1, "sep_token_id": 2}
            if "modern" in kind
            else {}
        )
        more |= (
            {"classifier_pooling": "mean"}
            if "mean" in kind
            else {"pooler_hidden_size": 16}
            if "deberta" in kind
            else {}
        )
        config = T.AutoConfig.for_model(kind.removesuffix("-mean"), num_labels=1, **text, **more)
        return T.AutoModelForSequenceClassification.from_config(config)
    if kind == "bert-bare":
        return T.BertForMaskedLM(T.BertConfig(**text))
    if kind in DECODERS:
        more = {
            "mistral": {"sliding_window": 5},
            "qwen3": {"tie_word_embeddings": False},
            "gemma2": {"final_logit_softcapping": 2.0},
        }
        return T.AutoModelForCausalLM.from_config(T.AutoConfig.for_model(kind, **decoder | more.get(kind, {})))
    ends = {"vocab_size": vocabulary, "d_model": 16, "pad_token_id": 0, "eos_token_id": 2, "decoder_start_token_id": 0}
    if kind == "t5":
        return T.T5ForConditionalGeneration(T.T5Config(d_kv=8, d_ff=23, num_layers=2, num_heads=2, **ends))
    if kind == "bart":
        both = {
            f"{side}_{k}": v
            for side in ("encoder", "decoder")
            for k, v in {"layers": 2, "attention_heads": 2, "ffn_dim": 23}.items()
        }
        return T.BartForConditionalGeneration(T.BartConfig(init_std=0.2, scale_embedding=True, **both, **ends))
    tower = sizes | {"image_size": 32, "patch_size": 8, "initializer_range": 0.2}
    if kind == "qwen2_vl":
        tower = {
            "depth": 2,
            "embed_dim": 16,
            "hidden_size": 16,
            "num_heads": 2,
            "patch_size": 8,
            "initializer_range": 0.2,
        }
        decoder["rope_parameters"] = {"rope_type": "default", "mrope_section": [2, 1, 1], "rope_theta": 100.0}
        more = {"vision_start_token_id": 6, "vision_end_token_id": 7}
    else:
        decoder["model_type"] = "llama"
        more = {"scale_factor": 2, "pad_token_id": 0} if kind == "idefics3" else {}
        tower |= {"model_type": "clip_vision_model"} if kind == "llava" else {}
    config = T.AutoConfig.for_model(kind, text_config=decoder, vision_config=tower, image_token_id=5, **more)
    return T.AutoModelForImageTextToText.from_config(config)


def save(kind, folder, **options):
    build(kind, **options).save_pretrained(folder)
    tokenizer(kind).save_pretrained(folder)
    processor = {
        "idefics3": {"image_processor_type": "Idefics3ImageProcessor", "max_image_size": {"longest_edge": 32}},
        "llava": {"image_processor_type": "CLIPImageProcessor", "size": {"shortest_edge": 32}, "crop_size": 32},
        "qwen2_vl": {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 8},
    }
    if kind in processor:
        (folder / "preprocessor_config.json").write_text(json.dumps(processor[kind]))


def stock(folder, adapter=None):
    """A model as stock transformers and PEFT load it, without dropout."""
    model = getattr(T, T.AutoConfig.from_pretrained(folder).architectures[0]).from_pretrained(
        folder, dtype=torch.float32
    )
    return (peft.PeftModel.from_pretrained(model, adapter, is_trainable=False) if adapter else model).eval()


def save_adapter(base, folder, **options):
    """A stock adapter whose B is not zero, so that a lost one can't pass for a good one."""
    model = stock(base)
    torch.manual_seed(1)
    options = {
        "target_modules": "all-linear",
        "task_type": "CAUSAL_LM" if model.can_generate() else "SEQ_CLS",
    } | options
    config = peft.LoraConfig(r=3, lora_alpha=5, init_lora_weights=False, **options)
    peft.get_peft_model(model, config).save_pretrained(folder)


def sentence(rng, most=9):
    return " ".join(rng.choices(WORDS, k=rng.randint(2, most)))


def groups(count, seed=0):
    """Ragged rows in which a positive repeats its query."""
    rng, rows = random.Random(seed), []
    for at in range(count):
        query = sentence(rng, 4)
        pos = [f"{query} {sentence(rng)}" for _ in range(1 + at % 2)]
        rows.append({"query": query, "pos": pos, "neg": [sentence(rng, 14) for _ in range(1 + at % 4)]})
    return rows


def chats(count, seed=0):
    rng = random.Random(seed)
    roles = (["user", "assistant"] * (1 + at % 2) for at in range(count))
    return [{"messages": [{"role": role, "content": sentence(rng)} for role in turns]} for turns in roles]


def labelled(count, seed=0):
    rng = random.Random(seed)
    return [{"text": f"{label} {sentence(rng)}", "label": label} for label in (["cat", "dog", "fish"] * count)[:count]]


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
