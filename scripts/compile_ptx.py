"""Compiles CUDA sources to PTX with NVRTC. `make-ptx` installs NVRTC and calls this."""

import argparse
import ctypes
import sys
from pathlib import Path

# Fused multiply-adds would round differently from the host versions of the kernels.
OPTIONS = (b"--gpu-architecture=compute_52", b"--std=c++17", b"--fmad=false")


def fetch(nvrtc: ctypes.CDLL, program: ctypes.c_void_p, what: str) -> str:
    """Returns one of the program's texts: `PTX` or `ProgramLog`."""
    size = ctypes.c_size_t()
    getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
    text = ctypes.create_string_buffer(size.value)
    getattr(nvrtc, f"nvrtcGet{what}")(program, text)
    return text.value.decode()


def compile_source(nvrtc: ctypes.CDLL, source: Path) -> str:
    """Returns the PTX for a source file, or exits with the compiler's messages."""
    program = ctypes.c_void_p()
    text, name = source.read_bytes(), source.name.encode()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), text, name, 0, None, None)
    options = (ctypes.c_char_p * len(OPTIONS))(*OPTIONS)
    if nvrtc.nvrtcCompileProgram(program, len(OPTIONS), options) != 0:
        sys.exit(fetch(nvrtc, program, "ProgramLog"))
    return fetch(nvrtc, program, "PTX")


def main() -> None:
    """Writes or checks the PTX of each source."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="compare, do not write")
    parser.add_argument("sources", nargs="+", type=Path)
    arguments = parser.parse_args()
    nvrtc = ctypes.CDLL("libnvrtc.so.12")
    for source in arguments.sources:
        ptx, target = compile_source(nvrtc, source), source.with_suffix(".ptx")
        if not arguments.check:
            target.write_text(ptx)
        elif not target.exists() or target.read_text() != ptx:
            sys.exit(f"{target} is out of date: run scripts/make-ptx")


if __name__ == "__main__":
    main()
