from __future__ import annotations

from typing import Any

import click

from dotgrad.cli.options import deliver, output_options, style_options
from dotgrad.producer import require_torch


@click.command("export")
@click.argument("target", type=click.Path(readable=False))
@click.argument("out", required=False, type=click.Path(allow_dash=True, readable=False))
@click.option(
    "--input",
    "specs",
    multiple=True,
    metavar="SPEC",
    help="An input, as [name=]1,3,224,224[:dtype]. Repeat for several.",
)
@click.option(
    "--arg",
    "values",
    multiple=True,
    metavar="VALUE",
    help="An argument of the class or factory, as [key=] and a Python literal.",
)
@click.option(
    "--device", default="cpu", metavar="D", help="cpu (default), cuda[:N], mps, meta or auto."
)
@click.option(
    "--order",
    type=click.IntRange(1, 2),
    default=1,
    help="With 2, add the ops of the backward pass, as a double backward sees them.",
)
@click.option("--eval", "evaluate", is_flag=True, help="Run the model in evaluation mode.")
@style_options()
@output_options()
def command(
    target: str,
    out: str | None,
    specs: tuple[str, ...],
    values: tuple[str, ...],
    device: str,
    order: int,
    evaluate: bool,
    output: str | None,
    **style: Any,
) -> None:
    """Run a model once and write its graph. This runs your code.

    TARGET is model.py, model.py:Name or package.module:name. Without --input, the inputs are
    the file's example_inputs, or else a guess from the first layer.

    \b
    Examples:
      dotgrad export model.py out.dot
      dotgrad export model.py:Net --arg classes=10 --input 2,3,32,32 -o net.json
      dotgrad export torchvision.models:resnet50 resnet50.dot --device meta
    """
    if out is not None and output is not None:
        raise click.UsageError("give the output as OUT or with -o, not both")
    require_torch()
    from dotgrad.producer.export import export, split_target

    graph = export(
        target, specs=specs, values=values, device_name=device, order=order, evaluate=evaluate
    )
    deliver(graph, default="dot", inputs=[split_target(target)[0]], output=out or output, **style)
