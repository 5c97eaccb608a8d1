"""`gather_adapter` gives PEFT's own file, bit for bit, and moves nothing that is frozen."""

import copy
from unittest.mock import patch

from benchmarks.sharded import Collectives
from engine import checkpoint, state, zero
from engine.errors import UserError

import deepspeed
import peft
import pytest
import rig
import tiny
import torch

KINDS = {
    "plain": {},
    "dora": {"use_dora": True},
    "all biases": {"bias": "all"},
    "own biases": {"bias": "lora_only", "target_modules": ["query", "dense"]},
    "modules to save": {"modules_to_save": ["pooler", "LayerNorm"], "target_modules": ["query"]},
}


def _engine(model, stage):
    adamw = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])
    sharding = {"stage": stage, "stage3_param_persistence_threshold": 0, "reduce_bucket_size": 1000}
    return deepspeed.initialize(
        model=model, optimizer=adamw, config={"train_micro_batch_size_per_gpu": 1, "zero_optimization": sharding}
    )[0]


def _gather_everywhere(base, folders):
    found = {}
    for kind, folder in folders.items():
        loaded = peft.PeftModel.from_pretrained(tiny.stock(base), folder, is_trainable=True)
        for stage in range(4):
            model = copy.deepcopy(loaded)
            engine = _engine(model, stage)
            assert stage < 3 or not any(p.numel() for p in model.parameters())
            with torch.no_grad():  # an evaluation can leave parameters in flight
                engine(torch.ones(1, 4, dtype=torch.long))
            with Collectives() as counted:
                whole = state.gather_adapter(model)
            with patch.object(state.shards, "BUCKET_BYTES", 400), Collectives() as in_buckets:
                assert state.gather_adapter(model).keys() == whole.keys()
            found[stage, kind] = (
                {name: t.numpy() for name, t in whole.items()},
                counted.count,
                counted.moved,
                in_buckets.count,
            )
    return found


@pytest.mark.parametrize("ranks", [2, pytest.param(3, marks=pytest.mark.slow)])
def test_equals_the_unsharded_file_in_one_collective(model, tmp_path, ranks):
    folders = {kind: tmp_path / kind for kind in KINDS}
    for kind, options in KINDS.items():
        tiny.save_adapter(model("bert"), folders[kind], **options)
    main, *others = rig.on_ranks(ranks, _gather_everywhere, model("bert"), folders)
    for (stage, kind), (found, collectives, moved, in_buckets) in main.items():
        expected = rig.tensors(folders[kind])
        rig.assert_close(found, expected, 0, (stage, kind))
        assert collectives == (stage == 3) and moved <= sum(t.nbytes for t in expected.values())
        assert in_buckets > 3 or stage < 3
        assert all(other[stage, kind][0] == {} for other in others)


def test_a_checkpoint_does_not_grow_with_the_frozen_base(model, rows, tmp_path):
    cases = [(stage, size) for stage in range(4) for size in (384, 3840)]
    many = (
        {"model": model("llama", vocabulary=size), "zero": stage, "out": tmp_path / f"{stage}-{size}"}
        for stage, size in cases
    )
    outcomes = rig.launch(2, *(options | {"train": rows[0]} for options in many))
    assert (
        len({sum(p.stat().st_size for p in (outcome.out / "last").glob("*.safetensors")) for outcome in outcomes}) == 1
    )


def test_an_empty_tensor_is_refused(model):
    adapted = peft.get_peft_model(tiny.stock(model("llama")), peft.LoraConfig(target_modules=["q_proj"]))
    next(p for p in adapted.parameters() if p.requires_grad).data = torch.empty(0)
    with pytest.raises(UserError, match="q_proj.lora_A.weight is empty"):
        state.gather_adapter(adapted)


def _alone_in_a_foreign_loop(base, adapter, folder):
    def train(engine, steps):
        for _ in range(steps):
            engine.backward(engine(torch.arange(5)[None]).logits.square().sum())
            engine.step()
        return {name: t.numpy() for name, t in state.gather_adapter(engine.module).items()}

    first, second = (
        _engine(peft.PeftModel.from_pretrained(tiny.stock(base), adapter, is_trainable=True), s) for s in (2, 3)
    )
    train(first, 2)
    checkpoint.save(first, folder, step=2)
    step = checkpoint.load(second, folder)["step"]
    refusals = []
    for change in (
        patch.object(deepspeed, "__version_minor__", 99),
        patch.object(second.optimizer, "swap_optimizer", True),
    ):
        with change, pytest.raises(UserError) as refusal:
            zero.live_state(second)
        refusals.append(str(refusal.value))
    return step, train(first, 1), train(second, 1), refusals


def test_save_and_load_work_in_anyones_loop_and_refuse_unknown_layouts(model, adapter, tmp_path):
    step, first, second, refusals = rig.on_ranks(
        2, _alone_in_a_foreign_loop, model("bert"), adapter("bert"), tmp_path / "saved"
    )[0]
    assert step == 2 and all("can't read the state of DeepSpeed" in refusal for refusal in refusals)
    rig.assert_close(second, {name: torch.tensor(t) for name, t in first.items()})
