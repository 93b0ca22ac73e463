"""Horovod's released source, and the changes that it needs for TensorFlow 2.22 and for ranks that regroup."""

import hashlib
import tarfile
from dataclasses import dataclass
from pathlib import Path

from hvdtrain.errors import HvdtrainError

VERSION = "0.28.1"
SHA256 = "92a43f5a94c43907a56805bad15f19700c62ffc83b7ca483f9e104e229f67ef0"


@dataclass(frozen=True)
class Patch:
    file: str
    old: str
    new: str


PATCHES = [
    # xla_mpi_ops.cc is left out. It holds the opt-in allreduce inside XLA, and uses internals that TensorFlow has
    # removed.
    Patch(
        "horovod/tensorflow/CMakeLists.txt",
        'list(APPEND TF_SOURCES "${PROJECT_SOURCE_DIR}/horovod/tensorflow/xla_mpi_ops.cc")',
        # A relative path finds NCCL's wheel in whichever environment this build is installed.
        'set(CMAKE_BUILD_RPATH "$ORIGIN/../../nvidia/nccl/lib")',
    ),
    # TensorFlow no longer exports this function. The stream's public handle has the same value.
    Patch(
        "horovod/tensorflow/mpi_ops.cc",
        "namespace stream_executor {\nnamespace gpu {\nGpuStreamHandle AsGpuStreamValue(Stream* stream);\n",
        '#include "xla/stream_executor/stream.h"\n'
        "namespace stream_executor {\nnamespace gpu {\n"
        "static GpuStreamHandle AsGpuStreamValue(Stream* stream) {\n"
        "  return static_cast<GpuStreamHandle>(stream->platform_specific_handle().stream);\n"
        "}\n",
    ),
    # This includes the same header by its old name, which would now define the class twice.
    Patch("horovod/tensorflow/mpi_ops.cc", '#include "tensorflow/compiler/xla/stream_executor/stream.h"\n', ""),
    # Without this patch, nothing checks NCCL for errors when asynchronous completion is on.
    Patch(
        "horovod/common/ops/gpu_operations.cc",
        "event = gpu_context->RecordEvent(current_stream);",
        "event = gpu_context->RecordEvent(current_stream); if (error_check_callback) error_check_callback();",
    ),
    # A rank that is lost while the others connect must fail their `init`, and not end their processes.
    Patch(
        "horovod/common/operations.cc",
        "    global_gloo_context.Initialize(ParseGlooIface());\n  }\n",
        "    try {\n"
        "      global_gloo_context.Initialize(ParseGlooIface());\n"
        "      state.process_set_table.Initialize(global_gloo_context);\n"
        "    } catch (const std::exception& error) {\n"
        "      LOG(ERROR) << error.what();\n"
        "      state.process_set_table.Finalize(global_gloo_context, SHUT_DOWN_ERROR);\n"
        "      global_gloo_context.Finalize();\n"
        "      state.initialization_failed = true;\n"
        "      return;\n"
        "    }\n  }\n",
    ),
    Patch(
        "horovod/common/operations.cc",
        "    horovod_global.initialize_flag.clear();\n",
        "    horovod_global.initialize_flag.clear();\n    horovod_global.initialization_failed = false;\n",
    ),
    # A second `init` would write to a parameter that the first one has fixed and removed, and crash.
    Patch(
        "horovod/common/parameter_manager.cc",
        "  } else {\n    Eigen::VectorXd v = TunableParameter::BestValue();",
        "  } else if (!fixed_values_.count(variable)) {\n    Eigen::VectorXd v = TunableParameter::BestValue();",
    ),
    # This loop uses the previous group's number of hosts, and would read past the end for a smaller group.
    Patch(
        "horovod/common/gloo/gloo_controller.cc",
        "cross_rank < cross_size_; ++cross_rank",
        "cross_rank < cross_size_ && displacement < size_; ++cross_rank",
    ),
    # GCC 14 refuses an assignment to this member, even in code that is never used.
    Patch(
        "third_party/flatbuffers/include/flatbuffers/stl_emulation.h", "const size_type count_;", "size_type count_;"
    ),
    # Python 3.12 removed distutils, and horovodrun imports this file.
    Patch(
        "horovod/runner/js_run.py",
        "from distutils.spawn import find_executable",
        "from shutil import which as find_executable",
    ),
    # Debug information and the targets for other frameworks would take more than half of the build time.
    Patch("setup.py", "else 'RelWithDebInfo'", "else 'Release'"),
    Patch("setup.py", "['--config', config]", "['--config', config, '--target', 'tensorflow']"),
    # The build uses none of these requirements, and setuptools would download them by itself.
    Patch("setup.py", "setup_requires=require_list if is_build_action() else [],", ""),
]


def unpack(archive: Path, folder: Path) -> Path:
    """Verifies the archive, unpacks it into `folder`, applies the patches, and returns the source tree."""
    found = hashlib.sha256(archive.read_bytes()).hexdigest()
    if found != SHA256:
        raise HvdtrainError(f"{archive}: is not Horovod {VERSION} as released: its SHA-256 is {found}, not {SHA256}.")
    with tarfile.open(archive) as tar:
        # Early patch releases of Python 3.10 and 3.11 lack this filter.
        tar.extraction_filter = getattr(tarfile, "data_filter", None)
        tar.extractall(folder)
    tree = folder / f"horovod-{VERSION}"
    for patch in PATCHES:
        apply_patch(patch, tree)
    return tree


def apply_patch(patch: Patch, tree: Path) -> None:
    path = tree / patch.file
    text = path.read_text(encoding="utf-8")
    if text.count(patch.old) != 1:
        raise HvdtrainError(f"{path}: cannot be patched: expected {patch.old!r} exactly once.")
    path.write_text(text.replace(patch.old, patch.new), encoding="utf-8")
