from sampling import Fixed, Sample, spread

PLAIN = ["Relu", "LeakyRelu", "Elu", "Selu", "Celu", "Sigmoid", "HardSigmoid", "Softplus", "Softsign", "Mish"]
WITH_ATTRIBUTES = [
    "LeakyRelu<alpha=-0.3>",
    "ThresholdedRelu<alpha=0.5>",
    "Shrink<bias=0.2, lambd=1.0>",
    "Elu<alpha=0.4>",
    "Selu<alpha=0.4, gamma=2.0>",
    "Celu<alpha=2.0>",
    "HardSigmoid<alpha=0.5, beta=0.4>",
    "Softmax",
    "Softmax<axis=0>",
    "LogSoftmax<axis=0>",
]

SAMPLES = [
    *(Sample(f"y = {op}(x)", x=(2, 3)) for op in PLAIN + WITH_ATTRIBUTES),
    Sample("y = HardSwish(x)", x=spread(8, low=-4, high=4)),
    Sample("y = Swish<alpha=1.5>(x)", opset=24, x=(2, 3)),
    Sample("y = Gelu(x)", opset=20, x=(2, 3)),
    Sample('y = Gelu<approximate="tanh">(x)', opset=20, x=(2, 3)),
    Sample("h = Hardmax(x)  y = Mul(h, x)", x=(2, 3)),
    Sample("y = Dropout(x)", x=(2, 3)),
    Sample("y = Dropout(x, ratio, on)", x=(2, 3), ratio=Fixed(0.3), on=False),
]
