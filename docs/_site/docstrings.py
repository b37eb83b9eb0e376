"""A Griffe extension that turns this project's docstrings into Markdown for the reference."""

import re

import griffe

ROLE = re.compile(r":(?:class|func|meth|attr):`(?:~[\w.]*\.)?([^`]+)`")
DOCTEST = re.compile(r"^>>> .*(?:\n.+)*", re.MULTILINE)
ARGUMENT = re.compile(r"^    (\w+): .*(?:\n        .*)*", re.MULTILINE)


class Docstrings(griffe.Extension):
    def on_package(self, *, pkg, **_):
        objects = list(walk(pkg))
        public = {
            module[name].canonical_path: module[name].path
            for module in objects
            if module.is_module and "._" not in module.path and module is not pkg
            for name in module.exports or ()
        }
        additions = [(own, inherited(own, public)) for own in objects if own.is_class and own.path in public]
        for own, text in additions:
            own.docstring = griffe.Docstring((own.docstring.value if own.docstring else "") + text, parent=own)
            own.docstring.parser, own.docstring.parser_options = "google", {"warnings": False}
        for own in objects:
            if own.docstring:
                own.docstring.value = DOCTEST.sub(r"```pycon\n\g<0>\n```", ROLE.sub(r"`\1`", own.docstring.value))


def walk(parent):
    yield parent
    for member in parent.members.values():
        if not member.is_alias:
            yield from walk(member)


def arguments(cls):
    block = (cls.docstring.value if cls.docstring else "").partition("Args:\n")[2].split("\n\n")[0]
    return {entry[1]: entry[0] for entry in ARGUMENT.finditer(block)}


def inherited(cls, public):
    """The arguments that only a private base describes, and a link to the nearest public one."""
    named = {parameter.name for parameter in cls.parameters}
    passes_on = any(parameter.kind is griffe.ParameterKind.var_keyword for parameter in cls.parameters)
    entries, link = {}, ""
    for base in cls.mro():
        if base.path in public:
            also = ", whose arguments it also takes" if passes_on and arguments(base) else ""
            link = f"\n\nA subclass of [`{base.name}`][{public[base.path]}]{also}."
            break
        entries = arguments(base) | entries
    shown = [text for name, text in entries.items() if name not in arguments(cls) and (passes_on or name in named)]
    return "\n".join(["\n\nOther Parameters:", *shown]) * bool(shown) + link
