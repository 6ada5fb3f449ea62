"""Finds the uses of TensorRT's Python API in source code, and holds them to a release's bindings.

TensorRT's objects are `Any` to mypy. Here each gets a class from the call or property that gave it,
by the bindings' own signatures, or else from its variable's name. An attribute of something that
has no class must be known from elsewhere, so a use cannot escape by way of a new variable.
"""

import ast
import inspect
import re
import sys
from dataclasses import dataclass
from pathlib import Path

MODULE, CALLBACKS, UNKNOWN = "tensorrt", "callbacks", "?"
BY_NAME = {
    **dict.fromkeys(["api", "trt"], MODULE),
    "builder": "Builder",
    "config": "IBuilderConfig",
    "context": "IExecutionContext",
    "core": "IPluginV3OneCore",
    "creator": "IPluginCreator",
    "engine": "ICudaEngine",
    "layer": "ILayer",
    "made": "IPluginV2",
    "network": "INetworkDefinition",
    "e": "ParserError",
    "registry": "IPluginRegistry",
    "severity": "Severity",
    "tensor": "ITensor",
}


@dataclass(frozen=True)
class Member:
    gives: str | None
    """The class of its value, or of its result."""
    signatures: tuple[tuple[tuple[str, bool], ...], ...] = ()
    """For each overload, each parameter's name and whether it is required."""
    is_writable: bool = False

    def takes(self, count, keywords):
        def fits(parameters):
            rest = dict(parameters[count:])
            required = {name for name, is_required in rest.items() if is_required}
            return count <= len(parameters) and required <= set(keywords) <= set(rest)

        return not self.signatures or any(map(fits, self.signatures))


def describe():
    """Gives the members of the module `tensorrt` and of each of its classes."""
    import tensorrt

    found, waiting = {}, [(MODULE, tensorrt)]
    while waiting:
        title, owner = waiting.pop()
        found[title] = {}
        for name in dir(owner):
            value = getattr(owner, name, None)
            if inspect.isclass(value) and name not in found and not name.startswith("_"):
                waiting.append((name, value))
            found[title][name] = _member(name, value)
    # A method that TensorRT only calls back is in no class, but its name is in the library.
    library = Path(sys.modules[tensorrt.Builder.__module__].__file__).read_bytes()
    words = re.findall(rb"\0([a-z_]+)(?=\0)", library)
    return found | {CALLBACKS: dict.fromkeys(map(bytes.decode, words), Member(None))}


def _member(name, value):
    if isinstance(value, property):
        return Member(_result(value.fget.__doc__ or ""), is_writable=value.fset is not None)
    if not callable(value):
        return Member(type(value).__name__)
    is_class = inspect.isclass(value)
    doc = (value.__init__ if is_class else value).__doc__ or ""
    own = "__init__" if is_class else name
    lists = re.findall(rf"(?m)^(?:\d+\. )?{own}\((?!\*args)(.*)\) -> ", doc)
    return Member(name if is_class else _result(doc), tuple(map(_parameters, lists)))


def _result(doc):
    found = re.search(r"\) -> (?:\w+\.)*(\w+)$", doc, re.MULTILINE)
    return found and found[1]


def _parameters(text):
    found = re.findall(r"(?:^|, )(\w+): (.*?)(?=, \w+: |$)", text)
    return tuple((name, " = " not in rest) for name, rest in found if name != "self")


@dataclass(frozen=True)
class Use:
    owner: str
    name: str
    place: str
    call: tuple[int, tuple[str, ...]] | None = None
    """How many arguments go by position, and the keywords."""
    is_store: bool = False

    def fault_in(self, release):
        if (member := release.get(self.owner, {}).get(self.name)) is None:
            return "missing"
        if self.is_store and not member.is_writable:
            return "read-only"
        return "called wrongly" if self.call and not member.takes(*self.call) else None

    def __str__(self):
        return f"{self.owner}.{self.name}"


