"""Gradients between the first `backward` of a step and its update."""

from engine.errors import UserError

from deepspeed import DeepSpeedEngine


def refuse_unreduced_gradients(engine: DeepSpeedEngine) -> None:
    """At stage 3, a gradient that is still on its parameter at the update was never summed over the ranks."""
    outer = engine.optimizer
    update = outer.step

    def checked_update() -> None:
        if any(p.grad is not None for group in outer.fp16_groups for p in group):
            raise UserError("a gradient bypassed ZeRO-3, as one through output_hidden_states does: use --zero 2")
        update()

    outer.step = checked_update


def sum_in_fp32(engine: DeepSpeedEngine) -> None:
    pass


def drop_gradients(engine: DeepSpeedEngine) -> None:
    pass
