"""Print the HTTP routes, request fields and request headers of a vLLM or SGLang wheel.

The wheel's Python sources are parsed, never imported or executed. Expressions that have no static
value are reported on stderr and must be reviewed. The output does not cover the optional Rust
frontends, plugins, or routes and headers that third-party middleware handles.
"""

import argparse
import ast
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from email.parser import BytesHeaderParser
from pathlib import Path
from typing import Final
from zipfile import ZipFile

FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef


@dataclass(frozen=True)
class EngineLayout:
    runtime_package: str
    """Searched for header reads. Its `entrypoints` subpackage is searched for routes."""
    inference_paths: str
    """A regular expression for the paths whose request fields are listed."""


# Every `/v1/` and `/v2/` path matches unless excluded, so the fields of a new API are listed.
LAYOUTS: Final = {
    "vllm": EngineLayout(
        "vllm",
        r"/v[12]/(?!fault_tolerance/|(un)?load_lora_adapter$|.*/derender$).*"
        r"|/((de)?tokenize|pooling|classify|score|rerank|generative_scoring)",
    ),
    "sglang": EngineLayout("sglang.srt", r"/v[12]/.*|/((de)?tokenize|classify)"),
}
HTTP_METHODS: Final = ("get", "head", "post", "put", "patch", "delete", "options", "trace")
ROUTE_DECORATORS: Final = ("api_route", "route", "websocket", "websocket_route", *HTTP_METHODS)
ROUTE_FUNCTIONS: Final = (
    "add_api_route",
    "add_route",
    "add_api_websocket_route",
    "add_websocket_route",
)
FASTAPI_DEFAULT_PATHS: Final = ("/docs", "/docs/oauth2-redirect", "/openapi.json", "/redoc")
ALIAS_KEYWORDS: Final = ("alias", "validation_alias")
REQUEST_VARIABLE: Final = re.compile(r"(\w+[._])*(request|req|ws|websocket)")


class Module:
    """A parsed source file, with the parent of each node."""

    def __init__(self, path: str, source: bytes) -> None:
        self.path = path
        self.tree = ast.parse(source, path)
        self.nodes = list(ast.walk(self.tree))
        self._parents = {child: node for node in self.nodes for child in ast.iter_child_nodes(node)}

    def get_parent(self, node: ast.AST) -> ast.AST | None:
        return self._parents.get(node)

    def iter_ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        while parent := self.get_parent(node):
            yield parent
            node = parent

    def report_unresolved(self, kind: str, node: ast.expr) -> None:
        print(f"{self.path}:{node.lineno}: unresolved {kind}: {ast.unparse(node)}", file=sys.stderr)


