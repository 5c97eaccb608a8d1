"""Old names serve old programs, and today's code does without them."""

import ast
import importlib
import inspect

from engine import distributed, models
from engine.batches import MicroBatch
from engine.packing import Packer
from engine.released import MOVED, _old_names_of
from engine.sft import chat
from recipes import lora_sft

import chats
import pytest
import reference
import rig
import tiny


def _is_old(dotted):
    """Whether a name such as `engine.models.load` is reached only through `engine.released`."""
    path, *parts = dotted.split(".")
    module = importlib.import_module(path)
    for part in parts:
        if not inspect.ismodule(module):
            return False
        path = f"{path}.{part}"
        place = rig.ROOT / path.replace(".", "/")
        if path in MOVED or path == "engine.released":
            return True
        if place.with_suffix(".py").is_file() or (place / "__init__.py").is_file():
            module = importlib.import_module(path)
        elif part in vars(module):
            module = vars(module)[part]
            if inspect.ismodule(module) and module.__name__.startswith("engine.released"):
                return True
        else:  # where it is no old name either, a variable is called as a module is
            return _old_names_of(path) is not None or hasattr(module, part)
    return False


def old_names_in(code):
    nodes = list(ast.walk(ast.parse(code)))
    bound = {}
    used = set()
    for node in nodes:
        if isinstance(node, ast.ImportFrom):
            bound |= {name.asname or name.name: f"{node.module}.{name.name}" for name in node.names}
        elif isinstance(node, ast.Import):
            used |= {name.name for name in node.names}
    for node in nodes:
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id in bound:
            used.add(f"{bound[node.value.id]}.{node.attr}")
    return sorted(name for name in {*used, *bound.values()} if name.startswith("engine.") and _is_old(name))


def test_no_module_and_no_recipe_uses_an_old_name():
    paths = [*rig.ROOT.glob("engine/**/*.py"), *rig.ROOT.glob("recipes/*.py")]
    paths = [path for path in paths if path.parent.name != "released"]
    installs_them = ["engine.released", "engine.released.Finder"]
    found = {str(path.relative_to(rig.ROOT)): old_names_in(path.read_text()) for path in paths}
    assert {path: names for path, names in found.items() if names} == {"engine/__init__.py": installs_them}


def test_the_search_notices_a_moved_module_a_lost_module_and_a_lost_name():
    found = old_names_in((rig.ROOT / "tests/released/recipes/lora_sft.py").read_text())
    assert {"engine.lora", "engine.sft.chat", "engine.checkpoint.Run", "engine.sft.model.LanguageModel"} <= set(found)
    assert "engine.models.load" not in found


def test_the_sft_recipes_build_model_gives_an_old_caller_the_old_module(model):
    cfg = lora_sft.Config(model=str(model("llama")), precision="fp32", zero=0, dropout=0.0)
    world = distributed.alone("cpu")
    source = models.fetch(cfg, world)
    encoder = chat.Encoder(chat.Renderer(source.tokenizer, None), Packer(source.config, True, world.device), 99)
    module = lora_sft.build_model(cfg, source, encoder, None)

    row = {"messages": [chats.user("a cat"), chats.assistant("the red dog")]}
    (piece,) = encoder.encode(row)
    summed, _ = module(**module.collate(MicroBatch([piece], frozenset(), [0])))
    expected = reference.chat_loss(tiny.stock(model("llama")), source.tokenizer.stock, [row])
    assert summed.item() / piece.weight == pytest.approx(expected.item(), rel=1e-5)
