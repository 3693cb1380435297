"""Run the `framerepeat` command in this process."""

from contextlib import redirect_stderr, redirect_stdout
from io import StringIO

from framerepeat_hf.cli import main


def run_command(*arguments, status=0):
    """Assert that the exit code equals `status`. Return stdout, or stderr if `status` is nonzero."""
    with redirect_stdout(StringIO()) as stdout, redirect_stderr(StringIO()) as stderr:
        exit_code = main(list(map(str, arguments)))
    assert exit_code == status, stderr.getvalue()
    return (stderr if status else stdout).getvalue()
