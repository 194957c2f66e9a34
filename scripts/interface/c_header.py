"""Lists the C header, which cbindgen writes in a form regular enough for regular expressions."""

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

STRUCT = re.compile(r"typedef struct (\w+) \{(.*?)\} \1;", re.DOTALL)
FIELD = re.compile(r"(.*?)(\w+)(\[\w+\])?")


def facts(header: Path) -> Iterator[str]:
    """Yields the constants, type names, functions and fields."""
    text = re.sub(r"//.*|/\*.*?\*/", "", header.read_text())
    for name, value in re.findall(r"^#define (\w+) +(\S.*?) *$", text, re.MULTILINE):
        # The version is the one constant that each release must change.
        yield f"#define {name}" if name == "GPUGC_VERSION" else f"#define {name} {value}"
    text = re.sub(r"#ifdef __cplusplus.*?#endif", "", text, flags=re.DOTALL)
    text = re.sub(r"^#.*", "", text, flags=re.MULTILINE)
    yield from fields(header, text)
    for declaration in statements(STRUCT.sub("", text)):
        # A parameter's name is no part of the interface.
        start, bracket, parameters = declaration.rpartition("(")
        if bracket and parameters != "void)":
            parameters = re.sub(r" ?\w+(?=[,)])", "", parameters)
        yield start + bracket + parameters


def statements(text: str) -> list[str]:
    """Splits at semicolons, and puts each part on one line."""
    return [" ".join(part.split()) for part in text.split(";") if part.strip()]


def fields(header: Path, text: str) -> list[str]:
    """Asks the compiler where each field lies. A struct may grow, so its size is not listed."""
    prints = []
    for struct, body in STRUCT.findall(text):
        for field in statements(body):
            parts = FIELD.fullmatch(field) or sys.exit(f"cannot read the field `{field}`")
            place = f"offsetof({struct}, {parts[2]}), sizeof((({struct} *)0)->{parts[2]})"
            prints.append(f'printf("struct {struct}: {field} at %zu, %zu bytes\\n", {place});')
    source = f"#include <stdio.h>\nint main(void) {{ {' '.join(prints)} }}\n"
    with tempfile.TemporaryDirectory() as folder:
        program, compiler = f"{folder}/layout", os.environ.get("CC", "cc")
        command = [compiler, "-include", str(header), "-o", program, "-x", "c", "-"]
        subprocess.run(command, input=source, text=True, check=True)
        return subprocess.check_output([program], text=True).splitlines()
