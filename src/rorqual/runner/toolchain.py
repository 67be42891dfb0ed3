"""Checks that Triton can build its launcher, a C extension that it compiles at the first kernel launch."""

import os
import subprocess
import sys
import sysconfig
from importlib.util import find_spec
from pathlib import Path
from shutil import which

from rorqual.errors import ConfigError


def check_toolchain() -> None:
    """Raises ConfigError, with the package to install, if the launcher would not compile."""
    if find_spec("triton") is None:
        raise ConfigError("the GPU path needs the triton package; device='cpu' works without it")
    compiler = _find_compiler()
    include = _python_include_folder()
    # The compiler has the last word, because it also searches CPATH and its own folders. -M lists the headers it finds.
    command = [compiler, "-M", f"-I{include}", "-x", "c", "-"]
    try:
        result = subprocess.run(command, input=b"#include <Python.h>\n", capture_output=True, check=False)
    except OSError as error:
        raise ConfigError(f"Triton's C compiler, {compiler}, cannot run ({error}): install gcc, or set CC") from None

    if not (include / "Python.h").is_file() and b"Python.h" not in result.stdout:
        python = f"python{sys.version_info.major}.{sys.version_info.minor}"
        raise ConfigError(
            f"Triton needs Python's headers to launch kernels, and {include} has no Python.h: install {python}-dev or "
            f"python3-dev on Debian and Ubuntu, and {python}-devel or python3-devel on Fedora and RHEL"
        )
    if result.returncode:
        lines = result.stderr.decode(errors="replace").splitlines()
        reason = next((line for line in lines if "error" in line), f"exit status {result.returncode}")
        raise ConfigError(
            f"Triton's C compiler, {compiler}, cannot include Python.h ({reason}): install build-essential on Debian "
            "and Ubuntu, and gcc and glibc-devel on Fedora and RHEL"
        )


def _find_compiler() -> str:
    """Triton runs CC as one program whenever it is set, even to nothing. Otherwise it takes gcc, and then clang."""
    chosen = os.environ.get("CC")
    compiler = (which("gcc") or which("clang")) if chosen is None else which(chosen)
    if compiler:
        return compiler
    if chosen is None:
        raise ConfigError("Triton needs a C compiler to launch kernels: install gcc, or set CC")
    raise ConfigError(f"Triton needs a C compiler to launch kernels, and CC={chosen!r} is no program: mend or unset it")


def _python_include_folder() -> Path:
    """Debian's default scheme points into /usr/local, which has no headers, so Triton replaces it."""
    scheme = sysconfig.get_default_scheme()
    return Path(sysconfig.get_paths(scheme="posix_prefix" if scheme == "posix_local" else scheme)["include"])
