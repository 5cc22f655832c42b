"""The code in the manual's page on frameworks."""

import re

from harness import SOURCE


def example(heading, language="python", index=0):
    section = (SOURCE / "docs/frameworks.md").read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return re.findall(rf"^```{language}\n(.*?)^```", section, re.DOTALL | re.MULTILINE)[index]


def run_example(heading, index=0, **names):
    """Gives the variables that it ends with."""
    exec(compile(example(heading, index=index), heading, "exec"), names)
    return names
