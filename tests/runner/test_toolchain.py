"""Checks the errors for a machine on which Triton could not compile its launcher."""

import shutil
import sysconfig

import pytest

from rorqual.errors import ConfigError
from rorqual.runner.toolchain import check_toolchain

pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(not (shutil.which("gcc") or shutil.which("clang")), reason="needs a C compiler")


@pytest.fixture
def include_dir(tmp_path, monkeypatch):
    """An empty folder that stands for Python's headers. As on Debian, only the scheme `posix_prefix` leads to it."""
    folder = tmp_path / "include"
    folder.mkdir()
    folders_by_scheme = {"posix_prefix": folder, "posix_local": tmp_path / "local"}
    monkeypatch.setattr(sysconfig, "get_default_scheme", lambda: "posix_local")
    monkeypatch.setattr(sysconfig, "get_paths", lambda scheme: {"include": str(folders_by_scheme[scheme])})
    for name in ("CC", "CPATH", "C_INCLUDE_PATH"):
        monkeypatch.delenv(name, raising=False)
    return folder


def test_a_missing_header_names_its_package(include_dir):
    with pytest.raises(ConfigError, match=r"has no Python\.h: install python3\.\d+-dev .* python3-devel"):
        check_toolchain()
    (include_dir / "Python.h").touch()
    check_toolchain()


def test_a_header_that_only_the_compiler_finds_is_enough(include_dir, tmp_path, monkeypatch):
    (tmp_path / "Python.h").touch()
    monkeypatch.setenv("CPATH", str(tmp_path))
    check_toolchain()


def test_a_missing_header_that_python_h_includes_is_named(include_dir):
    (include_dir / "Python.h").write_text("#include <absent_libc.h>\n")
    with pytest.raises(ConfigError, match=r"absent_libc\.h.*build-essential"):
        check_toolchain()


@pytest.mark.parametrize("compiler", ["", "absent-compiler", "gcc -O2"])
def test_cc_must_be_one_program(monkeypatch, compiler):
    monkeypatch.setenv("CC", compiler)
    with pytest.raises(ConfigError, match=f"CC='{compiler}' is not a program"):
        check_toolchain()


def test_a_missing_compiler_is_reported(include_dir, monkeypatch):
    monkeypatch.setenv("PATH", str(include_dir))
    with pytest.raises(ConfigError, match="install gcc, or set CC"):
        check_toolchain()
