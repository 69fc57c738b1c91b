import subprocess
import sys

import pytest
from click.testing import CliRunner

from router.cli import main
from router.cli.group import COMMAND_SUMMARIES
from testkit.router import ROOT

PRINT_IMPORTED_MODULES = """
import sys
preloaded = set(sys.modules)
from router.cli import main
main(["--help"], standalone_mode=False)
print(*sys.modules.keys() - preloaded, file=sys.stderr)
"""


def test_help_imports_no_command_module_and_no_library_but_click():
    command = [sys.executable, "-c", PRINT_IMPORTED_MODULES]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    modules = set(result.stderr.split())

    packages = {name.partition(".")[0] for name in modules}
    assert packages - sys.stdlib_module_names == {"click", "router"}
    assert {name for name in modules if name.startswith("router.cli.")} == {"router.cli.group"}


@pytest.mark.parametrize("name", COMMAND_SUMMARIES)
def test_help_lists_command_with_first_line_of_its_own_help(name):
    summary = main.get_command(None, name).help.splitlines()[0]

    output = CliRunner().invoke(main, ["--help"], terminal_width=200).output

    assert f" {name} {summary} " in f"{' '.join(output.split())} "
