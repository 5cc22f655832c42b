"""A project outside the checkout, with the TypeScript SDK installed from its packed file."""

import os
import shutil
import subprocess

import pytest

from harness import BUILD, SOURCE

PACKAGE = SOURCE / "client/typescript"


class Project:
    def __init__(self, folder):
        if not (packed := sorted((BUILD / "typescript").glob("sandpool-*.tgz"))) or not shutil.which("npm"):
            pytest.skip("it needs Node.js 22 or later, and then scripts/pack-typescript")
        self.folder = folder
        (folder / "package.json").write_text('{"type": "module"}')
        self.check_output("npm", "install", "--silent", "--prefer-offline", "--ignore-scripts", packed[-1])

    def check_output(self, *command, **env):
        ran = subprocess.run(command, cwd=self.folder, env=os.environ | env, capture_output=True, text=True)
        assert ran.returncode == 0, ran.stdout + ran.stderr
        return ran.stdout

    def compile(self, name, code, *options):
        """For the oldest Node, which lacks `await using`. Gives the file to run."""
        (self.folder / f"{name}.ts").write_text(code)
        usual = ["--target", "es2023", "--module", "nodenext", "--typeRoots", PACKAGE / "node_modules/@types"]
        self.check_output(PACKAGE / "node_modules/.bin/tsc", f"{name}.ts", *usual, *(options or ["--noCheck"]))
        return f"{name}.js"

    def run_tests(self, name, **env):
        file = self.compile(name, (PACKAGE / f"test/{name}.test.ts").read_text())
        report = self.check_output("node", "--test", "--test-reporter=tap", file, **env)
        if "# SKIP" in report:
            pytest.skip(report)

    def command(self, code):
        return ["node", "--input-type=module", "-e", f"import {{ Client, Sandbox }} from 'sandpool'; {code}"]

    def evaluate(self, code, **env):
        return self.check_output(*self.command(code), **env)
