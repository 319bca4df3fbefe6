from sampling import Sample

SAMPLES = [Sample("y = Det(x)", x=shape) for shape in [(1, 1), (3, 3), (2, 1, 2, 2)]]
