"""The examples in the docs, for the tests that run them."""

import contextlib
import re
import shlex
import subprocess
from pathlib import Path
from string import Template

from click.testing import CliRunner

from cli import main

REPOSITORY = Path(__file__).parent.parent
HUB_MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "Qwen/Qwen3-8B")
SHIPPED_DATA = ("examples", "pipeline/demo_data")


def snippets(page):
    return re.findall(r"```python\n(.*?)```", (REPOSITORY / page).read_text(), re.DOTALL)


class Reader:
    """Types a page's `sh` and `python` blocks in `folder`, as they stand. A `console` block is only shown.

    The folder has the data that a checkout has, and `model` under the names of the hub's models.
    """

    def __init__(self, folder, model):
        self.folder = folder
        self.outputs = []  # of each command
        self.names = {}  # that the Python blocks defined
        self._variables = {}
        links = dict.fromkeys(HUB_MODELS, model) | {name: REPOSITORY / name for name in SHIPPED_DATA}
        for name, target in links.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).symlink_to(target)

    def follow(self, text):
        with contextlib.chdir(self.folder):
            for language, code in re.findall(r"```(python|sh)\n(.*?)```", text, re.DOTALL):
                if language == "python":
                    exec(code, self.names)
                else:
                    for line in code.replace("\\\n", " ").splitlines():
                        self._type(Template(line).safe_substitute(self._variables))

    def _type(self, line):
        words = shlex.split(line, comments=True)
        if not words:
            return
        if "=" in words[0]:
            name, value = words[0].split("=", 1)
            self._variables[name] = value
        elif words[0] in main.commands:  # in this process, which has torch loaded already
            outcome = CliRunner().invoke(main, words, catch_exceptions=False)
            assert outcome.exit_code == 0, f"{line}\n{outcome.output}"
            self.outputs.append(outcome.output)
        else:
            self.outputs.append(subprocess.check_output(line, shell=True, text=True))
