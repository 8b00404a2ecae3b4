"""The `tailrace` command."""

import json
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

import tailrace
from tailrace.errors import printable
from tailrace.run.stopping import stop_signals
from tailrace.system.extras import require
from tailrace.system.startup import restart_as_worker

app = typer.Typer(
    help="Fully asynchronous reinforcement learning for language models.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


class WithSettings(TyperCommand):
    """Its help ends with every setting. They are imported only then, so that the other commands start at once."""

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        from tailrace.config import describe, help_text

        if ctx.parent.command.name == "queue":
            from tailrace.queue.settings import Settings as QueueSettings

            fields = describe(QueueSettings)
        else:
            fields = describe()
        with formatter.section("Settings, with their defaults"):
            formatter.write_dl([(f"{key}={json.dumps(f.default)}", help_text(f)) for key, f in fields], col_max=34)


Words = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[FILE.yaml] [KEY=VALUE]...",
        help="Settings, such as data.train=prompts.jsonl or train.lr=1e-6. Later ones win.",
        show_default=False,
    ),
]


@app.command(cls=WithSettings)
def train(words: Words = None) -> None:
    """Train a model. Resumes when run_dir holds a checkpoint."""
    with _exit_status():
        tailrace.train(*words or [])


@app.command("eval", cls=WithSettings)
def evaluate(
    words: Words = None,
    output: Annotated[Path | None, typer.Option(help="Also write the responses, a line for each prompt.")] = None,
) -> None:
    """Score a model on data.val, and print its name and the metrics as JSON."""
    from tailrace.config import load_settings

    with _exit_status():
        settings = load_settings(*words or [])
        trained = Path(settings.run_dir).expanduser() / "model"
        is_base = not Path(settings.model.path).expanduser().resolve().is_relative_to(trained.parent.resolve())
        if is_base and "run_dir" in settings.model_fields_set and trained.is_dir():
            hint = f"scoring {settings.model.path}. For what that run has trained, add model.path={trained}"
            print(f"note: {printable(hint)}", file=sys.stderr)
        print(json.dumps({"model": settings.model.path, **tailrace.evaluate(*words or [], output=output)}))


@app.command(cls=WithSettings)
def plan(
    words: Words = None,
    device_memory: Annotated[
        str | None, typer.Option(help="Of each device, such as 80GB or 24GiB; by default this machine's.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print it as JSON.")] = False,
) -> None:
    """Show the memory that each worker will need. It reads no data and no weights, and needs no such device."""
    from tailrace.config import load_settings

    with _exit_status():
        settings, size = load_settings(*words or []), None if device_memory is None else _device_bytes(device_memory)
        from tailrace.memory import showing
        from tailrace.run import planning

        found = planning.plan(settings, size)
        print(json.dumps(showing.as_json(*found)) if as_json else showing.as_table(*found))


def _device_bytes(text: str) -> int:
    from pydantic import ByteSize, TypeAdapter

    with suppress(ValueError):
        if 10**6 <= (size := TypeAdapter(ByteSize).validate_python(text)) <= 2**50:
            return int(size)
    raise tailrace.InputError(f"--device-memory cannot be {text!r}: give a size with its unit, such as 80GB or 24GiB")


@app.command("serve", cls=WithSettings)
def serve_model(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="Whatever model.path takes.")],
    words: Words = None,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    api_key: Annotated[
        str | None, typer.Option(envvar="TAILRACE_API_KEY", help="What clients must send; by default a new secret.")
    ] = None,
) -> None:
    """Answer OpenAI's and Anthropic's APIs with a model, until Ctrl-C."""
    from tailrace.config import load_settings

    def announce(url: str, key: str) -> None:
        shown = "$TAILRACE_API_KEY" if api_key else key
        print(f"export OPENAI_BASE_URL={url}/v1 OPENAI_API_KEY={shown}")
        print(f"export ANTHROPIC_BASE_URL={url} ANTHROPIC_API_KEY={shown}", flush=True)

    with _exit_status():
        require("agents", "uvicorn", "tailrace serve")
        from tailrace.run import serving

        longer = {"rollout": {"max_response_tokens": 4096}}
        serving.serve(load_settings(longer, *words or [], {"model": {"path": model}}), port, api_key or None, announce)


@app.command()
def compare(
    first: Annotated[Path, typer.Argument(metavar="FIRST", help="From eval --output, or a samples/val-N.jsonl.")],
    second: Annotated[Path, typer.Argument(metavar="SECOND", help="Another, of the same prompts.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print it all as JSON, with every prompt.")] = False,
) -> None:
    """Compare two evaluations prompt by prompt: the difference, its standard error, and what only one solves."""
    from tailrace.rundir.comparison import describe

    with _exit_status():
        found = tailrace.compare(first, second)
        print(json.dumps(found) if as_json else printable(describe(found)))


@app.command()
def export(
    run_dir: Annotated[Path, typer.Argument(metavar="RUN_DIR", help="A run, which may still be going.")],
    out: Annotated[Path, typer.Argument(metavar="OUT", help="A new folder, or an empty one.")],
    step: Annotated[int | None, typer.Option(min=0, help="A step that is kept; by default the latest.")] = None,
    best: Annotated[bool, typer.Option("--best", help="The step with the best validation.")] = False,
    dtype: Annotated[str, typer.Option(help="float32, bfloat16 or float16.")] = "float32",
    trust_remote_code: Annotated[bool, typer.Option("--trust-remote-code", help="As the model setting.")] = False,
) -> None:
    """Write a checkpoint as a Hugging Face model."""
    with _exit_status():
        written = tailrace.export(run_dir, out, step=step, best=best, dtype=dtype, trust_remote_code=trust_remote_code)
        print(printable(f"{'The model' if written is None else f'Step {written}'} is in {out}"))


