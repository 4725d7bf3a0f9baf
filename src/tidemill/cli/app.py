"""The `tidemill` command: its arguments, and how errors reach the user."""

import atexit
import gc
import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

from tidemill import recipes
from tidemill.cli import completion
from tidemill.core.errors import InputError, TidemillError
from tidemill.core.process.imports import collect_garbage_seldom

app = typer.Typer(
    help="Post-train language models by reinforcement learning. Start with `tidemill quickstart`.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode="markdown",
    context_settings={"help_option_names": ["-h", "--help"]},
)

Config = Annotated[Path, typer.Argument(metavar="CONFIG", help="A TOML config.", show_default=False)]
Overrides = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="KEY=VALUE",
        help="Override a config key, as in train.steps=60. May be repeated.",
        autocompletion=completion.settings,
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the results as one line of JSON.")]
PassMark = Annotated[float, typer.Option(help="The reward that counts as right.")]
Best = Annotated[
    bool, typer.Option("--best", help="Take the checkpoint of train.keep_best, and not the latest weights.")
]


@app.command()
def quickstart(
    overrides: Overrides = None,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The run's folder.")] = Path("runs/quickstart"),
) -> None:
    """Watch a small model learn to call tools, in a few minutes on a CPU."""
    train(recipes.folder("quickstart") / "config.toml", overrides, out)


@app.command()
def init(
    names: Annotated[
        list[str], typer.Argument(metavar="[RECIPE] DIR", show_default=False, autocompletion=completion.recipe_names)
    ],
) -> None:
    """Write a commented config, task files and a reward into DIR, to start your own task from.

    RECIPE is `custom` (the default), with a reward function to edit, `quickstart`, `reasoning`, `tools`, `environment`,
    `agent`, `distill`, or for GPUs `gsm8k`, `qwen3-4b-lora` (one of 80 GB) and `qwen3-8b-agent` (eight).
    """
    from tidemill.cli.init import write_recipe

    if len(names) > 2:
        raise InputError("init takes a folder, or a recipe and a folder.")
    write_recipe(names[0] if len(names) == 2 else "custom", Path(names[-1]))


@app.command()
def check(
    config: Config,
    overrides: Overrides = None,
    gpus: Annotated[
        int | None, typer.Option(metavar="N", min=1, max=1024, help="Judge this many GPUs, in place of this machine.")
    ] = None,
    gpu_memory: Annotated[
        float | None, typer.Option(metavar="GB", min=1, max=10_000, help="The memory of each of those GPUs.")
    ] = None,
) -> None:
    """Check a config with its files, reward and model, show the first tasks, and estimate the run's memory."""
    from tidemill.cli.check import check_config

    check_config(config, overrides or [], gpus, gpu_memory)


