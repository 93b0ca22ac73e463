"""The Python page, in a real Jupyter kernel."""

import json
import os
import re

import pytest
from jupyter_client.manager import start_new_kernel

from tests import jobs

pytestmark = [pytest.mark.ranks, pytest.mark.slow]


@pytest.fixture
def kernel(tmp_path):
    environment = os.environ | {"PYTHONPATH": str(jobs.ROOT), "IPYTHONDIR": str(tmp_path / "ipython")}
    manager, client = start_new_kernel(cwd=tmp_path, env=environment)

    def run(code, interrupt_at=None):
        """What the cell printed to standard output."""
        printed = []

        def note(message):
            if message["msg_type"] == "stream" and message["content"]["name"] == "stdout":
                printed.append(message["content"]["text"])
                if interrupt_at and interrupt_at in printed[-1]:
                    manager.interrupt_kernel()

        reply = client.execute_interactive(code, output_hook=note, timeout=jobs.TIMEOUT)["content"]
        assert reply["status"] == "ok", "\n".join(reply["traceback"])
        return "".join(printed)

    yield run
    client.stop_channels()
    manager.shutdown_kernel(now=True)


def test_the_first_example_runs_and_the_kernel_outlives_an_error_and_an_interrupt(kernel, cli, tmp_path):
    jobs.write_pictures(tmp_path, {"photos": 200})
    example = re.search(r"```python\n(.*?)```", (jobs.ROOT / "docs/python.md").read_text(), re.DOTALL)[1]
    printed = kernel(example)
    assert " evaluation " in printed and "Log @" not in printed
    summary, scores, answers = json.loads(kernel("import json; print(json.dumps([summary, scores, answers]))"))
    assert scores["top1"] == summary["best"]["top1"] > 0.9
    assert len(answers) == 200 and sum(it["predictions"][0]["name"] in it["file"] for it in answers) > 180
    assert (tmp_path / "served/model.onnx").exists()
    assert "pass that function as `model`" in cli("eval", tmp_path / "run", expect=2)

    failing = "try:\n    hvdtrain.evaluate('run', prefix='x')\nexcept hvdtrain.InputError as error:\n    print(error)"
    assert "has no 'x' split" in kernel(failing)

    endless = "hvdtrain.train(table, data_dir='data', log_dir='long', num_epochs=10_000, max_steps={})"
    caught = f"try:\n    {endless.format(None)}\nexcept KeyboardInterrupt:\n    print('interrupted')"
    printed = kernel(caught, interrupt_at="img/s")
    assert "(SIGINT)" in printed and printed.endswith("interrupted\n")
    stopped_at = jobs.summary(tmp_path / "long")["step"]
    assert f"Resuming from the checkpoint of step {stopped_at}" in kernel(endless.format(stopped_at + 1))
