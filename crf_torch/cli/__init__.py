"""The `crf-torch` program. Commands import torch when they run, so that --help is quick."""

import click

from crf_torch import __version__
from crf_torch.cli.annotate import annotate
from crf_torch.cli.convert import convert
from crf_torch.cli.demo import demo
from crf_torch.cli.evaluate import evaluate
from crf_torch.cli.infer import infer
from crf_torch.cli.inspect import inspect
from crf_torch.cli.program import Program
from crf_torch.cli.suggest import suggest
from crf_torch.cli.system import build, info
from crf_torch.cli.tag import tag
from crf_torch.cli.topics import topics
from crf_torch.cli.train import train


@click.group(cls=Program, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="crf-torch")
def main() -> None:
    """Train and run conditional random fields. Start with `crf-torch demo`."""


for _command in (
    demo,
    train,
    tag,
    evaluate,
    inspect,
    suggest,
    annotate,
    convert,
    infer,
    topics,
    build,
    info,
):
    main.add_command(_command)
