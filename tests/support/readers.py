"""What the tests of reading share: small files in several forms, and each task's reader on one rank."""

import csv
import io
import json

from engine import distributed
from engine.config import Reading
from engine.data import index, sets
from engine.dpo.encoder import PairEncoder
from engine.dpo.format import AnswerFormat
from engine.packing import Packer
from engine.retrieval import groups
from engine.sft import reading
from engine.sft.encoder import Encoder
from engine.sft.options import Chat

import chats
import tiny
import torch
import transformers

EXPECTED = [("café?", ["yes, it is", 'a "quoted" one'], [2.5, 0]), ("q 2", ["line one; two", "12"], [1, 0])]
PAIRS = [(query, doc, label) for query, docs, labels in EXPECTED for doc, label in zip(docs, labels, strict=True)]
RECORDS = [dict(zip(("query", "document", "label"), pair, strict=True)) for pair in PAIRS]
HEADER = ("query", "document", "label")


def read(*paths, split="dev", **options):
    return list(
        groups.Groups(
            groups.read(list(map(str, paths)), groups.Sources(**options), distributed.alone("cpu"), "data", split)
        )
    )


def plain(found):
    return [(group.query.text, [doc.text for doc in group.docs], group.labels) for group in found]


def table(rows, **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(rows)
    return text.getvalue()


def lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def records(*paths, split="train", **options):
    """The records as any format gets them."""

    def fill(builder):
        builder.prose = True
        for path in paths:
            builder.read(str(path), {"text", "prompt", "completion", "messages"}, builder.add)

    rows = index.index(list(map(str, paths)), Reading(**options), split, fill)
    rows.report("data", "")
    return rows


def texts(*paths, **options):
    return [row["text"] for row in records(*paths, **options)]


def folder_of(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        tiny.write(root / name, [{"text": name}])
    return root


def read_chats(path, template=None, chat=None, **settings):
    chat = chat or chats.chat(template)
    return list(
        sets.read([str(chats.CASES / path)], Reading(**settings), distributed.alone("cpu"), reading.data_format(chat))
    )


def taught_in(name, template=None):
    return [answer for row in read_chats(name, template) for answer in chats.taught(row, template)]


def chat_encoder(max_length, template=None, **options):
    packer = Packer(transformers.LlamaConfig(), True, torch.device("cpu"))
    return Encoder(chats.chat(template), packer, max_length, **options)


def pair_encoder(template=None, max_length=500):
    settings = Chat(chat_template=template and str(chats.TEMPLATES[template]))
    packer = Packer(transformers.LlamaConfig(), True, torch.device("cpu"))
    return PairEncoder(AnswerFormat(chats.tokenizer(), settings), packer, max_length)
