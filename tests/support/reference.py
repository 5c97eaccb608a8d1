"""Plain single-process PyTorch, one example at a time, with stock tokenizers. It shares no code with the engine."""

import peft
import tiny
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer


def trainable(base, adapter=None):
    model = tiny.stock(base, adapter)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(adapter is None or "lora_" in name or "modules_to_save" in name)
    return model


def scorer(model, base, template=tiny.TEMPLATE):
    tokenizer = AutoTokenizer.from_pretrained(base)

    def score(query, document):
        if not model.can_generate():
            return model(**tokenizer(query, document, return_tensors="pt")).logits[0, 0]
        text = template.replace("{query}", query).replace("{document}", document)
        logits = model(**tokenizer(text, return_tensors="pt")).logits[0, -1]
        return logits[tokenizer.convert_tokens_to_ids("yes")] - logits[tokenizer.convert_tokens_to_ids("no")]

    return score


def ranking_loss(score, rows, kind="softmax"):
    terms = []
    for row in rows:
        pos, neg = ([score(row["query"], doc) for doc in row[side]] for side in ("pos", "neg"))
        if kind == "bce":
            terms += [-s.sigmoid().log() for s in pos] + [-(-s).sigmoid().log() for s in neg]
        else:
            terms.append(torch.stack([-torch.stack([s, *neg]).log_softmax(0)[0] for s in pos]).mean())
    return torch.stack(terms).mean()


def gradients(model, loss):
    loss.backward()
    trained = ((name, p) for name, p in model.named_parameters() if p.requires_grad)
    return {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in trained}


def reranking(base, adapter, rows, kind="softmax"):
    """The loss over the whole batch, and its gradients."""
    model = trainable(base, adapter)
    loss = ranking_loss(scorer(model, base), rows, kind)
    return loss.item(), gradients(model, loss)


def mean_average_precision(score, rows):
    values = []
    for row in rows:
        with torch.no_grad():
            ranked = sorted(
                (-float(score(row["query"], doc)), side == "pos") for side in ("pos", "neg") for doc in row[side]
            )
        ranks = [rank for rank, (_, relevant) in enumerate(ranked, 1) if relevant]
        values.append(sum(found / rank for found, rank in enumerate(ranks, 1)) / len(ranks))
    return sum(values) / len(values)


def chat_loss(model, tokenizer, rows):
    """The mean over all assistant tokens, with the end of each turn."""
    terms = []
    for row in rows:
        ids, taught = [], []
        for message in row["messages"]:
            for at, text in enumerate((f"<|im_start|>{message['role']}\n", message["content"] + "<|im_end|>", "\n")):
                ids += (new := tokenizer(text)["input_ids"])
                taught += [at == 1 and message["role"] == "assistant"] * len(new)
        ids = torch.tensor(ids)
        losses = torch.nn.functional.cross_entropy(model(input_ids=ids[None]).logits[0, :-1], ids[1:], reduction="none")
        terms.append(losses[torch.tensor(taught[1:])])
    return torch.cat(terms).mean()


def class_losses(model, tokenizer, text, classes=("cat", "dog", "fish")):
    inputs = tokenizer(text, return_tensors="pt")
    if not model.config.is_encoder_decoder:
        return -model(**inputs).logits[0].log_softmax(0)
    labels = (tokenizer(word, return_tensors="pt")["input_ids"] for word in classes)
    return torch.stack([model(**inputs, labels=ids).loss * ids.numel() for ids in labels])


def classify(model, tokenizer, text):
    return ("cat", "dog", "fish")[class_losses(model, tokenizer, text).argmin()]


def prompted(base, folder):
    """A prompt adapter in stock PEFT, with a gradient for its vectors."""
    if "bert" in str(base.name):
        model = AutoModelForSequenceClassification.from_pretrained(base, num_labels=3, ignore_mismatched_sizes=True)
    else:
        model = tiny.stock(base)
    model = peft.PeftModel.from_pretrained(model, folder).eval()
    model.peft_config["default"].inference_mode = False
    model.prompt_encoder.requires_grad_()
    return model
