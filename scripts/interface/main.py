"""Compares the public interfaces with the listings of the last release, or records a new release.

Each line of a listing is one fact that a user's code may rely on. So an addition only adds lines,
and a breaking change takes one away.
"""

import argparse
import difflib
import sys
from pathlib import Path

import c_header
import python_package
import rust_crates

ROOT = Path(__file__).resolve().parents[2]
LANGUAGES = ("c", "python", "rust")


def listing(language: str, source: Path, released: set[str]) -> set[str]:
    """Returns the facts about one language's interface in a checkout."""
    if language == "c":
        return set(c_header.facts(source / "bindings/c/include/gpugc.h"))
    if language == "python":
        return set(python_package.facts(source / "bindings/python/python"))
    return set(rust_crates.facts(source, ROOT / "target/interface", released))


def check(language: str, source: Path, file: Path) -> bool:
    """Prints what the interface has lost, and returns whether it is intact."""
    released = set(file.read_text().splitlines())
    now = listing(language, source, released)
    lost, added = sorted(released - now), sorted(now - released)
    for line in lost:
        print(f"lost: {line}")
        for similar in difflib.get_close_matches(line, added, n=1, cutoff=0.8):
            print(f" now: {similar}")
    print(f"{language}: {len(lost)} of {len(released)} lines lost, {len(added)} added")
    return not lost


def main() -> None:
    """Checks or records the languages that the arguments name."""
    parser = argparse.ArgumentParser(prog="scripts/check-interface", description=__doc__)
    parser.add_argument("languages", nargs="*", help="c, python or rust; by default all")
    parser.add_argument("--record", action="store_true", help="write the listings")
    parser.add_argument("--source", type=Path, default=ROOT, help="another checkout to read")
    arguments = parser.parse_args()
    if unknown := set(arguments.languages) - set(LANGUAGES):
        parser.error(f"there is no interface for {', '.join(sorted(unknown))}")
    source, intact = arguments.source.resolve(), True
    for language in arguments.languages or LANGUAGES:
        file = ROOT / f"interface/{language}.txt"
        if arguments.record:
            lines = sorted(listing(language, source, set()))
            file.write_text("".join(f"{line}\n" for line in lines))
        else:
            intact &= check(language, source, file)
    if not intact:
        sys.exit("code written for the last release may break: see interface/README.md")


if __name__ == "__main__":
    main()