class Wheel:
    """The modules of a wheel, parsed on demand, and static name resolution across them."""

    def __init__(self, archive: ZipFile) -> None:
        self._archive = archive
        paths = archive.namelist()
        metadata_path = next(path for path in paths if re.fullmatch(r"[^/]+-info/METADATA", path))
        metadata = BytesHeaderParser().parsebytes(archive.read(metadata_path))
        self.name: str = metadata["Name"]
        self.version: str = metadata["Version"]
        self._paths = {
            path.removesuffix(".py").removesuffix("/__init__").replace("/", "."): path
            for path in paths
            if path.endswith(".py")
        }
        self._modules: dict[str, Module] = {}

    def load_module(self, name: str) -> Module:
        if name not in self._modules:
            path = self._paths[name]
            self._modules[name] = Module(path, self._archive.read(path))
        return self._modules[name]

    def search_modules(self, package: str, pattern: str) -> Iterator[Module]:
        """Yield the modules of `package` whose source matches the regular expression."""
        search = re.compile(pattern.encode()).search
        for name, path in self._paths.items():
            if f"{name}.".startswith(f"{package}.") and search(self._archive.read(path)):
                yield self.load_module(name)

    def resolve_name(self, module: Module, node: ast.Name) -> tuple[Module, ast.AST] | None:
        """Return the value, class, function, parameter or iterable that binds `node`."""
        for scope in module.iter_ancestors(node):
            for target, iterable in iter_loops(scope):
                if any(get_name(name) == node.id for name in ast.walk(target)):
                    return module, iterable
            if isinstance(scope, FunctionNode):
                for parameter, _ in iter_parameters(scope):
                    if parameter.arg == node.id:
                        return module, parameter
            elif not isinstance(scope, ast.Module):
                continue
            if binding := self._find_binding(module, scope, node.id):
                return binding
        return None

    def _find_binding(
        self, module: Module, scope: ast.AST, name: str
    ) -> tuple[Module, ast.AST] | None:
        for node in ast.iter_child_nodes(scope):
            match node:
                case ast.ClassDef() | ast.FunctionDef() | ast.AsyncFunctionDef():
                    if node.name == name:
                        return module, node
                case (
                    ast.Assign(targets=[ast.Name(id=target)], value=value)
                    | ast.AnnAssign(target=ast.Name(id=target), value=ast.expr() as value)
                    | ast.TypeAlias(name=ast.Name(id=target), value=value)
                ) if target == name:
                    return module, value
                case ast.ImportFrom():
                    if binding := self._follow_import(module, node, name):
                        return binding
                case ast.stmt() | ast.ExceptHandler() | ast.match_case():
                    if binding := self._find_binding(module, node, name):
                        return binding
        return None

    def _follow_import(
        self, module: Module, node: ast.ImportFrom, name: str
    ) -> tuple[Module, ast.AST] | None:
        package = module.path.split("/")[: -node.level] if node.level else []
        source_name = ".".join([*package, node.module] if node.module else package)
        for alias in node.names:
            if (alias.asname or alias.name) == name and source_name in self._paths:
                source = self.load_module(source_name)
                if source is not module:
                    return self._find_binding(source, source.tree, alias.name)
        return None

    def evaluate_strings(self, module: Module, node: ast.AST | None) -> list[str]:
        """Return the strings that `node` is or contains. A mapping contributes its keys."""
        children: list[ast.expr | None] = []
        match node:
            case ast.Constant(value=str(value)):
                return [value]
            case ast.Constant(value=bytes(encoded)):
                return [encoded.decode()]
            case ast.Name() if binding := self.resolve_name(module, node):
                # `name = name.lower()` binds a name to an expression that contains it.
                return [] if node in ast.walk(binding[1]) else self.evaluate_strings(*binding)
            case ast.Attribute(value=ast.Call(), attr=setting):
                return self._find_setting_defaults(setting)
            case ast.List() | ast.Tuple() | ast.Set():
                children = [*node.elts]
            case ast.Dict():
                children = node.keys
            case ast.BinOp(op=ast.Add(), left=left, right=right):
                if not any(isinstance(side, ast.Constant) for side in (left, right)):
                    children = [left, right]
            case ast.Call(func=ast.Attribute(value=receiver, attr="items" | "keys" | "lower")):
                children = [receiver]
            case ast.Call(func=function, args=[_, default]):
                if ast.unparse(function) in ("os.environ.get", "os.getenv"):
                    children = [default]
            case ast.Call(func=ast.Name(id="frozenset" | "AliasChoices")):
                children = [*node.args]
        return [value for child in children for value in self.evaluate_strings(module, child)]

    def _find_setting_defaults(self, setting: str) -> list[str]:
        return [
            value
            for module in self.search_modules(self.name, rf" {setting}: ")
            for node in module.nodes
            if isinstance(node, ast.AnnAssign) and get_name(node.target) == setting
            for value in self.evaluate_strings(module, node.value)
        ]


@dataclass(frozen=True)
class Route:
    method: str
    path: str
    handler: tuple[Module, ast.AST] | None = None


def get_name(node: ast.AST | None) -> str | None:
    """Return the last identifier of a name, an attribute, or the callee of a call."""
    match node:
        case ast.Name(id=name) | ast.Attribute(attr=name):
            return name
        case ast.Call(func=function):
            return get_name(function)
    return None


def get_argument(call: ast.Call, keyword: str, index: int | None = None) -> ast.expr | None:
    if index is not None and index < len(call.args):
        return call.args[index]
    return next((item.value for item in call.keywords if item.arg == keyword), None)


def iter_loops(node: ast.AST) -> Iterator[tuple[ast.expr, ast.expr]]:
    """Yield the target and iterable of a `for` statement, or of each clause of a comprehension."""
    match node:
        case ast.For():
            yield node.target, node.iter
        case ast.ListComp() | ast.SetComp() | ast.DictComp() | ast.GeneratorExp():
            yield from ((clause.target, clause.iter) for clause in node.generators)


def iter_parameters(function: FunctionNode) -> Iterator[tuple[ast.arg, ast.expr | None]]:
    """Yield each parameter with its default value."""
    positional = [*function.args.posonlyargs, *function.args.args]
    padding = [None] * (len(positional) - len(function.args.defaults))
    yield from zip(positional, [*padding, *function.args.defaults], strict=True)
    yield from zip(function.args.kwonlyargs, function.args.kw_defaults, strict=True)


def iter_calls(*roots: ast.AST | None) -> Iterator[ast.Call]:
    for root in filter(None, roots):
        yield from (node for node in ast.walk(root) if isinstance(node, ast.Call))


