"""Makes new code for a function from its source, in which each loop asks the runtime for its turns.

A ``for`` statement keeps its body, so a turn that runs as written is the user's own code in the user's own frame::

    def copy(turn, h, x, outputs): ...            # the body once more, as `turn_code` rewrites it
    for t in runtime.turns(site, range(n), copy, lambda: (h, x, outputs)):
        ...

The lambda is never called. Its closure lets the runtime read and set the variables between two turns.
"""

import __future__

import ast
import copy
import functools
import linecache
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import CodeType
from typing import Any

from .names import assigned, called, handed_on, in_scope, loops_around, obstacle, parameters, reads
from .turn_code import TURN, Path, Rewriter, grown_lists

_COPY = "__throughtime_copy__"
_LAZY, _JOINING = {"zip", "enumerate", "reversed"}, {"stack", "cat", "concat", "concatenate"}
_NEVER_TIME = {"items", "keys", "values", "children", "modules", "parameters", "buffers"}
_NEVER_TIME |= {f"named_{name}" for name in _NEVER_TIME}

Pattern = str | tuple[Any, ...]  # the variables of a for statement, nested as they are written


@dataclass(frozen=True, eq=False)
class Site:
    """A loop in the source."""

    line: str  # as "file:number"
    obstacle: str = ""  # why it can never be compiled
    pattern: Pattern = ()
    given: tuple[str, ...] = ()  # the variables that a turn gets, in the order of its parameters
    visible: frozenset[str] = frozenset()  # those of them that do more than collect outputs
    handed_on: frozenset[str] = frozenset()
    assigned: frozenset[str] = frozenset()
    deleted: frozenset[str] = frozenset()
    lasting: frozenset[str] = frozenset()  # those that it assigns, and that may be read after it
    lists: frozenset[str] = frozenset()  # the variables that must be lists, because of ``outputs += [y]``
    paths: tuple[Path, ...] = ()
    nests: bool = False  # whether its body has loops


def rewritten(code: CodeType, runtime: Any) -> CodeType | None:
    """The code with its loops rewritten, which is `code` itself if it has none. None if its source is not found."""
    constants: dict[str, Any] = {}

    def constant(value: Any) -> ast.expr:
        constants[name := f"\0throughtime {len(constants)}"] = value
        return ast.Constant(name)

    def change(function: ast.FunctionDef) -> bool:
        inner = [node for node in ast.walk(function) if isinstance(node, ast.FunctionDef)]
        loops = [_Loops(each, code.co_filename, constant, constant(runtime)) for each in inner]
        for each in loops:
            each.generic_visit(each.function)
        return any(each.sites for each in loops)

    made = _recompiled(code, change)
    return made if made is None or made is code else _filled(made, constants)


@functools.lru_cache(256)
def with_index(code: CodeType, names: frozenset[str]) -> CodeType | None:
    """The code of a function that a turn calls, for an index in the parameters `names` and the `Turn` by keyword."""

    def change(function: ast.FunctionDef) -> bool:
        rewriter = Rewriter(function.body, set(names), set(), collects=False)
        for node in in_scope(function.body):
            later = isinstance(node, ast.FunctionDef | ast.Lambda | ast.GeneratorExp | ast.ClassDef)
            if isinstance(node, ast.Global | ast.Nonlocal | ast.Yield | ast.YieldFrom | ast.Try | ast.Match):
                return False
            if (later and reads(node) & rewriter.moving) or getattr(node, "id", "") in ("locals", "vars", "eval"):
                return False
        function.body = rewriter.body
        function.args.kwonlyargs.append(ast.arg(TURN))
        function.args.kw_defaults.append(None)
        return True

    made = _recompiled(code, change)
    return None if made is code else made


def obstacle_at(file: str, line: int) -> str | None:
    """What the text alone says against compiling the loop whose ``for`` is at this line. None if there is nothing."""
    for function in ast.walk(tree_of(file)):
        for node in in_scope(function.body) if isinstance(function, ast.FunctionDef) else ():
            if isinstance(node, ast.For) and node.lineno == line and isinstance(function, ast.FunctionDef):
                return (obstacle(function, node) or [None])[0]
    return "it is not a for loop in a function"


