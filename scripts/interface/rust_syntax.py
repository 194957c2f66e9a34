"""Writes the types and signatures in rustdoc's JSON as Rust, in one spelling for each meaning."""

import re
import sys
from collections import Counter
from collections.abc import Callable
from typing import Any, TypeAlias

Json: TypeAlias = Any

LIFETIME = re.compile(r"'(?!static\b|_\b)\w+\b(?!')")


def tagged(value: Json) -> tuple[str, Json]:
    """Splits one of rustdoc's enums into its variant and its contents."""
    return (value, None) if isinstance(value, str) else next(iter(value.items()))


def enclosed(start: str, parts: list[str], end: str = "") -> str:
    """A list between two delimiters, or nothing if it is empty."""
    return start + ", ".join(parts) + end if parts else ""


def with_plain_lifetimes(line: str) -> str:
    """Elides each lifetime that occurs once, and names the others in order."""
    counts = Counter(LIFETIME.findall(line))
    repeated = [name for name, count in counts.items() if count > 1]
    names = {name: f"'{chr(ord('a') + index)}" for index, name in enumerate(repeated)}
    return LIFETIME.sub(lambda found: names.get(found[0], "'_"), line).replace("&'_ ", "&")


class Syntax:
    """Writes one crate's types. `name` gives the path to write for an item's id."""

    def __init__(self, name: Callable[[int], str]) -> None:
        self.name = name

    def type(self, value: Json) -> str:
        """A type."""
        match tagged(value):
            case "resolved_path", path:
                return self.path(path)
            case "generic" | "primitive", name:
                return str(name)
            case "tuple", types:
                return f"({', '.join(map(self.type, types))}{',' * (len(types) == 1)})"
            case "slice", element:
                return f"[{self.type(element)}]"
            case "array", array:
                return f"[{self.type(array['type'])}; {array['len']}]"
            case "borrowed_ref", to:
                lifetime = f"{to['lifetime']} " if to["lifetime"] else ""
                return f"&{lifetime}{'mut ' * to['is_mutable']}{self.type(to['type'])}"
            case "raw_pointer", to:
                return f"*{'mut' if to['is_mutable'] else 'const'} {self.type(to['type'])}"
            case "impl_trait", bounds:
                return f"impl {' + '.join(sorted(map(self.bound, bounds)))}"
            case "dyn_trait", dyn:
                traits = sorted(self.path(one["trait"]) for one in dyn["traits"])
                return f"dyn {' + '.join(filter(None, [*traits, dyn['lifetime']]))}"
            case "function_pointer", function:
                return f"{self.qualifiers(function)}fn{self.signature(function['sig'])}"
            case "qualified_path", item:
                trait = f" as {self.path(item['trait'])}" if item["trait"] else ""
                owner = f"<{self.type(item['self_type'])}{trait}>"
                return f"{owner}::{item['name']}{self.arguments(item['args'])}"
        sys.exit(f"cannot list the type {value}")

    def path(self, path: Json) -> str:
        """A type's or trait's name, with its arguments."""
        return self.name(path["id"]) + self.arguments(path["args"])

    def arguments(self, value: Json) -> str:
        """What follows a name in angle brackets, or in parentheses for the `Fn` traits."""
        if value is None:
            return ""
        kind, given = tagged(value)
        if kind == "parenthesized":
            return self.call(list(map(self.type, given["inputs"])), given["output"])
        parts = list(map(self.term, given["args"]))
        for constraint in given["constraints"]:
            how, what = tagged(constraint["binding"])
            if how == "equality":
                parts.append(f"{constraint['name']} = {self.term(what)}")
            else:
                parts.append(f"{constraint['name']}: {' + '.join(sorted(map(self.bound, what)))}")
        return enclosed("<", parts, ">")

    def term(self, value: Json) -> str:
        """A type, a lifetime or a constant."""
        kind, term = tagged(value)
        if kind == "type":
            return self.type(term)
        return str(term if kind == "lifetime" else term["expr"])

    def bound(self, value: Json) -> str:
        """A trait or a lifetime that a type must satisfy."""
        kind, bound = tagged(value)
        if kind == "trait_bound":
            return ("?" if bound["modifier"] == "maybe" else "") + self.path(bound["trait"])
        if kind == "use":
            return f"use<{', '.join(tagged(one)[1] for one in bound)}>"
        return str(bound)

    def parameters(self, generics: Json, lifetimes: bool = False) -> str:
        """The generic parameters, without their bounds."""
        parts = []
        for parameter in generics["params"]:
            name, (kind, about) = parameter["name"], tagged(parameter["kind"])
            if kind == "const":
                parts.append(f"const {name}: {self.type(about['type'])}")
            elif kind == "type" and not about["is_synthetic"]:
                parts.append(
                    name + (f" = {self.type(about['default'])}" if about["default"] else "")
                )
            elif kind == "lifetime" and lifetimes:
                parts.append(name)
        return enclosed("<", parts, ">")

    def where(self, *scopes: Json) -> str:
        """All the bounds of nested scopes, whether they were written inline or after `where`."""
        bounds = set()
        for generics in scopes:
            for parameter in generics["params"]:
                name, (_, about) = parameter["name"], tagged(parameter["kind"])
                if not about.get("is_synthetic"):
                    bounds |= {f"{name}: {self.bound(one)}" for one in about.get("bounds", [])}
                    bounds |= {f"{name}: {one}" for one in about.get("outlives", [])}
            for kind, about in map(tagged, generics["where_predicates"]):
                if kind == "bound_predicate":
                    name = self.type(about["type"])
                    bounds |= {f"{name}: {self.bound(one)}" for one in about["bounds"]}
                elif kind == "lifetime_predicate":
                    bounds |= {f"{about['lifetime']}: {one}" for one in about["outlives"]}
                else:
                    bounds.add(f"{self.type(about['lhs'])} = {self.term(about['rhs'])}")
        return enclosed(" where ", sorted(bounds))

    def qualifiers(self, function: Json) -> str:
        """What comes before `fn`, apart from `const`, which a function may gain."""
        header = function["header"]
        abi = "" if header["abi"] == "Rust" else f'extern "{tagged(header["abi"])[0]}" '
        return ("async " if header["is_async"] else "") + "unsafe " * int(header["is_unsafe"]) + abi

    def signature(self, signature: Json) -> str:
        """The types of the parameters and the result. Only `self` keeps its name."""
        inputs = [
            ("self: " if name == "self" else "") + self.type(kind)
            for name, kind in signature["inputs"]
        ]
        return self.call(inputs, signature["output"])

    def call(self, inputs: list[str], output: Json) -> str:
        """`(inputs) -> output`."""
        return f"({', '.join(inputs)})" + (f" -> {self.type(output)}" if output else "")
