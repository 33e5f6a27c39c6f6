"""The API reference, from the docstrings of the public names. Running this writes docs/api.md."""

import textwrap

import griffe

from tests.e2e.commands import ROOT

PAGE = ROOT / "docs/api.md"
PACKAGES = {
    "marl_arena": "clients/arena",
    "marl_arena.ladder": "clients/arena",
    "marl_client": "clients/python",
    "marl_server": "server",
    "marl": ".",
    "marl.blocks": ".",
    "marl.ratings": ".",
}
_CONSTRUCTED_BY_USERS = {"Agent", "Decision", "LessonRequest", "Report", "View"}
_CONSTRUCTED_BY_USERS |= {
    "Checkpointer",
    "ObservationEncoder",
    "EpsilonGreedyPolicy",
    "TargetNetwork",
}
_PREFACE = """\
# Python API

<!-- Written by `make api`, from the docstrings. -->

Every public name, by package. The [glossary](glossary.md) has the terms, and [Agents](agents.md)
the names of agents. An `Array` is NumPy's. A `Batch` is an array with a row for each sample or, for
a Dict or Tuple space, a dict or tuple of them. `Names` is a tuple of seats' names, and `Info` a
dict.
"""


def reference():
    loader = griffe.GriffeLoader(search_paths=[ROOT / folder for folder in PACKAGES.values()])
    for name in PACKAGES:
        loader.load(name.partition(".")[0])
    parts = [_PREFACE.rstrip()]
    packages = {name: loader.modules_collection[name] for name in PACKAGES}
    listed = {each[name].canonical_path for each in packages.values() for name in each.exports}
    for name, package in packages.items():
        parts += [f"## {name}", _docstring(package)]
        public = [package[export] for export in package.exports if not package[export].is_module]
        for member in sorted(public, key=lambda member: not member.is_function):
            parts += [f"### {name}.{member.name}", *_describe(member)]
            for result in _result_types(member, listed):
                parts += [f"#### {result.name}", *_describe(result)]
    return "\n\n".join(filter(None, parts)) + "\n"


def _describe(member):
    if member.is_function:
        return [_signature(member.name, member), _docstring(member)]
    if not member.is_class:
        return [_docstring(member)]
    parts = [_docstring(member)]
    if member.name in _CONSTRUCTED_BY_USERS:
        parts.insert(0, _signature(member.name, member["__init__"]))
    if bases := [f"`{base.name}`" for base in member.resolved_bases if _is_exception(base)]:
        parts.append(f"A kind of {bases[0]}.")
    members = _public_members(member)
    if fields := [each for each in members if each.is_attribute and each.annotation]:
        rows = [(f"`{f.name}`", f"`{f.annotation}`", _docstring(f)) for f in fields]
        cells = [[" ".join(cell.replace("|", r"\|").split()) for cell in row] for row in rows]
        table = [["field", "type", "is"], ["---"] * 3, *cells]
        parts.append("\n".join(f"| {' | '.join(row)} |" for row in table))
    for method in (each for each in members if each.is_function):
        parts += [_signature(f"{member.name}.{method.name}", method), _docstring(method)]
    return parts


def _result_types(member, listed):
    """The classes of a result's fields or of methods' results, unless they are `listed` already."""
    for each in _public_members(member) if member.is_class else ():
        annotation = each.returns if each.is_function else each.annotation
        for name in annotation.iterate() if isinstance(annotation, griffe.Expr) else ():
            path = getattr(name, "canonical_path", "")
            found = path.startswith("marl") and member.modules_collection[path]
            if found and found.is_class and path not in listed:
                listed.add(path)
                yield found


def _public_members(kind):
    names = (name for name in kind.all_members if name == "__len__" or not name.startswith("_"))
    return [kind[name] for name in names if name != "close_extras"]  # Gymnasium calls that.


def _signature(name, function):
    words, keywords = [], False
    for parameter in function.parameters:
        kind = parameter.kind
        if kind is kind.keyword_only and not keywords:
            words.append("*")
        keywords |= kind in (kind.keyword_only, kind.var_positional)
        stars = {kind.var_positional: "*", kind.var_keyword: "**"}.get(kind, "")
        default = "" if stars or parameter.default is None else f"={parameter.default}"
        words += [] if parameter.name in ("self", "cls") else [stars + parameter.name + default]
    returns = "" if function.name == "__init__" else f" -> {function.returns}"
    line = f"{name}({', '.join(words)}){returns}"
    return f"```text\n{textwrap.fill(line, 100, subsequent_indent='    ')}\n```"


def _docstring(member):
    return member.docstring.value if member.docstring else ""


def _is_exception(kind):
    return kind.name.endswith("Error")


if __name__ == "__main__":
    PAGE.write_text(reference(), "utf-8")
