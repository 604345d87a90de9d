"""Packages csrc/ as crf_torch/csrc. Nothing is compiled here: the kernels build on first use."""

import shutil
from pathlib import Path

from setuptools import find_packages, setup
from setuptools.command.build_py import build_py


class BuildWithSources(build_py):
    def run(self):
        super().run()
        if not self.editable_mode:  # an editable install reads the checkout's csrc/
            target = Path(self.build_lib, "crf_torch", "csrc")
            shutil.rmtree(target, ignore_errors=True)
            shutil.copytree("csrc", target)


setup(
    packages=find_packages(include=["crf_torch", "crf_torch.*"]),
    cmdclass={"build_py": BuildWithSources},
)
