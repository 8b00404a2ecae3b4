"""packages/queue, which installs the queue where the trainer's requirements cannot be met."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

import grimp
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]
PACKAGE = ROOT / "packages/queue"
OWN, WHOLE = (tomllib.loads((folder / "pyproject.toml").read_text())["project"] for folder in (PACKAGE, ROOT))


def modules(project):
    return {Requirement(line).name.replace("-", "_") for line in project["dependencies"]}


def test_it_requires_what_the_queue_imports_at_the_same_versions_as_tailrace():
    graph = grimp.build_graph(
        "tailrace", include_external_packages=True, exclude_type_checking_imports=True, cache_dir=None
    )
    imported = {name.partition(".")[0] for name in graph.find_upstream_modules("tailrace.queue", as_package=True)}
    assert imported - {*sys.stdlib_module_names, "tailrace", "ray", "mooncake", "nixl"} == modules(OWN)
    assert set(OWN["dependencies"]) <= set(WHOLE["dependencies"])
    assert (OWN["version"], OWN["requires-python"]) == (WHOLE["version"], WHOLE["requires-python"])


def test_it_works_as_transfer_queue_without_the_trainers_requirements(tmp_path):
    brought_by_torch_or_tensordict = {"cloudpickle", "jinja2", "packaging", "sympy"}
    absent = modules(WHOLE) - modules(OWN) - brought_by_torch_or_tensordict
    assert "transformers" in absent
    script = f"""
import sys
sys.modules.update(dict.fromkeys({sorted(absent)}))
import transfer_queue as tq
from transfer_queue import KVBatchMeta
from transfer_queue.metadata import BatchMeta
tq.init({{"metrics": {{"enabled": True}}}})
assert isinstance(tq.kv_put("a", "p", {{"x": "text"}}), KVBatchMeta)
tq.save_checkpoint("saved")
tq.load_checkpoint("saved")
print(list(tq.kv_batch_get("a", "p")["x"]))
"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(PACKAGE), str(ROOT / "src")])}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, cwd=tmp_path) == b"['text']\n"
