"""Does a coding agent's whole job on a small repository, which it makes in a new folder of your choice.

    [NETWORK=RULE,...] python3 examples/fix-a-bug/run.py FOLDER

It installs, tests, fixes one bug, takes a checkpoint, tries two fixes for another in forks, and fetches the better one.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from sandpool import Client, Sandbox

FIXES = {"Allow a fraction": r"\\d+(?:\\.\\d+)?", "Allow any decimal number": r"\\d*\\.?\\d+"}


def make_repository(folder: Path) -> None:
    shutil.copytree(Path(__file__).with_name("project"), folder)
    script = "git init -q && git add . && git -c user.name=example -c user.email=example@localhost commit -qm Start"
    subprocess.run(script, shell=True, cwd=folder, check=True)


def failures(box: Sandbox, title: str) -> int:
    count = box.run("python -m pytest -q").stdout.count("\nFAILED ")
    print(f"{title}: {count} failed")
    return count


def main(folder: Path) -> None:
    make_repository(folder)
    network = os.environ.get("NETWORK", "public:443").split(",")
    with Client() as client, Sandbox(client=client, workspace=folder, network=network) as box:
        shell = box.session()
        shell.run("pip install -r requirements.txt").check()
        failures(box, "At first")
        shell.run("sed -i s/360/3600/ durations.py && git commit -am 'Give an hour all its seconds'").check()
        failures(box, "After one fix")

        saved = box.checkpoint()
        tries = []
        for copy, (title, pattern) in zip(box.fork(len(FIXES)), FIXES.items(), strict=True):
            copy.run(["sed", "-i", rf"s/int(/float(/; s/\\d+/{pattern}/", "durations.py"]).check()
            copy.run(["git", "commit", "-am", title]).check()
            tries.append((failures(copy, title), copy))

        fetched = min(tries, key=lambda one: one[0])[1].fetch(folder, "fixed")
        print(f"The branch {fetched.branch} in {folder} has {fetched.commits} new commits.")
        client.delete_checkpoint(saved)


main(Path(sys.argv[1]))
