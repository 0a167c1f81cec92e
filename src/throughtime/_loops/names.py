"""What the text of a loop says about its variables: which a turn hands to the next, and what rules the loop out."""

import ast
from collections.abc import Iterable, Iterator, Sequence

_COMPREHENSIONS = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
_FUNCTIONS = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_NOT_IN_A_TURN: dict[type, str] = {
    **dict.fromkeys((ast.Yield, ast.YieldFrom), "yields"),
    **dict.fromkeys((ast.Try, ast.TryStar), "has a try statement"),
    **dict.fromkeys((ast.Global, ast.Nonlocal), "declares an outer variable"),
    **dict.fromkeys((ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef), "defines a function or a class"),
    **dict.fromkeys((ast.Import, ast.ImportFrom), "imports"),
    ast.Return: "can return",
    ast.Match: "has a match statement",
}
_SEES_ALL_VARIABLES = {"locals", "vars", "eval", "exec", "breakpoint"}
_ASKS_FOR_GRADIENTS = {"retain_grad", "register_hook", "grad"}
_CALLS_AT_ONCE = {"tree_map", "map_structure", "sorted", "min", "max", "reduce"}
_CONSUMES_AT_ONCE = {"tuple", "list", "dict", "sum", "min", "max", "any", "all", "sorted"}


def in_scope(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """The nodes and all within them, but nothing inside a nested function or class, nor a comprehension's targets."""
    for node in nodes:
        yield node
        if isinstance(node, ast.comprehension):
            yield from in_scope([node.iter, *node.ifs])
        elif not isinstance(node, _FUNCTIONS | ast.ClassDef):
            yield from in_scope(ast.iter_child_nodes(node))


def assigned(nodes: Iterable[ast.AST]) -> set[str]:
    """The variables that are bound or deleted."""
    found: set[str | None] = set()
    for node in in_scope(nodes):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            found.add(node.id)
        elif isinstance(node, ast.alias):
            found.add(node.asname or node.name.partition(".")[0])
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.ExceptHandler):
            found.add(node.name)
        elif isinstance(node, ast.MatchAs | ast.MatchStar | ast.MatchMapping):
            found.add(node.rest if isinstance(node, ast.MatchMapping) else node.name)
    return {name for name in found if name is not None}


def parameters(function: ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda) -> list[str]:
    given = function.args
    every = *given.posonlyargs, *given.args, given.vararg, *given.kwonlyargs, given.kwarg
    return [each.arg for each in every if each is not None]


def reads(node: ast.AST, skipped: Sequence[ast.AST] = ()) -> set[str]:
    """The variables whose value the node may need, also from within nested scopes."""
    if isinstance(node, ast.Name):
        return set() if isinstance(node.ctx, ast.Store) else {node.id}
    parts = (child for child in ast.iter_child_nodes(node) if child not in skipped)
    found = {name for child in parts for name in reads(child, skipped)}
    if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
        found.add(node.target.id)
    elif isinstance(node, _COMPREHENSIONS):
        found = found - assigned(each.target for each in node.generators) | reads(node.generators[0].iter)
    elif isinstance(node, ast.Lambda):
        found = found - {*parameters(node)} | reads(node.args)
    return found


def _reads_from_outside(node: ast.AST) -> set[str]:
    """As `reads`, but without the own variables of a nested function. Its ``nonlocal`` names are not its own."""
    if not isinstance(node, ast.FunctionDef):
        return reads(node)
    declared = {name for each in ast.walk(node) if isinstance(each, ast.Nonlocal) for name in each.names}
    return reads(node) - ({*parameters(node), *assigned(node.body)} - declared) | reads(node, node.body)


def _follow(body: Sequence[ast.stmt], known: set[str], early: set[str]) -> set[str]:
    """The variables that are sure to be bound after `body`. Those that it may read before that go to `early`."""
    for statement in body:
        if isinstance(statement, ast.If):
            early |= reads(statement.test) - known
            known = _follow(statement.body, known, early) & _follow(statement.orelse, known, early)
        elif isinstance(statement, ast.For):
            early |= reads(statement.iter) - known
            _follow(statement.body, known | assigned([statement.target]), early)
            _follow(statement.orelse, known, early)
        elif isinstance(statement, ast.With):
            early |= {name for item in statement.items for name in reads(item)} - known
            known = _follow(statement.body, known | assigned(statement.items), early)
        else:
            early |= reads(statement) - known
            if isinstance(statement, ast.Assign):
                known = known | assigned(statement.targets)
            elif isinstance(statement, ast.AnnAssign) and statement.value is not None:
                known = known | assigned([statement.target])
    return known


