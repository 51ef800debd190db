"""A function's syntax, and that of all that it calls, to a module of LLVM's IR."""

import ast
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import FunctionType
from typing import Any, get_args

import numpy as np
from llvmlite import ir

from tenset.learning.features.compiler.expressions import ANNOTATED, Callee, Expressions, Value
from tenset.learning.features.compiler.values import (
    INT,
    POINTER,
    Array,
    Fields,
    Number,
    Place,
    constant,
)

ENTRY = "entry"


def translate(entry: FunctionType, arguments: Fields, sources: Mapping[str, bytes]) -> str:
    """`ENTRY` takes the frame's address. `sources` are by file name."""
    unit = _Unit(sources)
    function = ir.Function(unit.module, ir.FunctionType(ir.VoidType(), [POINTER]), ENTRY)
    body = _Body(unit.function, function, {})
    body.call(entry, [*map(body.from_frame, arguments.parts)])
    body.code.ret_void()
    return str(unit.module)


class _Unit:
    def __init__(self, sources: Mapping[str, bytes]) -> None:
        self.module = ir.Module()
        self._functions: dict[tuple, ir.Function] = {}
        self._syntax = {
            (file, node.name): node
            for file, source in sources.items()
            for node in ast.parse(source).body
            if isinstance(node, ast.FunctionDef)
        }

    def function(self, source: FunctionType, kinds: tuple) -> ir.Function:
        """An argument's kind is a number's type, a record's dtype, or a part of the frame."""
        if (key := (source, repr(kinds))) in self._functions:
            return self._functions[key]
        passed = [each for each in kinds if not isinstance(each, Array | Fields)]
        types = [POINTER if isinstance(each, np.dtype) else each for each in passed]
        result = source.__annotations__["return"]
        returned = ir.VoidType() if result is None else ANNOTATED.get(result)
        returned = returned or ir.LiteralStructType([ANNOTATED[x] for x in get_args(result)])
        name = self.module.get_unique_name(source.__name__)
        function = ir.Function(self.module, ir.FunctionType(returned, [POINTER, *types]), name)
        function.linkage, self._functions[key] = "internal", function
        body, values = _Body(self.function, function, source.__globals__), iter(function.args[1:])
        syntax = self._syntax[source.__code__.co_filename, source.__name__]
        for parameter, kind in zip(syntax.args.args, kinds, strict=True):
            value = kind if isinstance(kind, Array | Fields) else next(values)
            body.bind(parameter.arg, Place(value, kind) if isinstance(kind, np.dtype) else value)
        body.block(syntax.body)
        if not body.code.block.is_terminated:
            (body.code.ret_void if result is None else body.code.unreachable)()
        return function


class _Body(Expressions):
    """One function's statements."""

    def __init__(self, callee: Callee, function: ir.Function, names: Mapping[str, Any]) -> None:
        super().__init__(callee, function, names)
        self._loops: list[tuple[ir.Block, ir.Block]] = []  # where `continue` and `break` lead

    def block(self, statements: Sequence[ast.stmt]) -> None:
        for statement in statements:
            try:
                self._statement(statement)
            except (AttributeError, LookupError, TypeError, ValueError) as error:
                place = self._globals["__file__"], statement.lineno, None, None
                raise SyntaxError(f"cannot be compiled: {error!r}", place) from error

    def _statement(self, node: ast.stmt) -> None:
        code = self.code
        match node:
            case ast.Expr(ast.Constant(str())):
                pass
            case ast.Expr(value):
                self.value(value)
            case ast.Assign(targets, value):
                result = self.value(value)
                for target in targets:
                    self._assign(target, result)
            case ast.AugAssign(target, operator, value):
                self._assign(target, self.value(ast.BinOp(target, operator, value)))
            case ast.If(test, then, otherwise):
                with code.if_else(self._test(test)) as branches:
                    for branch, statements in zip(branches, (then, otherwise), strict=True):
                        with branch:
                            self.block(statements)
            case ast.While(test, body, []):
                with self._loop(lambda: self._test(test)):
                    self.block(body)
            case ast.For(target, items, body, []):
                self._for(target, items, body)
            case ast.Continue() | ast.Break():
                code.branch(self._loops[-1][isinstance(node, ast.Break)])
            case ast.Return(None):
                code.ret_void()
            case ast.Return(ast.expr() as value):
                code.ret(self._returned(self.value(value), self._function.ftype.return_type))
            case _:
                raise TypeError(f"{type(node).__name__} is beyond the compiler")

    def _returned(self, value: Value, wanted: ir.Type) -> Number:
        if not isinstance(value, list):
            return self.code.converted(value, wanted)
        whole = ir.Constant(wanted, ir.Undefined)
        for at, (part, kind) in enumerate(zip(value, wanted.elements, strict=True)):
            whole = self.code.insert_value(whole, self.code.converted(part, kind), at)
        return whole

    def _assign(self, target: ast.expr, value: Value) -> None:
        match target:
            case ast.Name(name):
                self.bind(name, value)
            case ast.Tuple(targets):
                for each, part in zip(targets, value, strict=True):
                    self._assign(each, part)
            case ast.Attribute() | ast.Subscript():
                self._write(self._place(target, self.value(target.value)), value)
            case _:
                raise TypeError(f"{ast.unparse(target)} cannot be assigned")

    @contextmanager
    def _loop(self, goes_on: Callable[[], Number]) -> Iterator[None]:
        code = self.code
        head, body, end = (code.append_basic_block() for _ in range(3))
        code.branch(head)
        code.position_at_end(head)
        code.cbranch(goes_on(), body, end)
        code.position_at_end(body)
        self._loops.append((head, end))
        yield
        self._loops.pop()
        if not code.block.is_terminated:
            code.branch(head)
        code.position_at_end(end)

    def _for(self, target: ast.expr, items: ast.expr, body: Sequence[ast.stmt]) -> None:
        code, array = self.code, None
        match items:
            case ast.Call(ast.Name("range"), arguments):
                limits = [code.converted(self.value(each), INT) for each in arguments]
            case _:
                limits = [self._length(array := self.value(items))]
        start, stop, step = [*[constant(0)] * (len(limits) == 1), *limits, constant(1)][:3]
        code.store(start, counter := self._slot(INT))

        def goes_on() -> Number:
            sides = (code.compared(sign, code.load(counter, typ=INT), stop) for sign in "<>")
            return code.select(code.compared(">", step, constant(0)), *sides)

        with self._loop(goes_on):
            at = code.load(counter, typ=INT)
            code.store(code.add(at, step, flags=["nsw"]), counter)
            self._assign(target, self._read(self._element(array, [at])) if array else at)
            self.block(body)
