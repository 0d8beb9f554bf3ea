"""Train a GPT with no sharding annotations on 8 forced CPU devices: `python train_gpt.py`."""

from functools import partial

import gpt
import jax
import rich
from absl import app, flags, logging
from rich.progress import Progress
from rich.table import Table

import shardprop as sp

STEPS = flags.DEFINE_integer("steps", 100, "Training steps.", lower_bound=1)
BATCH = flags.DEFINE_integer("batch", 16, "Sequences in a step.", lower_bound=1)
HTML = flags.DEFINE_string("html", None, "Where to write the plan as a page.")


def compare(planned: jax.stages.Compiled, stock: jax.stages.Compiled) -> None:
    table = Table(
        "", "sent", "collectives", "GFLOP", "peak", title="One device, as XLA compiled it"
    )
    for name, compiled in ("sp.jit", planned), ("jax.jit, same argument layouts", stock):
        cost = sp.audit(compiled)
        sent, peak = (f"{size / 2**20:.2f} MiB" for size in (cost.wire_bytes, cost.peak_bytes))
        table.add_row(name, sent, str(cost.launches), f"{cost.flops / 1e9:.2f}", peak)
    rich.print(table)


def main(_: list[str]) -> None:
    mesh, config, text = sp.cpu_mesh(data=2, model=4), gpt.Config(), gpt.read_text()
    init, train_step = partial(gpt.init, config), partial(gpt.train_step, config=config)
    batch = partial(gpt.read_rows, text, rows=range(BATCH.value), config=config)

    step = sp.jit(train_step, mesh=mesh, donate_argnums=0)
    shapes = jax.eval_shape(init), batch(0)
    plan = step.plan(*shapes)
    print(plan, end="\n\n")
    if HTML.value:
        plan.to_html(HTML.value)
    layouts = {"in_shardings": plan.in_shardings, "out_shardings": plan.out_shardings}
    stock = jax.jit(train_step, donate_argnums=0, **layouts)
    compare(step.lower(*shapes).compile(), stock.lower(*shapes).compile())

    state = sp.jit(init, out_shardings=plan.in_shardings[0])()
    losses = []
    with Progress() as progress:
        task = progress.add_task("training", total=STEPS.value)
        for number in range(STEPS.value):
            state, loss = step(state, batch(number))
            losses.append(float(loss))
            progress.update(task, advance=1, description=f"loss {losses[-1]:.3f}")
    logging.info("The loss went from %.3f to %.3f.", losses[0], losses[-1])


if __name__ == "__main__":
    app.run(main)
