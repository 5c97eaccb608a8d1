"""docs/api.md has every name of the engine that a training recipe uses, and none that is gone."""

import ast
import importlib
import pkgutil
import re

import pytest
import rig

RECIPES = sorted([*rig.ROOT.glob("recipes/lora_*.py"), rig.ROOT / "recipes/prompt_tune.py"])
QUOTED = re.findall(r"`([^`\n]+)`", (rig.ROOT / "docs/api.md").read_text())
OBJECTS = ("task", "checkpoints", "metrics", "stop", "steps", "step", "batch", "rollout", "passes", "block", "pairs")


def engine_names(path):
    """What it imports, and what it reads of the engine's modules and of the objects that the engine gives it."""
    nodes = list(ast.walk(ast.parse(path.read_text())))
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom) and node.module.startswith("engine")]
    imported = {alias.name for node in imports for alias in node.names}
    attributes = [node for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name)]
    return imported | {node.attr for node in attributes if node.value.id in (*imported, *OBJECTS)}


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda path: path.stem)
def test_every_name_that_a_recipe_uses_is_in_the_api(recipe):
    used = engine_names(recipe)
    assert {"Checkpoints", "adopt", "save_is_due"} < used
    assert used - set(re.findall(r"\w+", " ".join(QUOTED))) == set()


def test_every_dotted_name_in_the_api_exists():
    tops = {module.name for module in pkgutil.iter_modules(importlib.import_module("engine").__path__)}
    names = {match[0] for text in QUOTED if (match := re.match(r"\w+(\.\w+)+", text))}
    ours = [name for name in names if name.partition(".")[0] in tops and not name.endswith((".json", ".py"))]
    assert len(ours) > 30
    for name in ours:
        pkgutil.resolve_name(f"engine.{name}")