@app.command()
def report(
    run_dirs: Annotated[list[Path], typer.Argument(metavar="RUN_DIR...", help="A run, or several to compare.")],
    output: Annotated[Path | None, typer.Option(help="The file to write; by default one in the first run.")] = None,
    serve: Annotated[bool, typer.Option("--serve", help="Serve a page that follows the runs, until Ctrl-C.")] = False,
    port: Annotated[int, typer.Option(min=0, max=65535, help="For --serve, on 127.0.0.1. 0 takes a free one.")] = 0,
) -> None:
    """Show curves, a diagnosis and an explorer of responses, as one HTML page."""
    from tailrace.report.html import write_report
    from tailrace.report.server import ReportServer
    from tailrace.report.summary import open_runs

    with _exit_status():
        if output if serve else port:
            raise tailrace.InputError("--port goes with --serve, and --output without it")
        if not serve:
            print(printable(str(write_report(open_runs(run_dirs), output))))
            return
        with ReportServer(open_runs(run_dirs), port) as server:
            print(server.url, flush=True)
            server.serve_forever()


RunDir = Annotated[Path, typer.Argument(metavar="RUN_DIR", help="The directory of a run that is going.")]


@app.command()
def status(run_dir: RunDir) -> None:
    """Show a live run's workers, versions and queue, and what each is waiting for."""
    from tailrace.rundir.control import Control

    with _exit_status():
        print(printable(Control(run_dir.expanduser()).status()))


@app.command()
def scale(
    run_dir: RunDir,
    sizes: Annotated[list[str], typer.Argument(metavar="[rollout=N] [train=M]", help="How many workers to have.")],
) -> None:
    """Change the worker counts of a live run."""
    from tailrace.rundir.control import Control

    with _exit_status():
        Control(run_dir.expanduser()).scale(sizes)


@app.command()
def doctor(
    device: Annotated[str, typer.Option(help="The kind to check, as the device setting names it.")] = "auto",
    timeout_s: Annotated[float, typer.Option(min=1, max=3600, help="How long one check may take.")] = 60,
) -> None:
    """Check this machine: packages, memory, devices, the queue, collectives and a tiny model."""
    from tailrace.doctor import examine

    with _exit_status():
        well = examine(device, timeout_s, lambda line: print(printable(line), flush=True))
    sys.exit(0 if well else 1)


@app.command("from-verl", context_settings={"ignore_unknown_options": True})
def from_verl(
    words: Annotated[
        list[str],
        typer.Argument(metavar="OVERRIDE...", help="The overrides of a verl launch, or its whole command line."),
    ],
) -> None:
    """Print the YAML for a verl launch. What became of each key goes to standard error."""
    from tailrace.verl import convert

    with _exit_status():
        conversion = convert(words, check_model=True)
        for note in conversion.notes:
            print(printable(str(note)), file=sys.stderr)
        print(conversion.yaml(), end="")


queue = typer.Typer(help="Run the sample queue by itself.", no_args_is_help=True, rich_markup_mode=None)
app.add_typer(queue, name="queue")

AddressFile = Annotated[Path, typer.Option(help="The file with the queue's address, which is also its password.")]


@queue.command(cls=WithSettings)
def serve(
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[FILE.yaml] [KEY=VALUE]...",
            help="The queue's settings, such as host=0.0.0.0 or capacity_bytes=8GiB. Later ones win.",
            show_default=False,
        ),
    ] = None,
    address_file: AddressFile = Path("queue.address"),
    checkpoint: Annotated[Path | None, typer.Option(help="A folder to load at the start and save at the end.")] = None,
) -> None:
    """Serve a queue until Ctrl-C, SIGTERM or SIGHUP."""
    from tailrace.config import Reader
    from tailrace.queue import serving, settings

    with _exit_status(ValueError, ImportError):
        serving.serve_queue(Reader(settings.Settings).load(*words or []), address_file, checkpoint)


@queue.command()
def unit(
    address_file: AddressFile = Path("queue.address"),
    capacity_bytes: Annotated[str | None, typer.Option(help="Such as 8GiB; by default half the memory.")] = None,
    host: Annotated[str | None, typer.Option(help="Where to listen; by default, towards the queue.")] = None,
    port: Annotated[int, typer.Option(help="0 takes a free one.")] = 0,
) -> None:
    """Add this machine's memory to a queue's storage, until that queue ends."""
    from tailrace.config import Reader
    from tailrace.queue import serving, settings

    with _exit_status(ValueError, FileNotFoundError):
        own = Reader(settings.Settings).load({"capacity_bytes": capacity_bytes, "port": port})
        serving.serve_unit(address_file.read_text(encoding="utf-8-sig"), host, own.port, own.capacity)


@contextmanager
def _exit_status(*bad_input: type[Exception]) -> Iterator[None]:
    for number in set(stop_signals()) - {signal.SIGINT}:
        signal.signal(number, signal.default_int_handler)
    bad_input = (tailrace.InputError, *bad_input)
    explained: tuple[type[Exception], ...] = (*bad_input, tailrace.RunError, OSError, MemoryError)
    try:
        yield
    except explained as error:
        with suppress(OSError):  # the terminal may have gone
            print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, bad_input) else 1)
    except KeyboardInterrupt:
        sys.exit(130)


def main() -> None:
    if sys.argv[1:2] in (["train"], ["eval"]):
        restart_as_worker()
    app(prog_name="tailrace")
