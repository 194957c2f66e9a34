"""Lists the Rust crates from rustdoc's JSON.

Items go by their public paths, and each method carries the bounds of its `impl` block. So moving
private modules, or splitting a block, changes no line.
"""

import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from rust_syntax import Json, Syntax, enclosed, tagged, with_plain_lifetimes

PACKAGES = ("gpugc-derive", "gpugc-collector", "gpugc")
# rustdoc also reports unstable auto traits, which differ from one toolchain to the next.
AUTO_TRAITS = {"Send", "Sync", "Unpin", "UnwindSafe", "RefUnwindSafe"}
UNSTABLE_TRAITS = {"StructuralPartialEq", "TrivialClone"}
PRIVATE = "{private}"

# An item's kind and the path where it is defined, which identify it across crates.
Key = tuple[str, ...]


def facts(source: Path, target: Path, released: set[str]) -> Iterator[str]:
    """Yields the features and the items of each crate. `target` is cargo's build folder."""
    command = ["cargo", "metadata", "--no-deps", "--format-version=1"]
    for package in json.loads(subprocess.check_output(command, cwd=source))["packages"]:
        if package["name"] in PACKAGES:
            features = package["features"]
            yield from (f"{package['name']}: feature {name}" for name in features)
            for name in features.get("default", []):
                yield f"{package['name']}: default feature {name}"

    names: dict[Key, str] = {}
    crates = [Crate(document, names) for document in document_all(source, target)]
    # An item with several public paths is known by the shortest. Paths that the release had come
    # first, so that a new re-export renames nothing.
    old = {line.partition(": ")[0] for line in released}
    exports = [(path, crate.key(item["id"])) for crate in crates for path, item in crate.items]
    for path, key in sorted(exports, key=lambda one: (one[0] not in old, len(one[0]), one[0])):
        if key == (PRIVATE,):
            sys.exit(f"rustdoc does not say where {path} is defined")
        names.setdefault(key, path)
    for crate in crates:
        yield from map(with_plain_lifetimes, crate.facts())


def document_all(source: Path, target: Path) -> Iterator[Json]:
    """Runs rustdoc on each package."""
    files = [target / "doc" / f"{package.replace('-', '_')}.json" for package in PACKAGES]
    # Cargo does not know of these files, and must not leave an old one to be read.
    for file in files:
        file.unlink(missing_ok=True)
    command = ["cargo", "doc", "--quiet", "--locked", "--no-deps", "--lib", "--all-features"]
    command += [f"--target-dir={target}", *(f"--package={package}" for package in PACKAGES)]
    settings = {
        "RUSTC_BOOTSTRAP": "1",
        "RUSTDOCFLAGS": "-Z unstable-options --output-format json --cap-lints allow",
        "CARGO_PROFILE_DEV_DEBUG": "0",
        "CARGO_INCREMENTAL": "0",
    }
    if subprocess.run(command, cwd=source, env=os.environ | settings, check=False).returncode:
        sys.exit("rustdoc failed")
    return (json.loads(file.read_text()) for file in files)