def match_lookup(node: ast.AST) -> tuple[ast.expr, ast.expr] | None:
    """Return the mapping and key of `mapping.get(key)`, `mapping[key]` or `key in mapping`."""
    match node:
        case (
            ast.Call(func=ast.Attribute(mapping, "get" | "getlist" | "pop"), args=[key, *_])
            | ast.Subscript(value=mapping, slice=key, ctx=ast.Load())
            | ast.Compare(left=key, ops=[ast.In() | ast.NotIn()], comparators=[mapping])
        ):
            return mapping, key
    return None


def find_routes(wheel: Wheel, layout: EngineLayout) -> Iterator[Route]:
    yield from (Route("GET", path) for path in FASTAPI_DEFAULT_PATHS)
    for module in wheel.search_modules(f"{layout.runtime_package}.entrypoints", r"app|router"):
        for call in iter_calls(module.tree):
            yield from parse_route_registration(wheel, module, call)


def parse_route_registration(wheel: Wheel, module: Module, call: ast.Call) -> Iterator[Route]:
    name = get_name(call) or ""
    parent = module.get_parent(call)
    handler: tuple[Module, ast.AST] | None = None
    if name in ROUTE_DECORATORS and isinstance(parent, FunctionNode):
        handler = module, parent
    elif name in ROUTE_FUNCTIONS:
        if isinstance(endpoint := get_argument(call, "endpoint", 1), ast.Name):
            handler = wheel.resolve_name(module, endpoint)
    elif name not in ("mount", "Mount"):
        if name == "include_router" and get_argument(call, "prefix"):
            raise NotImplementedError(f"{module.path}:{call.lineno}: include_router(prefix=...)")
        return

    prefix = ""
    match call.func:
        case ast.Attribute(value=ast.Name() as receiver):
            match wheel.resolve_name(module, receiver):
                case owner, ast.Call() as constructor:
                    if is_auxiliary_server(owner, constructor):
                        return
                    prefix_node = get_argument(constructor, "prefix")
                    prefix = "".join(wheel.evaluate_strings(owner, prefix_node))

    if "websocket" in name:
        methods = ["WEBSOCKET"]
    elif name in HTTP_METHODS:
        methods = [name]
    else:
        methods = wheel.evaluate_strings(module, get_argument(call, "methods")) or ["GET"]
    path_node = get_argument(call, "path", 0)
    if not (paths := wheel.evaluate_strings(module, path_node)):
        module.report_unresolved("route path", path_node or call)
    yield from (Route(verb.upper(), prefix + path, handler) for verb in methods for path in paths)


def is_auxiliary_server(module: Module, constructor: ast.Call) -> bool:
    """Health and bootstrap servers create their application and its routes in one function."""
    return get_name(constructor) == "FastAPI" and any(
        isinstance(ancestor, FunctionNode) for ancestor in module.iter_ancestors(constructor)
    )


def find_models(
    wheel: Wheel, module: Module, annotation: ast.AST | None
) -> Iterator[tuple[Module, ast.ClassDef]]:
    """Yield the wheel's classes that `annotation` admits, with all of their base classes."""
    children: list[ast.expr] = []
    match annotation:
        case ast.ClassDef():
            yield module, annotation
            children = annotation.bases
        case ast.Name() if binding := wheel.resolve_name(module, annotation):
            yield from find_models(wheel, *binding)
        case ast.BinOp(op=ast.BitOr()):
            children = [annotation.left, annotation.right]
        case ast.Subscript(value=generic, slice=ast.Tuple(elts=arguments)):
            is_annotated = get_name(generic) == "Annotated"
            children = arguments[:1] if is_annotated else [generic, *arguments]
        case ast.Subscript(value=generic, slice=argument):
            children = [generic, argument]
    for child in children:
        yield from find_models(wheel, module, child)


def find_aliases(wheel: Wheel, module: Module, *declarations: ast.AST | None) -> Iterator[str]:
    for call in iter_calls(*declarations):
        for keyword in ALIAS_KEYWORDS:
            yield from wheel.evaluate_strings(module, get_argument(call, keyword))


def find_model_fields(wheel: Wheel, module: Module, model: ast.ClassDef) -> Iterator[str]:
    """Yield declared fields, their aliases, and the keys that model validators read."""
    for member in model.body:
        match member:
            case ast.AnnAssign(target=ast.Name(id=name), annotation=annotation):
                if not name.startswith("_") and "ClassVar" not in ast.unparse(annotation):
                    yield name
                    yield from find_aliases(wheel, module, member)
            case ast.FunctionDef(args=ast.arguments(args=[_, body_parameter, *_])):
                if "model_validator" in map(get_name, member.decorator_list):
                    for mapping, key in filter(None, map(match_lookup, ast.walk(member))):
                        if ast.unparse(mapping) == body_parameter.arg:
                            yield from wheel.evaluate_strings(module, key)


