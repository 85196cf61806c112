"""Configuration for `lit test`. lit defines `config`."""
# ruff: noqa: F821

import os
import shutil
import sys
import sysconfig

import lit.formats

project_directory = os.path.dirname(__file__)
config.name = "opt-tool"
config.test_format = lit.formats.ShTest()
config.suffixes = [".mlir", ".onnxtxt"]
config.excludes = ["Inputs", "Output"]
config.test_source_root = project_directory
config.test_exec_root = os.path.join(project_directory, "build", "lit")

# Use the tools of lit's virtual environment, whether or not it is activated.
config.environment["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
config.environment["PYTHONUTF8"] = "1"
config.substitutions.append(("%python", sys.executable))

if mlir_opt_path := shutil.which("mlir-opt-19") or shutil.which("mlir-opt"):
    config.available_features.add("mlir-opt")
    config.substitutions.append(("%mlir-opt", mlir_opt_path))
