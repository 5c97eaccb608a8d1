"""The sets that stand in for --train."""

from engine import distributed
from engine.data import stdlib
from engine.rerank import groups
from engine.rerank.options import Reranking


def test_a_reranker_searches_signatures_and_a_stored_run_whole_functions(tmp_path, monkeypatch):
    code = "@cache\ndef {0}(x):\n    return [{0}, 'a body that is long enough to count']"
    module = [stdlib.Definition(f"Does thing {at}.", code.format(f"f{at}"), False) for at in range(10)]
    dev = [definition._replace(summary=f"Does other thing {at}.") for at, definition in enumerate(module)]
    dev[9] = module[9]  # a summary that dev has too
    monkeypatch.setattr(stdlib, "modules", lambda split: [module if split == "train" else dev])
    monkeypatch.setenv("ZEROLOOP_CACHE", str(tmp_path))

    def positives(**settings):
        train, _ = groups.load(Reranking(**settings), distributed.alone("cpu"), 0, "bce")
        return sorted(group.docs[0].text for group in train)

    assert positives() == [f"def f{at}(x):" for at in range(9)]
    assert positives(default_data="code_search") == [definition.code for definition in module]