class Reader(ast.NodeVisitor):
    """Collects `uses`. `familiar` has the attributes' names of all that is not TensorRT's."""

    def __init__(self, releases, familiar):
        self.classes, self.familiar, self.uses = {}, familiar, []
        for release in releases:
            for title, members in release.items():
                self.classes.setdefault(title, {}).update(members)

    def read(self, text, file):
        tree = ast.parse(text)
        imports = [n for n in ast.walk(tree) if isinstance(n, ast.Import | ast.ImportFrom)]
        self.imported = {(a.asname or a.name).split(".")[0] for n in imports for a in n.names}
        self.calls = {n.func: n for n in ast.walk(tree) if isinstance(n, ast.Call)}
        self.file, self.variables = file, {}
        self.visit(tree)

    def class_of(self, node):
        if isinstance(node, ast.Call | ast.NamedExpr):
            return self.class_of(node.func if isinstance(node, ast.Call) else node.value)
        if not isinstance(node, ast.Name | ast.Attribute):
            return None
        if known := self.variables.get(ast.unparse(node)):
            return known
        if isinstance(node, ast.Name):
            is_another = node.id in self.imported and node.id != "trt"
            return None if is_another else BY_NAME.get(node.id.lstrip("_"))
        if member := self.classes.get(self.class_of(node.value), {}).get(node.attr):
            return member.gives if member.gives in self.classes else None
        return BY_NAME.get(node.attr.lstrip("_"))

    def use(self, owner, name, node, **how):
        self.uses.append(Use(owner, name, f"{self.file}:{node.lineno}", **how))

    def bind(self, target, value):
        if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
            for pair in zip(target.elts, value.elts, strict=False):
                self.bind(*pair)
        elif isinstance(target, ast.Attribute) and target.attr == "__class__":
            self.variables[ast.unparse(target.value)] = self.class_of(value)
        else:
            self.variables[ast.unparse(target)] = self.class_of(value)

    def visit_Assign(self, node):
        self.generic_visit(node)
        for target in node.targets:
            self.bind(target, node.value)

    def visit_NamedExpr(self, node):
        self.generic_visit(node)
        self.bind(node.target, node.value)

    def visit_If(self, node):
        """A layer has the class that it is given only in that branch."""
        self.visit(node.test)
        for branch in (node.body, node.orelse):
            layer = self.variables.get("layer")
            for statement in branch:
                self.visit(statement)
            self.variables["layer"] = layer

    def visit_FunctionDef(self, node):
        before = dict(self.variables)
        self.generic_visit(node)
        self.variables = before | {k: v for k, v in self.variables.items() if k.startswith("self.")}

    def visit_ClassDef(self, node):
        """TensorRT calls the methods of a subclass by their names."""
        for base in filter(None, map(self.class_of, node.bases)):
            for method in (n for n in node.body if isinstance(n, ast.FunctionDef)):
                call = None if method.args.vararg else (len(method.args.args) - 1, ())
                if not method.name.startswith("_"):
                    owner = base if method.name in self.classes[base] else CALLBACKS
                    self.use(owner, method.name, method, call=call)
        self.generic_visit(node)

    def visit_Attribute(self, node):
        self.generic_visit(node)
        owner, name, root = self.class_of(node.value), node.attr, node
        while isinstance(root, ast.Attribute):
            root = root.value
        is_elsewhere = name in self.familiar or name.startswith("__")
        if owner is None:
            if not is_elsewhere and getattr(root, "id", None) not in self.imported:
                self.use(UNKNOWN, name, node)
        elif name in self.classes[owner] or not is_elsewhere or owner == MODULE:
            call = self.calls.get(node) if not name.startswith("__") else None
            if call and not any(isinstance(each, ast.Starred) for each in call.args):
                self.use(
                    owner, name, node, call=(len(call.args), (*(k.arg for k in call.keywords),))
                )
            elif name != "__class__":
                self.use(owner, name, node, is_store=isinstance(node.ctx, ast.Store))

    def visit_Call(self, node):
        self.generic_visit(node)
        if ast.unparse(node.func) in ("getattr", "hasattr", "setattr"):
            subject, name, *_ = node.args
            if owner := self.class_of(subject):
                self.use(owner, name.value if isinstance(name, ast.Constant) else "*", node)

    def visit_Compare(self, node):
        """As in `layer.type.name == "PLUGIN_V3"`."""
        self.generic_visit(node)
        if isinstance(node.left, ast.Attribute) and node.left.attr == "name":
            owner = self.class_of(node.left.value)
            if "__members__" in self.classes.get(owner, ()):
                for each in ast.walk(node.comparators[0]):
                    if isinstance(each, ast.Constant):
                        self.use(owner, each.value, node)
