"""An export's model as ONNX graphs, in fp32 and in int8, which are checked against the checkpoint and timed.

A graph is what sentence-transformers and text-embeddings-inference expect: it takes padded ids with their mask, and
gives a classifier's `logits`, or a backbone's `last_hidden_state`, which they pool themselves.
"""

import logging
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from engine import log, models, sampler
from engine.errors import UserError, require
from engine.models import export
from engine.packing import Tokens, pad, padding_id
from engine.retrieval.metrics import Metrics
from engine.retrieval.probe import RetrievalProbe

import numpy as np
import torch
import transformers
from torch import Tensor, nn
from transformers import PreTrainedModel

GRAPH = "onnx/model.onnx"
INT8_GRAPH = "onnx/model_qint8.onnx"
_OPSET = 18  # the exporter's own, which older runtimes have too
_LARGEST_FILE = 1 << 30  # bytes. ONNX allows twice that, and weights that go beyond lie in a file of their own
_CALL_TOKENS = 4096
_INT8_TOLERANCE = 0.25  # relative to the range of the scores, which for some embedders is narrow

Inputs = Mapping[str, np.ndarray]
Run = Callable[[Inputs], np.ndarray]


def require_libraries() -> None:
    """Refuse now, and not after the merge."""
    for name in ("onnx", "onnxruntime", "onnxscript"):
        require(name, "onnx")


class _Graph(nn.Module):
    """A stock model with its inputs by position, and one output."""

    def __init__(self, model: PreTrainedModel, inputs: Sequence[str], output: str) -> None:
        super().__init__()
        self.model = model
        self.inputs = list(inputs)
        self.output = output

    def forward(self, *values: Tensor) -> Tensor:
        return self.model(**dict(zip(self.inputs, values, strict=True)))[self.output]

    def run(self, inputs: Inputs) -> np.ndarray:
        return self(*(torch.from_numpy(inputs[name]) for name in self.inputs)).numpy()


@contextmanager
def _silence() -> Iterator[None]:
    """The exporter and the quantiser give advice that is not for our users."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


def _load(folder: Path, probe: RetrievalProbe) -> _Graph:
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=probe.trust_remote_code)
    config.use_cache = False
    model = models.pretrained(
        probe.auto_class, folder, config=config, dtype=torch.float32, trust_remote_code=probe.trust_remote_code
    )
    inputs = ["input_ids", "attention_mask"]
    if probe.sequences[0].types is not None:
        inputs.append("token_type_ids")
    return _Graph(model, inputs, probe.output_name).eval()


def _write_graphs(graph: _Graph, folder: Path) -> None:
    import onnx
    from onnxruntime import quantization

    graph.model.set_attn_implementation("eager")  # the others choose their path by the mask's values
    example = tuple(torch.ones(2, 9, dtype=torch.int64) for _ in graph.inputs)
    axes = tuple({0: "batch", 1: "tokens"} for _ in graph.inputs)
    try:
        program = torch.onnx.export(
            graph,
            example,
            input_names=graph.inputs,
            output_names=[graph.output],
            dynamic_shapes=(axes,),
            opset_version=_OPSET,
            dynamo=True,
            verbose=False,
        )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise UserError(
            f"torch can't export {type(graph.model).__name__} to ONNX ({cause}): leave out --onnx"
        ) from None
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this host's paths

    is_large = sum(parameter.nbytes for parameter in graph.parameters()) > _LARGEST_FILE
    path = folder / GRAPH
    path.parent.mkdir()
    onnx.save(program.model_proto, path, save_as_external_data=is_large, location=f"{path.name}_data")
    # With 7 bits for the weights, sums can't overflow on a CPU that lacks the VNNI instructions.
    quantization.quantize_dynamic(
        path, folder / INT8_GRAPH, per_channel=True, reduce_range=True, use_external_data_format=is_large
    )


def _session(path: Path) -> Run:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = 3  # errors
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    names = [declared.name for declared in session.get_inputs()]
    return lambda inputs: session.run(None, {name: inputs[name] for name in names})[0]


@dataclass(frozen=True)
class _Outcome:
    """A probe under one runtime."""

    scores: list[Tensor]
    seconds: float  # within the model


class _Runner:
    """Takes a probe's sequences through any runtime, in the same padded batches."""

    def __init__(self, probe: RetrievalProbe, folder: Path, padding: int) -> None:
        self.probe = probe
        self.padding = padding
        self.folder = folder
        self.calls = sampler.split([(1, len(sequence.ids)) for sequence in probe.sequences], _CALL_TOKENS)

    def _inputs(self, sequences: list[Tokens]) -> Inputs:
        types = [np.zeros_like(own.ids) if own.types is None else own.types for own in sequences]
        return {
            "input_ids": pad([own.ids for own in sequences], self.padding),
            "attention_mask": pad([np.ones_like(own.ids) for own in sequences], 0),
            "token_type_ids": pad(types, 0),
        }

    def __call__(self, run: Run) -> _Outcome:
        sequences = self.probe.sequences
        run(self._inputs(sequences[:1]))  # a first call is slow
        seconds = []

        def outputs() -> Iterator[tuple[int, Tensor]]:
            for call in self.calls:
                inputs = self._inputs([sequences[at] for at in call])
                began = time.perf_counter()
                batch = run(inputs)
                seconds.append(time.perf_counter() - began)
                yield from zip(call, torch.from_numpy(batch), strict=True)

        rows = self.probe.read(self.folder, outputs())
        return _Outcome(self.probe.scores(rows), sum(seconds))


