"""What the compiler takes on. Each bound lies well above real use; docs/limits.md lists them."""

# What onnxruntime loads.
MIN_OPSET = 7
MAX_OPSET = 28
MAX_IR_VERSION = 14

# Protobuf reads messages 100 deep, and a subgraph takes three of those levels.
MAX_SUBGRAPH_DEPTH = 30
# Subgraphs and function calls together. The compiler recurses, and Python allows 1,000 frames.
MAX_NESTING = 60
# With every function call replaced by its body, as a runtime does.
MAX_EXPANDED_NODES = 1_000_000

# One protobuf message, and so one model file.
MAX_FILE_BYTES = 2**31 - 1
# All the sparse tensors of a model, once they are dense.
MAX_DENSIFIED_BYTES = 2**29
# One constant that the compiler folds or makes.
MAX_CONSTANT_ELEMENTS = 2**22
# All the Jacobians or Hessians of one run or, with --per-example, of one example.
MAX_MATRIX_ENTRIES = 2**28
# All the synthetic inputs of the check.
MAX_SYNTHETIC_BYTES = 2**28
