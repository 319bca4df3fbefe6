from sampling import Sample

SAMPLES = [
    Sample("y = Reshape(x, shape)", x=(2, 3, 2), shape=[0, -1]),
    Sample("y = Flatten<axis=-1>(x)", x=(2, 3, 2)),
    Sample("y = Squeeze(x, axes)", x=(1, 3, 1), axes=[-1]),
    Sample("y = Unsqueeze(x, axes)", x=(2, 3), axes=[-1, 0]),
    Sample("y = Transpose<perm=[1, 2, 0]>(x)", x=(2, 3, 4)),
    Sample("y = Transpose(x)", x=(2, 3)),
    Sample("y = Expand(x, shape)", x=(3, 1), shape=[2, 1, 2]),
    Sample("y = Tile(x, repeats)", x=(2, 3, 1), repeats=[2, 1, 3]),
    Sample("s = Squeeze(x) y = Tile(s, repeats)", x=(2, 1), repeats=[2]),
    Sample("y = DepthToSpace<blocksize=2>(x)", x=(1, 8, 1, 2)),
    Sample('y = DepthToSpace<blocksize=2, mode="CRD">(x)', x=(1, 8, 2, 1)),
    Sample("y = SpaceToDepth<blocksize=2>(x)", x=(1, 2, 2, 4)),
    Sample("y = Trilu<upper=0>(x, k)", x=(2, 3, 3), k=-1),
    Sample("y = ReverseSequence<batch_axis=0, time_axis=1>(x, lengths)", x=(2, 3), lengths=[2, 3]),
]