def _ndcg(scores: list[Tensor], probe: RetrievalProbe) -> float:
    metrics = Metrics(["nDCG@10"])
    for group, own in zip(probe.groups, scores, strict=True):
        metrics.add(group, own.tolist())
    return metrics.result("probe")["nDCG@10"]


def _report(outcomes: Mapping[str, _Outcome], probe: RetrievalProbe) -> str:
    """A table in Markdown, with a row for each runtime."""
    expected = probe.scores(probe.rows)
    has_labels = any(len(set(group.labels)) > 1 for group in probe.groups)
    rows = [["Runtime", "Largest difference", "Other best document", "Sequences a second"]]
    if has_labels:
        rows[0].append("nDCG@10")
    for name, outcome in outcomes.items():
        pairs = zip(outcome.scores, expected, strict=True)
        changed = sum(int(found.argmax() != wanted.argmax()) for found, wanted in pairs)
        speed = len(probe.sequences) / outcome.seconds
        difference = export.difference(outcome.scores, expected)
        rows.append([name, f"{difference:.2g}", f"{changed} of {len(probe.groups)}", f"{speed:.1f}"])
        if has_labels:
            rows[-1].append(f"{_ndcg(outcome.scores, probe):.4f}")
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    table = "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)

    pair_count = sum(map(len, expected))
    threads = torch.get_num_threads()
    return f"Against the checkpoint's scores of {pair_count:,} pairs, on the CPU (threads: {threads}):\n\n{table}"


def write(folder: Path, probe: RetrievalProbe, is_rounded: bool = False) -> str:
    """Add the graphs to the export in `folder`, and return a report in Markdown.

    A graph in fp32 that scores otherwise than the checkpoint is refused, and one in int8 left out. `is_rounded` says
    that the export itself is only near the checkpoint, as one of them has fewer bits.
    """
    graph = _load(folder, probe)
    runner = _Runner(probe, folder, padding_id(graph.model.config.get_text_config()) or 0)
    expected = probe.scores(probe.rows)
    outcomes = {"PyTorch": runner(graph.run)}
    with _silence():
        _write_graphs(graph, folder)
    for name in (GRAPH, INT8_GRAPH):
        outcomes[name] = runner(_session(folder / name))

    export.refuse_if_far("the ONNX graph", outcomes[GRAPH].scores, outcomes["PyTorch"].scores)
    export.refuse_if_far("the ONNX graph", outcomes[GRAPH].scores, expected, is_rounded)
    report = _report(outcomes, probe)
    spread = np.ptp(np.concatenate(expected))
    if not export.difference(outcomes[INT8_GRAPH].scores, expected) <= spread * _INT8_TOLERANCE:
        for path in folder.glob(f"{INT8_GRAPH}*"):
            path.unlink()
        report += f"\n\nThis model does not bear int8, so {INT8_GRAPH} is left out."
    log.say(report)
    inputs = ", ".join(f"`{name}`" for name in graph.inputs)
    return f"## ONNX\n\n`{GRAPH}` takes padded {inputs}, and gives `{graph.output}`.\n\n{report}"
