"""`python -m onnx_autodiff` is the `autodiff` command."""

import sys

from onnx_autodiff.cli.main import main

sys.exit(main())
