from sampling import Sample

SAMPLES = [
    Sample("y = DFT(x)", x=(2, 5, 2, 1)),
    Sample("y = DFT<axis=-2, inverse=1>(x, n)", x=(2, 2, 3, 2), n=4),
    Sample("y = DFT<onesided=1>(x, n)", x=(2, 6, 1), n=5),
    Sample("y = DFT<inverse=1>(x)", x=(2, 2, 3, 1), opset=20),
    Sample("y = DFT(x, n, a)", x=(2, 5, 2, 2), n=3, a=-3, opset=20),
    Sample("y = DFT<onesided=1>(x, n, a)", x=(3, 2, 1), n=6, a=0, opset=20),
    Sample("y = DFT<onesided=1, inverse=1>(x)", x=(2, 4, 2), opset=20),
    *(Sample("y = DFT<onesided=1, inverse=1>(x, n, a)", x=(2, 3, 2, 2), n=n, a=1, opset=20) for n in (4, 5)),
    Sample("y = STFT(x, hop, w)", x=(2, 12, 1), hop=2, w=(5,), sized=["w"]),
    Sample("y = STFT(x, hop, , n)", x=(1, 11, 1), hop=3, n=4),
    Sample(
        "y = STFT<onesided=0>(x, hop, w, n)",
        x=(2, 9, 2),
        hop=2,
        w=(4,),
        n=4,
        sized=["w"],
        recent="a complex STFT",
    ),
]
