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
    include_dir = _find_python_include_dir()

    # Only the compiler can tell, because it also searches CPATH and its own folders. -M lists the headers it finds.
    command = [compiler, "-M", f"-I{include_dir}", "-x", "c", "-"]
    try:
        result = subprocess.run(command, input=b"#include <Python.h>\n", capture_output=True, check=False)
    except OSError as error:
        raise ConfigError(f"Triton's C compiler, {compiler}, cannot run ({error}): install gcc, or set CC") from None

    if not (include_dir / "Python.h").is_file() and b"Python.h" not in result.stdout:
        python = f"python{sys.version_info.major}.{sys.version_info.minor}"
        raise ConfigError(
            f"Triton needs Python's headers to launch kernels, and {include_dir} has no Python.h: "
            f"install {python}-dev or python3-dev on Debian and Ubuntu, "
            f"and {python}-devel or python3-devel on Fedora and RHEL"
        )
    if result.returncode:
        lines = result.stderr.decode(errors="replace").splitlines()
        reason = next((line for line in lines if "error" in line), f"exit status {result.returncode}")
        raise ConfigError(
            f"Triton's C compiler, {compiler}, cannot include Python.h ({reason}): install build-essential on Debian "
            "and Ubuntu, and gcc and glibc-devel on Fedora and RHEL"
        )


def _find_compiler() -> str:
    """Finds the C compiler that Triton would use.

    Triton runs CC as one program whenever it is set, even to an empty string. Otherwise it tries gcc, and then clang.
    """
    cc_variable = os.environ.get("CC")
    if cc_variable is None:
        compiler = which("gcc") or which("clang")
        advice = ": install gcc, or set CC"
    else:
        compiler = which(cc_variable)
        advice = f", and CC={cc_variable!r} is not a program: correct or unset it"
    if not compiler:
        raise ConfigError(f"Triton needs a C compiler to launch kernels{advice}")
    return compiler


def _find_python_include_dir() -> Path:
    """Finds the folder in which Triton looks for Python.h."""
    scheme = sysconfig.get_default_scheme()
    # Debian's default scheme points into /usr/local, which has no headers, so Triton replaces it.
    if scheme == "posix_local":
        scheme = "posix_prefix"
    return Path(sysconfig.get_paths(scheme=scheme)["include"])
