"""The rules that stored runs keep, against the released code itself."""

import json
import subprocess
import types

from engine.data.values import BadRow
from engine.sft import chat, formats

import chats
import pytest
import rig


def released(name):
    module = types.ModuleType(name)
    exec(subprocess.check_output(["git", "show", f"5b01386:engine/sft/{name}.py"], cwd=rig.ROOT), vars(module))
    return module


def outcome(formats, renderer, record):
    try:
        name, row = formats.convert(record)
        tokens = renderer.conversation(**row) if "messages" in row else renderer.completion(**row)
    except BadRow:
        return "refused"
    return name, json.dumps(row), tokens, renderer.fingerprint


@pytest.mark.parametrize("template", [None, "qwen3", "olmo3_instruct", "glm4_7", "gemma4_v10", "phi3", "smolvlm"])
def test_rows_tokens_and_fingerprints_are_the_releases(template):
    records = [json.loads(line) for path in chats.CASES.glob("*.jsonl") for line in path.read_text().splitlines()]
    records += [["a", "b"], {"question": "a", "context": "b", "answer": "c", "system": "d", "history": [["e", "f"]]}]
    records += [{"messages": [chats.assistant("s"), chats.user("a"), chats.assistant("b", weight=0)]}]
    path = template and str(chats.TEMPLATES[template])
    theirs = released("formats"), released("chat").Renderer(chats.tokenizer(), path)
    ours = formats, chat.Renderer(chats.tokenizer(), path)
    expected = [outcome(*theirs, record) for record in records]
    assert [outcome(*ours, record) for record in records] == expected
    assert expected.count("refused") < len(records) / 2