@app.command(name="try")
def try_out(
    config: Config,
    replies: Annotated[
        list[str] | None,
        typer.Option("--reply", metavar="TEXT", help="Play this reply, with no model. Repeat it for further turns."),
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Sample from this model, run or checkpoint. With --url, its name there."),
    ] = None,
    url: Annotated[
        str | None,
        typer.Option(
            "--url", metavar="URL", help="Sample from this OpenAI-compatible API. Its key is in TIDEMILL_SERVER_KEY."
        ),
    ] = None,
    tasks: Annotated[
        int | None, typer.Option(metavar="N", min=1, max=10_000, help="How many to play.", show_default="16")
    ] = None,
    row: Annotated[int | None, typer.Option(metavar="N", min=0, help="Play only this row, counted from 0.")] = None,
    source: Annotated[str | None, typer.Option(metavar="LABEL", help="Play only this file of a mixture.")] = None,
    show: Annotated[int, typer.Option(metavar="N", min=0, max=10**9, help="How many episodes to print.")] = 2,
    pass_mark: PassMark = 1.0,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Play episodes and print each turn, to see whether the task works and can be learnt. Nothing is trained."""
    from tidemill.cli.trial import show_trial
    from tidemill.run.trial.plan import Choice, Player

    show_trial(
        config,
        overrides or [],
        Player(replies or (), model, url),
        Choice(tasks, row, source),
        show,
        pass_mark,
        as_json=as_json,
    )


@app.command()
def train(
    config: Config,
    overrides: Overrides = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The run's folder. By default, runs/NAME beside NAME.toml.")
    ] = None,
) -> None:
    """Train as CONFIG says. The same command resumes a run that has stopped."""
    from tidemill.run import launch

    launch.train(config, out=out, overrides=overrides or [])


@app.command(name="eval")
def evaluate(
    target: Annotated[
        str,
        typer.Argument(metavar="RUN_OR_MODEL", help="A run's folder, a checkpoint, or a model's folder or hub name."),
    ],
    data: Annotated[Path | None, typer.Option(metavar="FILE", help="The tasks. By default, data.eval.")] = None,
    reward: Annotated[
        str | None, typer.Option(metavar="NAME", help="As reward.name. By default the config's, or exact_match.")
    ] = None,
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Take prompts, reward and limits from it. A run has its own.")
    ] = None,
    samples: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Sample N rollouts of each task, in place of a greedy one.")
    ] = None,
    pass_mark: PassMark = 1.0,
    against: Annotated[
        str | None, typer.Option(metavar="RUN_OR_MODEL", help="Compare with this one, on the same tasks.")
    ] = None,
    best: Best = False,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a line of JSON for each task, with its answers.")
    ] = None,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Measure accuracy and pass@k, with 95% intervals, of a run or of any model."""
    from tidemill.cli.evaluate import show_evaluation
    from tidemill.cli.streams import stdout_to_stderr
    from tidemill.run.evaluation.evaluate import measure
    from tidemill.run.evaluation.target import load_target, with_other_model

    with stdout_to_stderr():  # the user's code may print
        loaded = load_target(target, config, data, reward, overrides or [], best=best)
        targets = [loaded] if against is None else [loaded, with_other_model(loaded, against)]
        report = measure(targets, samples, pass_mark, out, keeps_answers=bool(out))
    show_evaluation(targets, report, out, as_json=as_json)


@app.command()
def export(
    source: Annotated[
        str, typer.Argument(metavar="RUN_OR_CHECKPOINT", help="A run's folder, or one of its checkpoints.")
    ],
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty folder.")],
    best: Best = False,
    adapter: Annotated[bool, typer.Option("--adapter", help="Write a LoRA run's adapter, and don't merge it.")] = False,
    dtype: Annotated[
        Literal["float32", "bfloat16", "float16"] | None, typer.Option(help="By default, the base model's.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Write a folder that transformers and vLLM load, with the tokenizer, the chat template and a model card."""
    from tidemill.cli.export import show_export

    show_export(source, folder.expanduser(), best=best, as_adapter=adapter, dtype=dtype, as_json=as_json)


@app.command()
def status(
    folder: Annotated[
        Path | None, typer.Argument(metavar="[DIR]", help="The run's folder, or one above it.", show_default=False)
    ] = None,
    address: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Show this Ray instead of a run.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print everything, as one line of JSON.")] = False,
    watch: Annotated[bool, typer.Option("--watch", help="Again every two seconds, until the run ends.")] = False,
) -> None:
    """Show a live run: its nodes, demand, blocks, runners and store.

    With no DIR, the run that is going in or below this folder, or else the Ray that this machine is a node of.
    """
    from tidemill.cli.status import show_status

    show_status(folder, address, as_json=as_json, watch=watch)


@app.command()
def dashboard(
    folders: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[DIR]...", help="Runs' folders, or ones above them.", show_default="this folder"),
    ] = None,
    port: Annotated[
        int | None, typer.Option(min=0, max=65535, help="By default 8650, or any other if that is taken.")
    ] = None,
) -> None:
    """Serve a page, on this machine alone, with the curves, rollouts and failures of live and finished runs."""
    from tidemill.dashboard.server import serve

    serve(folders or [Path()], port)


def main() -> None:
    """Exits with 2 for bad input, 1 for a run that failed, and 130 for one that was interrupted."""
    collect_garbage_seldom()
    atexit.register(gc.freeze)  # which spares the last collection, of everything
    try:
        app(prog_name="tidemill")
    except TidemillError as error:
        from tidemill.run.monitor.terminal import new_console, printable

        console = new_console(stderr=True)
        console.print(f"Error: {printable(str(error), console)}", style="red")
        sys.exit(2 if isinstance(error, InputError) else 1)
