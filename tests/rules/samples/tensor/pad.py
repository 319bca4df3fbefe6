from sampling import Fixed, Sample

SAMPLES = [
    Sample("y = Pad(x, p, v)", x=(2, 3), p=[0, 2, 1, 0], v=()),
    Sample("y = Pad(x, p, v, a)", x=(2, 3), p=[1, 0], v=(1,), a=[-1]),
    Sample("y = Pad(x, p, v, a)", x=(2, 4), p=[-1, 2], v=(), a=[-1]),
    Sample('y = Pad<mode="reflect">(x, p)', x=(3, 4), p=Fixed([1, 3, 0, 2], always=True)),
    Sample('y = Pad<mode="reflect">(x, p)', x=(2, 5), p=[0, -1, 1, 2]),
    Sample('y = Pad<mode="edge">(x, p, "", a)', x=(2, 3), p=[0, 3, 2, 1], a=[-1, 0]),
    Sample('y = Pad<mode="wrap">(x, p)', x=(2, 3), p=[1, 4, 0, 5], opset=19, recent="pads beyond the size"),
    Sample("y = CenterCropPad(x, shape)", x=(5, 2), shape=[2, 5]),
    Sample("y = CenterCropPad<axes=[-1]>(x, shape)", x=(2, 4), shape=[3]),
]
