import contextlib
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.guides.guide import Guide
from tests.sealed import MARK

ROOT = Path(__file__).parents[2]
OWN_PROGRAMS = Path(sys.executable).parent
BRIEF = "train.steps=1 train.groups_per_step=4 rollout.max_response_tokens=16 data.max_val_prompts=4"


def uv(*words):
    subprocess.run([sys.executable, "-m", "uv", "--quiet", *words], check=True)


@pytest.fixture(scope="session")
def distribution(request, tmp_path_factory):
    """The wheel or the git URL that `--installed-from` asks for. Without that, the tests' own environment serves."""
    match request.config.getoption("--installed-from"):
        case "wheel":
            uv("build", "--wheel", "--out-dir", folder := tmp_path_factory.mktemp("wheel"), ROOT)
            return next(folder.glob("*.whl")).as_uri()
        case "git":
            return f"git+{ROOT.as_uri()}"


def install(distribution, commands, folder):
    """Return the variables of a new environment, which has Tailrace and what the guide's own commands add."""
    uv("venv", "--clear", "--seed", "--python", sys.executable, venv := folder / "venv")
    uv("pip", "install", "--python", venv, "--constraint", ROOT / "constraints.txt", f"tailrace @ {distribution}")
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    others = [each for each in os.environ["PATH"].split(os.pathsep) if Path(each) != OWN_PROGRAMS]
    variables["PATH"] = os.pathsep.join([str(venv / "bin"), *others])
    # Every guide's environment has the same path, so a module is compiled once for all of them.
    variables |= {"PIP_COMPILE": "false", "PYTHONPYCACHEPREFIX": str(folder / "compiled")}
    variables.pop("PYTHONDONTWRITEBYTECODE", None)
    for command in commands:
        subprocess.run(command, shell=True, cwd=folder, env=variables, check=True)
    return variables


def end_session(leader):
    """Ray's daemons outlive the shell that started them, and `ray stop` would end those of other tests too."""
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if os.getsid(process.pid) == leader.pid:
                process.kill()
    leader.wait()


@pytest.fixture
def follow(distribution, need, tmp_path, tmp_path_factory):
    """follow(guide, models) -> what its commands print, when bash runs them in `tmp_path`.

    `models` has the folder that stands in for each name on the hub. `replacing` changes the page's text, and `adding`
    lengthens commands. A guide that starts a server names its module in `serving`, and runs only in a sealed network.
    """

    def follow(name, models, *, replacing=None, adding=None, serving=None):
        guide = Guide(name, replacing or {})
        if distribution:
            variables = install(distribution, guide.installs, tmp_path_factory.getbasetemp())
        else:
            variables = os.environ | {"PATH": f"{OWN_PROGRAMS}{os.pathsep}{os.environ['PATH']}"}
            if serving:
                need(serving)
        for hub_name, folder in models.items():
            (tmp_path / hub_name).parent.mkdir(exist_ok=True)
            (tmp_path / hub_name).symlink_to(folder)
        for file, text in guide.files.items():
            (tmp_path / file).write_text(text)

        # In a network of its own, the ports that the guide names are free, and are nobody else's.
        sealing = [sys.executable, ROOT / "tests/sealed.py"] if distribution or os.environ.get(MARK) else []
        script = guide.script([("tailrace train", BRIEF), *(adding or {}).items()])
        with (log := tmp_path / "output.txt").open("w") as output:
            shell = subprocess.Popen(
                [*sealing, "bash", "-exc", script],
                cwd=tmp_path,
                env=variables | {"HF_HUB_OFFLINE": "1"},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        try:
            assert shell.wait() == 0, log.read_text()
        finally:
            end_session(shell)
        return log.read_text()

    return follow
