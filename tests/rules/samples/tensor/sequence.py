from sampling import Sample

RAGGED = {"a": (2, 3), "b": (1, 3), "c": (3, 3)}
BUILT = "s = SequenceConstruct(a, b, c)"
JOINED = "j = ConcatFromSequence<axis=0>(t) y = Sin(j)"
APPENDING = """
    e = SequenceConstruct(a)
    t = Loop(n, , e) <body = step (int64 i, bool go, seq(float[]) before) => (bool on, seq(float[]) after) {{
        on = Identity(go)
        {}
        product = Mul(read, w)
        item = Sin(product)
        after = SequenceInsert(before, item)
    }}>
    y = ConcatFromSequence<axis=-1, new_axis=1>(t)
"""

SAMPLES = [
    Sample(f"{BUILT} e = SequenceAt(s, p) t = SequenceInsert(s, e) {JOINED}", **RAGGED, p=-2),
    Sample(f"{BUILT} t = SequenceInsert(s, d, p) {JOINED}", **RAGGED, d=(4, 3), p=-1),
    Sample(f"{BUILT} u = SequenceErase(s, p) t = SequenceInsert(u, b, q) {JOINED}", **RAGGED, p=-3, q=1),
    Sample(f"{BUILT} u = Identity(s) t = SequenceErase(u) {JOINED}", **RAGGED),
    Sample("s = SplitToSequence<axis=-1>(x, n) e = SequenceAt(s, p) y = Sin(e)", x=(2, 5), n=2, p=-1),
    Sample("s = SplitToSequence(x, n) e = SequenceAt(s, p) y = Sin(e)", x=(5, 2), n=[2, 0, 3], p=2),
    Sample("t = SplitToSequence<axis=1, keepdims=0>(x) " + JOINED, x=(2, 3)),
    Sample("s = SplitToSequence<keepdims=0>(x, n) e = SequenceAt(s, p) y = Sin(e)", x=(3, 2), n=1, p=1),
    Sample("o = Optional(x) e = OptionalGetElement(o) y = Mul(e, e)", x=(2, 3)),
    Sample(f"{BUILT} o = Optional(s) i = Identity(o) t = OptionalGetElement(i) {JOINED}", **RAGGED),
    Sample(APPENDING.format("read = Gather(a, i)").replace("Construct(a)", "Empty()"), a=(3, 2), w=(2,), n=3),
    Sample(APPENDING.format("read = SequenceAt(before, p)"), a=(2,), w=(2,), n=3, p=-1),
    Sample(
        f"""{BUILT}
        t = SequenceMap(s, v) <body = each (float[?, ?] item, float[?] other) => (float[?, ?] result) {{
            shifted = Add(item, other)
            result = Mul(shifted, w)
        }}>
        {JOINED}""",
        **RAGGED,
        v=(3,),
        w=(3,),
    ),
    Sample(
        f"""{BUILT}
        t = If(flag) <
            then_branch = yes () => (seq(float[]) longer) {{ e = Sin(a) longer = SequenceInsert(s, e) }},
            else_branch = no () => (seq(float[]) shorter) {{ shorter = SequenceErase(s) }}>
        {JOINED}""",
        **RAGGED,
        flag=True,
    ),
]
