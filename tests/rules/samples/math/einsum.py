from sampling import Sample

EQUATIONS = {
    "bij,bjk->bik": [(2, 2, 3), (2, 3, 4)],
    "...ij, ...jk": [(2, 1, 2, 3), (1, 3, 3, 2)],
    "ij,ij->i": [(2, 1), (2, 3)],
    "i...i->...i": [(3, 2, 3)],
    "iii": [(2, 2, 2)],
    "ba": [(2, 3)],
    "i,j->ji": [(2,), (3,)],
    "ijx,jk,kl,->li": [(2, 3, 2), (3, 2), (2, 4), ()],
    "abcd,dbe->eca": [(2, 3, 2, 2), (2, 3, 3)],
    "aB,Bc,cD->Da": [(2, 3), (3, 2), (2, 4)],
}

SAMPLES = [
    Sample(
        f'y = Einsum<equation="{equation}">({", ".join("abcd"[: len(shapes)])})',
        **dict(zip("abcd", shapes, strict=False)),
    )
    for equation, shapes in EQUATIONS.items()
]
