"""Installs the folders at the top of the repository inside one package, `longdraft`.

The links in `longdraft/` give editors and mypy the same view. The build does not use them, since a zip has no links.
"""

from setuptools import find_packages, setup

FOLDERS = "cli", "server", "runtime", "gguf_loader"

setup(
    packages=["longdraft", *(f"longdraft.{name}" for name in find_packages(include=[f"{x}*" for x in FOLDERS]))],
    package_dir={"longdraft": "longdraft"} | {f"longdraft.{folder}": folder for folder in FOLDERS},
)
