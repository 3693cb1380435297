"""The example notebook has saved outputs that are fit to publish."""

import json
import re
from pathlib import Path

NOTEBOOK_PATH = Path(__file__).parents[2] / "examples/tour.ipynb"


def test_notebook_has_outputs_without_errors_or_local_paths():
    cells = [cell for cell in json.loads(NOTEBOOK_PATH.read_bytes())["cells"] if cell["cell_type"] == "code"]
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1))
    outputs = [output for cell in cells for output in cell["outputs"]]
    assert {output.get("name", output["output_type"]) for output in outputs} == {"stdout", "execute_result"}
    assert any("image/png" in output.get("data", ()) for output in outputs)
    text = "".join(line for output in outputs for line in output.get("text") or output["data"]["text/plain"])
    assert not re.search(r"/\w+/|it/s", text)
    assert NOTEBOOK_PATH.stat().st_size < 150_000
