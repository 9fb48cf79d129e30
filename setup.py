"""Installs `csrc/` as data inside the package. The kernels are compiled on first use, not here."""

from setuptools import find_packages, setup

SOURCE_FOLDERS = [f"torch_ops.csrc.{name}" for name in ("common", "ops", "vectors", "cpu", "cuda", "probe")]

setup(
    packages=find_packages(include=["torch_ops*"]) + SOURCE_FOLDERS,
    package_dir={"torch_ops": "torch_ops", "torch_ops.csrc": "csrc"},
    package_data={"torch_ops": ["py.typed"]}
    | {folder: ["*.h", "*.cpp", "*.cu", "*.cuh"] for folder in SOURCE_FOLDERS},
)