def find_handler_fields(wheel: Wheel, module: Module, handler: FunctionNode) -> set[str]:
    fields: set[str] = set()
    models: set[tuple[Module, ast.ClassDef]] = set()
    for parameter, default in iter_parameters(handler):
        parameter_models = set(find_models(wheel, module, parameter.annotation))
        models |= parameter_models
        markers = {get_name(call) for call in iter_calls(parameter.annotation, default)}
        if not parameter_models and markers & {"Body", "File", "Form"}:
            fields |= {parameter.arg, *find_aliases(wheel, module, parameter.annotation, default)}

    # A handler can validate the body itself, against a subclass of the annotated model.
    annotated_models = {model for model in models if "Request" in model[1].name}
    for node in ast.walk(handler):
        if isinstance(node, ast.Name):
            hierarchy = set(find_models(wheel, module, node))
            if hierarchy & annotated_models:
                models |= hierarchy
    return fields.union(*(find_model_fields(wheel, *model) for model in models))


def find_fields(wheel: Wheel, layout: EngineLayout, routes: list[Route]) -> Iterator[str]:
    for route in routes:
        if route.method != "POST" or not re.fullmatch(layout.inference_paths, route.path):
            continue
        fields: set[str] = set()
        match route.handler:
            case module, ast.FunctionDef() | ast.AsyncFunctionDef() as handler:
                fields = find_handler_fields(wheel, module, handler)
        if not fields and "{" not in route.path:
            print(f"POST {route.path}: no request fields found", file=sys.stderr)
        yield from fields


def is_request_headers(wheel: Wheel, module: Module, node: ast.AST) -> bool:
    """Whether `node` is a request's headers. A mapping parameter named `*headers` counts."""
    match node:
        case ast.Attribute(value=receiver, attr="headers"):
            return bool(REQUEST_VARIABLE.fullmatch(ast.unparse(receiver)))
        case ast.Call(func=ast.Name(id="Headers")):
            return True
        case ast.Name() if node.id.endswith("headers"):
            match wheel.resolve_name(module, node):
                case _, ast.arg(annotation=ast.Subscript(value=ast.Name(id="list" | "List"))):
                    return False
                case _, ast.arg():
                    return True
                case owner, ast.Attribute() | ast.Call() | ast.Subscript() as value:
                    return is_request_headers(wheel, owner, value)
    lookup = match_lookup(node)
    return lookup is not None and tuple(map(ast.unparse, lookup)) == ("scope", "'headers'")


def find_header_keys(wheel: Wheel, module: Module, node: ast.AST) -> Iterator[ast.expr]:
    """Yield the expressions with which `node` selects a request header."""
    if (lookup := match_lookup(node)) and is_request_headers(wheel, module, lookup[0]):
        yield lookup[1]
    for target, iterable in iter_loops(node):
        if isinstance(target, ast.Tuple) and is_request_headers(wheel, module, iterable):
            # Raw ASGI headers are (name, value) pairs, selected by comparing the name.
            variable = get_name(target.elts[0])
            for comparison in ast.walk(node):
                if isinstance(comparison, ast.Compare) and variable in map(
                    get_name, ast.walk(comparison.left)
                ):
                    yield from comparison.comparators
    if isinstance(node, FunctionNode):
        for parameter, default in iter_parameters(node):
            for call in iter_calls(parameter.annotation, default):
                if get_name(call) == "Header":
                    implicit_name = ast.Constant(parameter.arg.replace("_", "-"))
                    yield get_argument(call, "alias") or implicit_name


def find_headers(wheel: Wheel, layout: EngineLayout) -> Iterator[str]:
    for module in wheel.search_modules(layout.runtime_package, r"headers|Headers?\("):
        for node in module.nodes:
            for key in find_header_keys(wheel, module, node):
                if not (names := wheel.evaluate_strings(module, key)):
                    module.report_unresolved("header name", key)
                yield from map(str.lower, names)


def extract_surface(wheel_path: Path) -> list[str]:
    """Return the version line, followed by the sorted entries."""
    with ZipFile(wheel_path) as archive:
        wheel = Wheel(archive)
        if wheel.name not in LAYOUTS:
            raise ValueError(f"{wheel_path}: package {wheel.name!r} is not in {sorted(LAYOUTS)}")
        layout = LAYOUTS[wheel.name]
        routes = list(find_routes(wheel, layout))
        entries = {
            *(f"route {route.method} {route.path}" for route in routes),
            *(f"field {name}" for name in find_fields(wheel, layout, routes)),
            *(f"header {name}" for name in find_headers(wheel, layout)),
        }
    return [f"# {wheel.name} {wheel.version}", *sorted(entries)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheel_path", type=Path, help="a vLLM or SGLang wheel")
    print(*extract_surface(parser.parse_args().wheel_path), sep="\n")


if __name__ == "__main__":
    main()