def tree_of(file: str) -> ast.Module:
    return _parsed("".join(linecache.getlines(file)))


@functools.lru_cache(16)
def _parsed(source: str) -> ast.Module:
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError):
        return ast.Module([], [])


def _recompiled(code: CodeType, change: Callable[[ast.FunctionDef], bool]) -> CodeType | None:
    """The code after `change` has edited its tree, or `code` if that returns False.

    None unless the source compiles to exactly `code`: the file may have been edited, or an import hook at work.
    """
    module = tree_of(code.co_filename)
    top = next((each for each in module.body if _definition(each, code)), None)
    if top is None:
        return None
    top = _pruned(top, code)
    # A name that the module imports is compiled differently, except in a notebook, which compiles each statement alone.
    imports = [node for node in in_scope(module.body) if isinstance(node, ast.Import | ast.ImportFrom)]
    for before in [each for each in imports if getattr(each, "module", "") != "__future__"], []:
        if _compiled([*before, top], code) == code:
            function = _definition(top := copy.deepcopy(top), code)
            if function is None or not change(function):
                return code
            made = _compiled([*before, top], code)
            return made if made is not None and made.co_freevars == code.co_freevars else None
    return None


def _pruned(tree: ast.stmt, code: CodeType) -> ast.stmt:
    """A class without its other methods, which would only take time to compile."""
    if not isinstance(tree, ast.ClassDef):
        return tree
    pruned = copy.copy(tree)
    pruned.body = [_pruned(each, code) for each in tree.body if _definition(each, code)]
    return pruned


def _first_line(statement: ast.stmt) -> int:
    return min([statement.lineno, *(each.lineno for each in getattr(statement, "decorator_list", ()))])


def _definition(tree: ast.stmt, code: CodeType) -> ast.FunctionDef | None:
    if not _first_line(tree) <= code.co_firstlineno <= (tree.end_lineno or 0):
        return None
    named = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef) and node.name == code.co_name)
    return next((node for node in named if _first_line(node) == code.co_firstlineno), None)


def _compiled(statements: list[Any], like: CodeType) -> CodeType | None:
    flags = like.co_flags & __future__.annotations.compiler_flag
    module = ast.fix_missing_locations(ast.Module(statements, []))
    try:
        found = with_nested(compile(module, like.co_filename, "exec", flags, dont_inherit=True))
    except SyntaxError:
        return None
    return next((each for each in found if _place(each) == _place(like)), None)


def _place(code: CodeType) -> tuple[str, int]:
    return code.co_name, code.co_firstlineno


def with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from with_nested(each)


def _filled(code: CodeType, constants: dict[str, Any]) -> CodeType:
    """The code with our objects for their placeholders. In a traceback, a body's copy has the function's name."""

    def filled(value: Any) -> Any:
        if isinstance(value, CodeType):
            named = value.replace(co_name=code.co_name) if value.co_name == _COPY else value
            return _filled(named, constants)
        return constants.get(value, value) if type(value) is str else value

    return code.replace(co_consts=tuple(map(filled, code.co_consts)))


def _pattern(target: ast.expr) -> Pattern:
    return tuple(map(_pattern, target.elts)) if isinstance(target, ast.Tuple | ast.List) else getattr(target, "id", "")


def _at(statements: str, like: ast.stmt) -> list[Any]:
    """Our own statements, placed at the first line of the user's."""
    module = ast.parse(statements)
    for node in ast.walk(module):
        if isinstance(node, ast.stmt | ast.expr | ast.arg):
            node.lineno = node.end_lineno = like.lineno
            node.col_offset = node.end_col_offset = like.col_offset
    return module.body


