"""Metadata is in pyproject.toml. This file puts pipelines/ and launch/ inside the installed package."""

from setuptools import find_packages, setup

SHIPPED = {"hvdtrain.pipelines": "pipelines", "hvdtrain.launch_files": "launch"}

setup(
    packages=[*find_packages(include=["hvdtrain", "hvdtrain.*"]), *SHIPPED],
    package_dir={"hvdtrain": "hvdtrain", **SHIPPED},
    package_data={"": ["*.txt", "*.html", "py.typed"], **{package: ["*"] for package in SHIPPED}},
)