class Crate:
    """One crate's JSON. `names` holds the chosen public path of every crate's items."""

    def __init__(self, document: Json, names: dict[Key, str]) -> None:
        self.index = {int(number): item for number, item in document["index"].items()}
        self.paths = {int(number): about for number, about in document["paths"].items()}
        self.names, self.syntax = names, Syntax(self.name)
        self.items: list[tuple[str, Json]] = []
        self.foreign_items: list[tuple[str, int]] = []
        root = self.index[document["root"]]
        self.crate: str = root["name"]
        self.find(self.crate, root)

    def find(self, path: str, item: Json) -> None:
        """Notes a public item, and those inside it if it is a module."""
        self.items.append((path, item))
        if "module" in item["inner"]:
            self.find_inside(path, item)

    def find_inside(self, path: str, module: Json) -> None:
        """Notes a module's items and re-exports."""
        for child in (self.index[number] for number in module["inner"]["module"]["items"]):
            use = child["inner"].get("use")
            if not use:
                self.find(f"{path}::{child['name']}", child)
            elif use["id"] not in self.index or self.index[use["id"]]["crate_id"] != 0:
                self.foreign_items.append((f"{path}::{use['name']}", use["id"]))
            elif use["is_glob"]:
                self.find_inside(path, self.index[use["id"]])
            else:
                self.find(f"{path}::{use['name']}", self.index[use["id"]])

    def key(self, number: int) -> Key:
        """The same for an item in every crate's JSON."""
        if about := self.paths.get(number):
            return (about["kind"], *about["path"])
        # In its own crate's JSON, a procedural macro has no entry among the paths.
        item = self.index.get(number)
        if item and (macro := item["inner"].get("proc_macro")):
            return (f"proc_{macro['kind']}", self.crate, item["name"])
        return (PRIVATE,)

    def name(self, number: int) -> str:
        """The path that the listing uses for an item."""
        key = self.key(number)
        if key in self.names:
            return self.names[key]
        if key == (PRIVATE,) or key[1].startswith("gpugc"):
            return PRIVATE
        # Other crates move their private modules too, so those are left out.
        _, crate, *rest = key
        if crate in ("core", "alloc", "std"):
            return "::".join(["std", *rest[:-1][:1], *rest[-1:]])
        return "::".join([crate, *rest[-1:]])

    def facts(self) -> Iterator[str]:
        """Yields the crate's lines."""
        for path, number in self.foreign_items:
            yield f"{path}: is {self.name(number)}"
        for path, item in self.items:
            name = self.names[self.key(item["id"])]
            if path == name:
                yield from (f"{path}: {fact}" for fact in self.describe(item))
            else:
                yield f"{path}: is {name}"
        for item in self.index.values():
            if "impl" in item["inner"] and item["crate_id"] == 0:
                yield from self.implementation(item["inner"]["impl"])

    def describe(self, item: Json, *scopes: Json) -> Iterator[str]:
        """Yields the facts about an item. `scopes` are the generics that enclose it."""
        syntax, (kind, about) = self.syntax, tagged(item["inner"])
        generics = about.get("generics") if isinstance(about, dict) else None
        where = syntax.where(*scopes, *filter(None, [generics]))
        parameters = syntax.parameters(generics, kind != "function") if generics else ""
        for attribute, value in map(tagged, item["attrs"]):
            if attribute == "repr":
                yield f"repr({', '.join(f'{k}={v}' for k, v in sorted(value.items()) if v)})"
        match kind:
            case "module" | "macro":
                yield kind
            case "proc_macro":
                yield f"{about['kind']} macro"
                yield from (f"attribute {helper}" for helper in about["helpers"])
            case "function":
                signature = syntax.signature(about["sig"])
                yield f"{syntax.qualifiers(about)}fn{parameters}{signature}{where}"
                if about["header"]["is_const"]:
                    yield "is const"
            case "constant" | "assoc_const" | "static":
                yield f"{'static' if kind == 'static' else 'const'} {syntax.type(about['type'])}"
            case "type_alias" | "assoc_type":
                value = f" = {syntax.type(about['type'])}" if about["type"] else ""
                yield f"type{parameters}{value}{where}"
                yield from (f"is {syntax.bound(bound)}" for bound in about.get("bounds", []))
            case "struct":
                yield f"struct{parameters}{where}"
                yield from self.fields(item, about["kind"])
            case "enum":
                yield f"enum{parameters}{where}"
                yield from self.variants(item, about)
            case "trait":
                bounds = enclosed(": ", sorted(map(syntax.bound, about["bounds"])))
                yield f"{'unsafe ' * about['is_unsafe']}trait{parameters}{bounds}{where}"
                yield from self.trait_items(about)
            case _:
                sys.exit(f"cannot list the {kind} {item['name']}")

    def fields(self, item: Json, shape: Json) -> Iterator[str]:
        """Yields the public fields of a struct or variant."""
        kind, about = tagged(shape)
        if kind == "tuple":
            numbers, has_private = [one for one in about if one is not None], None in about
        else:
            numbers = about["fields"] if about else []
            has_private = bool(about) and about["has_stripped_fields"]
        fields = [self.index[number] for number in numbers]
        for field in fields:
            yield f"field {field['name']}: {self.syntax.type(field['inner']['struct_field'])}"
        # Users can write such a value out in full, so a new field would break them.
        if not has_private and "non_exhaustive" not in item["attrs"]:
            start, end = "()" if kind == "tuple" else "{}" if about else ("", "")
            names = ", ".join(sorted(field["name"] for field in fields))
            yield f"has exactly the fields {start}{names}{end}" if start else "has no fields"

    def variants(self, item: Json, enum: Json) -> Iterator[str]:
        """Yields an enum's variants, with their values if `as` can turn them into numbers."""
        variants = [self.index[number] for number in enum["variants"]]
        is_numeric = all(one["inner"]["variant"]["kind"] == "plain" for one in variants)
        value = -1
        for variant in variants:
            about, subject = variant["inner"]["variant"], f"variant {variant['name']}"
            value = int(about["discriminant"]["value"]) if about["discriminant"] else value + 1
            yield f"{subject} = {value}" if is_numeric else subject
            yield from (f"{subject} {fact}" for fact in self.fields(variant, about["kind"]))
        if not enum["has_stripped_variants"] and "non_exhaustive" not in item["attrs"]:
            yield f"has exactly the variants {', '.join(sorted(one['name'] for one in variants))}"

    def trait_items(self, trait: Json) -> Iterator[str]:
        """Yields a trait's items, and which of them an implementation must give."""
        required = []
        for item in (self.index[number] for number in trait["items"]):
            yield from (f"{item['name']}: {fact}" for fact in self.describe(item))
            kind, about = tagged(item["inner"])
            if not about[{"function": "has_body", "assoc_const": "value"}.get(kind, "type")]:
                required.append(item["name"])
        yield f"requires exactly ({', '.join(sorted(required))})"
        if trait["is_dyn_compatible"]:
            yield "is dyn compatible"

    def implementation(self, block: Json) -> Iterator[str]:
        """Yields an inherent block's items, or that a trait is implemented."""
        syntax, trait, generics = self.syntax, block["trait"], block["generics"]
        # Blanket implementations follow from the others, and losing a negative one breaks no one.
        if block["blanket_impl"] or block["is_negative"]:
            return
        owner, items = syntax.type(block["for"]), [self.index[one] for one in block["items"]]
        if trait:
            short = self.key(trait["id"])[-1]
            if short in UNSTABLE_TRAITS or block["is_synthetic"] and short not in AUTO_TRAITS:
                return
            subject = f"{owner}: impl {syntax.path(trait)}"
            lines = [subject + syntax.where(generics)]
            for item in items:
                if "function" not in item["inner"]:
                    lines += (f"{subject}: {item['name']}: {fact}" for fact in self.describe(item))
        else:
            subject = owner
            # `Self` and the type's name mean the same, unless the name elides a lifetime.
            own_name = re.compile(r"(?!)" if "'_" in owner else rf"{re.escape(owner)}(?![\w<])")
            lines = [
                f"{owner}::{item['name']}: {own_name.sub('Self', fact)}"
                for item in items
                for fact in self.describe(item, generics)
            ]
        if PRIVATE not in subject:
            yield from lines