class _Loops(ast.NodeTransformer):
    """Rewrites the loops of one function. All are read before any is changed."""

    def __init__(self, function: ast.FunctionDef, file: str, constant: Callable[[Any], ast.expr], runtime: ast.expr):
        self.function, self.file, self.constant, self.runtime = function, file, constant, runtime
        self.sites: dict[ast.stmt, tuple[Site, ast.FunctionDef | None]] = {}
        for node in in_scope(function.body):
            if isinstance(node, ast.While):
                self.sites[node] = Site(f"{file}:{node.lineno}", "it is a while loop"), None
            elif isinstance(node, ast.For) and not _is_never_time(node.iter):
                self.sites[node] = self._read(node)

    def _read(self, loop: ast.For) -> tuple[Site, ast.FunctionDef | None]:
        function, line = self.function, f"{self.file}:{loop.lineno}"
        if (found := obstacle(function, loop)) is not None:
            return Site(line, f"{found[0]} at {self.file}:{found[1]}"), None
        own, lists = {*parameters(function)} | assigned(function.body), grown_lists(loop.body)
        targets, carried = assigned([loop.target]), handed_on(function, loop) - lists
        changing = assigned(loop.body) - lists | targets
        first = parameters(function)[:1] if function.args.args or function.args.posonlyargs else []  # for `super()`
        used = own & {name for statement in loop.body for name in reads(statement)} - changing | carried
        given = (*first, *sorted(used - {*first}))
        rewriter = Rewriter(loop.body, targets, carried, collects=True)
        visible = rewriter.mentioned | carried | ({*first} if "super" in rewriter.mentioned else set())
        site = Site(
            line,
            pattern=_pattern(loop.target),
            given=given,
            visible=frozenset(visible.intersection(given)),
            handed_on=frozenset(carried),
            assigned=frozenset(changing),
            deleted=frozenset(assigned(node for node in in_scope(loop.body) if isinstance(node, ast.Delete))),
            lasting=frozenset(
                changing & reads(function, loop.body) | (carried if len(loops_around(function, loop)) > 1 else set())
            ),
            lists=frozenset(lists),
            paths=tuple(rewriter.paths),
            nests=any(isinstance(node, ast.For) for node in in_scope(loop.body)),
        )

        unbind = "".join(f"\n if {TURN}.is_unbound({name}): del {name}" for name in given)
        header = f"def {_COPY}({', '.join([*given, TURN])}):{unbind}"
        (made,) = _at(f"{header}\n try: {ast.unparse(loop.target)} = {TURN}.element\n finally: {TURN}.do_leave()", loop)
        made.body[-1].body += rewriter.body
        return site, made

    def _ask(self, method: str, *args: ast.expr, like: ast.AST) -> ast.Call:
        return ast.copy_location(ast.Call(ast.Attribute(self.runtime, method, ast.Load()), list(args), []), like)

    def _deferred(self, node: ast.expr) -> ast.expr:
        """An iterable in which ``zip`` and the like are not yet called, so that the runtime sees their arguments."""
        if not isinstance(node, ast.Call) or getattr(node.func, "id", "") not in _LAZY:
            return node
        call = self._ask("defer", node.func, *map(self._deferred, node.args), like=node)
        call.keywords = node.keywords
        return call

    def visit_For(self, loop: ast.For) -> Any:
        self.generic_visit(loop)
        if loop not in self.sites:
            return loop
        site, made = self.sites[loop]
        args = [self.constant(site), self._deferred(loop.iter)]
        if made is not None:
            (variables,) = _at(f"lambda: [{', '.join(sorted({*site.given, *site.assigned}))}]", loop)
            args += ast.Name(_COPY, ast.Load()), variables.value
        loop.iter = self._ask("turns", *args, like=loop.iter)
        return loop if made is None else [made, loop]

    def visit_While(self, loop: ast.While) -> Any:
        self.generic_visit(loop)
        note = self._ask("note_while", self.constant(self.sites[loop][0]), like=loop.test)
        return [ast.copy_location(ast.Expr(note), loop.test), loop]

    def visit_Call(self, call: ast.Call) -> ast.AST:
        self.generic_visit(call)
        if self.sites and call.args and called(call) in _JOINING:
            call.func = self._ask("joining", call.func, like=call.func)
        return call

    def visit_FunctionDef(self, node: ast.AST) -> ast.AST:
        return node

    visit_AsyncFunctionDef = visit_ClassDef = visit_FunctionDef


def _is_never_time(iterable: ast.expr) -> bool:
    if isinstance(iterable, ast.Call):
        return getattr(iterable.func, "attr", "") in _NEVER_TIME
    return isinstance(iterable, ast.Tuple | ast.List | ast.Set) and not any(
        isinstance(each, ast.Starred) for each in iterable.elts
    )
