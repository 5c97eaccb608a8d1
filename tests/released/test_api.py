"""Every public name of 5b01386 is still there, and takes what it took."""

import importlib
import inspect
import subprocess

import griffe
import rig

RELEASE = "5b01386"


def _load(root):
    loader = griffe.GriffeLoader(search_paths=[root], allow_inspection=False)
    return [loader.load(package, try_relative_path=False) for package in ("engine", "recipes")]


def _modules(package):
    yield package
    for member in package.members.values():
        if not member.is_alias and member.is_module:
            yield from _modules(member)


def _as_it_resolves_today(old, collection):
    """A module with `old`'s public names, each standing for whatever importing it gives today."""
    live, module = importlib.import_module(old.path), griffe.Module(old.name)
    for name, member in old.members.items():
        if not member.is_public or (not member.is_alias and member.is_module) or not hasattr(live, name):
            continue
        value = getattr(live, name)
        is_ours = callable(value) and getattr(value, "__module__", "").startswith(("engine", "recipes"))
        if is_ours and not member.is_attribute:
            value = inspect.unwrap(value)
            module.members[name] = collection[f"{value.__module__}.{value.__qualname__}"]
        else:
            module.members[name] = member  # a constant or a type's alias, which only has to be there
    return module


def _default(parameter):
    """Of `flag(DEFAULT, help, …)`, only the first argument."""
    is_flag = isinstance(parameter.default, griffe.ExprCall) and str(parameter.default.function) == "flag"
    text = str(parameter.default.arguments[0] if is_flag else parameter.default)
    return "None" if text in ("dict()", "list()") else text  # a dataclass's default_factory, as a function writes it


def _matters(breakage):
    if breakage.kind is griffe.BreakageKind.PARAMETER_CHANGED_DEFAULT:
        return _default(breakage.old_value) != _default(breakage.new_value)
    is_submodule = not breakage.obj.is_alias and breakage.obj.is_module  # each has its own turn
    # griffe compares the source text of an attribute's value, which says nothing of its behaviour.
    return not is_submodule and breakage.kind is not griffe.BreakageKind.ATTRIBUTE_CHANGED_VALUE


def breakages(old_root, new_root):
    collection = _load(new_root)[0].modules_collection
    found = []
    for package in _load(old_root):
        for old in _modules(package):
            found += griffe.find_breaking_changes(old, _as_it_resolves_today(old, collection))
    return [f"{one.obj.path}: {one.explain(griffe.ExplanationStyle.MARKDOWN)}" for one in found if _matters(one)]


def _checkout(folder):
    archive = subprocess.check_output(["git", "archive", RELEASE, "engine", "recipes"], cwd=rig.ROOT)
    subprocess.run(["tar", "x", "-C", folder], input=archive, check=True)
    return folder


def test_nothing_public_is_gone_or_takes_other_arguments(tmp_path):
    found = breakages(_checkout(tmp_path), rig.ROOT)
    assert not found, "\n".join(found)


def test_the_comparison_notices_a_lost_name_and_a_lost_argument(tmp_path):
    sampler = _checkout(tmp_path) / "engine/sampler.py"
    sampler.write_text(sampler.read_text().replace("ranks: int)", "ranks: int, more: int = 0)") + "def gone(): ...\n")
    found = "\n".join(breakages(tmp_path, rig.ROOT))
    assert "engine.sampler.gone" in found
    assert "more" in found
