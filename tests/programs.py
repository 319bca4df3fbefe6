"""Random nests of functions, If, Loop and Scan, each written twice: as it is, and unrolled."""

import itertools
import random

from support import LOCAL

TRIPS = 2
HEADER = "g (float[N] a, float[N] b, float[2, N] rows, int64 n, bool yes, bool no) => (float[N] y)"
UNARY, BINARY = ("Sin", "Tanh", "Sigmoid", "Identity", "Neg"), ("Mul", "Add", "Sub")


def random_block(rng, visible, depth, functions):
    """Statements over `visible` values. Each appends its results; an operand is a position among them."""
    statements = []
    for _ in range(rng.randint(1, 3)):
        kind = rng.choice(["op", "op", "call", "if", "loop", "scan"]) if depth else "op"
        first, second = (max(rng.randrange(visible), rng.randrange(visible)) for _ in range(2))
        if kind == "op":
            op = rng.choice(UNARY + BINARY)
            statements.append(("op", op, [first, second][: 1 + (op in BINARY)]))
        elif kind == "call":
            if not functions or rng.random() < 0.6:
                functions.append(random_block(rng, 2, depth - 1, functions))
            statements.append(("call", rng.randrange(len(functions)), [first, second]))
        elif kind == "if":
            branches = [random_block(rng, visible, depth - 1, functions) for _ in range(2)]
            statements.append(("if", rng.random() < 0.5, branches))
        else:
            statements.append((kind, [first, second], random_block(rng, visible + 3, depth - 1, functions)))
        visible += 1 if kind == "op" else 2
    return statements, [visible - 1, rng.randrange(visible)]


class Writer:
    def __init__(self, functions, unrolled):
        self.functions, self.unrolled, self.counter = functions, unrolled, itertools.count()

    def fresh(self, count=1):
        return [f"v{next(self.counter)}" for _ in range(count)]

    def node(self, lines, op, *inputs, count=1):
        outputs = self.fresh(count)
        lines.append(f"{', '.join(outputs)} = {op}({', '.join(inputs)})")
        return outputs

    def block(self, lines, block, values):
        values = list(values)
        for kind, *details in block[0]:
            values += getattr(self, f"_{kind}")(lines, values, *details)
        return [self.node(lines, "Identity", values[index])[0] for index in block[1]]

    def _op(self, lines, values, op, operands):
        return self.node(lines, op, *(values[index] for index in operands))

    def _call(self, lines, values, index, operands):
        arguments = [values[position] for position in operands]
        if self.unrolled:
            return self.block(lines, self.functions[index], arguments)
        return self.node(lines, f"local.F{index}", *arguments, "rows", "n", "yes", "no", count=2)

    def _if(self, lines, values, taken, branches):
        if self.unrolled:
            return self.block(lines, branches[not taken], values)
        graphs = []
        for name, branch in zip(("then_branch", "else_branch"), branches, strict=True):
            inner = []
            graphs.append(f"{name} = {graph_text([], self.block(inner, branch, values), inner)}")
        return self.node(lines, f"If<{', '.join(graphs)}>", "yes" if taken else "no", count=2)

    def _loop(self, lines, values, operands, body, scan=False):
        """Carries two values and reads one row an iteration. Gives the first, and the sum of the second."""
        states = [values[index] for index in operands]
        if self.unrolled:
            seen = []
            for trip in range(TRIPS):
                (index,) = self.node(lines, f"Constant<value_int={trip}>")
                states = self.block(
                    lines, body, [*values, *self.node(lines, "Gather", "rows", index), *states]
                )
                seen.append(states[1])
            return [states[0], *self.node(lines, "Sum", *seen)]
        inner, carried, (index, go, row) = [], self.fresh(2), self.fresh(3)
        if not scan:
            inner.append(f"{row} = Gather(rows, {index})")
        results = self.block(inner, body, [*values, row, *carried])
        results += self.node(inner, "Identity", results[1])
        if scan:
            text = graph_text([*carried, row], results, inner)
            op, inputs = f"Scan<num_scan_inputs=1, body={text}>", [*states, "rows"]
        else:
            text = graph_text(
                [f"int64 {index}", f"bool {go}", *carried],
                [f"bool {go}_on", *results],
                [*inner, f"{go}_on = Identity({go})"],
            )
            op, inputs = f"Loop<body={text}>", ["n", '""', *states]
        first, _, stack = self.node(lines, op, *inputs, count=3)
        return [
            first,
            *self.node(lines, "ReduceSum<keepdims=0>", stack, *self.node(lines, "Constant<value_ints=[0]>")),
        ]

    def _scan(self, lines, values, operands, body):
        return self._loop(lines, values, operands, body, scan=True)


def graph_text(inputs, outputs, lines):
    ports = [
        ", ".join(name if " " in name else f"float[N] {name}" for name in side) for side in (inputs, outputs)
    ]
    return f"inner ({ports[0]}) => ({ports[1]}) {{ {'  '.join(lines)} }}"


def random_program(seed):
    """The nested and the unrolled text of one program."""
    rng, functions = random.Random(seed), []
    top = random_block(rng, 2, 3, functions)
    texts = []
    for unrolled in False, True:
        writer, lines = Writer(functions, unrolled), []
        results = writer.block(lines, top, ["a", "b"])
        text = f"{HEADER} {{ {'  '.join(lines)}  y = Add({', '.join(results)}) }}"
        for index, function in enumerate([] if unrolled else functions):
            lines = []
            results = writer.block(lines, function, ["p", "q"])
            signature = f"F{index} (p, q, rows, n, yes, no) => ({', '.join(results)})"
            text += f"\n{LOCAL} {signature} {{ {'  '.join(lines)} }}"
        texts.append(text)
    return texts
