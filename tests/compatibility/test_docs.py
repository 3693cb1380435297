"""The code in the documentation runs, with tiny models substituted for the named ones."""

import ast
import json
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import framerepeat_hf
from framerepeat_hf import FrameRepeatProcessor, FrameRepeatScorer
from framerepeat_hf.cli.parser import parse_arguments
from framerepeat_hf.scoring import registry
from framerepeat_hf.scoring.registry import PRETRAINED_DIRECTORY

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def extract_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def read_notebook_code(path):
    cells = json.loads(path.read_bytes())["cells"]
    return "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")


PROGRAMS = {
    **{
        page.name: "\n".join(extract_code_blocks(page, "python"))
        for page in PAGES
        if extract_code_blocks(page, "python")
    },
    **{path.name: read_notebook_code(path) for path in ROOT.glob("examples/*.ipynb")},
    # The Python in the manual of an earlier release must keep running.
    **{f"{path.parent.name}/{path.stem}": path.read_text() for path in ROOT.glob("tests/fixtures/programs-*/*.txt")},
}


@pytest.fixture
def write_script(model_directory, scorer, tmp_path, monkeypatch):
    """Return a function that writes a program to a file in a new working directory."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    scorer.save_pretrained(tmp_path / "tiny-scorer")

    def write_script(code):
        code = re.sub(r"Qwen/Qwen2.5-VL-7B-Instruct|HuggingFaceTB/SmolVLM2-\w+-Video-Instruct", model_directory, code)
        path = tmp_path / "script.py"
        path.write_text(code.replace("FrameRepeatTrainer(\n", "FrameRepeatTrainer('tiny-scorer',\n"), encoding="utf-8")
        return str(path)

    return write_script


def get_program_marks(code):
    uses_cached_model = re.search(
        r"\b(VideoSession|evaluate|FrameRepeatTrainer|repeat_gains|answer_questions)\(", code
    )
    return [pytest.mark.requires_transformers_5_27] if uses_cached_model else []


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=get_program_marks(PROGRAMS[name])) for name in sorted(PROGRAMS)]
)
def test_documented_program_runs(name, write_script, monkeypatch):
    """Run the program from a file as `__main__`, which a spawned worker would re-import."""
    if "revisor" in name:
        pytest.importorskip("trl")
    path = write_script(PROGRAMS[name])
    if name.endswith(".ipynb"):
        monkeypatch.chdir(ROOT / "examples")
    runpy.run_path(path, run_name="__main__")


@pytest.mark.requires_transformers_5_27
def test_training_example_runs_once_in_subprocess(write_script):
    path = write_script(f"print('script started', flush=True)\n{PROGRAMS['training.md']}")
    result = subprocess.run([sys.executable, path], capture_output=True, text=True, timeout=400)
    assert result.returncode == 0, result.stderr[-3000:]
    assert result.stdout.count("script started") == 1 and Path("runs/scorer/model.safetensors").exists()


def test_documented_commands_parse(monkeypatch):
    monkeypatch.chdir(ROOT)
    text = "\n".join(block for page in PAGES for block in extract_code_blocks(page, "bash")).replace("\\\n", "")
    commands = re.findall(r"(?:^|&& |-m )framerepeat(?:_hf)? (.*)", text, re.MULTILINE)
    assert len(commands) > 15
    for command in commands:
        args = parse_arguments(shlex.split(command))
        if args.trainer_flags:
            if args.command == "train-revisor":
                pytest.importorskip("trl")
            arguments_class = getattr(
                framerepeat_hf, "FrameRepeatTrainingArguments" if args.command == "train" else "RevisorConfig"
            )
            names = {
                flag[2:].partition("=")[0].replace("-", "_") for flag in args.trainer_flags if flag.startswith("--")
            }
            assert names <= set(arguments_class.__dataclass_fields__), command


def test_relative_links_and_anchors_resolve():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w-]", "", title.lower().replace(" ", "-")) for title in titles], (
                    page.name,
                    anchor,
                )


def test_api_page_lists_all_exports():
    page = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    assert [name for name in framerepeat_hf._EXPORTS if f"`{name}" not in page] == []


def test_type_checking_imports_match_lazy_exports():
    tree = ast.parse(Path(framerepeat_hf.__file__).read_text())
    type_checking_block = next(node for node in tree.body if isinstance(node, ast.If))
    # Type checkers treat only `import name as name` as an export.
    modules = {alias.asname: node.module for node in type_checking_block.body for alias in node.names}
    assert modules == framerepeat_hf._EXPORTS
    assert set(framerepeat_hf._EXPORTS) - set(framerepeat_hf.__all__) == {"RevisorConfig", "RevisorTrainer"}


def test_quickstart_example_adds_frames(model_directory, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["quickstart.py", model_directory, "random"])
    assert runpy.run_path(str(ROOT / "examples/quickstart.py"))["inputs"].plans[0].added


SCORER_CARDS = sorted(path.with_name("README.md") for path in ROOT.glob("model_cards/*/config.json"))


@pytest.mark.parametrize("card", SCORER_CARDS, ids=lambda card: card.parent.name)
def test_model_card_code_runs_in_card_directory(card, model_directory, monkeypatch):
    monkeypatch.chdir(card.parent)
    namespace = {}
    exec(re.sub(r"HuggingFaceTB/[\w-]+", model_directory, *extract_code_blocks(card, "python")), namespace)
    assert isinstance(namespace["processor"].scorer, FrameRepeatScorer)


def test_default_scorer_matches_model_card_and_differs_from_prior(qwen, monkeypatch):
    monkeypatch.setattr(registry, "PRETRAINED_DIRECTORY", PRETRAINED_DIRECTORY)
    scorer = FrameRepeatProcessor.wrap(qwen[1]).scorer
    published = FrameRepeatScorer.from_pretrained(ROOT / "model_cards/pretrained")
    frames, texts = torch.randn(32, 768), torch.randn(4, 768)
    assert torch.equal(scorer(frames, texts, texts), published(frames, texts, texts))
    assert not torch.allclose(scorer(frames, texts, texts), scorer.compute_prior(frames, texts), atol=1e-3)