def handed_on(function: ast.FunctionDef, loop: ast.For) -> set[str]:
    """The variables that a turn assigns, and whose value a later turn or the rest of the function may get.

    What every turn assigns before reading it is not among them. If that is needed, the last turn runs as written.
    """
    early: set[str] = set()
    sure = _follow(loop.body, assigned([loop.target]), early)
    around = (node for node in in_scope(function.body) if isinstance(node, ast.Try | ast.TryStar | ast.With))
    if any(loop in in_scope([node]) for node in around):  # the function may go on after half a turn
        sure = assigned([loop.target])
    return assigned(loop.body) & (early | (reads(function, loop.body) - sure))


def obstacle(function: ast.FunctionDef, loop: ast.For) -> tuple[str, int] | None:
    """Why a turn cannot be run apart from the function, and the line that shows it."""
    for node in in_scope(loop.body):
        if type(node) in _NOT_IN_A_TURN:
            return f"it {_NOT_IN_A_TURN[type(node)]}", _line(node)
        if isinstance(node, ast.Name) and node.id == "next":
            return "it advances an iterator", node.lineno
        if isinstance(node, ast.Name) and node.id.startswith("__") and not node.id.endswith("__"):
            return f"it uses the private name {node.id!r}", node.lineno
    for node in _jumps(loop.body):
        return f"it has a {type(node).__name__.lower()} statement", node.lineno
    for node in ast.walk(loop.target):
        if isinstance(node, ast.Attribute | ast.Subscript | ast.Starred):
            return "its for statement assigns to something other than plain variables", node.lineno
    inside, changing = {*ast.walk(ast.Module(loop.body, []))}, assigned([loop.target, *loop.body])
    used = changing.union(*map(reads, loop.body))
    for node in ast.walk(function):
        if isinstance(node, ast.Name) and node.id in _SEES_ALL_VARIABLES:
            return f"its function calls {node.id}", node.lineno
        if isinstance(node, ast.Global | ast.Nonlocal) and (shared := used.intersection(node.names)):
            return f"other code may assign to {min(shared)!r}", node.lineno
        if isinstance(node, ast.Call) and called(node) in _ASKS_FOR_GRADIENTS and node not in inside:
            return "its function may ask for the gradient at a single turn", node.lineno
    for node in _run_later(function, loop):
        if shared := _reads_from_outside(node) & changing:
            return f"a nested function reads {min(shared)!r}, which the turns change,", _line(node)
    return None


def loops_around(function: ast.FunctionDef, loop: ast.For) -> list[ast.For | ast.While]:
    """From the outermost to the loop itself."""
    loops = (node for node in in_scope(function.body) if isinstance(node, ast.For | ast.While))
    return [node for node in loops if loop in in_scope([node])]


def _line(node: ast.AST) -> int:
    return int(getattr(node, "lineno", 0))


def called(call: ast.Call) -> str:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


def _jumps(body: Iterable[ast.AST]) -> Iterator[ast.Break | ast.Continue]:
    """The ``break`` and ``continue`` statements that belong to the loop with this body."""
    for node in body:
        if isinstance(node, ast.Break | ast.Continue):
            yield node
        else:
            yield from _jumps(node.orelse if isinstance(node, ast.For | ast.While) else ast.iter_child_nodes(node))


def _run_later(function: ast.FunctionDef, loop: ast.For) -> Iterator[ast.AST]:
    """The nested functions and generators that exist while the loop runs, and that may be run at another time."""
    at_once: set[ast.AST] = set()
    for node in in_scope(function.body):
        if isinstance(node, ast.Call) and called(node) in _CALLS_AT_ONCE:
            given = *node.args, *(each.value for each in node.keywords)
            at_once.update(each for each in given if isinstance(each, ast.Lambda))
        if isinstance(node, ast.Call) and called(node) in _CONSUMES_AT_ONCE:
            at_once.update(each for each in node.args if isinstance(each, ast.GeneratorExp))
        if isinstance(node, ast.Starred) or (isinstance(node, ast.Assign) and type(node.targets[0]) is ast.Tuple):
            at_once.add(node.value)
    end = loops_around(function, loop)[0].end_lineno or 0
    for node in in_scope(function.body):
        if (
            isinstance(node, _FUNCTIONS | ast.GeneratorExp | ast.ClassDef)
            and node not in at_once
            and node.lineno <= end
        ):
            yield node
