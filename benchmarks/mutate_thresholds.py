"""Mutation test of the default strategy and scorer: changing any threshold must fail a test.

python benchmarks/mutate_thresholds.py

Each numeric constant of `MODULES` is doubled and halved, and the selection of added frames is disabled. All mutants
run in one pytest session, so the imports and session fixtures are shared. The exit status is 1 if a mutant survives.
"""

import ast
import inspect
import sys
from collections import deque
from contextlib import ExitStack
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

import pytest
from _pytest.runner import runtestprotocol

TESTS_DIRECTORY = Path(__file__).parents[1] / "tests"
TEST_FILES = ["strategies/test_thresholds.py", "scoring/test_scorer_thresholds.py"]
MODULES = {
    "strategies": "auto ranking selection logits search focus token_budget config context placement conversation "
    "text_tokens",
    "scoring": "priors similarity encoders encoder_backends query_classifier",
}
EXCLUDED_CONSTANTS = {
    "CACHE_BYTES",  # bounds memory and does not affect results
    "SOFT_EMPHASIS_SCALE",  # used by `soft-emphasis` only
}


def list_constants(module):
    """Return the names of the numbers and tuples of integers that `module` defines."""
    assignments = [node for node in ast.parse(inspect.getsource(module)).body if isinstance(node, ast.Assign)]
    targets = [node for assignment in assignments for target in assignment.targets for node in ast.walk(target)]
    names = [target.id for target in targets if isinstance(target, ast.Name) and target.id not in EXCLUDED_CONSTANTS]
    return [name for name in names if is_numeric(getattr(module, name))]


def is_numeric(value):
    return isinstance(value, int | float) or (isinstance(value, tuple) and isinstance(value[0], int))


def mutate_value(name, value):
    """Return a higher and a lower value. For a cosine, the distance to 1 is scaled, and for a tuple, the length."""
    if name.endswith("_COSINE"):
        return [1 - (1 - value) / 2, 1 - (1 - value) * 2]
    if isinstance(value, tuple):
        return [tuple(range(1, length + 1)) for length in (2 * len(value), len(value) // 2)]
    return [2 * value, value // 2 if isinstance(value, int) else value / 2]


def iterate_mutants():
    """Yield the name, the original value and the mutated value of each mutant."""
    for package, module_names in MODULES.items():
        for module_name in module_names.split():
            module = import_module(f"framerepeat_hf.{package}.{module_name}")
            for name in list_constants(module):
                for value in mutate_value(name, getattr(module, name)):
                    yield name, getattr(module, name), value
    selection = import_module("framerepeat_hf.strategies.selection")
    yield "select_added_frames", selection.select_added_frames, lambda *_: []


def patch_package(name, original, value):
    """Replace `name` in the module that defines it and in every module that imports it."""
    stack = ExitStack()
    for module_name, module in list(sys.modules.items()):
        if module_name.startswith("framerepeat_hf.") and vars(module).get(name) is original:
            stack.enter_context(patch.object(module, name, value))
    return stack


def find_failing_test(items):
    """Return the first failing test. It stays at the front of `items`, since it often kills the next mutant too."""
    for _ in range(len(items)):
        # With the session as `nextitem`, pytest tears down every fixture except the session-scoped ones.
        reports = runtestprotocol(items[0], log=False, nextitem=items[0].session)
        if any(report.failed for report in reports):
            return items[0]
        items.rotate(-1)
    return None


class MutationPlugin:
    def pytest_runtestloop(self, session):
        items = deque(session.items)
        if session.testsfailed or not items:
            pytest.exit("Test collection failed.", returncode=2)
        if item := find_failing_test(items):
            pytest.exit(f"{item.nodeid} fails without a mutation.", returncode=2)
        mutants = list(iterate_mutants())
        survivor_count = 0
        for name, original, value in mutants:
            with patch_package(name, original, value):
                item = find_failing_test(items)
            survivor_count += item is None
            change = "disabled" if callable(value) else f"{original} -> {value}"
            print(f"{name} {change}: {f'killed by {item.originalname}' if item else 'SURVIVED'}", flush=True)
        pytest.exit(f"{survivor_count} of {len(mutants)} mutants survived.", returncode=min(survivor_count, 1))


if __name__ == "__main__":
    test_paths = [str(TESTS_DIRECTORY / name) for name in TEST_FILES]
    sys.exit(pytest.main([*test_paths, "-q", "--tb=no", "-p", "no:cacheprovider"], plugins=[MutationPlugin()]))
