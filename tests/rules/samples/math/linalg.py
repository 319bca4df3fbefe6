from sampling import Sample

OPERANDS = [
    ((2, 3), (3, 4)),
    ((2, 2, 3), (3, 4)),
    ((2, 3), (2, 3, 4)),
    ((2, 1, 2, 3), (3, 3, 2)),
    ((3,), (3,)),
    ((3,), (3, 2)),
    ((3,), (2, 3, 2)),
    ((2, 2, 3), (3,)),
]

SAMPLES = [
    *(Sample("y = MatMul(a, b)", a=a, b=b) for a, b in OPERANDS),
    Sample("y = Gemm(a, b)", a=(2, 3), b=(3, 4)),
    Sample("y = Gemm<transA=1, alpha=0.5>(a, b, c)", a=(3, 2), b=(3, 4), c=(2, 1)),
    Sample("y = Gemm<transB=1, beta=2.0>(a, b, c)", a=(2, 3), b=(4, 3), c=(4,)),
    Sample("y = Gemm<transA=1, transB=1>(a, b, c)", a=(3, 2), b=(4, 3), c=()),
]
